"""The model that training starts from."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jsc import devices, inputs
from jsc.encoder.problem import matmul, pose
from jsc.inputs import ArrayLike
from jsc.model import Model
from jsc.training import batches
from jsc.training.dictionary import draw_atoms, learn_dictionary
from jsc.training.update import normalize_atoms

RAMP_START = 0.2
"""The share of ``lam`` at which the dictionary is pre-trained and the ramp begins."""


def init_model(
    x: ArrayLike,
    y: ArrayLike,
    *,
    atoms: int,
    lam: ArrayLike,
    key: PRNGKeyArray,
    prototypes: bool = False,
    positive: bool = False,
    l2: ArrayLike = 0.0,
) -> Model:
    """A model to start training from.

    Args:
        x: Signals, ``(n, d)``.
        y: Labels from 0 to ``K − 1``.
        atoms: The number of atoms.
        lam: A positive scalar, or one weight per atom.
        key: Fixes the result.
        prototypes: If false, as in the paper, pre-train the dictionary without labels at a
            fifth of ``lam`` and start the classifier at zero. If true, take the atoms from
            k-means within each class and let each vote for its class: the better start for
            `jsc.training.certified_loss`.
        positive: Whether codes are non-negative.
        l2: The elastic-net weight.
    """
    x, scale = batches.training_signals(x)
    y, classes = batches.training_labels(y, len(x))
    inputs.check_count(atoms, "atoms")
    problem, _ = pose(np.zeros((1, atoms), inputs.working_dtype(x)), [0], lam, l2, positive)
    problem.check()
    weights = jnp.zeros((atoms, classes), problem.l2.dtype)
    if prototypes:
        pick_key, key = jax.random.split(key)
        # The first signal of each class joins the sample, so that no class is missing from it.
        index = np.union1d(batches.sample(pick_key, len(x)), np.unique(y, return_index=True)[1])
        pool = inputs.floats(devices.gathered(x[index]), "x") / scale
        dictionary = _class_means(key, pool, y[index], atoms, classes)
        weights += 0.2 * jax.nn.one_hot(np.arange(atoms) % classes, classes, dtype=weights.dtype)
    else:
        dictionary = learn_dictionary(
            x, atoms=atoms, lam=RAMP_START * problem.lam, key=key, positive=positive, l2=l2
        )
    bias = jnp.zeros(classes, weights.dtype)
    return Model(
        dictionary, weights, bias, jnp.asarray(problem.lam), bool(positive), jnp.asarray(problem.l2)
    )


@functools.partial(jax.jit, static_argnums=(3, 4))
def _class_means(
    key: PRNGKeyArray, x: Float[Array, "n d"], y: Int[Array, " n"], atoms: int, classes: int
) -> Float[Array, "d p"]:
    """Spherical k-means in which atom ``i`` takes only signals of class ``i mod K``."""
    own = y[:, None] == jnp.arange(atoms) % classes
    start = draw_atoms(key, x, atoms, own.T)

    def update(_: int, dictionary: Array) -> Array:
        nearest = jnp.where(own, matmul(x, dictionary), -jnp.inf).argmax(-1)
        members = jax.nn.one_hot(nearest, atoms, dtype=x.dtype) * own
        return normalize_atoms(matmul(x.T, members) + 0.1 * start)

    return lax.fori_loop(0, 8, update, start)

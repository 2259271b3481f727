"""`fit`: the loop over `jsc.training.step`."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from tqdm.auto import trange

from jsc import devices, files, inputs, rows
from jsc.encoder.solvers import ActiveSetCG
from jsc.inputs import ArrayLike
from jsc.model import Model
from jsc.training import batches, losses, update
from jsc.training import checkpoint as checkpoints
from jsc.training.start import RAMP_START, init_model

Augment = Callable[[PRNGKeyArray, Float[Array, "n d"]], Float[Array, "n d"]]

_SOLVER = ActiveSetCG(max_steps=1000, tol=3e-3)
_RAMP_SHARE = 0.3
_LEAST_STEPS = 2000


class TrainingError(RuntimeError):
    """Training diverged."""


class _Carry(NamedTuple):
    state: update.State
    scale: Float[Array, ""]
    total_loss: Float[Array, ""]
    key: PRNGKeyArray


def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    atoms: int,
    lam: ArrayLike,
    key: PRNGKeyArray,
    radius: ArrayLike | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    augment: Augment | None = None,
    loss_options: Mapping[str, float] | None = None,
    positive: bool = False,
    l2: ArrayLike = 0.0,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Train a model with unit-norm atoms.

    Without ``radius`` this minimises the paper's objective, `jsc.training.loss`, while ``lam``
    rises to its target. With it, it minimises `jsc.training.certified_loss`. Training sees the
    signals divided by their typical norm, so their scale does not matter.

    Args:
        x: Signals, ``(n, d)``. A NumPy memory map is read a block at a time.
        y: Labels that use every value from 0 to ``K − 1``.
        atoms: The number of atoms.
        lam: A positive scalar or one weight per atom, in the units of ``x``.
        key: Fixes the result, on a given machine.
        radius: The radius to certify, in the units of ``x``: a scalar, or one per signal.
        epochs: Passes over the data; by default 20, or enough for 2,000 steps.
        batch_size: By default 128, or 256 with ``radius``.
        optimizer: Any optax optimiser; by default Adam with cosine decay.
        augment: A JAX function from a key and a batch of signals to the batch to train on.
        loss_options: Keywords for the loss, such as ``beta`` or ``temperature``.
        positive: Whether codes are non-negative.
        l2: The elastic-net weight.
        progress: Show a progress bar.
        checkpoint: A file written after each epoch. If it exists, training resumes from it and
            ends at the same model as an unbroken run.

    Raises:
        TrainingError: The loss or the model stopped being finite, or most rows failed. The
            checkpoint then holds the last good epoch.
    """
    x, scale = batches.training_signals(x)
    y, _ = batches.training_labels(y, len(x))
    certified = radius is not None
    batch_size = (256 if certified else 128) if batch_size is None else batch_size
    inputs.check_count(batch_size, "batch_size")
    steps = math.ceil(len(x) / batch_size)
    epochs = max(20, math.ceil(_LEAST_STEPS / steps)) if epochs is None else epochs
    inputs.check_count(epochs, "epochs")
    data: tuple = (x, y)
    if radius is not None:
        # No ball as large as the signals can be certified; a cap keeps such samples harmless.
        radius = np.minimum(np.asarray(devices.gathered(radius), float) / scale, 2)
        data = (x, (y, np.asarray(inputs.per_signal(radius, "radius", x))))

    start_key, key = jax.random.split(key)
    target = init_model(
        x, y, atoms=atoms, lam=lam, key=start_key, prototypes=certified, positive=positive, l2=l2
    )
    defaults = {"clean": 0.1} if certified else {}
    options = tuple(sorted({**defaults, **(loss_options or {})}.items()))
    recipe = _Recipe(certified, epochs * steps, x.shape[1], optimizer, augment, options)
    state = update.init(target, recipe.transformation)
    run: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "positive": bool(positive),
        **dict(options),
    }
    if checkpoint is not None:
        run["data, lam, l2 and key"] = _digest(data, target.lam, target.l2, key)
        state = checkpoints.restore(checkpoint, state, run) or state

    data = batches.on_device(data)
    done = int(state.steps) // steps
    bar = trange(done, epochs, desc="training", unit="epoch", disable=not progress)
    for epoch in bar:
        ramp = 1 if certified else min(1, (epoch + 1) / math.ceil(_RAMP_SHARE * epochs))
        now = jnp.asarray(target.lam) / scale * (RAMP_START + (1 - RAMP_START) * ramp)
        state = state._replace(model=state.model.replace(lam=now))
        order_key, noise_key = jax.random.split(jax.random.fold_in(key, epoch))
        carry = _Carry(state, jnp.asarray(scale, now.dtype), jnp.zeros_like(state.loss), noise_key)
        carry = batches.run_epoch(recipe, carry, data, batch_size, order_key)
        failed = int(carry.state.failed - state.failed)
        state, mean_loss = carry.state, float(carry.total_loss) / steps
        if not (math.isfinite(mean_loss) and _is_finite(state.model)) or failed > len(x) / 2:
            kept = f" {checkpoint} holds the last good epoch." if checkpoint and epoch else ""
            raise TrainingError(
                f"Training diverged in epoch {epoch + 1}: the loss is {mean_loss:.3g} and {failed} "
                f"rows failed to encode. Lower the learning rate or raise lam.{kept}"
            )
        bar.set_postfix(loss=f"{mean_loss:.4f}", failed=failed)
        if checkpoint is not None:
            checkpoints.save(checkpoint, state, run)
    model = state.model
    return target.replace(
        dictionary=model.dictionary, weights=model.weights / scale, bias=model.bias
    )


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """A training step. Equal recipes share their compiled epoch."""

    certified: bool
    steps: int
    dimension: int
    optimizer: optax.GradientTransformation | None
    augment: Augment | None
    options: tuple[tuple[str, Any], ...]

    @functools.cached_property
    def transformation(self) -> optax.GradientTransformation:
        """The user's optimiser or the default, followed by `unit_atoms`."""
        # Adam moves every entry by about its rate, and an atom's entries are about 1/√d.
        atoms, classifier = (0.15, 0.005) if self.certified else (0.03, 0.03)
        rates = {
            "dictionary": atoms / math.sqrt(self.dimension),
            "weights": classifier,
            "bias": classifier,
        }
        adams = {
            name: optax.adam(optax.cosine_decay_schedule(rate, self.steps), b2=0.99)
            for name, rate in rates.items()
        }
        default = optax.multi_transform(adams, {name: name for name in rates})
        return optax.chain(self.optimizer or default, update.unit_atoms())

    def loss(self, model: Model, x: Array, y: Any) -> Any:
        """The objective, with ``y`` as labels or as labels and radii."""
        options = {"solver": _SOLVER, **dict(self.options)}
        if self.certified:
            return losses.certified_loss(model, x, *y, return_kept=True, **options)
        return losses.loss(model, x, y, **options)

    def __call__(self, carry: _Carry, batch: tuple[Array, Any]) -> _Carry:
        """One step on a batch in the user's units."""
        x, y = batch[0].astype(carry.scale.dtype), batch[1]
        if self.augment:
            x = self.augment(jax.random.fold_in(carry.key, carry.state.steps), x)
        state = update.step(
            carry.state, x / carry.scale, y, self.transformation, self.loss, _SOLVER
        )
        return carry._replace(state=state, total_loss=carry.total_loss + state.loss)


@jax.jit
def _is_finite(model: Model) -> Array:
    return jnp.isfinite(optax.tree.norm(model.params))


def _digest(data: PyTree, lam: Any, l2: Any, key: PRNGKeyArray) -> str:
    """A fingerprint that keeps a checkpoint from resuming another run."""
    digest = ""
    parts = (rows.take(data, block) for block in rows.blocks(data))
    for tree in itertools.chain([(lam, l2, jax.random.key_data(key))], parts):
        leaves = jax.tree.leaves(devices.gathered(tree))
        digest = files.fingerprint({str(i): np.asarray(a) for i, a in enumerate(leaves)}, digest)
    return digest

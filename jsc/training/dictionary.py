"""Dictionary learning without labels."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from tqdm.auto import trange

from jsc import devices, inputs
from jsc.encoder import api as encoder
from jsc.encoder.problem import Problem, matmul, norm, pose
from jsc.encoder.solvers import ActiveSetCG
from jsc.inputs import ArrayLike
from jsc.training import batches
from jsc.training.update import normalize_atoms

# Every iterate lowers the objective, so learning needs no tight solve.
_SOLVER = ActiveSetCG(max_steps=100, tol=3e-3)
_SWEEPS = 4
_MEMORY = 0.8


class _State(NamedTuple):
    problem: Problem
    scale: Float[Array, ""]
    codes: Float[Array, "p p"]  # a fading sum of zzᵀ
    signals: Float[Array, "d p"]  # a fading sum of xzᵀ
    used: Bool[Array, " p"]


def learn_dictionary(
    x: ArrayLike,
    *,
    atoms: int,
    lam: ArrayLike,
    key: PRNGKeyArray,
    epochs: int | None = None,
    batch_size: int = 256,
    positive: bool = False,
    l2: ArrayLike = 0.0,
    progress: bool = False,
) -> Float[Array, "d p"]:
    """Unit-norm atoms that minimise the mean Lasso objective of ``x``.

    This is online dictionary learning: each batch is encoded, and the atoms then descend on
    running sums of the codes. An atom that no signal used in an epoch is redrawn from the data.

    Args:
        x: Signals, ``(n, d)``, of any scale.
        atoms: The number of atoms.
        lam: A positive scalar or one weight per atom, in the units of ``x``.
        key: Fixes the result.
        epochs: Passes over the data; by default enough for 300 batches.
        batch_size: Signals per update.
        positive: Learn for non-negative codes.
        l2: The elastic-net weight.
        progress: Show a progress bar.
    """
    x, scale = batches.training_signals(x)
    inputs.check_count(atoms, "atoms")
    inputs.check_count(batch_size, "batch_size")
    epochs = math.ceil(300 / math.ceil(len(x) / batch_size)) if epochs is None else epochs
    inputs.check_count(epochs, "epochs", least=0)
    pool_key, start_key, key = jax.random.split(key, 3)
    pool = inputs.floats(devices.gathered(x[batches.sample(pool_key, len(x))]), "x") / scale
    problem, _ = pose(draw_atoms(start_key, pool, atoms), pool, lam, l2, positive)
    problem.check()
    unused = jnp.zeros(atoms, bool)
    state = _State(
        dataclasses.replace(problem, lam=problem.lam / scale),
        jnp.asarray(scale, pool.dtype),
        jnp.zeros((atoms, atoms), pool.dtype),
        jnp.zeros_like(problem.dictionary),
        unused,
    )
    x = batches.on_device(x)
    for epoch in trange(epochs, desc="dictionary", unit="epoch", disable=not progress):
        order_key, draw_key = jax.random.split(jax.random.fold_in(key, epoch))
        state = batches.run_epoch(_learn, state._replace(used=unused), x, batch_size, order_key)
        state = jax.block_until_ready(_redraw(state, draw_key, pool))
    return jnp.asarray(state.problem.dictionary)


def draw_atoms(
    key: PRNGKeyArray, pool: Float[Array, "n d"], atoms: int, weight: Array | None = None
) -> Float[Array, "d p"]:
    """Random signals as atoms, with a little noise so that no two are equal.

    ``weight``, ``(p, n)`` or ``(n,)``, says how likely each signal is for each atom.
    """
    pick_key, noise_key = jax.random.split(key)
    weight = jnp.ones(len(pool)) if weight is None else weight
    logits = jnp.log(weight * jnp.maximum(norm(pool), 1e-20))
    chosen = normalize_atoms(pool[jax.random.categorical(pick_key, logits, shape=(atoms,))].T)
    noise = normalize_atoms(jax.random.normal(noise_key, chosen.shape, chosen.dtype))
    return normalize_atoms(chosen + 0.05 * noise)


def _learn(state: _State, x: Float[Array, "n d"]) -> _State:
    x = x.astype(state.scale.dtype) / state.scale
    z = encoder.solutions(_SOLVER, state.problem, x).code
    codes = _MEMORY * state.codes + matmul(z.T, z)
    signals = _MEMORY * state.signals + matmul(x.T, z)
    # A diagonal bound on `codes`, by Gershgorin's theorem, so that each sweep is a descent.
    bound = jnp.maximum(jnp.abs(codes).sum(0), 1e-20)

    def sweep(_: int, dictionary: Array) -> Array:
        return normalize_atoms(dictionary + (signals - matmul(dictionary, codes)) / bound)

    dictionary = lax.fori_loop(0, _SWEEPS, sweep, state.problem.dictionary)
    problem = dataclasses.replace(state.problem, dictionary=dictionary)
    return _State(problem, state.scale, codes, signals, state.used | (z != 0).any(0))


@jax.jit
def _redraw(state: _State, key: PRNGKeyArray, pool: Float[Array, "n d"]) -> _State:
    used, problem = state.used, state.problem
    dictionary = lax.cond(
        used.all(),
        lambda: problem.dictionary,
        lambda: jnp.where(used, problem.dictionary, draw_atoms(key, pool, problem.atoms)),
    )
    return state._replace(
        problem=dataclasses.replace(problem, dictionary=dictionary),
        codes=state.codes * used * used[:, None],
        signals=state.signals * used,
    )

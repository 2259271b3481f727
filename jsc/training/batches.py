"""Check a training set, and run a step over it in shuffled batches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jsc import devices, inputs, rows
from jsc.inputs import ArrayLike

SAMPLE_ROWS = 20_000
"""Starting points and scales come from at most this many signals."""


def training_signals(x: ArrayLike) -> tuple[Any, float]:
    """``x`` as an ``(n, d)`` array, not copied, and the root mean square of its rows' norms."""
    x = devices.automatic(inputs.numbers(x, "x"))
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(
            f"x must be a non-empty (n, d) array of signals; got shape {x.shape}. "
            "Flatten images with jsc.normalize."
        )
    energy = 0.0
    for block in rows.blocks(x):
        part = np.asarray(devices.gathered(x[block]))
        total = float(np.einsum("nd,nd->", part, part, dtype=np.float64, casting="unsafe"))
        if not math.isfinite(total):
            inputs.check_rows(inputs.cast(part, inputs.working_dtype(part)), first=block.start)
        energy += total
    if not 0 < energy < math.inf:
        raise ValueError("x holds only zeros, so there is nothing to learn from.")
    return x, math.sqrt(energy / len(x))


def training_labels(y: ArrayLike, n: int) -> tuple[Int[np.ndarray, " n"], int]:
    """``y`` as integers that use every value from 0 to ``K − 1``, and ``K``."""
    y = np.asarray(devices.gathered(y))
    if y.shape != (n,):
        raise ValueError(f"y must hold one label per signal, shape ({n},); got {y.shape}.")
    classes = np.unique(y)
    if y.dtype.kind not in "biuf" or not np.array_equal(classes, np.arange(len(classes))):
        raise ValueError(
            "The labels y must be the integers 0 to K − 1 with none missing; got "
            f"{classes[:12].tolist()}{' ...' * (len(classes) > 12)}. "
            "Map them with np.unique(y, return_inverse=True)."
        )
    if len(classes) < 2:
        raise ValueError("The labels y hold one class only; at least two are needed.")
    return y.astype(np.int32), len(classes)


def sample(key: PRNGKeyArray, n: int) -> Int[np.ndarray, " m"]:
    """Up to `SAMPLE_ROWS` distinct row numbers, in random order."""
    return _shuffled(key, n)[:SAMPLE_ROWS]


def run_epoch[Carry](
    step: Callable[[Carry, Any], Carry],
    carry: Carry,
    data: PyTree,
    batch_size: int,
    key: PRNGKeyArray,
) -> Carry:
    """Apply ``step`` to each batch of one shuffled pass, as one compiled loop.

    The last batch is filled up from the first. NumPy data reaches the device a block at a
    time, so it may be a memory map larger than memory.
    """
    n = rows.count(data)
    batch_size = min(batch_size, n)
    order = np.resize(_shuffled(key, n), (math.ceil(n / batch_size), batch_size))
    if len(rows.blocks(data)) == 1 or isinstance(jax.tree.leaves(data)[0], jax.Array):
        return _scan(step, carry, data, order)
    for part in np.array_split(order, min(len(rows.blocks(data)), len(order))):
        within = np.arange(part.size).reshape(part.shape)
        carry = jax.block_until_ready(_scan(step, carry, rows.take(data, part.ravel()), within))
    return carry


def on_device(data: PyTree) -> PyTree:
    """``data`` as JAX arrays if it fits one block, which saves a transfer in each epoch."""
    return jax.tree.map(jnp.asarray, data) if len(rows.blocks(data)) == 1 else data


def _shuffled(key: PRNGKeyArray, n: int) -> Int[np.ndarray, " n"]:
    return np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(n)


@functools.partial(jax.jit, static_argnums=0)
def _scan[Carry](
    step: Callable[[Carry, Any], Carry], carry: Carry, data: PyTree, order: Int[Array, "k batch"]
) -> Carry:
    return lax.scan(lambda carry, i: (step(carry, rows.take(data, i)), None), carry, order)[0]

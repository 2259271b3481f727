"""Loops over single rows that XLA compiles to one CPU function, and the parts to build them from.

XLA normally launches each operation of a loop on its own, which costs more than a short vector's
arithmetic. `map_rows` marks a call the way XLA marks its own smallest loops. Inside it there may be
control flow, elementwise operations, slices and gathers. There may be no scatter, sort or product,
and no reduction but those below: XLA would hand these to a library that a kernel cannot call.

From JAX 0.12 on, XLA also gives up on a kernel that it could share among cores. So a kernel fills
and copies no large array, and in each loop the reads of arrays over 256 KB depend on one another.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped, UInt

Index = UInt[Array, ""]
Vector = Float[Array, " k"]
_LANES = 32  # XLA rewrites a longer reduction into a form that it does not vectorise
_GROUP = 4  # terms in each pass over a sum


def available() -> bool:
    """Whether kernels are the fast way here."""
    return jax.default_backend() == "cpu" and not jax.config.values["jax_disable_jit"]


def map_rows(
    function: Callable[[Any, Any, Any], tuple[Any, Any]],
    shared: PyTree,
    scratch: Callable[[], PyTree],
    rows: PyTree,
) -> PyTree:
    """The results of ``scratch, result = function(shared, scratch, row)``, from one kernel.

    It runs on one core, and ``vmap`` calls it in a loop. ``function`` closes over no traced value.
    """

    n, once = len(jax.tree.leaves(rows)[0]), jax.jit(function)

    @jax.jit
    def kernel(shared: PyTree, rows: PyTree, start: tuple) -> PyTree:
        def fill(i: Index, state: tuple) -> tuple:
            scratch, result = once(shared, state[0], _row(rows, i))
            return scratch, jax.tree.map(lambda whole, part: put(whole, i, part), state[1], result)

        return lax.fori_loop(_zero_from((shared, rows, start)), jnp.uint32(n), fill, start)[1]

    @jax.custom_batching.sequential_vmap
    def call(shared: PyTree, rows: PyTree) -> PyTree:
        room = scratch()
        shapes = once.eval_shape(shared, room, jax.eval_shape(_row, rows, jnp.uint32(0)))[1]
        # Two kernels that shared constant zeros would have to copy them.
        empty = jax.tree.map(lambda a: jnp.full((n, *a.shape), _zero_from(rows), a.dtype), shapes)
        # XLA would fold a constant into the kernel, and leave its argument unused.
        result = kernel(*lax.optimization_barrier((shared, rows, (room, empty))))
        return set_xla_metadata(result, xla_cpu_small_call=True, inlineable=False)

    return call(shared, rows)


def each_row(function: Callable[[Any, Any], Any], shared: PyTree, rows: PyTree) -> Any:
    """``function(shared, row)`` for each row: in a kernel if they are `available`, or by ``vmap``.

    XLA would pass over the whole batch for each reduction, where a kernel finds its row in cache.
    """
    if not available():
        return jax.vmap(function, (None, 0))(shared, rows)
    return map_rows(lambda shared, _, row: ((), function(shared, row)), shared, tuple, rows)


def _row(rows: PyTree, i: Index) -> PyTree:
    """Row ``i`` of each leaf. Each vector is copied out, and waits for the one before."""

    def read(leaf: Array) -> Array:
        nonlocal i
        if leaf.ndim == 1:
            return at(leaf, i)
        vector = lax.optimization_barrier(at(leaf, i))
        i += _zero_from(vector)
        return vector

    return jax.tree.map(read, rows)


def _zero_from(arguments: PyTree) -> Index:
    """Zero, by way of every argument. XLA aborts if a kernel leaves one unused."""
    firsts = (at(a, *[0] * a.ndim).astype(bool) for a in jax.tree.leaves(arguments))
    return lax.population_count(sum(first.astype(jnp.uint32) for first in firsts)) >> 6


def when[State](
    condition: Bool[Array, ""], function: Callable[[State], State], state: State
) -> State:
    """``function(state)`` if ``condition``, else ``state``. Unlike `lax.cond` it copies nothing."""
    start = condition, state
    return lax.while_loop(lambda s: s[0], lambda s: (jnp.bool(False), function(s[1])), start)[1]


def at(array: Shaped[Array, "..."], *index: Index | int) -> Array:
    """``array[index]``, as a slice."""
    rest = array.shape[len(index) :]
    start = [jnp.uint32(i) for i in index + (0,) * len(rest)]
    sizes = (1,) * len(index) + rest
    return lax.dynamic_slice(array, start, sizes, allow_negative_indices=False).reshape(rest)


def pick(array: Shaped[Array, "*lines k"], index: UInt[Array, " m"]) -> Shaped[Array, "*lines m"]:
    """``array[..., index]``. Plain indexing makes the indices signed, which adds a test to each."""
    last = array.ndim - 1
    axes = lax.GatherDimensionNumbers(tuple(range(last)), (last,), (last,))
    return lax.gather(array, index[:, None], axes, (*array.shape[:-1], 1), mode="promise_in_bounds")


def put(array: Shaped[Array, "..."], index: Index | tuple[Index, ...], value: Array) -> Array:
    """Write ``value`` into ``array`` from ``index`` on, with no scatter."""
    index = index if isinstance(index, tuple) else (index,)
    start = [jnp.uint32(i) for i in index + (0,) * (array.ndim - len(index))]
    value = jnp.expand_dims(value, range(array.ndim - value.ndim))
    return lax.dynamic_update_slice(array, value, start, allow_negative_indices=False)


def combine(
    start: Vector, terms: Index | int, term: Callable[[Index], tuple[Array, Vector]]
) -> Vector:
    """``start − Σ weight·vector`` over the first ``terms`` of the pairs ``term(i)``."""

    def subtract(state: tuple[Index, Vector]) -> tuple[Index, Vector]:
        first, total = state
        for i in range(_GROUP):
            weight, vector = term(jnp.minimum(first + i, terms - 1))
            total -= jnp.where(first + i < terms, weight, 0) * vector
        return first + _GROUP, total

    return lax.while_loop(lambda state: state[0] < terms, subtract, (jnp.uint32(0), start))[1]


def project(weight: Callable[[Index], Array], matrix: Float[Array, "d k"]) -> Vector:
    """``Σ weight(i)·matrix[i]``, in blocks: rounding grows with the length of a running sum."""
    d, zeros = len(matrix), jnp.zeros_like(matrix[0])
    size = _GROUP * math.ceil(d**0.5 / _GROUP)

    def subtract(block: Index, total: Vector) -> Vector:
        first = block * size
        terms = jnp.minimum(d - first, size)
        return total - combine(zeros, terms, lambda i: (weight(first + i), at(matrix, first + i)))

    return lax.fori_loop(jnp.uint32(0), jnp.uint32(math.ceil(d / size)), subtract, zeros)


def _reduce(function: Callable, pair: Callable, most: int, a: Shaped[Array, " k"]) -> Array:
    """Fold ``a`` over at ``most`` so many lines at a time. More would not be vectorised well."""
    while len(a) > _LANES and available():
        across = 16 * math.ceil(len(a) / (16 * most))
        lines, rest = divmod(len(a), across)
        folded = function(a[: lines * across].reshape(lines, across), 0)
        if rest:
            left = jnp.arange(across) >= across - rest
            folded = jnp.where(left, pair(folded, a[-across:]), folded)
        a = lax.optimization_barrier(folded)
    return function(a, 0)


_sum = functools.partial(_reduce, lambda a, axis: a.sum(axis, a.dtype), jnp.add, 7)
_max = functools.partial(_reduce, jnp.max, jnp.maximum, 8)


def count(mask: Bool[Array, " k"]) -> Index:
    """How many entries hold."""
    return _sum(mask.astype(jnp.uint32))


def dot(a: Vector, b: Vector) -> Float[Array, ""]:
    """The inner product."""
    return _sum(a * b)


def norm(a: Vector) -> Float[Array, ""]:
    """The Euclidean norm."""
    return jnp.sqrt(dot(a, a))


def _bits(a: Vector) -> Int[Array, " k"]:
    """Integers that order non-negative numbers as they are ordered, with NaN last."""
    return lax.bitcast_convert_type(a, f"i{a.dtype.itemsize}")


def largest(a: Vector) -> Float[Array, ""]:
    """The largest magnitude, or NaN if there is one."""
    return lax.bitcast_convert_type(_max(_bits(jnp.abs(a))), a.dtype)


def peak(a: Vector) -> tuple[Float[Array, ""], Index]:
    """Nearly the largest entry, if one is positive, and its index, which rides in its last bits."""
    bits, mask = _bits(a), 2 ** (len(a) - 1).bit_length() - 1
    # XLA keeps a table that counts down. One that counts up it rebuilds, an entry at a time.
    best = _max(bits & ~mask | mask - np.arange(len(a), dtype=bits.dtype))
    return lax.bitcast_convert_type(best & ~mask, a.dtype), (~best & mask).astype(jnp.uint32)


def visit[State](
    mask: Bool[Array, " k"], function: Callable[[Index, Array, State], State], state: State
) -> State:
    """``state = function(i, mask[i], state)`` wherever ``mask`` holds, and at a few other ``i``.

    The loop has no branch to mispredict, so a CPU runs ahead of a slow ``function``.
    """
    # Bit j of word i stands for entry i + j·across. The top bit stays free.
    across = min(8 * math.ceil(len(mask) / 248), len(mask))
    lines, rest = divmod(len(mask), across)
    bits, shifts = mask.astype(jnp.uint32), jnp.arange(lines, dtype=jnp.uint32)[:, None]
    words = (bits[: lines * across].reshape(lines, across) << shifts).sum(0, jnp.uint32)
    words |= jnp.pad(bits[lines * across :] << lines, (0, across - rest))

    def lowest(now: tuple[Index, Array, State]) -> tuple[Index, Array, State]:
        i, left, state = now
        line = lax.population_count(~left & (left - 1)) % 32
        state = function(i + across * line, left != 0, state)
        left &= left - 1
        spent = (left - 1) >> 31  # LLVM would turn a comparison into a branch
        return i + spent, left | at(words, i + 1) & -spent, state

    return lax.while_loop(lambda now: now[0] < across, lowest, (jnp.uint32(0), words[0], state))[2]


def listed(mask: Bool[Array, " k"], size: int) -> tuple[UInt[Array, " size"], Index]:
    """The indices where ``mask`` holds, in no order, and their number, even if over ``size``."""

    def add(i: Index, holds: Array, found: tuple[Array, Index]) -> tuple[Array, Index]:
        return put(*found, jnp.where(holds, i, at(*found))), found[1] + holds

    return visit(mask, add, (jnp.zeros(size, jnp.uint32), jnp.uint32(0)))

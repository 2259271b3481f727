"""Run a computation whose rows are independent: in chunks, across devices and under ``vmap``."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree, UInt

from jsc import devices

RowFunction = Callable[[Any, Any], Any]
BLOCK_ENTRIES = 2**26
"""NumPy data with more numbers than this reaches the device a block at a time."""


def count(rows: PyTree) -> int:
    """The length of the leading axis that all leaves share."""
    return int(jax.tree.leaves(rows)[0].shape[0])


def take[State](rows: State, index: Any) -> State:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], rows)


def select(mask: Bool[Array, " n"], new: PyTree, old: PyTree) -> Any:
    """Rows of ``new`` where ``mask`` holds and rows of ``old`` elsewhere. Scalars broadcast."""

    def pick(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(1, max(jnp.ndim(a), jnp.ndim(b)))), a, b)

    return jax.tree.map(pick, new, old)


def flatten(array: Any, batch: tuple[int, ...]) -> Any:
    """Merge the leading axes ``batch`` into one."""
    return array.reshape(math.prod(batch), *array.shape[len(batch) :])


def unflatten[State](rows: State, batch: tuple[int, ...]) -> State:
    """Undo `flatten` on every leaf."""
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), rows)


def chunk_rows(width: int) -> int:
    """How many rows of ``width`` numbers to work on at once.

    A CPU wants its working arrays in its shared cache. An accelerator wants them large enough
    to hide the cost of launching a kernel.
    """
    if jax.default_backend() == "cpu":
        return max(2**19 // width, 1)
    return max(2**25 // width, 1)


def few_rows() -> int:
    """The fewest rows worth working on together, for `update` where most rows are done."""
    return chunk_rows(2**13)


def even_size(n: int, most: int) -> int:
    """The size of the fewest equal parts, of at most ``most`` rows, that cover ``n`` rows."""
    return max(math.ceil(n / max(math.ceil(n / most), 1)), 1)


def blocks(rows: PyTree) -> list[slice]:
    """Even slices of a data set, each small enough to copy to a device whole."""
    n = count(rows)
    parts = math.ceil(sum(leaf.size for leaf in jax.tree.leaves(rows)) / BLOCK_ENTRIES)
    size = max(math.ceil(n / max(parts, 1)), 1)
    return [slice(start, start + size) for start in range(0, max(n, 1), size)]


def map_rows(
    function: RowFunction,
    shared: PyTree,
    rows: PyTree,
    chunk: int,
    prepare: Callable[[Any, Any], Any] = lambda shared, rows: shared,
) -> PyTree:
    """``function(shared, rows)``, at most ``chunk`` rows at a time on each device.

    ``function`` must treat rows independently and close over no traced value. An axis that
    ``vmap`` adds to ``rows`` alone is folded into the batch, so it costs nothing. The result
    carries no gradient. ``prepare(shared, rows)`` runs first, on all the rows of a device.
    """

    def local(shared: PyTree, rows: PyTree) -> PyTree:
        return in_chunks(function, prepare(shared, rows), rows, chunk)

    @jax.custom_batching.custom_vmap
    def call(shared: PyTree, rows: PyTree) -> PyTree:
        return devices.spread(local, shared, rows)

    @call.def_vmap
    def fold(size: int, batched: PyTree, shared: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
        if any(jax.tree.leaves(batched[0])):
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
            # `vmap` runs both branches of each `cond`, which costs a CPU more than a loop does.
            on_cpu = jax.default_backend() == "cpu"
            each = jax.custom_batching.sequential_vmap(local) if on_cpu else local
            result = jax.vmap(each, axes)(shared, rows)
        else:
            rows = jax.tree.map(
                lambda leaf, mapped: leaf if mapped else lax.broadcast(leaf, (size,)),
                rows,
                batched[1],
            )
            batch = jax.tree.leaves(rows)[0].shape[:2]
            result = unflatten(call(shared, jax.tree.map(lambda a: flatten(a, batch), rows)), batch)
        return result, jax.tree.map(lambda _: True, result)

    return call(*lax.stop_gradient((shared, rows)))


def map_tangents(
    function: Callable[[Any, Any, Any], Any],
    shared: PyTree,
    rows: PyTree,
    tangents: PyTree,
    chunk: int,
) -> PyTree:
    """``function(shared, rows, tangents)`` like `map_rows`, but open to differentiation.

    A backward pass holds one chunk at a time.
    """

    def local(shared: PyTree, data: tuple[PyTree, PyTree]) -> PyTree:
        n = count(data)
        least = math.ceil(n / chunk)
        chunks = min(range(least, 2 * least + 1), key=lambda k: n % k > 0)  # padding copies

        def split(a: Array) -> Array:
            padded = jnp.pad(a, [(0, -n % chunks)] + [(0, 0)] * (a.ndim - 1))
            return padded.reshape(chunks, -1, *a.shape[1:])

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def run(part: tuple[Array, PyTree]) -> PyTree:
            return function(shared, take(data[0], part[0]), part[1])

        result = lax.map(run, jax.tree.map(split, (jnp.arange(n, dtype=jnp.uint32), data[1])))
        return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:n], result)

    if count(rows) <= chunk:
        return function(shared, rows, tangents)
    return devices.spread(local, shared, (rows, tangents))


def until_done[State](
    step: Callable[[State, Any], State],
    live: Callable[[State, Any], Bool[Array, " n"]],
    state: State,
    rows: PyTree,
    levels: int = 3,
) -> State:
    """Repeat ``state = step(state, rows)`` until no row is ``live``.

    Once all but an eighth of the rows are done, the rest carry on in a smaller batch, so a slow
    row does not hold up the others. Each of the ``levels`` sizes compiles ``step`` again.
    ``step`` must leave the result in a finished row as it is.
    """
    few = count(state) // 8
    few = few if few >= 16 and levels > 1 else 0
    state = lax.while_loop(lambda s: live(s, rows).sum() > few, lambda s: step(s, rows), state)
    if not few:
        return state
    _, index = first(live(state, rows), few)
    rest = until_done(step, live, take(state, index), take(rows, index), levels - 1)
    return put(state, index, rest)


def update[State](
    function: Callable[[State, Any, Bool[Array, " block"]], State],
    chosen: Bool[Array, " n"],
    state: State,
    rows: PyTree,
    block: int,
) -> State:
    """``function(state, rows, real)`` in the ``chosen`` rows, at most ``block`` at a time.

    Rows that are not ``real`` only fill up a block, and their results are dropped.
    """
    block = even_size(len(chosen), block)

    def once(pair: tuple[State, Array]) -> tuple[State, Array]:
        real, index = first(pair[1], block)
        new = function(*take((pair[0], rows), index), real)
        return put(pair, jnp.where(real, index, len(chosen)), (new, jnp.zeros_like(real)))

    return lax.while_loop(lambda pair: pair[1].any(), once, (state, chosen))[0]


def first(mask: Bool[Array, " n"], k: int) -> tuple[Bool[Array, " k"], UInt[Array, " k"]]:
    """``k`` distinct rows, with those in ``mask`` first: whether each is, and its index."""
    inside, index = lax.top_k(mask.astype(jnp.float32), k)
    return inside > 0, index.astype(jnp.uint32)


def put[State](whole: State, index: Any, part: State) -> State:
    """Undo `take`: ``whole``, with rows replaced. An index past the end is skipped."""
    return jax.tree.map(lambda a, b: a.at[index].set(b, mode="drop"), whole, part)


def in_chunks(function: RowFunction, shared: PyTree, rows: PyTree, chunk: int) -> PyTree:
    """``function(shared, rows)`` in equal chunks of at most ``chunk`` rows, compiled once."""
    n = count(rows)
    if 0 < n <= chunk:
        return function(shared, rows)
    size = even_size(n, chunk)
    traced_once = jax.jit(function)
    shapes = traced_once.eval_shape(
        shared, jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype), rows)
    )
    empty = jax.tree.map(lambda a: jnp.zeros((n, *a.shape[1:]), a.dtype), shapes)

    def fill(i: Array, result: PyTree) -> PyTree:
        start = jnp.minimum(i * size, n - size)  # the last chunk overlaps, so nothing is padded
        part = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows)
        return jax.tree.map(
            lambda whole, new: lax.dynamic_update_slice_in_dim(whole, new, start, 0),
            result,
            traced_once(shared, part),
        )

    return lax.fori_loop(0, math.ceil(n / size), fill, empty) if n else empty

"""Give each CPU core its own rows, in a call outside any JAX transformation.

Within one program XLA shares each large operation among the cores, and runs small ones and kernels
on one core. Programs launched from different threads run side by side, each in its core's cache.
"""

import functools
import math
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jsc import hardware, inputs, rows

# Each launch costs about a millisecond, and its result waits in memory until it is copied.
_CHUNKS_PER_LAUNCH = 4
_MOST_ROWS = 512  # at once on one core, whose own cache is smaller than the one that chunks suit
# Only the outermost jit can take options.
_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # XLA keeps to 256 bits otherwise
    "xla_cpu_parallel_codegen_split_count": hardware.cores(),  # more parts take longer to compile
    # It would wrap each loop of a kernel in two more functions, which LLVM optimises over again.
    "xla_disable_hlo_passes": "small-while-loop-hoisting",
}
_pool = functools.cache(ThreadPoolExecutor)
_compiled: set[Hashable] = set()
_probe = jax.jit(lambda: 0)


def count(args: PyTree, n: int, chunk: int) -> int:
    """How many threads ``n`` rows repay; 1 where JAX has to see the call whole."""
    wanted = min(4 * n // chunk, n)
    if wanted < 2 or jax.default_backend() != "cpu" or jax.config.values["jax_disable_jit"]:
        return 1
    # The probe reveals a mesh, another default device, or a jit that closes over all arguments.
    arrays = [leaf for leaf in jax.tree.leaves((_probe(), args)) if isinstance(leaf, jax.Array)]
    plain = not inputs.is_traced(arrays) and all(
        jax.typeof(array).sharding.mesh.empty and array.devices() == {jax.local_devices()[0]}
        for array in arrays
    )
    return min(wanted, hardware.cores_each()) if plain else 1


def map_rows(
    function: Callable[[Any, Any, Any], Any],
    settings: Hashable,
    prepare: Any,
    arguments: tuple,
    data: PyTree,
    batch: tuple[int, ...],
    chunk: int,
    threads: int,
    whole: bool = False,
) -> PyTree:
    """``function(settings, shared, rows)`` for ``data`` with leading axes ``batch``, in chunks.

    ``shared`` is the result of the jitted ``prepare(*arguments)``. If chunks stay ``whole``, each
    is one launch, and ``function`` reads it where it lies.
    """
    n, x64 = math.prod(batch), jax.enable_x64.value
    data = jax.tree.map(lambda a: rows.flatten(np.asarray(a), batch), data)
    # JAX would compile again for arrays that are committed to their device.
    arguments = jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, arguments)
    most, piece = (chunk, chunk) if whole else (chunk * _CHUNKS_PER_LAUNCH, min(chunk, _MOST_ROWS))
    size = math.ceil(n / (threads * math.ceil(n / (threads * most))))
    fixed, pool = (function, settings, piece), _pool(hardware.cores_each())
    results: dict[int, np.ndarray] = {}

    def compile_ahead(shared: PyTree) -> None:
        with jax.enable_x64(x64):
            _run.lower(*fixed, shared, rows.take(data, slice(size))).compile()

    def launch(first: int) -> Any:
        start = min(first, n - size)  # the last part overlaps, so there is one shape to compile
        with jax.enable_x64(x64):
            part = _run(*fixed, shared, rows.take(data, slice(start, start + size)))
        leaves, tree = jax.tree.flatten(part)
        for i, leaf in enumerate(map(np.asarray, leaves)):
            if i not in results:  # two threads may both get here
                results.setdefault(i, _aligned((n, *leaf.shape[1:]), leaf.dtype))
            results[i][first : start + size] = leaf[first - start :]
        return tree

    # Much of a compilation runs on one core, so a first call compiles both programs at once.
    if (key := (fixed, x64, size, _signature((arguments, data)))) in _compiled:
        shared = prepare(*arguments)
    else:
        ahead = pool.submit(compile_ahead, prepare.eval_shape(*arguments))
        shared, _ = prepare(*arguments), ahead.result()
        _compiled.add(key)
    *_, tree = pool.map(launch, range(0, n, size))
    return jax.device_put(rows.unflatten(tree.unflatten(results.values()), batch))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=_OPTIONS)
def _run(function: Callable, settings: Hashable, chunk: int, shared: PyTree, data: PyTree) -> Any:
    return rows.in_chunks(functools.partial(function, settings), shared, data, chunk)


def _signature(tree: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((a.shape, a.dtype) if hasattr(a, "shape") else a for a in leaves)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX can adopt without a copy."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)

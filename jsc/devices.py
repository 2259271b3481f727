"""Data parallelism: give each device its own rows, and a loop that stops on its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import PyTree


def _mesh(tree: PyTree) -> Any:
    """The mesh of the first array that lives on several devices, if there is one."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.size > 1), None)


def spread(function: Callable[[Any, Any], Any], shared: PyTree, rows: PyTree) -> PyTree:
    """``function(shared, rows)``, with the rows split over all devices of the arguments' mesh."""
    mesh, n = _mesh((rows, shared)), len(jax.tree.leaves(rows)[0])
    if mesh is None or mesh.manual_axes or not n:
        return function(shared, rows)
    whole, split, padding = PartitionSpec(), PartitionSpec(mesh.axis_names), -n % mesh.size
    if mesh.explicit_axes:  # the rows' type says how they are split
        split, padding = PartitionSpec(jax.typeof(jax.tree.leaves(rows)[0]).sharding.spec[0]), 0
        shared = jax.sharding.reshard(shared, NamedSharding(mesh, whole))
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, split))
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
    )
    rows = jax.tree.map(lambda a: jnp.pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1)), rows)
    return jax.tree.map(lambda a: a[:n], mapped(shared, rows))


def automatic[Tree](tree: Tree) -> Tree:
    """Concrete arrays where they are, with the sharding of what follows left to the compiler."""

    def relabel(leaf: Any) -> Any:
        mesh = _mesh(leaf)
        if mesh is None or not mesh.explicit_axes:
            return leaf
        mesh = leaf.sharding.mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        return jax.device_put(leaf, NamedSharding(mesh, leaf.sharding.spec))

    return jax.tree.map(relabel, tree)


def gathered[Tree](tree: Tree) -> Tree:
    """Bring arrays that span several processes to this one."""

    def gather(leaf: Any) -> Any:
        local = getattr(leaf, "is_fully_addressable", True)
        return leaf if local else process_allgather(leaf, tiled=True)

    return jax.tree.map(gather, tree)

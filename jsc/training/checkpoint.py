"""Keep the state of a training run on disk, so that it can resume."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jsc import files
from jsc.files import PathLike

FORMAT = files.Format("jsc checkpoint", version=1)


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another run."""


def save(path: PathLike, tree: PyTree, run: dict[str, Any]) -> None:
    """Write a pytree of arrays atomically, with ``run``: a JSON-able description of the run."""
    leaves = jax.tree.leaves(tree)
    FORMAT.write(path, {str(i): _plain(leaf) for i, leaf in enumerate(leaves)}, {"run": run})


def restore(path: PathLike, template: PyTree, run: dict[str, Any]) -> PyTree | None:
    """The tree that `save` wrote, or None if there is no file.

    Args:
        path: The checkpoint.
        template: A tree of the same structure, shapes and types.
        run: Must equal the description that was saved.

    Raises:
        CheckpointError: The file is damaged, or ``run`` or ``template`` does not match it.
    """
    if not Path(path).exists():
        return None
    remedy = "Delete it to start afresh"
    try:
        arrays, details = FORMAT.read(path)
    except ValueError as error:
        raise CheckpointError(f"{error} {remedy}, or choose another checkpoint path.") from error

    saved, run = details["run"], json.loads(files.to_json(run))
    changes = [
        f"{name} was {saved.get(name)!r} and is now {run.get(name)!r}"
        for name in saved | run
        if saved.get(name) != run.get(name)
    ]
    leaves, structure = jax.tree.flatten(template)
    wanted = {str(i): np.asarray(_plain(leaf)) for i, leaf in enumerate(leaves)}
    if not changes and _layout(arrays) != _layout(wanted):
        changes = ["its arrays have other shapes or types, as with another optimiser"]
    if changes:
        raise CheckpointError(
            f"The checkpoint {path} belongs to another run: {'; '.join(changes)}. "
            f"{remedy}, or repeat that run's settings to resume it."
        )
    restored = [_like(leaf, arrays[str(i)]) for i, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, restored)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _layout(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _like(leaf: Any, array: np.ndarray) -> Any:
    if _is_key(leaf):
        return jax.random.wrap_key_data(files.to_device(array), impl=jax.random.key_impl(leaf))
    if isinstance(leaf, jax.Array):
        return files.to_device(array)
    return array if isinstance(leaf, np.ndarray | np.generic) else array.item()

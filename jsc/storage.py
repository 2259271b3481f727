"""Model files."""

from typing import Any

import numpy as np

from jsc import files, inputs
from jsc.files import PathLike
from jsc.model import Model, pose_model

FORMAT = files.Format("jsc model", version=1)
_ARRAYS = ("dictionary", "weights", "bias", "lam", "l2")


def save(model: Model, path: PathLike, metadata: dict[str, Any] | None = None) -> None:
    """Write a model as safetensors, atomically and with no change of type.

    Args:
        model: A valid model. An invalid one is refused, and ``path`` is left as it was.
        path: Missing folders are created, and an existing file is replaced.
        metadata: Anything that JSON can hold, for `load_metadata`.
    """
    _check(model)
    if not isinstance(metadata, dict | None):
        raise TypeError(f"metadata must be a dict; got {type(metadata).__name__}.")
    arrays = {name: getattr(model, name) for name in _ARRAYS}
    FORMAT.write(path, arrays, {"positive": bool(model.positive), "metadata": metadata or {}})


def load(path: PathLike) -> Model:
    """Read a model that `save` wrote. Nothing in the file is executed.

    Without ``jax_enable_x64``, float64 arrays come back as NumPy arrays, with every bit kept.

    Raises:
        ValueError: The file is truncated, damaged, of another kind or of a newer format.
    """
    return _read(path)[0]


def load_metadata(path: PathLike) -> dict[str, Any]:
    """The ``metadata`` given to `save`; empty if there was none."""
    return _read(path)[1]


def _read(path: PathLike) -> tuple[Model, dict[str, Any]]:
    arrays, details = FORMAT.read(path)
    try:
        fields = {name: _restore(arrays[name]) for name in _ARRAYS}
        model = Model(**fields, positive=details["positive"])
        _check(model)
        return model, details["metadata"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid model: {error!r}") from error


def _restore(array: np.ndarray) -> Any:
    was_number = array.ndim == 0 and array.dtype in (np.float64, np.int64)
    return array.item() if was_number else files.to_device(array)


def _check(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"save takes a jsc.Model and then a path; got {type(model).__name__}.")
    dictionary = inputs.numbers(model.dictionary, "The dictionary")
    pose_model(model, np.zeros(dictionary.shape[:1], np.float32))[0].check()

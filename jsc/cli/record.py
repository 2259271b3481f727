"""A model with what its file records about the data that it takes."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int, Shaped

import jsc
from jsc.cli.preprocessing import KINDS, Preprocessing, Samples


@dataclasses.dataclass(frozen=True)
class Record:
    """Everything that certifying must share with training.

    Attributes:
        model: The classifier of signals.
        preprocessing: How samples become signals.
        classes: The label that each score stands for.
        shape: The shape of one sample.
        trained_on: The fingerprint of the data, if it was not split.
    """

    model: jsc.Model
    preprocessing: Preprocessing
    classes: list[Any]
    shape: tuple[int, ...]
    trained_on: str | None

    def save(self, path: Path, training: dict[str, Any]) -> None:
        """Write the model file. ``training`` is kept for people to read."""
        metadata = {
            "preprocessing": self.preprocessing.kind,
            "scale": self.preprocessing.scale,
            "classes": self.classes,
            "shape": self.shape,
            "trained_on": self.trained_on,
            "training": training,
        }
        jsc.save(self.model, path, metadata)

    @classmethod
    def load(cls, path: Path, preprocess: str | None) -> Self:
        """Read a model file. ``preprocess`` fills in for a missing record and never overrides."""
        model, metadata = jsc.load(path), jsc.load_metadata(path)
        d, count = len(model.dictionary), len(model.bias)
        kind = metadata.get("preprocessing", preprocess)
        if kind is None:
            raise ValueError(
                f"{path} does not record its preprocessing. Pass --preprocess normalize if it was "
                "trained on signals from jsc.normalize, or --preprocess none if on the data as is."
            )
        if preprocess not in (None, kind):
            raise ValueError(f"{path} was trained with --preprocess {kind}, not {preprocess}.")
        scale = metadata.get("scale") if kind == "scale" else 1.0
        classes, shape = metadata.get("classes", list(range(count))), metadata.get("shape", [d])
        valid = {
            "preprocessing": kind in KINDS,
            "scale": isinstance(scale, int | float) and 0 < scale < math.inf,
            "classes": _list_of(classes, str | int) and len(set(classes)) == len(classes) == count,
            "shape": _list_of(shape, int) and math.prod(shape) == d,
        }
        if wrong := [name for name, fine in valid.items() if not fine]:
            raise ValueError(
                f"The metadata of {path} has {wrong[0]} = {metadata.get(wrong[0])!r}, which does "
                f"not describe a model with {d} inputs and {count} classes as jsc train would."
            )
        preprocessing = Preprocessing(kind, float(scale or 1))
        return cls(model, preprocessing, classes, tuple(shape), metadata.get("trained_on"))

    def check_shape(self, samples: Samples) -> None:
        """Refuse samples of another shape. Flattening and axes of length 1 change nothing."""
        ours, theirs = ([n for n in shape if n > 1] for shape in (self.shape, samples.shape[1:]))
        flat = min(len(ours), len(theirs)) <= 1 and math.prod(ours) == math.prod(theirs)
        if ours != theirs and not flat:
            raise ValueError(
                f"The model takes samples of shape {self.shape}, but the data's have shape "
                f"{samples.shape[1:]}."
            )

    def indices(self, labels: Shaped[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Each label's place among the classes, or their number, which no prediction equals."""
        places = {label: place for place, label in enumerate(self.classes)}
        y = np.array([places.get(label, len(places)) for label in labels.tolist()], np.int32)
        if (y == len(places)).all():
            raise ValueError(
                f"None of the data's labels, such as {np.unique(labels)[:5].tolist()}, is among "
                f"the model's classes, such as {self.classes[:5]}."
            )
        return y


def _list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)

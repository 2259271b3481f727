"""From a user's samples to signals, and from radii back to the samples' units."""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Shaped

import jsc
from jsc import inputs

KINDS = ("normalize", "scale", "none")
Samples = Shaped[np.ndarray, "n ..."]
Lengths = Float[np.ndarray, " n"]
_FLOAT64_SLACK = 2.0**-40


class Signals(NamedTuple):
    """Preprocessed samples.

    Attributes:
        x: What the model sees.
        scale: What each sample was divided by.
        error: A bound on how far rounding to float32 moved each sample, in its own units.
    """

    x: Float[np.ndarray, "n d"]
    scale: Lengths
    error: Lengths


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """`jsc.normalize` if ``kind`` is ``"normalize"``; otherwise division by one ``scale``."""

    kind: str
    scale: float = 1.0

    @classmethod
    def choose(cls, samples: Samples, kind: str | None) -> Self:
        """By default, normalise images and give a table's rows a root-mean-square norm of 1."""
        kind = kind or ("normalize" if sum(side > 1 for side in samples.shape[1:]) > 1 else "scale")
        if kind != "scale":
            return cls(kind)
        flat = samples.reshape(len(samples), -1)
        energy = np.einsum("nd,nd->", flat, flat, dtype=np.float64, casting="unsafe")
        return cls(kind, math.sqrt(energy / len(flat)) or 1.0)

    def __str__(self) -> str:
        """What is done to samples, for the summary."""
        if self.kind == "normalize":
            return "each sample centred and scaled to unit norm"
        return f"all values divided by {self.scale:.6g}" if self.kind == "scale" else "none"

    def apply(self, samples: Samples) -> Signals:
        """Flat float32 signals."""
        flat = samples.reshape(len(samples), -1)
        x, error = np.empty(flat.shape, np.float32), np.empty(len(flat))
        for start in range(0, len(flat), 1024):
            block = slice(start, start + 1024)
            wide = flat[block].astype(np.float64) / self.scale
            with np.errstate(over="ignore"):
                x[block] = wide
            error[block] = _norms(x[block] - wide) + _FLOAT64_SLACK * _norms(wide)
        inputs.check_rows(x, "The data")
        if self.kind != "normalize":
            return Signals(x, np.full(len(x), self.scale), error * self.scale)
        signals, scale = jsc.normalize(x)
        return Signals(np.asarray(signals), np.asarray(scale), error)

    def raw_radius(self, radius: Lengths, signals: Signals) -> Lengths:
        """The radii that certificates for ``signals`` prove in the samples' units. Never more."""
        if self.kind == "normalize":
            raw = np.asarray(jsc.raw_radius(radius, signals.scale), np.float64)
        else:
            raw = np.asarray(radius, np.float64) * signals.scale
        return np.maximum(raw * (1 - _FLOAT64_SLACK) - signals.error, 0)

    def signal_radius(self, radius: float, signals: Signals) -> Lengths:
        """The radius that each signal needs in order to certify ``radius`` in samples' units."""
        size = signals.scale if self.kind == "normalize" else _norms(signals.x) * signals.scale
        if radius >= size.max() > 0:
            raise ValueError(
                f"--radius {radius:g} is in the data's units, where it could erase every sample: "
                f"their typical norm is {np.median(size):.3g}. Try a tenth of that."
            )
        if self.kind != "normalize":
            return radius / signals.scale
        return np.minimum(jsc.signal_radius(radius, signals.scale), 2**0.5)


def _norms(x: Float[np.ndarray, "n d"]) -> Lengths:
    return np.linalg.norm(x, axis=1)

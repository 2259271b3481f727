"""What every reader returns, and the checks that they share."""

import contextlib
import gzip
import math
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from jsc import inputs

MAX_BYTES = 8 * 2**30
"""The most memory that one array may take, at four bytes or more per value."""


class Part(NamedTuple):
    """Samples and their labels."""

    x: Shaped[np.ndarray, "n ..."]
    y: Shaped[np.ndarray, " n"]


Parts = dict[str, Part]
"""A source's ``train`` and ``test`` parts, or ``all`` if it is not split."""


def check_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an array on its header alone, before any memory is set aside."""
    if math.prod(max(side, 1) for side in shape) * max(dtype.itemsize, 4) > MAX_BYTES:
        raise ValueError(
            f"it claims an array of shape {shape}, over the limit of {MAX_BYTES >> 30} GiB"
        )


@contextlib.contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Turn whatever bad bytes raise into one `ValueError` that names their source."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {source}: {str(error).rstrip('.')}.") from error
    except (
        EOFError,
        NotImplementedError,
        gzip.BadGzipFile,
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"Cannot read {source}: it is truncated or damaged ({error}).") from error


def pixels(images: np.ndarray) -> np.ndarray:
    """Images of bytes as float32 in ``[0, 1]``. Other types are left alone."""
    return np.divide(images, 255, dtype=np.float32) if images.dtype == np.uint8 else images


def checked(x: np.ndarray, y: np.ndarray, suffix: str) -> Part:
    """A part with one label per sample. ``suffix`` completes the names ``x`` and ``y``."""
    if x.dtype.kind not in "biuf":
        raise ValueError(f"x{suffix} must hold real numbers, not {x.dtype}")
    if x.ndim < 2 or x.size == 0:
        raise ValueError(
            f"x{suffix} must be (samples, features) or (samples, height, width, ...) and not "
            f"empty; got shape {x.shape}"
        )
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.shape != x.shape[:1]:
        remedy = f". For one-hot labels, save y{suffix}.argmax(1)" if y.ndim == 2 else ""
        raise ValueError(
            f"x{suffix} of shape {x.shape} needs one label per sample, but y{suffix} has shape "
            f"{y.shape}{remedy}"
        )
    if x.dtype.kind == "f" and (bad := ~np.isfinite(x).reshape(len(x), -1).all(1)).any():
        raise ValueError(f"x{suffix} holds NaN or infinity in {inputs.name_rows(bad)}")
    return Part(x.astype(x.dtype.newbyteorder("="), copy=False), _labels(y, f"y{suffix}"))


def _labels(y: np.ndarray, name: str) -> np.ndarray:
    if y.dtype.kind in "SU":
        return np.strings.decode(y, "utf-8") if y.dtype.kind == "S" else y
    if y.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold whole numbers or strings, not {y.dtype}")
    with np.errstate(invalid="ignore"):
        whole = y.astype(np.int64)
    if (bad := whole != y).any():
        raise ValueError(
            f"{name} must hold class labels (whole numbers or strings), but has {y[bad][0]} in "
            f"{inputs.name_rows(bad)}"
        )
    return y if y.dtype == bool else whole


def held_out(y: Shaped[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """The test rows of a source that is not split: a fifth of each class, always the same.

    A class of two to four samples gives one, and a single sample stays in the training part.
    """
    shuffled = np.random.RandomState(0).permutation(len(y))  # NumPy never changes this stream
    order = shuffled[np.argsort(y[shuffled], kind="stable")]
    _, counts = np.unique(y, return_counts=True)
    rank = np.arange(len(y)) - np.repeat(counts.cumsum() - counts, counts)
    mask = np.empty(len(y), bool)
    mask[order] = rank < np.repeat(np.maximum(counts // 5, counts > 1), counts)
    return mask

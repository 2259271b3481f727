"""The IDX format of MNIST and its relatives."""

import gzip
import math
from pathlib import Path

import numpy as np

from jsc.datasets.parts import Parts, check_size, checked, pixels, reading

_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_PREFIXES = {"train": ("train",), "test": ("t10k", "test")}


def read_array(path: Path) -> np.ndarray:
    """The array in one IDX file, which is gzipped if its name ends in ``.gz``."""
    with reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or any(magic[:2]) or magic[2] not in _TYPES:
            raise ValueError("it is not an IDX file")
        sides = file.read(4 * magic[3])
        if len(sides) < 4 * magic[3]:
            raise EOFError("the header is incomplete")
        shape, dtype = tuple(np.frombuffer(sides, ">u4").tolist()), np.dtype(_TYPES[magic[2]])
        check_size(shape, dtype)
        size = math.prod(shape) * dtype.itemsize
        content = bytearray()
        while len(content) <= size and (block := file.read(2**20)):
            content += block
        if len(content) != size:
            found = "more" if len(content) > size else f"{len(content):,}"
            raise EOFError(f"shape {shape} takes {size:,} bytes, and it holds {found}")
        return np.frombuffer(content, dtype).reshape(shape)


def find(folder: Path, part: str, kind: str) -> Path | None:
    """The file of ``images`` or ``labels`` for a part, such as ``t10k-images-idx3-ubyte.gz``."""
    copies = {
        path.name.removesuffix(".gz").replace(".idx", "-idx"): path
        for prefix in _PREFIXES[part]
        for ending in ("ubyte.gz", "ubyte")
        for path in folder.glob(f"*{prefix}-{kind}[-.]idx?-{ending}")
        if path.is_file() and not path.name.startswith(".")
    }
    if len(copies) > 1:
        raise ValueError(
            f"{folder} holds several sets of {part} {kind}: {', '.join(sorted(copies))}. "
            "Give each data set its own folder."
        )
    return next(iter(copies.values()), None)


def read_folder(folder: Path) -> Parts:
    """The parts that a folder of IDX files holds."""
    parts = {}
    for part in _PREFIXES:
        images, labels = find(folder, part, "images"), find(folder, part, "labels")
        if images and labels:
            x, y = read_array(images), read_array(labels)
            with reading(folder):
                parts[part] = checked(pixels(x), y, f"_{part}")
        elif images or labels:
            missing = "labels" if images else "images"
            raise FileNotFoundError(f"{images or labels} has no file of {missing} beside it.")
    if not parts:
        raise FileNotFoundError(
            f"{folder} holds no IDX files, such as train-images-idx3-ubyte.gz and "
            "train-labels-idx1-ubyte.gz."
        )
    return parts

"""The official binary archive of CIFAR-10."""

import gzip
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from jsc.datasets.parts import Parts, check_size, checked, pixels, reading

_BATCHES = {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]}
_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])


def read(path: Path) -> Parts:
    """Images as ``(n, 32, 32, 3)``. The archive is read in memory, never unpacked."""
    wanted, batches = [*_BATCHES["train"], *_BATCHES["test"]], {}
    with reading(path), gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            check_size((member.size,), np.dtype("u1"))
            name = PurePosixPath(member.name).name
            if name in wanted and member.isfile() and (file := tar.extractfile(member)):
                batches[name] = np.frombuffer(file.read(), _RECORD)
        while stream.read(2**20):  # gzip checks its CRC at the end
            pass
        if missing := [name for name in wanted if name not in batches]:
            raise ValueError(f"it lacks {missing[0]}, so it is not CIFAR-10's binary version")
        parts = {}
        for part, names in _BATCHES.items():
            records = np.concatenate([batches[name] for name in names])
            images = np.ascontiguousarray(records["image"].transpose(0, 2, 3, 1))
            parts[part] = checked(pixels(images), records["label"], f"_{part}")
        return parts

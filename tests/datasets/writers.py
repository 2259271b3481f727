"""Small data sets, written from the formats' descriptions."""

import gzip
import io
import struct
import tarfile

import numpy as np

IMAGES = np.random.default_rng(0).integers(0, 256, (7, 3, 4), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 9, 2], np.uint8)


def idx(array, code=8):
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def idx_files():
    """Five training and two test images, under MNIST's names."""
    return {
        f"{part}-{kind}-ubyte.gz": gzip.compress(idx(array[rows]), mtime=0)
        for part, rows in {"train": slice(5), "t10k": slice(5, None)}.items()
        for kind, array in {"images-idx3": IMAGES, "labels-idx1": LABELS}.items()
    }


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def assert_is_idx_set(data):
    assert data.x_train.dtype == data.x_test.dtype == np.float32
    np.testing.assert_allclose(data.x_train, IMAGES[:5] / 255, rtol=1e-7)
    np.testing.assert_allclose(data.x_test, IMAGES[5:] / 255, rtol=1e-7)
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([3, 1, 4, 1, 5], [9, 2])

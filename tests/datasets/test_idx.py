import gzip
import os
import struct

import numpy as np
import pytest
from hypothesis import given

from jsc import datasets
from jsc.datasets.idx import read_array
from tests.damage import damaged, many
from tests.datasets.writers import IMAGES, LABELS, assert_is_idx_set, idx, idx_files, write


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name.removesuffix(".gz"),
        lambda name: name.removesuffix(".gz").replace("-idx", ".idx"),
        lambda name: "emnist-digits-" + name.replace("t10k", "test"),
    ],
)
def test_folder(tmp_path, rename):
    for name, content in idx_files().items():
        path = tmp_path / rename(name)
        path.write_bytes(content if path.suffix == ".gz" else gzip.decompress(content))
    assert_is_idx_set(datasets.load(tmp_path))


def test_a_file_beside_its_unpacked_copy_is_one_file(tmp_path):
    write(tmp_path, idx_files() | {"train-images-idx3-ubyte": idx(IMAGES[:5])})
    assert_is_idx_set(datasets.load(tmp_path))


@pytest.mark.parametrize("code, dtype", {9: "i1", 11: "i2", 12: "i4", 13: "f4", 14: "f8"}.items())
def test_other_types_keep_their_values(tmp_path, code, dtype):
    x = np.arange(-7, 7).reshape(7, 2).astype(dtype)
    files = {"train-images-idx2-ubyte": idx(x, code), "train-labels-idx1-ubyte": idx(LABELS)}
    data = datasets.load(write(tmp_path, files))
    assert data.x_train.dtype == dtype
    assert sorted([*data.x_train.tolist(), *data.x_test.tolist()]) == x.tolist()


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (idx(IMAGES)[:9], "header is incomplete"),
        (idx(IMAGES)[:-1], "takes 84 bytes, and it holds 83"),
        (idx(IMAGES) + b"\0", "holds more"),
        (struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), "limit of 8 GiB"),
        (struct.pack(">4I", 0x803, 0, 2**32 - 1, 2**32 - 1), "limit of 8 GiB"),
        (idx(IMAGES), "one label per sample"),
    ],
)
def test_bad_images(tmp_path, content, message):
    write(tmp_path, idx_files() | {"train-images-idx3-ubyte.gz": gzip.compress(content)})
    with pytest.raises(ValueError, match=message):
        datasets.load(tmp_path)


def test_incomplete_and_ambiguous_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no IDX files"):
        datasets.load(tmp_path)
    write(tmp_path, {"train-images-idx3-ubyte": idx(IMAGES)})
    with pytest.raises(FileNotFoundError, match="no file of labels"):
        datasets.load(tmp_path)
    write(tmp_path, {"other-train-images-idx3-ubyte": idx(IMAGES)})
    with pytest.raises(ValueError, match="several sets of train images"):
        datasets.load(tmp_path)


@many
@given(content=damaged(idx(IMAGES)))
def test_damaged_plain_file_is_refused_or_read_as_written(tmp_path_factory, content):
    path = write(tmp_path_factory.getbasetemp(), {"idx": content}) / "idx"
    try:
        array = read_array(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:  # IDX has no checksum, so changed pixels make another valid file
        assert idx(array, content[2]) == content


@many
@given(content=damaged(gzip.compress(idx(IMAGES), mtime=0)))
def test_damaged_gzip_file_is_refused_or_unchanged(tmp_path_factory, content):
    path = write(tmp_path_factory.getbasetemp(), {"idx.gz": content}) / "idx.gz"
    try:
        array = read_array(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        np.testing.assert_array_equal(array, IMAGES)


@pytest.mark.skipif(not os.environ.get("JSC_DATA_DIR"), reason="JSC_DATA_DIR is not set")
def test_real_mnist():
    data = datasets.load(os.path.join(os.environ["JSC_DATA_DIR"], "mnist"))
    assert data.x_train.shape == (60_000, 28, 28)
    assert data.y_train[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.y_test[:5].tolist() == [7, 2, 1, 0, 4]
    assert data.x_train.mean() == pytest.approx(0.1307, abs=1e-4)
    assert data.x_test.shape == (10_000, 28, 28)

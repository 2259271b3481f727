import io
import pathlib
import zipfile

import numpy as np
import pytest
from hypothesis import given

from jsc import datasets
from tests.damage import damaged, many
from tests.datasets.writers import IMAGES, LABELS, write

KERAS = {"x_train": IMAGES[:5], "y_train": LABELS[:5], "x_test": IMAGES[5:], "y_test": LABELS[5:]}


def archive(save=np.savez, **arrays):
    save(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@pytest.fixture
def load(tmp_path):
    return lambda **arrays: datasets.load(write(tmp_path, {"a.npz": archive(**arrays)}) / "a.npz")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"save": np.savez_compressed},
        {"y_train": LABELS[:5, None], "y_test": LABELS[5:].astype(float)},
        {"x_train": np.asfortranarray(IMAGES[:5]), "x_test": IMAGES[5:].astype(">f8")},
        {"notes": np.array([{}])},
    ],
)
def test_keras_layout_keeps_its_values(load, changes):
    for name, array in load(**KERAS | changes)._asdict().items():
        np.testing.assert_array_equal(array, KERAS[name])
        assert array.dtype.isnative


@pytest.mark.parametrize("encode", [str, str.encode])
def test_unsplit_data_holds_out_a_fifth_of_each_class(load, encode):
    y = np.repeat(["ant", "bée", "cat", "dog"], [50, 20, 3, 1])
    data = load(X=np.arange(74)[:, None], y=[encode(label) for label in y])
    assert data.y_test.tolist() == ["ant"] * 10 + ["bée"] * 4 + ["cat"]
    assert sorted([*data.x_train[:, 0], *data.x_test[:, 0]]) == list(range(74))
    np.testing.assert_array_equal(y[data.x_train[:, 0]], data.y_train)
    # Models that were trained earlier rely on the split never changing.
    assert data.x_test[:, 0].tolist() == [7, 22, 26, 27, 28, 33, 34, 40, 42, 43, 50, 51, 54, 65, 71]


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"data": IMAGES, "target": LABELS}, r"x and y.*\['data', 'target'\]"),
        ({"x": IMAGES}, "x and y"),
        ({"x": IMAGES, "X": IMAGES, "y": LABELS}, "two arrays of one name"),
        (KERAS | {"x": IMAGES, "y": LABELS}, "either x and y"),
        ({"x_test": IMAGES, "y_test": LABELS}, "test data only"),
        ({"x": IMAGES, "y": LABELS[1:]}, r"\(7, 3, 4\).*\(6,\)"),
        ({"x": IMAGES, "y": np.eye(7)}, "one-hot"),
        ({"x": IMAGES, "y": LABELS / 2}, "class labels.*1.5 in rows 0, 1"),
        ({"x": IMAGES, "y": LABELS * np.nan}, "class labels.*nan"),
        ({"x": LABELS, "y": LABELS}, "samples, features"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "not empty"),
        ({"x": IMAGES.astype(str), "y": LABELS}, "real numbers"),
        ({"x": np.where(LABELS == 4, np.nan, 1)[:, None], "y": LABELS}, "NaN or infinity in row 2"),
        (KERAS | {"x_test": IMAGES[5:, :2]}, r"\(3, 4\).*\(2, 4\)"),
        (KERAS | {"y_test": ["9", "2"]}, "strings as labels in one part"),
    ],
)
def test_mistakes_are_named(load, arrays, message):
    with pytest.raises(ValueError, match=message):
        load(**arrays)


def test_nothing_is_unpickled(load, tmp_path):
    class Touch:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    with pytest.raises(ValueError, match=r"never unpickles.*y\.astype\(str\)"):
        load(x=IMAGES, y=np.array([Touch()] * 7))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("rows, message", [(10**12, "limit of 8 GiB"), (10**6, "truncated")])
def test_header_that_claims_too_much(tmp_path, rows, message):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as zipped:
        for name in ("x.npy", "y.npy"):
            with zipped.open(name, "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 784)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=message):
        datasets.load(tmp_path / "a.npz")


@many
@given(
    content=damaged(archive(x=IMAGES, y=LABELS))
    | damaged(archive(np.savez_compressed, x=IMAGES, y=LABELS))
)
def test_damaged_archive_is_refused_or_unchanged(tmp_path_factory, content):
    path = write(tmp_path_factory.getbasetemp(), {"a.npz": content}) / "a.npz"
    try:
        x, y = datasets.api.read(path)["all"]
    except ValueError as error:
        assert str(path) in str(error)
    else:
        np.testing.assert_array_equal(x, IMAGES)
        np.testing.assert_array_equal(y, LABELS)

import io
import socket
import sys

import numpy as np
import pytest

from jsc import datasets
from tests.datasets.writers import IMAGES, LABELS

tfds = pytest.importorskip("tensorflow_datasets")
Image = pytest.importorskip("PIL.Image")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: pytest.fail("used the network"))
    monkeypatch.setattr(socket.socket, "connect", lambda *a: pytest.fail("used the network"))


def define(name, splits, label=None):
    """Register a set with the real library. Each split is a list of (image, label)."""

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "picture": tfds.features.Image(shape=(None, None, 1)),
                "kind": label or tfds.features.ClassLabel(num_classes=10),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("picture", "kind"),
            )

        def _split_generators(self, manager):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            for i, (image, kind) in enumerate(rows):
                Image.fromarray(image).save(png := io.BytesIO(), "png")
                yield i, {"picture": io.BytesIO(png.getvalue()), "kind": int(kind)}

    return type(name, (Builder,), {"name": name, "__module__": __name__})


def prepare(folder, name, splits):
    define(name, splits)(data_dir=folder, file_format="array_record").download_and_prepare()


def rows(x, y):
    return sorted(zip(y.tolist(), np.rint(x * 255).tolist(), strict=True))


def test_prepared_set(tmp_path):
    examples = list(zip(IMAGES, LABELS, strict=True))
    withheld = [(IMAGES[0], -1)]
    splits = {"train": examples[:5], "validation": examples[5:], "test": withheld}
    prepare(tmp_path, "jsc_toy", splits)
    data = datasets.load("tfds:jsc_toy", tmp_path)
    assert data.x_train.dtype == np.float32
    assert rows(data.x_train, data.y_train) == rows(IMAGES[:5] / 255, LABELS[:5])
    assert rows(data.x_test, data.y_test) == rows(IMAGES[5:] / 255, LABELS[5:])


def test_images_of_several_shapes(tmp_path):
    prepare(tmp_path, "jsc_ragged", {"train": [(IMAGES[0], 0), (IMAGES[1, :2], 1)]})
    with pytest.raises(ValueError, match="differ in shape"):
        datasets.load("tfds:jsc_ragged", tmp_path)


def test_other_tasks_are_refused_before_they_are_prepared(tmp_path):
    define("jsc_regression", {}, label=np.float32)
    with pytest.raises(ValueError, match="not an image classification set"):
        datasets.load("tfds:jsc_regression", tmp_path)


def test_preparing_without_tensorflow_gives_the_install_command(tmp_path, monkeypatch):
    define("jsc_unprepared", {})
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[tfds\]'"):
        datasets.load("tfds:jsc_unprepared", tmp_path)


def test_unknown_name(tmp_path):
    with pytest.raises(ValueError, match="no set of that name"):
        datasets.load("tfds:jsc_nothing", tmp_path)

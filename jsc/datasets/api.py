"""Choose the reader for a name or a path."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from jsc.datasets import cifar, idx, named, npz, tfds
from jsc.datasets.parts import Parts, held_out
from jsc.files import PathLike


class Dataset(NamedTuple):
    """Samples and labels for training and for testing, as NumPy arrays."""

    x_train: Shaped[np.ndarray, "n ..."]
    y_train: Shaped[np.ndarray, " n"]
    x_test: Shaped[np.ndarray, "m ..."]
    y_test: Shaped[np.ndarray, " m"]


def load(source: PathLike, data_dir: PathLike | None = None) -> Dataset:
    """Load a labelled data set. Images stay unflattened.

    Args:
        source: ``"mnist"``, ``"fashion_mnist"``, ``"cifar10"``, ``"tfds:NAME"``, a folder of IDX
            files or CIFAR-10's binary archive, whose bytes become float32 in ``[0, 1]``. Or an
            ``.npz`` file, whose values are kept: ``x_train``, ``y_train``, ``x_test`` and
            ``y_test``, or ``x`` and ``y``, of which a fixed fifth of each class is held out.
        data_dir: The folder that holds ``mnist/`` and so on, and receives downloads. By default
            ``JSC_DATA_DIR``, or else the user's cache folder.

    Raises:
        DownloadError: A named set is not on disk and could not be downloaded intact.
        ValueError: A file is damaged, too large or not labelled data.
    """
    parts = read(source, data_dir)
    if "all" in parts:
        x, y = parts["all"]
        test = held_out(y)
        return Dataset(x[~test], y[~test], x[test], y[test])
    if "train" not in parts:
        raise ValueError(f"{source} holds test data only.")
    return Dataset(*parts["train"], *parts["test"])


def read(source: PathLike, data_dir: PathLike | None = None) -> Parts:
    """As `load`, but the parts as the source has them. A lone training part is ``all``."""
    parts = _read(source, data_dir or os.environ.get("JSC_DATA_DIR"))
    if parts.keys() == {"train"}:
        return {"all": parts["train"]}
    if len(parts) == 2:
        train, test = parts["train"], parts["test"]
        if train.x.shape[1:] != test.x.shape[1:]:
            raise ValueError(
                f"{source} has training samples of shape {train.x.shape[1:]} but test samples of "
                f"shape {test.x.shape[1:]}."
            )
        if (train.y.dtype.kind == "U") != (test.y.dtype.kind == "U"):
            raise ValueError(f"{source} has strings as labels in one part, numbers in the other.")
    return parts


def _read(source: PathLike, data_dir: PathLike | None) -> Parts:
    folder = Path(data_dir).expanduser() if data_dir else None
    if isinstance(source, str) and source in named.SOURCES:
        return named.read(source, folder)
    if isinstance(source, str) and source.startswith("tfds:"):
        return tfds.read(source.removeprefix("tfds:"), folder)
    path = Path(source).expanduser()
    if path.is_dir():
        return idx.read_folder(path)
    choices = f"Give {', '.join(named.SOURCES)}, tfds:NAME, an .npz file or a folder of IDX files."
    if not path.exists():
        raise FileNotFoundError(f"There is no data set or file {str(source)!r}. {choices}")
    if path.suffix.lower() == ".npz":
        return npz.read(path)
    if path.name.endswith(".tar.gz"):
        return cifar.read(path)
    raise ValueError(f"{source} is not a kind of file that jsc reads. {choices}")

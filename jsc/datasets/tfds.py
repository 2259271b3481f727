"""Image classification sets from TensorFlow Datasets."""

from pathlib import Path
from typing import Any

import numpy as np

from jsc.datasets.parts import Part, Parts, check_size, checked, pixels, reading
from jsc.extras import require


def read(name: str, data_dir: Path | None) -> Parts:
    """Prepare the set if need be, and decode it. ``validation`` stands in for a missing test part.

    Serving prepared data needs no TensorFlow; preparing most sets does.
    """
    tfds = require("tensorflow_datasets", "tfds")
    require("PIL", "tfds")
    with reading(f"tfds:{name}"):
        try:
            builder = tfds.builder(name, data_dir=data_dir)
        except tfds.core.registered.DatasetNotFoundError as error:
            raise ValueError("TensorFlow Datasets has no set of that name") from error
        keys = _keys(tfds, builder.info)
        if not builder.is_prepared():
            require("tensorflow", "tfds")
            builder.download_and_prepare(file_format="array_record")
        if builder.info.file_format not in tfds.core.FileFormat.with_random_access():
            require("tensorflow", "tfds")  # prepared earlier by tfds.load, as TFRecord
            splits = tfds.as_numpy(builder.as_dataset())
        else:
            splits = builder.as_data_source()
        parts = {}
        for part, choices in {"train": ["train"], "test": ["test", "validation"]}.items():
            for split in (splits[choice] for choice in choices if choice in splits):
                if part not in parts and (decoded := _decode(split, *keys, part)):
                    parts[part] = decoded
        if not parts:
            raise ValueError(f"it has no labelled train or test split among {list(splits)}")
    return parts


def _keys(tfds: Any, info: Any) -> tuple[str, str]:
    keys, features = tuple(info.supervised_keys or ("image", "label")), dict(info.features.items())
    kinds = [features.get(key) if isinstance(key, str) else None for key in keys]
    wanted = (tfds.features.Image, tfds.features.ClassLabel)
    if len(kinds) != 2 or not all(map(isinstance, kinds, wanted)):
        raise ValueError(f"it is not an image classification set; it has {list(features)}")
    return keys[0], keys[1]


def _decode(split: Any, image_key: str, label_key: str, part: str) -> Part | None:
    """The labelled examples: TFDS marks a withheld label with −1."""
    images, labels = [], []
    for example in split:
        if example[label_key] < 0:
            continue
        images.append(image := example[image_key])
        labels.append(example[label_key])
        check_size((len(split), *image.shape), image.dtype)
        if image.shape != images[0].shape:
            raise ValueError(
                f"its images differ in shape, {images[0].shape} and {image.shape}. Resize them "
                "and save them as an .npz"
            )
    if not images:
        return None
    x = pixels(np.stack(images))
    return checked(x[..., 0] if x.shape[3:] == (1,) else x, np.array(labels), f"_{part}")

"""Choose the rows of a data set that a command works on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from jsc import files
from jsc.datasets.parts import Parts, held_out


class Selection(NamedTuple):
    """Samples, their labels and their row numbers in the source, with words that describe them."""

    x: Shaped[np.ndarray, "n ..."]
    y: Shaped[np.ndarray, " n"]
    rows: Int[np.ndarray, " n"]
    description: str

    def at_most(self, limit: int | None, seed: int) -> "Selection":
        """A random subset in the same order. The first rows would not do: files come sorted."""
        if limit is None or limit >= len(self.x):
            return self
        keep = np.sort(np.random.default_rng(seed).permutation(len(self.x))[:limit])
        description = f"{limit:,} drawn at random from {self.description}"
        return Selection(self.x[keep], self.y[keep], self.rows[keep], description)


def fingerprint(parts: Parts) -> str | None:
    """Identifies data that is not split, so that its training rows can be told apart later."""
    if "all" not in parts:
        return None
    x, y = parts["all"]
    classes = np.unique(y, return_inverse=True)[1].astype(np.int64)
    return files.fingerprint({"x": x.reshape(len(x), -1).astype(np.float32), "y": classes})


def unseen_split(parts: Parts, trained_on: str | None) -> str:
    """The test part, or all of a source that is not split and that training never saw."""
    return "all" if "all" in parts and fingerprint(parts) != trained_on else "test"


def select(parts: Parts, split: str) -> Selection:
    """The ``train`` or ``test`` rows, or ``all``, with training rows numbered first."""
    kind = {"train": "training samples", "test": "test samples", "all": "samples"}[split]
    if split in parts:
        x, y = parts[split]
        index = np.arange(len(x))
    elif split == "all":
        x, y = (np.concatenate(arrays) for arrays in zip(*parts.values(), strict=True))
        index = np.arange(len(x))
    elif "all" in parts:
        x, y = parts["all"]
        index = np.flatnonzero(held_out(y) == (split == "test"))
        if not len(index):
            raise ValueError("Every label occurs only once, so the labels are not classes.")
        x, y = x[index], y[index]
        kind += " (a fifth of each class is held out)"
    else:
        raise ValueError("The data holds test samples only, and no training samples.")
    return Selection(x, y, index, f"{len(x):,} {kind}")

"""The problems that are timed. Learned parts are cached on disk; signals come from the data."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy import fft
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.linear_model import LogisticRegression

import jsc
from experiments.common import images
from jsc import datasets, synthetic

NAMES = ("supervised", "synthetic", "coherent", "patches", "CIFAR-10")


class Workload(NamedTuple):
    """A Lasso problem with unit atoms and signals of at most unit norm, in float32."""

    name: str
    dictionary: np.ndarray
    x: np.ndarray
    lam: float

    def first(self, n: int) -> "Workload":
        """With at most ``n`` signals."""
        return self._replace(x=self.x[:n])


@dataclasses.dataclass
class Workloads:
    """Builds each workload when it is first needed. ``quick`` makes them small and rough."""

    cache: Path
    names: Sequence[str] = NAMES
    quick: bool = False
    model: Path | None = None
    cifar: str = "cifar10"
    data_dir: Path | None = None
    seed: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)
    _built: dict[str, Workload | None] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[Workload]:
        for name in self.names:
            if name not in self._built:
                self._built[name] = self._build(name)
            if workload := self._built[name]:
                yield workload

    def size(self, full: int) -> int:
        """A number of signals: ``full``, or at most 256 in a quick run."""
        return min(full, 256) if self.quick else full

    @functools.cached_property
    def mnist(self) -> datasets.Dataset:
        """MNIST as signals."""
        data = self._images("mnist")
        return data._replace(x_train=_signals(data.x_train), x_test=_signals(data.x_test))

    @functools.cached_property
    def patches(self) -> tuple[np.ndarray, np.ndarray]:
        """Grey 8 × 8 patches of scikit-learn's two photographs, to train on and to encode."""
        x = self._patches([photo.mean(-1) for photo in load_sample_images().images], 8, 25_000)
        return x[10_000:], x[:10_000]

    @functools.cached_property
    def supervised(self) -> jsc.Model:
        """The paper's MNIST model at λ = 0.2."""
        if self.model:
            return jsc.load(self.model)
        x, y, epochs = self.mnist.x_train, self.mnist.y_train, 1 if self.quick else None
        return self._cached(
            "supervised", x, lambda: jsc.fit(x, y, atoms=256, lam=0.2, key=self.key, epochs=epochs)
        )

    @functools.cached_property
    def unsupervised(self) -> jsc.Model:
        """A logistic classifier on a dictionary learned from MNIST without labels at λ = 0.1."""
        x, y = self.mnist.x_train, self.mnist.y_train

        def train() -> jsc.Model:
            dictionary, n = self._learn("unsupervised", x, 256, 0.1), self.size(20_000)
            codes = np.asarray(jsc.encode(dictionary, x[:n], 0.1))
            logistic = LogisticRegression(alpha=0.1, max_iter=500).fit(codes, y[:n])
            return jsc.Model(dictionary, logistic.coef_.T, logistic.intercept_, 0.1)

        return self._cached("logistic", x, train)

    @property
    def key(self) -> jax.Array:
        """The key behind every random choice."""
        return jax.random.key(self.seed)

    def others(self) -> Iterator[Workload]:
        """Dictionaries and values of λ outside the five workloads."""
        rng, n = np.random.default_rng(self.seed), self.size(2000)
        for workload in self:
            if workload.name in ("supervised", "coherent", "patches"):
                for lam in workload.lam / 4, workload.lam * 2:
                    yield workload.first(n)._replace(lam=lam)
        x = _signals(rng.normal(size=(n, 128)))
        yield Workload("Gaussian", unit_atoms(rng.normal(size=(128, 512))), x, 0.1)
        yield Workload("uniform, positive", unit_atoms(rng.random((128, 200))), x, 0.02)
        cosines = fft.dct(np.eye(16), axis=1)[:8]
        yield Workload("cosines", unit_atoms(np.kron(cosines, cosines)), self.patches[1][:n], 0.05)
        colour = self._patches(load_sample_images().images, 16, 6000)
        for name, train, x, atoms, lam in (
            ("large MNIST", self.mnist.x_train[:10_000], self.mnist.x_test, 2048, 0.1),
            ("colour patches", colour[2000:], colour, 1024, 0.05),
        ):
            yield Workload(name, np.asarray(self._learn(name, train, atoms, lam)), x[:n], lam)
        x, images = self.mnist.x_test[:n], self.mnist.x_train[:600]
        yield Workload("images as atoms", unit_atoms(np.asarray(images).T), x, 0.07)
        yield Workload("tall Gaussian", unit_atoms(rng.normal(size=(784, 300))), x, 0.03)
        bases = np.hstack([np.eye(192), fft.dct(np.eye(192), axis=1)])
        yield Workload("spikes and cosines", unit_atoms(bases), _signals(x[:, 296:488]), 0.06)

    def _patches(self, photos: list[np.ndarray], side: int, each: int) -> np.ndarray:
        found = [
            extract_patches_2d(photo, (side, side), max_patches=each, random_state=self.seed)
            for photo in photos
        ]
        return _signals(np.random.default_rng(self.seed).permutation(np.concatenate(found)))

    def _build(self, name: str) -> Workload | None:
        x: np.ndarray | jax.Array
        if name == "supervised":
            model = self.supervised
            dictionary, x, lam = model.dictionary, self.mnist.x_test, float(model.lam)
        elif name == "synthetic":
            dictionary, lam = synthetic.incoherent_frame(self.key, 100, 120), 0.2
            x = synthetic.sparse_signals(jax.random.fold_in(self.key, 1), dictionary, 10_000)[0]
        else:
            try:
                (train, x), atoms, lam = self._learning_problem(name)
            except datasets.DownloadError as error:
                self._note(f"{name} is left out, because it could not be downloaded: {error}")
                return None
            dictionary = self._learn(name, train, atoms, lam)
        return Workload(name, np.asarray(dictionary), np.asarray(x[: self.size(10_000)]), lam)

    def _learning_problem(self, name: str) -> tuple[tuple[np.ndarray, np.ndarray], int, float]:
        if name == "coherent":
            return (self.mnist.x_train, self.mnist.x_test), 256, 0.04
        if name == "patches":
            return self.patches, 256, 0.15
        data = self._images(self.cifar)
        return (_signals(data.x_train[:10_000]), _signals(data.x_test[:2000])), 1024, 0.05

    def _learn(self, name: str, x: np.ndarray, atoms: int, lam: float) -> jax.Array:
        x, epochs = (x[:2048], 1) if self.quick else (x, 2)
        path = self._path(name, x, ".npy")
        if not path.exists():
            print(f"Learning {path}")
            np.save(
                path, jsc.learn_dictionary(x, atoms=atoms, lam=lam, key=self.key, epochs=epochs)
            )
        return jax.numpy.asarray(np.load(path))

    def _cached(self, name: str, x: np.ndarray, train: Callable[[], jsc.Model]) -> jsc.Model:
        path = self._path(name, x, ".safetensors")
        if not path.exists():
            print(f"Training {path}")
            jsc.save(train(), path)
        return jsc.load(path)

    def _path(self, name: str, x: np.ndarray, suffix: str) -> Path:
        """A file name that changes with the data and the options, but not with rounding."""
        self.cache.mkdir(parents=True, exist_ok=True)
        identity = x.shape, x[:16].argmax(1).tolist(), self.quick, self.seed
        return self.cache / f"{name}-{zlib.crc32(repr(identity).encode()):08x}{suffix}"

    def _images(self, source: str) -> datasets.Dataset:
        data, note = images(source, self.data_dir)
        self._note(note)
        return data

    def _note(self, note: str) -> None:
        print(note)
        self.notes.append(note)


def _signals(images: np.ndarray) -> np.ndarray:
    return np.asarray(jsc.normalize(images)[0])


def unit_atoms(dictionary: np.ndarray) -> np.ndarray:
    """With columns of unit length, in float32."""
    return (dictionary / np.linalg.norm(dictionary, axis=0)).astype(np.float32)

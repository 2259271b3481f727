"""Dictionaries from signal processing: close neighbours, very many atoms, or long codes."""

from collections.abc import Iterator

import numpy as np
from scipy import interpolate, linalg

from benchmarks.workloads import Workload, Workloads, unit_atoms
from jsc.synthetic import sparse_signals


def structured(workloads: Workloads) -> Iterator[Workload]:
    """Each dictionary at two values of λ."""
    rng, n = np.random.default_rng(workloads.seed), workloads.size(520)
    for name, atoms, source, lams in _problems(rng, workloads.mnist.x_test):
        dictionary = unit_atoms(atoms)
        if isinstance(source, int):
            noise = 0.05 / len(dictionary) ** 0.5
            mixed, _ = sparse_signals(workloads.key, dictionary, n, nonzeros=source, noise=noise)
            source = np.asarray(mixed)
        x = np.ascontiguousarray(unit_atoms(source[:n].T).T)
        for lam in lams:
            yield Workload(name, dictionary, x, lam)


def _problems(
    rng: np.random.Generator, images: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray | int, tuple[float, float]]]:
    """A name, atoms, signals or how many atoms to mix into one, and values of λ."""
    lag, time = np.subtract.outer(*[np.arange(512)] * 2), np.arange(256)[:, None]
    yield "shifted pulses", np.exp(-((lag / 4) ** 2) / 2), 30, (0.02, 0.003)
    cosines = np.cos(np.pi * (time + 0.5) * np.arange(1024) / 1024)
    yield "oversampled cosines", cosines, 30, (0.03, 0.005)
    steps = (np.repeat([1.0, -1, 0], [size, size, 256 - 2 * size]) for size in (1, 2, 4, 8, 16))
    haar = np.hstack([linalg.circulant(step) for step in steps])
    yield "undecimated Haar", haar, images[:, 264:520], (0.05, 0.01)
    yield "compressed sensing", rng.normal(size=(256, 4096)), 20, (0.1, 0.02)
    yield "sparse binary", 1.0 * (rng.random((500, 1500)) < 0.02), 30, (0.05, 0.005)
    yield "wide Gaussian", rng.normal(size=(64, 8192)), 64, (0.2, 0.02)
    yield "images as atoms", images[-1024:].T, images, (0.01, 0.002)
    # No setting of the solver was chosen on the rest.
    phases = np.outer(rng.uniform(0, 1, 160), np.arange(1, 801))
    yield "line spectra", np.hstack([np.cos(phases), np.sin(phases)]), 15, (0.05, 0.01)
    series = np.convolve(rng.normal(size=1200), 0.8 ** np.arange(30), "valid")
    yield "lagged series", linalg.hankel(series[:400], series[399:1099]), 25, (0.05, 0.01)
    bases = (
        interpolate.BSpline.design_matrix(time[:, 0], gap * np.arange(-3, 256 // gap + 4), 3)
        for gap in (2, 4, 8, 16)
    )
    splines = np.hstack([basis.toarray() for basis in bases])
    yield "B-splines", splines, images[:, 264:520], (0.05, 0.01)

"""Figure 2 c and d: a model's own certificates beside randomised smoothing of that model."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

import jsc
from jsc import plots
from jsc.inputs import ArrayLike

SIGMAS = (0.001, 0.025, 0.05, 0.075, 0.1)
ALPHA = 1e-4
SIGNALS = 200
RADII = np.linspace(0, 0.3, 301)


def compare(
    model: jsc.Model, x: ArrayLike, y: ArrayLike, key: PRNGKeyArray, quick: bool
) -> tuple[Any, dict[str, Any]]:
    """The figure and the results for the first `SIGNALS` test signals, as in the paper.

    Times leave out compilation.
    """
    samples, selection = (100, 20) if quick else (1000, 100)
    x, y = jax.device_put(x[:SIGNALS]), y[:SIGNALS]
    smooth = functools.partial(jsc.smooth, samples=samples, selection=selection, alpha=ALPHA)
    runs: dict[str, Callable] = {
        "Equation 6": functools.partial(jsc.certify, model, x, method="paper"),
        "Dual certificate": functools.partial(jsc.certify, model, x),
    }
    for sigma, noise_key in zip(SIGMAS, jax.random.split(key, len(SIGMAS)), strict=True):
        runs[f"Smoothing, σ = {sigma}"] = functools.partial(smooth, model, x, sigma, key=noise_key)
    jax.block_until_ready([run() for run in list(runs.values())[:3]])  # one of each kind compiles

    curves, methods = {}, []
    for name, run in tqdm(runs.items(), desc="smoothing", unit="method"):
        start = time.perf_counter()
        cert = jax.block_until_ready(run())
        seconds = time.perf_counter() - start
        curves[name] = jsc.certified_accuracy(cert, y, RADII)
        methods.append(
            {
                "method": name,
                "accuracy": np.mean(np.asarray(cert.label) == np.asarray(y)),
                **{f"at {RADII[i]:g}": np.asarray(curves[name])[i] for i in (50, 100, 150)},
                "ms per certificate": 1000 * seconds / len(x),
            }
        )

    figure = plots.certified_accuracy(RADII, curves)
    ax = figure.axes[0]
    for line in ax.lines[2:]:
        line.set(linestyle="--", linewidth=1.2)
    ax.legend(fontsize="small")
    ax.set_ylabel("Certified accuracy")
    ax.set_title(
        f"λ = {float(model.lam):.3g}, {len(x)} images; smoothing: {samples:,} draws, α = {ALPHA}"
    )
    settings = {"images": len(x), "samples": samples, "selection": selection, "alpha": ALPHA}
    return figure, {**settings, "methods": methods, "radii": RADII, "curves": curves}

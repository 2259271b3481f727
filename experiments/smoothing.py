"""Figure 2 c and d: a model's own certificates beside randomised smoothing of that model."""

import functools
import time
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
RADII = np.linspace(0, 0.3, 301)


def compare(
    model: jsc.Model, x: ArrayLike, y: ArrayLike, key: PRNGKeyArray, quick: bool
) -> tuple[Any, dict[str, Any]]:
    """The figure and the results for the first test signals: 200, as in the paper, or 20.

    Times leave out compilation.
    """
    n, samples, selection = (20, 100, 20) if quick else (200, 1000, 100)
    x, y = jax.device_put(x[:n]), y[:n]
    runs = {}
    for name, method in (("Equation 6", "paper"), ("Dual certificate", "dual")):
        certify = jax.jit(jsc.certify, static_argnames="method").lower(model, x, method=method)
        runs[name] = functools.partial(certify.compile(), model, x)
    smooth = functools.partial(jsc.smooth, samples=samples, selection=selection, alpha=ALPHA)
    compiled = jax.jit(smooth).lower(model, x, SIGMAS[0], key=key).compile()
    for sigma, noise_key in zip(SIGMAS, jax.random.split(key, len(SIGMAS)), strict=True):
        runs[f"Smoothing, σ = {sigma}"] = functools.partial(
            compiled, model, x, sigma, key=noise_key
        )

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

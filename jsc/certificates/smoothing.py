"""Randomised smoothing (Cohen, Rosenfeld and Kolter, 2019): the paper's baseline."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jsc import inputs, rows
from jsc.encoder import api as encoder
from jsc.encoder.problem import Signals
from jsc.encoder.solvers import Solver
from jsc.inputs import ArrayLike
from jsc.model import (
    ABSTAIN,
    Classifier,
    Model,
    ScoreFunction,
    classifier_scores,
    pose_model,
    top_class,
)

MAX_DRAWS = 10**9
"""The most draws per signal: votes are counted in 32 bits."""

_EXACT_COUNTS = 2**16


class SmoothCertificate(NamedTuple):
    """What `smooth` found, per signal.

    Attributes:
        label: The smoothed classifier's label, or `ABSTAIN`.
        radius: The label holds within this ℓ2 distance; 0 with `ABSTAIN`.
        votes: How many of the ``samples`` draws gave the selected class.
    """

    label: Int[Array, "*batch"]
    radius: Float[Array, "*batch"]
    votes: Int[Array, "*batch"]


class _Plan(NamedTuple):
    selection: int
    samples: int
    alpha: float
    batch_size: int
    classes: int


def smooth(
    model: Model | ScoreFunction,
    x: ArrayLike,
    sigma: ArrayLike,
    *,
    key: PRNGKeyArray,
    samples: int = 1000,
    alpha: float = 1e-4,
    selection: int = 100,
    batch_size: int | None = None,
    solver: Solver | None = None,
) -> SmoothCertificate:
    """Certify the classifier that takes a majority vote under Gaussian noise.

    ``selection`` draws pick a class. ``samples`` fresh draws bound its probability from below
    (Clopper–Pearson), and the radius is ``σ·Φ⁻¹`` of that bound, rounded down. Where the bound
    is not above ½ the result is `ABSTAIN`. A draw whose scores are NaN votes for no class.

    Each signal's result is wrong with probability at most ``alpha``. It speaks of the smoothed
    classifier, not of ``model`` itself.

    Args:
        model: A `Model`, or a JAX function from ``(n, d)`` signals to ``(n, K)`` scores.
        x: Signals, ``(..., d)``.
        sigma: The noise's standard deviation in each coordinate, a positive scalar.
        key: The source of the noise.
        samples: Draws per signal for the bound, at most 10⁹. Memory does not grow with it.
        alpha: The failure probability. Static, like the counts.
        selection: Draws per signal to pick the class.
        batch_size: How many noisy signals to score at once; by default it suits the device.
        solver: The Lasso solver of a `Model`.

    Example:
        >>> import jax, jsc
        >>> cert = jsc.smooth(lambda x: x, [9.0, 0.0], 0.5, key=jax.random.key(0))
        >>> int(cert.label), round(float(cert.radius), 2)
        (0, 1.18)
    """
    _check_draws(selection, samples, alpha)
    if (sigma := inputs.numbers(sigma, "sigma")).shape:
        raise ValueError(f"sigma must be a scalar; got shape {sigma.shape}.")
    run: Callable[..., SmoothCertificate]
    if isinstance(model, Model):
        classifier, x = pose_model(model, x)
        classifier.check()
        inputs.check_rows(x)
        classes = classifier.classes
        run = functools.partial(_smooth_model, encoder.choose(solver), classifier)
    else:
        x, classes = inputs.pose_function(model, x)
        # Traced anew on each call, since a function may read state that has changed.
        run = jax.jit(functools.partial(_smooth, model), static_argnames="plan")
    sigma = inputs.cast(sigma, x.dtype)
    inputs.check_positive(sigma, "sigma")
    batch_size = rows.chunk_rows(x.shape[-1]) if batch_size is None else batch_size
    inputs.check_count(batch_size, "batch_size")
    plan = _Plan(int(selection), int(samples), float(alpha), int(batch_size), classes)
    return run(x, sigma, key, plan=plan)


def _check_draws(selection: int, samples: int, alpha: float) -> None:
    for name, count in (("selection", selection), ("samples", samples)):
        inputs.check_count(count, name)
        if count > MAX_DRAWS:
            raise ValueError(f"{name} must be at most {MAX_DRAWS:,}; got {count:,}.")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie strictly between 0 and 1; got {alpha}.")
    needed = math.floor(-math.log2(alpha)) + 1  # a unanimous vote gives alpha ** (1 / samples)
    if samples < needed:
        raise ValueError(
            f"With alpha={alpha}, even {samples} unanimous samples certify nothing. "
            f"Use at least {needed} samples, or a larger alpha."
        )


@functools.partial(jax.jit, static_argnames=("solver", "plan"))
def _smooth_model(
    solver: Solver, classifier: Classifier, x: Signals, sigma: Array, key: Array, plan: _Plan
) -> SmoothCertificate:
    return _smooth(lambda a: classifier_scores(solver, classifier, a)[0], x, sigma, key, plan)


def _smooth(
    function: ScoreFunction, x: Signals, sigma: Array, key: Array, plan: _Plan
) -> SmoothCertificate:
    batch = x.shape[:-1]
    x, sigma = lax.stop_gradient((rows.flatten(x, batch), sigma))
    tally = _tally(function, x, sigma, key, plan)
    label = tally[:, 0].argmax(-1).astype(jnp.int32)
    votes = tally[jnp.arange(len(x)), 1, label]
    counts, radii = _radius_table(plan.samples, plan.alpha, x.dtype)
    radius = sigma * jnp.asarray(radii)[jnp.searchsorted(counts, votes, side="right") - 1]
    good = (radius > 0) & jnp.isfinite(radius) & jnp.isfinite(x).all(-1)
    result = SmoothCertificate(jnp.where(good, label, ABSTAIN), jnp.where(good, radius, 0), votes)
    return rows.unflatten(result, batch)


def _tally(
    function: ScoreFunction, x: Float[Array, "n d"], sigma: Array, key: Array, plan: _Plan
) -> Int[Array, "n 2 K"]:
    """Votes per signal and class: of the selection draws, then of the estimation draws.

    All signals' draws form one stream, cut into equal batches, so one signal with many draws and
    many signals with few fill the device alike.
    """
    (n, d), draws = x.shape, plan.selection + plan.samples
    size = max(min(plan.batch_size, n * draws), 1)

    def step(state: tuple) -> tuple:
        first_row, first_draw, key, tally = state
        key, noise_key = jax.random.split(key)
        ahead, draw = jnp.divmod(first_draw + jnp.arange(size + 1, dtype=jnp.int32), draws)
        row, estimating = first_row + ahead, (draw >= plan.selection).astype(jnp.int32)
        noise = sigma * jax.random.normal(noise_key, (size, d), x.dtype)
        label = top_class(lax.stop_gradient(function(x.take(row[:-1], 0, mode="clip") + noise)))
        vote = (label != ABSTAIN).astype(jnp.int32)
        tally = tally.at[row[:-1], estimating[:-1], label].add(vote, mode="drop")
        return row[-1], draw[-1], key, tally

    start = (jnp.int32(0), jnp.int32(0), key, jnp.zeros((n, 2, plan.classes), jnp.int32))
    return lax.while_loop(lambda state: state[0] < n, step, start)[-1] if n else start[-1]


@functools.lru_cache(maxsize=8)
def _radius_table(
    samples: int, alpha: float, dtype: np.dtype
) -> tuple[Int[np.ndarray, " counts"], Float[np.ndarray, " counts"]]:
    """Ascending vote counts, and the radius at ``σ = 1`` that each one earns.

    The highest 65,536 counts, where the radius is steep, are all listed. Lower ones are thinned
    to as many again, which bounds the table's size; a count between two entries earns the lower.
    """
    from scipy import special  # slow to import, and only needed here

    steep = max(samples - _EXACT_COUNTS, 0)
    thinned = np.linspace(0, steep, min(steep, _EXACT_COUNTS), endpoint=False)
    counts = np.concatenate([thinned.astype(np.int64), np.arange(steep, samples + 1)])
    # The upper bound on the other classes' probability keeps its digits when it is tiny.
    others = special.betainccinv(samples - counts + 1, np.maximum(counts, 1), alpha)
    # The relative allowance covers converting sigma and the entry, and their product.
    radii = -special.ndtri(others) * (1 - 4 * float(np.finfo(dtype).eps)) - 1e-9
    return counts.astype(np.int32), np.where((counts > 0) & (radii > 0), radii, 0).astype(dtype)

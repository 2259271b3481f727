"""Projected gradient descent on the margin, within an ℓ2 ball."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jsc import inputs, rows
from jsc.attacks import target as shared
from jsc.attacks.target import Attack, Goal, Labels, ModelTarget, Points, Slope, Target, Walk
from jsc.certificates.screening import first_tilt
from jsc.encoder.problem import norm
from jsc.inputs import ArrayLike
from jsc.model import ABSTAIN, Model, ScoreFunction, top_class


def pgd(
    model: Model | ScoreFunction,
    x: ArrayLike,
    y: ArrayLike,
    radius: ArrayLike,
    *,
    key: PRNGKeyArray,
    steps: int = 10,
    restarts: int = 3,
    init: ArrayLike | None = None,
) -> Attack:
    """Look for a label other than ``y`` within ``radius`` of each signal.

    Each restart descends the margin over one rival, the nearest first. On a `Model` it starts
    from a tilted Lasso solution, which sees the inactive atoms that a gradient misses. A signal
    that is already misclassified succeeds with norm 0. The attack never consults a certificate.

    Args:
        model: A `Model`, or a differentiable function from ``(n, d)`` to ``(n, K)`` scores.
        x: Signals, ``(..., d)``.
        y: Their labels, ``(...,)``.
        radius: A scalar, or one per signal.
        key: Fixes the random starts.
        steps: Gradient steps per restart.
        restarts: The number of runs.
        init: Perturbations, ``(..., d)``, whose directions start one more run.
    """
    inputs.check_count(steps, "steps")
    inputs.check_count(restarts, "restarts")
    subject, x, classes = shared.pose_target(model, x)
    y, radius = inputs.labels(y, x.shape[:-1], classes), inputs.per_signal(radius, "radius", x)
    if init is not None:
        init = inputs.cast(inputs.numbers(init, "init"), x.dtype)
        if init.shape != x.shape:
            raise ValueError(f"init must have the shape of x, {x.shape}; got {init.shape}.")
    return shared.launch(_attack, (steps, restarts), subject, x, key, y, radius, init)


def _attack(
    steps: int,
    restarts: int,
    target: Target,
    x: Points,
    keys: PRNGKeyArray,
    y: Labels,
    radius: Float[Array, " n"],
    init: Points | None,
) -> tuple[Attack, Array]:
    scores, memory = target.evaluate(x)
    clean, classes = top_class(scores), scores.shape[-1]
    valid = (clean != ABSTAIN) & (y >= 0) & (y < classes) & (radius >= 0)
    y = jnp.where(valid, y, ABSTAIN)
    # Adding a perturbation to x rounds, and must not carry it out of the ball.
    eps = jnp.finfo(x.dtype).eps
    limit = jnp.maximum(radius * (1 - 16 * eps) - eps * norm(x), 0)
    nearness = scores - jnp.take_along_axis(scores, y[:, None], -1)
    if isinstance(target, ModelTarget):
        engine, classifier, _ = target.setup
        b = engine.problem.correlate(x)
        g, _ = classifier.against(y[:, None], jnp.arange(classes)[None])
        tilts = first_tilt(engine, memory, b - engine.problem.curvature(memory), g, -nearness)
        nearness *= tilts
    nearness = jnp.where(jax.nn.one_hot(y, classes, dtype=bool), -jnp.inf, nearness)
    _, rivals = lax.top_k(nearness, min(restarts, classes - 1))

    def run(i: Array, found: tuple[Points, Array]) -> tuple[Points, Array]:
        rival = rivals[:, i % rivals.shape[1]]
        if isinstance(target, ModelTarget):
            tilt = jnp.take_along_axis(tilts, rival[:, None], -1) * classifier.against(y, rival)[0]
            if restarts >= classes:  # a rival's later runs start elsewhere
                tilt *= jnp.exp((i >= classes - 1) * 0.7 * shared.noise(keys, i, tilt))
            v = target.tilted_move(b, memory, tilt)
        else:
            v = shared.noise(keys, i, x)
        if init is not None:
            v, rival = jnp.where(i == restarts, init, v), jnp.where(i == restarts, guided, rival)
        start = Walk(_to_sphere(v, limit), memory, *found, jnp.zeros_like(y))
        return shared.walk(target, Goal(x, y, rival, limit), start, _descend, steps, True)[2:4]

    if init is not None:
        there, _ = target.evaluate(x + _to_sphere(init, limit))
        guided = jnp.where(jax.nn.one_hot(y, classes, dtype=bool), -jnp.inf, there).argmax(-1)
        guided = guided.astype(rivals.dtype)
    found = jnp.zeros_like(x), jnp.where(valid & (clean != y), 0, jnp.inf).astype(x.dtype)
    v, size = lax.fori_loop(0, restarts + (init is not None), run, found)
    return shared.confirm(target, x, y, v, jnp.isfinite(size)), clean != ABSTAIN


def _to_sphere(v: Points, limit: Float[Array, " n"]) -> Points:
    return shared.rescaled(v, limit * (1 - 16 * jnp.finfo(v.dtype).eps))


def _descend(v: Points, slope: Slope, goal: Goal, progress: Array) -> Points:
    """A normalised step that shrinks over the run.

    Where the margin is flat, look further out for a slope. Such points never count as found.
    """
    length = goal.limit * (2 * (1 - progress) ** 3 + 0.02)
    moved = rows.select(norm(v) <= goal.limit, v, 0) - length[:, None] * slope.uphill
    moved = rows.select(norm(moved) < 0.999 * goal.limit, moved, _to_sphere(moved, goal.limit))
    return rows.select(slope.flat, 3 * v, moved)

"""Projected gradient descent on the margin, within an ℓ2 ball."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jsc import inputs, rows
from jsc.attacks import target as shared
from jsc.attacks.target import Attack, Goal, Labels, ModelTarget, Points, Slope, Target, Walk
from jsc.certificates.screening import first_tilt
from jsc.encoder.problem import inner, matmul, norm
from jsc.encoder.solvers import Batch
from jsc.inputs import ArrayLike
from jsc.model import ABSTAIN, Classifier, Model, ScoreFunction, top_class

# A run ends once a linear margin could fall by less than this share of what is left of it.
_STALLED = 0.25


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
        steps: The most gradient steps per restart. A run ends when it succeeds or stalls.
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
    return shared.launch(_attack, (steps, restarts), _chunk, subject, x, key, y, radius, init)


def _chunk(classifier: Classifier) -> int:
    return rows.chunk_rows(max(classifier.problem.dictionary.shape) // 2 + 1)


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
    margins = jnp.take_along_axis(scores, y[:, None], -1) - scores
    own, distances = jax.nn.one_hot(y, classes, dtype=bool), margins
    if isinstance(target, ModelTarget):
        problem = target.setup.engine.problem
        b = problem.correlate(x)
        c = b - problem.curvature(memory)
        distances = margins / _steepness(target, c, y, radius)
    _, rivals = lax.top_k(jnp.where(own, -jnp.inf, -distances), min(restarts, classes - 1))

    def tilted_start(target: ModelTarget, i: Array, _: Points, data: tuple, real: Array) -> Points:
        engine, classifier, _ = target.setup
        z, b, c, y, rival, margins, keys = data
        g, _ = classifier.against(y, rival)
        tilt = first_tilt(engine, z, c, g, margins[jnp.arange(len(y)), rival])[:, None] * g
        if restarts >= classes:  # a rival's later runs start elsewhere
            tilt *= jnp.exp((i >= classes - 1) * 0.7 * shared.noise(keys, i, tilt))
        return target.tilted_move(b, z, tilt)

    # A function may saturate, and then its slope says nothing about the distance left.
    descend = functools.partial(_descend, 2 if isinstance(target, ModelTarget) else 1e-3)

    def run(i: Array, found: tuple[Points, Array]) -> tuple[Points, Array]:
        rival = rivals[:, i % rivals.shape[1]]
        if isinstance(target, ModelTarget):
            standing, data = valid & jnp.isinf(found[1]), (memory, b, c, y, rival, margins, keys)
            begin = functools.partial(tilted_start, target, i)
            v = rows.update(begin, standing, found[0], data, 4 * rows.few_rows())
        else:
            v = shared.noise(keys, i, x)
        if init is not None:
            v, rival = jnp.where(i == restarts, init, v), jnp.where(i == restarts, guided, rival)
        start = Walk(_to_sphere(v, limit), memory, *found, jnp.zeros_like(y))
        return shared.walk(target, Goal(x, y, rival, limit), start, descend, steps, True)[2:4]

    if init is not None:
        there, _ = target.evaluate(x + _to_sphere(init, limit))
        guided = jnp.where(own, -jnp.inf, there).argmax(-1)
        guided = guided.astype(rivals.dtype)
    found = jnp.zeros_like(x), jnp.where(valid & (clean != y), 0, jnp.inf).astype(x.dtype)
    v, size = lax.fori_loop(0, restarts + (init is not None), run, found)
    return shared.confirm(target, x, y, v, jnp.isfinite(size)), clean != ABSTAIN


def _steepness(
    target: ModelTarget, c: Batch, y: Labels, radius: Float[Array, " n"]
) -> Float[Array, "n K"]:
    """Roughly how fast each margin can fall: the norm of its weights on the atoms within reach."""
    (problem, unit), classifier = target.system, target.setup.classifier
    slack = (problem.lam - problem.magnitude(c)) * unit
    share = (jnp.fmin(jnp.fmax(1 - slack / radius[:, None], 0.03), 1) * unit) ** 2
    weights = classifier.weights - classifier.weights.mean(-1, keepdims=True)
    own = weights.T[y]
    squares = matmul(share, weights**2) - 2 * matmul(share * own, weights)
    return jnp.sqrt(jnp.maximum(squares + inner(share, own**2)[:, None], 1e-30))


def _to_sphere(v: Points, limit: Float[Array, " n"]) -> Points:
    return shared.rescaled(v, limit * (1 - 16 * jnp.finfo(v.dtype).eps))


def _descend(
    aligned: float, v: Points, slope: Slope, goal: Goal, progress: Array
) -> tuple[Points, Array]:
    """A normalised step that shrinks over the run, and which rows have stalled.

    Where the margin is flat, look further out for a slope. Such points never count as found.
    A row stalls only if it has less than ``aligned`` times its radius to gain.
    """
    length = goal.limit * (2 * (1 - progress) ** 3 + 0.02)
    inside = norm(v) <= goal.limit
    moved = rows.select(inside, v, 0) - length[:, None] * slope.uphill
    moved = rows.select(norm(moved) < 0.999 * goal.limit, moved, _to_sphere(moved, goal.limit))
    to_gain = goal.limit + inner(v, slope.uphill)
    stalled = to_gain < jnp.minimum(_STALLED * slope.distance, aligned * goal.limit)
    return rows.select(slope.flat, 3 * v, moved), inside & stalled

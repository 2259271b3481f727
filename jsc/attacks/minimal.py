"""The search for the smallest label change."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jsc import inputs, rows
from jsc.attacks import target as shared
from jsc.attacks.target import Attack, Goal, ModelTarget, Points, Slope, Target, Walk
from jsc.certificates import api as certificates
from jsc.certificates.rounding import anchor
from jsc.certificates.screening import first_tilt
from jsc.encoder.problem import norm
from jsc.inputs import ArrayLike
from jsc.model import ABSTAIN, Model, ScoreFunction, top_class

# A rival that has had a run waits until no other looks within this factor of its distance.
_REVISIT = 1.05
# Rivals whose certified radius is within this factor of the least are ranked by it exactly.
_WINDOW = 1.4


def minimal_attack(
    model: Model | ScoreFunction,
    x: ArrayLike,
    *,
    key: PRNGKeyArray,
    steps: int = 30,
    restarts: int = 6,
) -> Attack:
    """The smallest perturbation found that changes each signal's predicted label.

    Its norm is an upper bound on the true radius, as a certificate is a lower bound. Each run
    takes one rival, the nearest first, and slides along the decision boundary towards the
    signal. On a `Model` it starts from a tilted Lasso solution. Every result is classified
    afresh before it counts.

    Args:
        model: A `Model`, or a differentiable function from ``(n, d)`` to ``(n, K)`` scores.
        x: Signals, ``(..., d)``.
        key: Fixes the random starts.
        steps: Gradient steps per run.
        restarts: The number of runs.
    """
    inputs.check_count(steps, "steps")
    inputs.check_count(restarts, "restarts")
    subject, x, _ = shared.pose_target(model, x)
    return shared.launch(_attack, (steps, restarts), certificates.search_rows, subject, x, key)


def _attack(
    steps: int, restarts: int, target: Target, x: Points, keys: PRNGKeyArray
) -> tuple[Attack, Array]:
    scores, memory = target.evaluate(x)
    label, every = top_class(scores), jnp.arange(len(x))
    # `order` ranks the rivals, and `floor` is a distance that each is known to exceed.
    if isinstance(target, ModelTarget):
        engine, classifier, _ = target.setup
        b = engine.problem.correlate(x)
        at = anchor(classifier, x, memory)
        bounds = certificates.bound_rivals(
            shared.SOLVER, certificates.EFFORT, target.setup, at, _WINDOW**2
        )
        floor = jnp.sqrt(2 * bounds.energy)
        order = jnp.where(floor.min(-1, keepdims=True) > 0, floor, scores.max(-1)[:, None] - scores)
        revisit = _REVISIT
    else:
        floor, order, revisit = jnp.zeros_like(scores), scores.max(-1)[:, None] - scores, 1e3
    own = jax.nn.one_hot(label, scores.shape[-1], dtype=bool)

    def run(i: Array, state: tuple[Points, Array, Array]) -> tuple[Points, Array, Array]:
        best, best_norm, tries = state
        waiting = jnp.where(floor < best_norm[:, None], order * revisit**tries, jnp.inf)
        rival = jnp.where(own, jnp.inf, jnp.nan_to_num(waiting)).argmin(-1).astype(label.dtype)
        again = tries[every, rival][:, None] > 0
        size = jnp.where(norm(x) > 0, norm(x), 1)
        v = shared.rescaled(shared.noise(keys, i, x), size * 1e-3)
        if isinstance(target, ModelTarget):
            known, (g, _) = rows.take(bounds, (every, rival)), classifier.against(label, rival)
            guess = first_tilt(engine, at.z, at.c, g, at.margin[every, rival])
            tilt = jnp.where(known.settled & (known.tilt > 0), known.tilt, guess)[:, None] * g
            spread = shared.noise(keys, restarts + i, tilt)
            tilt *= jnp.exp(again * (0.3 + 0.4 * spread[:, :1] + 0.3 * spread[:, ::-1]))
            move = target.tilted_move(b, memory, tilt)
            # An unbounded tilt can overshoot by far, so the length comes from the bound.
            length = jnp.where(floor[every, rival] > 0, floor[every, rival], norm(move))
            move = shared.rescaled(move, 1.2 * length)
            v = rows.select(norm(move) > 0, move, v)
        else:
            v *= jnp.where(again, 300, 1)
        goal = Goal(x, label, rival, jnp.full_like(best_norm, jnp.inf))
        start = Walk(v, memory, best, best_norm, jnp.zeros_like(label))
        end = shared.walk(target, goal, start, _slide, steps, False)
        return end.best, end.best_norm, tries.at[every, rival].add(1)

    start = jnp.zeros_like(x), jnp.full_like(x[:, 0], jnp.inf), jnp.zeros_like(scores)
    v, size, _ = lax.fori_loop(0, restarts, run, start)

    def retry(i: Array, result: Attack) -> Attack:
        stretched = v * (1 + jnp.array([0, 1e-3, 3e-2], v.dtype)[i])
        again = shared.confirm(target, x, label, stretched, jnp.isfinite(size))
        return rows.select(result.success, result, again)

    failed = Attack(x, jnp.zeros_like(label, bool), jnp.full_like(size, jnp.inf))
    return lax.fori_loop(0, 3, retry, failed), label != ABSTAIN


def _slide(v: Points, slope: Slope, goal: Goal, progress: Array) -> tuple[Points, bool]:
    """Step just past the linearised boundary, and shed some of ``v`` that runs along it.

    Where the margin is flat, move along the ray instead: inwards if the label has changed.
    """
    size, late = norm(v), 1 - progress
    shed = (0.6 * late**2 * (late > 0.1))[:, None] * (v - shared.along(v, slope.uphill))
    reach = jnp.maximum(size * (0.05 + late), 0.3 * late**8 * norm(goal.x))
    across = jnp.clip(slope.distance + 2 * shared.cushion(goal.x, v), -reach, reach)
    moved = v - shed - across[:, None] * slope.uphill
    outwards = jnp.where(size < 0.1 * norm(goal.x) * late**8, 4, 1 + 0.6 * late**2)
    ray = jnp.where(slope.changed, 1 - 0.3 * late**2, outwards)
    return rows.select(slope.flat, ray[:, None] * v, moved), False

"""What the attacks share: the model or function under attack, and the walk along its slopes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jsc import inputs, rows, threads
from jsc.certificates import api as certificates
from jsc.encoder import api as encoder
from jsc.encoder import iterate
from jsc.encoder.problem import inner, norm
from jsc.encoder.solvers import ActiveSetCG, Batch
from jsc.encoder.support import System, solve_on_support, system_of
from jsc.inputs import ArrayLike
from jsc.model import ABSTAIN, Classifier, Model, ScoreFunction, pose_model, top_class

Points = Float[Array, "n d"]
Labels = Int[Array, " n"]
SOLVER = ActiveSetCG()
_TILTED_SOLVER = ActiveSetCG(max_steps=50)


class Attack(NamedTuple):
    """What an attack returns, per signal.

    Attributes:
        x: The adversarial signal, or the input where the attack failed.
        success: Whether ``x`` has a valid label other than the one attacked.
        norm: The ℓ2 distance from the input, or infinity where the attack failed.
    """

    x: Float[Array, "*batch d"]
    success: Bool[Array, "*batch"]
    norm: Float[Array, "*batch"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelTarget:
    """A `Model`. Its memory is the last code, from which the next solve starts."""

    setup: certificates.Setup
    system: System

    def evaluate(self, x: Points, memory: Any = None) -> tuple[Array, Any]:
        """The scores, NaN where the solver fails, and the memory."""
        found = iterate.solve_signals(SOLVER, self.setup.engine, x, memory)
        scores = self.setup.classifier.scores(found.code)
        return jnp.where(found.converged[:, None], scores, jnp.nan), found.code

    def probe(self, x: Points, memory: Any, label: Labels, rival: Labels) -> tuple:
        """The scores, the gradient of ``label``'s margin over ``rival``, and the memory."""
        problem = self.system.problem
        scores, z = self.evaluate(x, memory)
        g, _ = self.setup.classifier.against(label, rival)
        support = jnp.abs(z) > 0
        return scores, problem.synthesize(solve_on_support(self.system, support, g, 0.02)), z

    def tilted_move(self, b: Batch, z: Batch, tilt: Batch) -> Points:
        """How the reconstruction moves when the Lasso is tilted by ``tiltᵀz``.

        Unlike a gradient, this sees atoms that are not yet active.
        """
        problem, unit = self.system.problem, self.system.unit
        # A tiny tilt must not ask for more than rounding allows: one such row holds up its block.
        tol = ((0.01 * jnp.abs(tilt) + SOLVER.tolerance(b.dtype) * jnp.abs(b)) * unit).max(-1)
        found = iterate.solve(_TILTED_SOLVER, self.setup.engine, b - tilt, tol, z)
        return problem.synthesize(found.code - z)


@dataclasses.dataclass(frozen=True)
class FunctionTarget:
    """Any differentiable function from ``(n, d)`` to ``(n, K)``. It has no memory."""

    function: ScoreFunction

    def evaluate(self, x: Points, memory: Any = None) -> tuple[Array, Any]:
        """The scores and the memory."""
        return self.function(x).astype(x.dtype), None

    def probe(self, x: Points, memory: Any, label: Labels, rival: Labels) -> tuple:
        """The scores, the gradient of ``label``'s margin over ``rival``, and the memory."""
        scores, pull = jax.vjp(lambda x: self.evaluate(x)[0], x)
        own, other = jax.nn.one_hot(jnp.stack([label, rival]), scores.shape[-1], dtype=x.dtype)
        return scores, pull(own - other)[0], None


Target = ModelTarget | FunctionTarget


class Goal(NamedTuple):
    """One run of an attack: move ``x`` from ``label`` towards ``rival``, within ``limit``."""

    x: Points
    label: Labels
    rival: Labels
    limit: Float[Array, " n"]


class Slope(NamedTuple):
    """The margin over the rival at a perturbation, to first order."""

    uphill: Points  # the unit gradient, or zero where the margin is flat
    distance: Float[Array, " n"]  # the margin over the gradient's norm
    flat: Bool[Array, " n"]
    changed: Bool[Array, " n"]


class Walk(NamedTuple):
    """The state of one run."""

    v: Points
    memory: Any
    best: Points  # the shortest perturbation so far that changes the label
    best_norm: Float[Array, " n"]
    steps: Int[Array, " n"]


def cushion(x: Points, v: Points) -> Float[Array, " n"]:
    """How far past the boundary a point must lie, so that no solver's error brings it back."""
    return 3 * SOLVER.tolerance(x.dtype) * (norm(x) + norm(v))


def walk(
    target: Target,
    goal: Goal,
    start: Walk,
    move: Callable[[Points, Slope, Goal, Array], tuple[Points, Array | bool]],
    steps: int,
    first_will_do: bool,
) -> Walk:
    """Follow ``move(v, slope, goal, progress)`` and keep the best point seen.

    ``move`` returns the next perturbation, and which rows have stalled.
    """

    def live(state: Walk) -> Array:
        enough = jnp.isfinite(state.best_norm) if first_will_do else state.best_norm == 0
        return (state.steps < steps) & (goal.label != ABSTAIN) & ~enough

    def step(state: Walk, goal: Goal, going: Array) -> Walk:
        scores, gradient, memory = target.probe(goal.x + state.v, state.memory, *goal[1:3])
        steepness, size = norm(gradient), norm(state.v)
        flat = ~((steepness > 0) & jnp.isfinite(steepness))
        own, other = jnp.take_along_axis(scores, jnp.stack(goal[1:3], -1), -1).T
        lead = scores.max(-1) - own
        changed = lead > jnp.where(flat, 0, steepness) * cushion(goal.x, state.v)
        better = going & changed & (size <= goal.limit) & (size < state.best_norm)
        best, best_norm = rows.select(better, (state.v, size), (state.best, state.best_norm))
        uphill, distance = rows.select(
            flat, (0, 0), (gradient / steepness[:, None], (own - other) / steepness)
        )
        progress = state.steps.astype(size.dtype) / steps
        v, stalled = move(state.v, Slope(uphill, distance, flat, changed), goal, progress)
        return Walk(v, memory, best, best_norm, jnp.where(stalled, steps, state.steps + going))

    def sweep(state: Walk) -> Walk:
        if first_will_do:
            # On a model, nearly all rows are done in a step or two.
            block = rows.few_rows() * (1 if isinstance(target, ModelTarget) else 2)
            return rows.update(step, live(state), state, goal, block)
        return step(state, goal, live(state))

    return lax.while_loop(lambda state: live(state).any(), sweep, start)


def confirm(target: Target, x: Points, label: Labels, v: Points, found: Array) -> Attack:
    """Classify ``x + v`` afresh, as `jsc.predict` does, and keep the rows that changed."""
    moved = x + v
    new = top_class(target.evaluate(moved)[0])
    success = found & (new != label) & (new != ABSTAIN) & (label != ABSTAIN)
    return Attack(
        rows.select(success, moved, x), success, jnp.where(success, norm(moved - x), jnp.inf)
    )


def noise(keys: PRNGKeyArray, salt: Array | int, like: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Normal draws from one key per row."""
    return jax.vmap(
        lambda key: jax.random.normal(jax.random.fold_in(key, salt), like.shape[1:], like.dtype)
    )(keys)


def rescaled(v: Points, length: Float[Array, " n"]) -> Points:
    """``v`` stretched to ``length``. A zero or invalid row becomes zero."""
    size = norm(v)
    return rows.select((size > 0) & jnp.isfinite(size), v * (length / size)[:, None], 0)


def along(v: Points, direction: Points) -> Points:
    """The part of ``v`` along a unit direction."""
    return inner(v, direction)[:, None] * direction


def pose_target(model: Model | ScoreFunction, x: ArrayLike) -> tuple[Any, Array, int]:
    """The checked classifier or function, the signals and the number of classes."""
    if isinstance(model, Model):
        classifier, x = pose_model(model, x)
        return classifier, x, classifier.classes
    x, classes = inputs.pose_function(model, x)
    return FunctionTarget(model), x, classes


def launch(
    attack: Callable,
    settings: tuple,
    chunk_for: Callable[[Classifier], int],
    subject: Any,
    x: Array,
    key: PRNGKeyArray,
    *more: Any,
) -> Attack:
    """Run ``attack(*settings, target, x, keys, *more)`` on rows, and raise for invalid input."""
    if isinstance(subject, FunctionTarget):
        fixed = attack, settings, rows.chunk_rows(x.shape[-1]), subject
        # Compiled afresh, because the function may close over values that have changed.
        return jax.jit(lambda *data: _over_rows(*fixed, *data))(x, key, more)[0]
    batch, chunk = x.shape[:-1], chunk_for(subject)
    if (count := threads.count((subject, x, key, more), math.prod(batch), chunk)) == 1:
        result, fine = _over_rows_of_model(attack, settings, chunk, subject, x, key, more)
    else:
        plan, data = (attack, settings, jax.random.key_impl(key)), (x, _keys(key, batch), *more)
        setup = subject, math.prod(batch)
        result, fine = threads.map_rows(_run, plan, _target, setup, data, batch, chunk, count)
    encoder.explain_failure(result, fine, subject, x, must_converge=True)
    return result


def _over_rows(
    attack: Callable,
    settings: tuple,
    chunk: int,
    subject: Any,
    x: Array,
    key: PRNGKeyArray,
    more: tuple,
) -> tuple[Attack, Bool[Array, "*batch"]]:
    batch = x.shape[:-1]
    data = jax.tree.map(lambda a: rows.flatten(a, batch), (x, _keys(key, batch), *more))
    run = functools.partial(_run, (attack, settings, jax.random.key_impl(key)))
    if isinstance(subject, FunctionTarget):
        result = rows.in_chunks(
            lambda _, part: run(subject, part), (), jax.lax.stop_gradient(data), chunk
        )
    else:
        result = rows.map_rows(run, subject, data, chunk, lambda s, d: _target(s, rows.count(d)))
    return rows.unflatten(jax.lax.stop_gradient(result), batch)


_over_rows_of_model = jax.jit(_over_rows, static_argnums=(0, 1, 2))


@functools.partial(jax.jit, static_argnums=1)
def _keys(key: PRNGKeyArray, batch: tuple[int, ...]) -> Array:
    """The data of one key for each signal."""
    return jax.random.key_data(jax.random.split(key, math.prod(batch)).reshape(batch))


@functools.partial(jax.jit, static_argnums=1)
def _target(classifier: Classifier, signals: int) -> ModelTarget:
    solves = 10 * signals  # or more, nearly all of them warm
    setup = certificates.set_up(SOLVER, classifier, solves, cold=False)
    return ModelTarget(setup, system_of(setup.engine.problem, solves))


def _run(plan: tuple, target: Target, data: tuple) -> tuple[Attack, Bool[Array, " n"]]:
    (attack, settings, impl), (x, keys, *more) = plan, data
    return attack(*settings, target, x, jax.random.wrap_key_data(keys, impl=impl), *more)

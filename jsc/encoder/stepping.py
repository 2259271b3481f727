"""One step of a solver on a batch, and the stopping test that all solvers share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jsc import rows
from jsc.encoder.problem import norm
from jsc.encoder.solvers import Batch, Engine, Iterate, Slope, Solver

_PATIENCE = 4000
_NOISE = 30  # below so many roundings, two ways to compute a violation can disagree


class Solution(NamedTuple):
    """What `lasso` returns, per signal.

    Attributes:
        code: The best iterate, with exact zeros.
        kkt_residual: The largest violation of the optimality conditions at ``code``.
        steps: The number of steps taken. Pivots count, up to half of ``max_steps``.
        converged: Whether the residual is within the solver's tolerance.
    """

    code: Float[Array, "*batch p"]
    kkt_residual: Float[Array, "*batch"]
    steps: Int[Array, "*batch"]
    converged: Bool[Array, "*batch"]


class State(NamedTuple):
    """Where each row stands."""

    now: Iterate
    slope: Slope
    steps: Int[Array, " n"]


class Tolerance(NamedTuple):
    """The violation allowed, as a share of a signal's norm. It is NaN for an invalid problem."""

    share: Float[Array, ""]

    def at(self, size: Float[Array, "*n"]) -> Float[Array, "*n"]:
        """For signals of this norm. It is NaN for invalid ones."""
        return jnp.where(jnp.isfinite(size), self.share * size, jnp.nan)


class Goal(NamedTuple):
    """Each row's linear term and absolute tolerance."""

    b: Batch
    tol: Float[Array, " n"]


class Task(NamedTuple):
    """Each row's linear term, and the violation and the step at which it stops."""

    b: Batch
    aim: Float[Array, " n"]
    last_step: Int[Array, " n"]


def measure(engine: Engine, now: Iterate, steps: Int[Array, " n"]) -> State:
    """Add the slope to an iterate."""
    descent = engine.problem.descent(now.z, now.c) * engine.unit
    return State(now, Slope(descent, jnp.abs(descent).max(-1)), steps)


def exact(engine: Engine, b: Batch, z: Batch, memory: Any, steps: Int[Array, " n"]) -> State:
    """`measure`, with freshly computed correlations."""
    return measure(engine, Iterate(z, b - engine.problem.curvature(z), memory), steps)


def started(solver: Solver, state: State) -> State:
    """With the solver's memory as it is before a first step."""
    z, c, _ = state.now
    return state._replace(now=Iterate(z, c, solver.start(z, c)))


def _rounding(length: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """About how much rounding changes a violation, where the code for unit atoms has this norm."""
    return jnp.finfo(length.dtype).eps * length


def headroom(length: Float[Array, "*n"], tol: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """The violation that meets ``tol`` with room for its `_rounding`."""
    return 0.95 * tol - _rounding(length)


def unfinished(solver: Solver, engine: Engine, state: State, goal: Goal) -> Bool[Array, " n"]:
    """Which rows miss their goal and have steps left.

    A row that only rounding keeps from its goal gets fewer, since it needs luck.
    Loops carry this mask: two evaluations could round differently, and loop for ever.
    """
    length, violation = norm(state.now.z / engine.unit), state.slope.violation
    room = headroom(length, goal.tol)
    stuck = (room <= _rounding(length)) & (violation <= _NOISE * _rounding(length))
    limit = jnp.where(stuck, min(_PATIENCE, solver.max_steps), solver.max_steps)
    return (violation > room) & (state.steps < limit)


def plan(
    solver: Solver,
    engine: Engine,
    z: Batch,
    steps: Int[Array, " n"],
    goal: Goal,
    budget: Int[Array, " n"],
) -> Task:
    """At most ``budget`` further steps towards the goal."""
    last_step = steps + jnp.minimum(solver.max_steps - steps, budget)
    # A negative aim, where rounding exceeds the tolerance, still uses up the steps.
    return Task(goal.b, 0.9 * headroom(norm(z / engine.unit), goal.tol), last_step)


def live(state: State, task: Task) -> Bool[Array, " n"]:
    """Which rows have yet to stop."""
    return (state.slope.violation > task.aim) & (state.steps < task.last_step)


def step(solver: Solver, engine: Engine, state: State, task: Task) -> State:
    """Update the live rows."""
    going = live(state, task)
    new = solver.step(engine, task.b, state.now, state.slope)
    z, c = rows.select(going, (new.z, new.c), (state.now.z, state.now.c))
    return measure(engine, Iterate(z, c, new.memory), state.steps + going)

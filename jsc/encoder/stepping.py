"""One step of a solver on a batch, with the measure that says which rows go on."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jsc import rows
from jsc.encoder.solvers import Batch, Engine, Iterate, Slope, Solver


class State(NamedTuple):
    """Where each row stands."""

    now: Iterate
    slope: Slope
    steps: Int[Array, " n"]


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


def live(state: State, task: Task) -> Bool[Array, " n"]:
    """Which rows have yet to stop."""
    return (state.slope.violation > task.aim) & (state.steps < task.last_step)


def step(solver: Solver, engine: Engine, state: State, task: Task) -> State:
    """Update the live rows."""
    going = live(state, task)
    new = solver.step(engine, task.b, state.now, state.slope)
    z, c = rows.select(going, (new.z, new.c), (state.now.z, state.now.c))
    return measure(engine, Iterate(z, c, new.memory), state.steps + going)

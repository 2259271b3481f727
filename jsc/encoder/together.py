"""Solve a batch with steps that all of its rows take together, on any device."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jsc import rows
from jsc.encoder import head_start, stepping
from jsc.encoder.problem import Problem
from jsc.encoder.solvers import Batch, Engine, Factors, Iterate, Solver
from jsc.encoder.stepping import Goal, State, exact, live, measure, unfinished

# Solvers update their correlations by recurrence. These are recomputed at least this often.
_REFRESH_STEPS = 250


def solve(solver: Solver, engine: Engine, goal: Goal, init: Batch | None) -> State:
    """Open with thresholding or a head start where they help, then take the solver's steps."""
    (b, tol), opens = goal, solver.opens_by_thresholding(engine)

    def leap(state: State, factors: Factors) -> State:
        z = engine.threshold(jnp.zeros_like(b), head_start.by_splitting(engine, factors, b))
        return rows.select(pending, exact(engine, b, z, (), state.steps + head_start.STEPS), state)

    def finish(state: State) -> State:
        if engine.factors and opens is None:
            state = leap(state, engine.factors)
        elif engine.factors:
            state = lax.cond(opens, lambda state, _: state, leap, state, engine.factors)
        return _finish(solver, engine, state, goal, pending, levels=3)

    state = measure(engine, _start(engine.problem, b, init), jnp.zeros_like(tol, jnp.int32))
    if opens is not None:
        state = _threshold(solver, engine, state, goal, opens)
    pending = unfinished(solver, engine, state, goal)
    return lax.cond(pending.any(), finish, lambda state: state, state)


def resume(solver: Solver, engine: Engine, goal: Goal, z: Batch, steps: Int[Array, " n"]) -> State:
    """The solver's steps alone, for a few rows that have taken ``steps`` to reach ``z``."""
    state = measure(engine, _start(engine.problem, goal.b, z), steps)
    return _finish(solver, engine, state, goal, unfinished(solver, engine, state, goal), levels=1)


def _start(problem: Problem, b: Batch, init: Batch | None) -> Iterate:
    """``init``, except where it is worse than no code at all."""
    if init is None:
        return Iterate(jnp.zeros_like(b), b, ())
    z = problem.usable(init)
    c = b - problem.curvature(z)
    helps = (problem.lam * jnp.abs(z) - (b + c) / 2 * z).sum(-1) < 0
    return rows.select(helps, Iterate(z, c, ()), Iterate(jnp.zeros_like(z), b, ()))


def _threshold(solver: Solver, engine: Engine, state: State, goal: Goal, opens: Array) -> State:
    """Unit steps. A row goes on for as long as each one halves its violation."""

    def goes_on(state: State, goal: Goal) -> Array:
        return (state.slope.violation > 0.85 * goal.tol) & (state.steps < solver.max_steps)

    def step(pair: tuple[State, Array], goal: Goal) -> tuple[State, Array]:
        ((z, c, _), slope, steps), going = pair
        z = rows.select(going, engine.threshold(z, c), z)
        new = exact(engine, goal.b, z, (), steps + going)
        return new, going & goes_on(new, goal) & (new.slope.violation < slope.violation / 2)

    going = opens & goes_on(state, goal)
    if engine.factors:  # every row that this changes takes an exact step next
        c, steps = head_start.by_thresholding(engine, engine.factors, goal.b, opens)
        now = state.now._replace(c=rows.select(going, c, goal.b))
        state = State(now, state.slope, steps * going)
    return rows.until_done(step, lambda pair, _: pair[1], (state, going), goal, levels=2)[0]


def _finish(
    solver: Solver,
    engine: Engine,
    state: State,
    goal: Goal,
    pending: Bool[Array, " n"],
    levels: int,
) -> State:
    """Take the ``pending`` rows to their goal, with steps on the whole dictionary."""

    def advance(pair: tuple[State, Array]) -> tuple[State, Array]:
        state, pending = pair
        task = stepping.plan(
            solver, engine, state.now.z, state.steps, goal, pending * _REFRESH_STEPS
        )
        state = rows.until_done(
            functools.partial(stepping.step, solver, engine), live, state, task, levels
        )
        state = exact(engine, goal.b, state.now.z, state.now.memory, state.steps)
        return state, unfinished(solver, engine, state, goal)

    start = stepping.started(solver, state), pending
    state, _ = lax.while_loop(lambda pair: pair[1].any(), advance, start)
    return state._replace(now=state.now._replace(memory=()))

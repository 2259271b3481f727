"""The loop and the stopping test that all solvers share."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc import rows
from jsc.encoder import working_set
from jsc.encoder.problem import Problem, norm
from jsc.encoder.solvers import Batch, Engine, Iterate, Solver
from jsc.encoder.stepping import State, Task, exact, live, measure, step

# Solvers update their correlations by recurrence. These are recomputed at least this often.
_REFRESH_STEPS = 250


class Solution(NamedTuple):
    """What `lasso` returns, per signal.

    Attributes:
        code: The best iterate, with exact zeros.
        kkt_residual: The largest violation of the optimality conditions at ``code``.
        steps: The number of steps taken.
        converged: Whether the residual is within the solver's tolerance.
    """

    code: Float[Array, "*batch p"]
    kkt_residual: Float[Array, "*batch"]
    steps: Int[Array, "*batch"]
    converged: Bool[Array, "*batch"]


def build(solver: Solver, problem: Problem) -> Engine:
    """Do the work that depends on the dictionary alone. An invalid problem gets NaN norms."""
    problem = problem.prepared()
    unit = jnp.where(problem.is_valid(), problem.inverse_norms(), jnp.nan)
    return Engine(problem, unit, solver.setup(problem, unit))


def solve_signals(
    solver: Solver, engine: Engine, x: Float[Array, "n d"], init: Batch | None = None
) -> Solution:
    """`solve` to the solver's own tolerance. Invalid input gives NaN, and never converges."""
    size = norm(x)
    valid = jnp.isfinite(size) & jnp.isfinite(engine.unit).all()
    tol = jnp.where(valid, solver.tolerance(x.dtype) * size, jnp.nan)
    tight = solver.tolerance(x.dtype) <= 1e-4
    found = solve(solver, engine, engine.problem.correlate(x), tol, init, tight)
    code, residual = rows.select(valid, found[:2], (jnp.nan, jnp.nan))
    return found._replace(code=code, kkt_residual=residual)


def solve(
    solver: Solver,
    engine: Engine,
    b: Batch,
    tol: Float[Array, " n"],
    init: Batch | None = None,
    tight: bool = False,
) -> Solution:
    """Minimise ``½zᵀGz − bᵀz`` plus the penalty, for each row of ``b``.

    ``b`` is ``Dᵀx`` less any tilt. ``tol`` is absolute: a row where it is infinite takes no
    step, and nor does one where it is NaN. Convergence is judged on freshly computed
    correlations, with room for their rounding. Only ``tight`` solves take enough steps to repay
    a working set.
    """
    problem, unit, _ = engine
    narrows = tight and solver.uses_working_sets and working_set.width(problem) > 0

    def headroom(state: State) -> Array:
        return 0.95 * tol - jnp.finfo(b.dtype).eps * norm(state.now.z / unit)

    def unfinished(state: State) -> Array:
        return (state.slope.violation > headroom(state)) & (state.steps < solver.max_steps)

    def threshold(pair: tuple[State, Array], task: Task) -> tuple[State, Array]:
        """A unit step. A row goes on for as long as each one halves its violation."""
        ((z, c, _), slope, steps), going = pair
        z = rows.select(going, engine.threshold(z, c), z)
        new = exact(engine, task.b, z, (), steps + going)
        return new, going & live(new, task) & (new.slope.violation < slope.violation / 2)

    def is_wide(state: State, task: Task) -> Array:
        """Whether a row needs another step on the whole dictionary."""
        going = live(state, task)
        return going & ~working_set.suits(problem, state, task) if narrows else going

    def advance(pair: tuple[State, Array]) -> tuple[State, Array]:
        # The mask is carried: two evaluations could round differently, and loop for ever.
        state, pending = pair
        budget = jnp.minimum(solver.max_steps - state.steps, _REFRESH_STEPS)
        # A negative aim, where rounding exceeds the tolerance, still uses up the steps.
        task = Task(b, 0.9 * headroom(state), state.steps + budget * pending)
        state = rows.until_done(functools.partial(step, solver, engine), is_wide, state, task)
        z, steps = state.now.z, state.steps
        if narrows:
            z, steps = working_set.descend(solver, engine, state, task)
        state = exact(engine, b, z, state.now.memory, steps)
        return state, unfinished(state)

    def finish(state: State) -> State:
        z, c, _ = state.now
        state = state._replace(now=Iterate(z, c, solver.start(z, c)))
        state, _ = lax.while_loop(lambda pair: pair[1].any(), advance, (state, unfinished(state)))
        return state._replace(now=state.now._replace(memory=()))

    if init is None:
        z, c = jnp.zeros_like(b), b
    else:
        z = jnp.where(jnp.isfinite(init) & (problem.magnitude(init) > 0), init, 0)
        c = b - problem.curvature(z)
        # A start that is worse than no code at all is dropped.
        helps = (problem.lam * jnp.abs(z) - (b + c) / 2 * z).sum(-1) < 0
        z, c = rows.select(helps, (z, c), (0, b))
    state = measure(engine, Iterate(z, c, ()), jnp.zeros_like(tol, jnp.int32))
    if (opens := solver.opens_by_thresholding(engine)) is not None:
        task = Task(b, 0.85 * tol, state.steps + solver.max_steps)
        pair = state, opens & live(state, task)
        state, _ = rows.until_done(threshold, lambda pair, _: pair[1], pair, task, levels=2)
    state = lax.cond(unfinished(state).any(), finish, lambda state: state, state)
    (z, c, _), slope, steps = state
    converged = (slope.violation <= headroom(state) + 1e-3 * tol) & jnp.isfinite(
        norm(slope.descent)
    )
    return Solution(z, jnp.abs(slope.descent / unit).max(-1), steps, converged)

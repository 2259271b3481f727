"""A solve from start to finish, for any solver."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc import kernels, rows
from jsc.encoder import head_start, row_by_row, stepping, together
from jsc.encoder.problem import Problem, norm
from jsc.encoder.solvers import Batch, Engine, Solver
from jsc.encoder.stepping import Goal, State

_STEPS_FOR_PIVOTS = 50  # a smaller budget goes further on steps that move all atoms at once
_ATOMS_FOR_GUESS = 512  # on fewer, pivots cost less than a head start saves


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


def build(solver: Solver, problem: Problem, signals: int, cold: bool = True) -> Engine:
    """Do the work that depends on the dictionary alone. An invalid problem gets NaN norms.

    The number of ``signals`` says how much of that work pays. They are ``cold`` if they come with
    no code to start from.
    """
    problem = problem.tabulated(signals) if solver.takes_shortcuts else problem.prepared()
    unit = jnp.where(problem.is_valid(), problem.inverse_norms(), jnp.nan)
    give = 1 / (unit**-2 + problem.l2)
    engine = Engine(problem, unit, give, problem.crowding(), solver.setup(problem, unit))
    large = problem.atoms >= _ATOMS_FOR_GUESS or not _pivots(solver)
    if cold and large and solver.takes_shortcuts and head_start.pays(solver, problem, signals):
        orthogonal = solver.opens_by_thresholding(engine)
        return engine._replace(factors=head_start.factorize(engine, orthogonal))
    return engine


def chunk_rows(problem: Problem) -> int:
    """How many signals to solve at once. A chunk holds them once, beside many arrays of codes."""
    return rows.chunk_rows(problem.atoms + len(problem.dictionary) // 16)


def solve_signals(
    solver: Solver, engine: Engine, x: Float[Array, "n d"], init: Batch | None = None
) -> Solution:
    """`solve` to the solver's own tolerance. Invalid input gives NaN, and never converges."""
    size = norm(x)
    valid = jnp.isfinite(size) & jnp.isfinite(engine.unit).all()
    tol = jnp.where(valid, solver.tolerance(x.dtype) * size, jnp.nan)
    found = solve(solver, engine, engine.problem.correlate(x), tol, init)
    code, residual = rows.select(valid, found[:2], (jnp.nan, jnp.nan))
    return found._replace(code=code, kkt_residual=residual)


def solve_chunk(solver: Solver, engine: Engine, chunk: tuple[Array, Batch | None]) -> Solution:
    """`solve_signals` for ``(x, init)``."""
    return solve_signals(solver, engine, *chunk)


def solve(
    solver: Solver,
    engine: Engine,
    b: Batch,
    tol: Float[Array, " n"],
    init: Batch | None = None,
) -> Solution:
    """Minimise ``½zᵀGz − bᵀz`` plus the penalty, for each row of ``b``.

    ``b`` is ``Dᵀx`` less any tilt. ``tol`` is absolute: a row where it is infinite takes no
    step, and nor does one where it is NaN. Convergence is judged on freshly computed
    correlations, with room for their rounding.
    """
    goal = Goal(b, tol)
    if init is not None:
        engine = engine._replace(factors=None)
    if _pivots(solver):
        return _by_pivots(solver, engine, goal, init)
    return _judged(engine, together.solve(solver, engine, goal, init), goal)


def _pivots(solver: Solver) -> bool:
    return solver.takes_shortcuts and solver.max_steps >= _STEPS_FOR_PIVOTS and kernels.available()


def _by_pivots(solver: Solver, engine: Engine, goal: Goal, init: Batch | None) -> Solution:
    """Row by row, then the solver's own steps for the rows that are left."""
    (b, tol), opens, guess = goal, solver.opens_by_thresholding(engine), None
    if engine.factors:
        split = functools.partial(head_start.by_splitting, engine, engine.factors)
        guess = split(b) if opens is None else lax.cond(opens, lambda b: b, split, b)
    engine = engine._replace(factors=None)
    init = None if init is None else engine.problem.usable(init)
    z, residual, violation, steps = row_by_row.solve(
        engine, opens is not None and opens, b, 0.8 * tol, init, guess
    )
    converged = violation <= stepping.headroom(engine, z, goal)

    def resume(old: Solution, goal: Goal, real: Array) -> Solution:
        goal = goal._replace(tol=jnp.where(real, goal.tol, jnp.inf))
        return _judged(engine, together.resume(solver, engine, goal, old.code, old.steps), goal)

    found = Solution(z, residual, jnp.minimum(steps, solver.max_steps // 2), converged)
    return rows.update(resume, ~converged & jnp.isfinite(tol), found, goal, 2 * rows.few_rows())


def _judged(engine: Engine, state: State, goal: Goal) -> Solution:
    (z, _, _), slope, steps = state
    within = slope.violation <= stepping.headroom(engine, z, goal) + 1e-3 * goal.tol
    converged = within & jnp.isfinite(norm(slope.descent))
    return Solution(z, jnp.abs(slope.descent / engine.unit).max(-1), steps, converged)

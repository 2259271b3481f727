"""A solve from start to finish, for any solver."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt

from jsc import kernels, rows
from jsc.encoder import estimates, head_start, row_by_row, shortlist, stepping, together
from jsc.encoder.problem import Problem, norm
from jsc.encoder.shortlist import Tables
from jsc.encoder.solvers import Batch, Engine, Solver
from jsc.encoder.stepping import Goal, Solution, State, Tolerance

_STEPS_FOR_PIVOTS = 50  # a smaller budget goes further on steps that move all atoms at once
_SAMPLE = 12  # so many signals show whether shortlists are short


def build(solver: Solver, problem: Problem, signals: int, cold: bool = True) -> Engine:
    """Do the work that depends on the dictionary alone. An invalid problem gets NaN norms.

    The number of ``signals`` says how much of that work pays. They are ``cold`` if they come with
    no code to start from.
    """
    problem = problem.tabulated(signals) if solver.takes_shortcuts else problem.prepared()
    unit = jnp.where(problem.is_valid(), problem.inverse_norms(), jnp.nan)
    give = 1 / (unit**-2 + problem.l2)
    engine = Engine(problem, unit, give, problem.crowding(), solver.setup(problem, unit))
    batched = solver.takes_shortcuts and not _pivots(solver)
    if cold and batched and head_start.pays(solver, problem, signals):
        orthogonal = solver.opens_by_thresholding(engine)
        return engine._replace(factors=head_start.factorize(engine, orthogonal))
    return engine


def share(
    solver: Solver, problem: Problem, signals: int, cores: int, sample: Float[Array, "m d"] | None
) -> tuple[Engine, Tables | None]:
    """`build`, and the tables for shortlists, for chunks that have so many ``cores`` each.

    Only cold signals come with a ``sample``.
    """
    engine = build(solver, problem, signals, sample is not None)
    sifts = _sifts(solver, problem, signals, cores)
    if sample is None or not sifts or (orthogonal := solver.opens_by_thresholding(engine)) is None:
        return engine, None
    return engine, shortlist.tables(engine, orthogonal, sample)


def _sifts(solver: Solver, problem: Problem, signals: int, cores: int) -> bool:
    return _pivots(solver) and shortlist.suits(problem, signals, cores)


def streams(solver: Solver, problem: Problem, signals: int) -> bool:
    """Whether one kernel may do all the work on cold signals, so that small chunks gain nothing."""
    return _sifts(solver, problem, signals, 1) and estimates.kind() is estimates.Sparse


def sample(x: Float[Array, "n d"], init: Batch | None) -> Float[Array, "m d"] | None:
    """What `share` needs of the signals."""
    return x[:: len(x) // _SAMPLE + 1] if init is None else None


def chunk_rows(problem: Problem) -> int:
    """How many signals to solve at once. A chunk holds them once, beside many arrays of codes."""
    return rows.chunk_rows(problem.atoms + len(problem.dictionary) // 16)


def solve_signals(
    solver: Solver, engine: Engine, x: Float[Array, "n d"], init: Batch | None = None
) -> Solution:
    """`solve` to the solver's own tolerance. Invalid input gives NaN, and never converges."""
    tol = _tolerance(solver, engine).at(norm(x))
    return _masked(solve(solver, engine, engine.problem.correlate(x), tol, init), tol)


def solve_chunk(
    solver: Solver, shared: tuple[Engine, Tables | None], chunk: tuple[Array, Batch | None]
) -> Solution:
    """`solve_signals` for the result of `share`, and ``(x, init)``, on shortlists if they pay."""
    (engine, tables), (x, init) = shared, chunk
    if tables is None:
        return solve_signals(solver, engine, x, init)

    def on_shortlists() -> tuple[Solution, Array]:
        return shortlist.solve(engine, tables, x, _tolerance(solver, engine))

    def by_pivots() -> tuple[Solution, Array]:
        tol = _tolerance(solver, engine).at(norm(x))
        return _by_pivots(solver, engine, Goal(engine.problem.correlate(x), tol), None), tol

    # The branches share the last steps, which take long to compile.
    found, tol = lax.cond(tables.pays, on_shortlists, by_pivots)
    found = _finished(solver, engine, found, tol, lambda index: engine.problem.correlate(x[index]))
    return _masked(found, tol)


def _tolerance(solver: Solver, engine: Engine) -> Tolerance:
    unit = engine.unit[0]  # all are NaN, or none
    return Tolerance(jnp.where(jnp.isnan(unit), unit, solver.tolerance(unit.dtype)))


def _masked(found: Solution, tol: Float[Array, " n"]) -> Solution:
    code, residual = rows.select(jnp.isnan(tol), (jnp.nan, jnp.nan), found[:2])
    return found._replace(code=code, kkt_residual=residual)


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
        return _finished(solver, engine, _by_pivots(solver, engine, goal, init), tol, b.__getitem__)
    return _judged(engine, together.solve(solver, engine, goal, init), goal)


def _pivots(solver: Solver) -> bool:
    return solver.takes_shortcuts and solver.max_steps >= _STEPS_FOR_PIVOTS and kernels.available()


def _by_pivots(solver: Solver, engine: Engine, goal: Goal, init: Batch | None) -> Solution:
    opens = solver.opens_by_thresholding(engine)
    init = None if init is None else engine.problem.usable(init)
    return row_by_row.solve(engine, opens is not None and opens, *goal, init)


def _finished(
    solver: Solver,
    engine: Engine,
    found: Solution,
    tol: Float[Array, " n"],
    linear: Callable[[UInt[Array, " k"]], Batch],
) -> Solution:
    """The solver's own steps for the rows that a kernel left, whose ``b`` is ``linear(index)``."""

    def resume(old: Solution, data: tuple[Array, Array], real: Array) -> Solution:
        goal = Goal(linear(data[0]), jnp.where(real, data[1], jnp.inf))
        return _judged(engine, together.resume(solver, engine, goal, old.code, old.steps), goal)

    start = found._replace(steps=jnp.minimum(found.steps, solver.max_steps // 2))
    left, index = ~found.converged & jnp.isfinite(tol), jnp.arange(len(tol), dtype=jnp.uint32)
    # A few slow rows among very many atoms must not cost as much as their whole chunk.
    block = min(max(chunk_rows(engine.problem) // 4, 16), 2 * rows.few_rows())
    return rows.update(resume, left, start, (index, tol), block)


def _judged(engine: Engine, state: State, goal: Goal) -> Solution:
    (z, _, _), slope, steps = state
    within = slope.violation <= stepping.headroom(norm(z / engine.unit), goal.tol) + 1e-3 * goal.tol
    converged = within & jnp.isfinite(norm(slope.descent))
    return Solution(z, jnp.abs(slope.descent / engine.unit).max(-1), steps, converged)

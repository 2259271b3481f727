"""One implicit derivative for every solver.

On the support ``S`` with signs ``σ``, a solution satisfies ``(Dᵀ(x − Dz) − l2·z − λσ)_S = 0``.
Differentiating gives ``(G + l2·I)_SS dz_S`` = the change of the left side at fixed ``z``.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from jsc import rows
from jsc.encoder import iterate
from jsc.encoder.iterate import Solution
from jsc.encoder.problem import NEARLY_ORTHOGONAL, Problem, inner
from jsc.encoder.solvers import Batch, Solver


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable_solve(
    solver: Solver, problem: Problem, x: Float[Array, "n d"], init: Batch | None
) -> Solution:
    """Solve for each row of ``x``, in chunks."""
    return rows.map_rows(
        lambda engine, chunk: iterate.solve_signals(solver, engine, *chunk),
        iterate.build(solver, problem),
        (x, init),
        rows.chunk_rows(problem.atoms),
    )


def _implicit_jvp(solver: Solver, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    problem, x, init = primals
    solution = differentiable_solve(solver, problem, x, init)
    z = jnp.where(solution.converged[:, None], solution.code, 0)
    support = z != 0
    leaves, structure = jax.tree.flatten((problem, x))
    moving = {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents[:2]))
        if not isinstance(tangent, SymbolicZero)
    }

    def stationarity(moved: dict[int, Array]) -> Batch:
        problem, x = jax.tree.unflatten(
            structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        x = jnp.where(solution.converged[:, None], x, 0)
        if len(x) > problem.atoms:
            c = problem.correlate(x) - problem.prepared().curvature(z)
        else:
            c = problem.correlate(x - problem.synthesize(z)) - problem.l2 * z
        return jnp.where(support, c - problem.lam * jnp.sign(z), 0)

    _, change = jax.jvp(stationarity, ({i: leaves[i] for i in moving},), (moving,))
    prepared = problem.prepared()

    def invert(_: object, right: Batch) -> Batch:
        def chunk(shared: tuple[Problem, Array, Array], part: tuple[Array, Batch]) -> Batch:
            return solve_on_support(*shared[:2], *part, opens=shared[2])

        shared = (
            prepared,
            prepared.inverse_norms(),
            prepared.overlap() + problem.l2 < NEARLY_ORTHOGONAL,
        )
        return rows.map_rows(chunk, shared, (support, right), rows.chunk_rows(problem.atoms))

    dz = lax.custom_linear_solve(
        lambda v: jnp.where(support, prepared.curvature(jnp.where(support, v, 0)), 0),
        change,
        invert,
        symmetric=True,
    )
    discrete = np.zeros(len(x), jax.dtypes.float0)
    return solution, Solution(dz, jnp.zeros_like(solution.kkt_residual), discrete, discrete)  # type: ignore[arg-type]


differentiable_solve.defjvp(_implicit_jvp, symbolic_zeros=True)


class _Krylov(NamedTuple):
    solution: Batch
    residual: Batch
    direction: Batch
    pushed: Batch  # G·direction
    energy: Float[Array, " n"]  # residualᵀG·residual, before the last step
    left: Float[Array, " n"]  # ‖residual‖²
    singular: Bool[Array, " n"]
    steps: Array


def solve_on_support(
    problem: Problem,
    unit: Float[Array, " p"],
    support: Bool[Array, "n p"],
    right: Batch,
    tol: float | None = None,
    opens: Bool[Array, ""] | None = None,
) -> Batch:
    """Apply the pseudo-inverse of each row's ``G_SS``, by conjugate residuals.

    Where active atoms are dependent (duplicates, say) the residual ends in the null space.
    The iterate's only null component then lies along it, and is projected out. Directions
    whose curvature is at the level of rounding count as null. Where ``opens`` holds, Jacobi
    steps come first.
    """
    eps = jnp.finfo(right.dtype).eps
    tol = tol or (1e-12 if right.dtype == jnp.float64 else 1e-5)
    weight = jnp.where(support, unit, 0)
    right = jnp.where(support, right * unit, 0)
    scale = jnp.abs(right).max(-1, keepdims=True)  # cotangents can be small enough to underflow
    right /= jnp.where(scale > 0, scale, 1)
    # Only a support that is singular to working precision gets this far.
    limit = 50 * min(problem.dictionary.shape) + 500

    def live(state: _Krylov, _: object = None) -> Array:
        return (state.left > tol**2) & ~state.singular & (state.steps < limit)

    def step(state: _Krylov, weight: Batch) -> _Krylov:
        pushed = weight * problem.curvature(weight * state.residual)
        energy = inner(state.residual, pushed)
        noise = 4 * eps * jnp.sqrt((weight != 0).sum(-1, dtype=right.dtype))
        singular = state.singular | live(state) & (energy <= noise * state.left)
        going = live(state) & ~singular
        carry = jnp.where(going, energy / state.energy, 0)[:, None]
        direction = state.residual + carry * state.direction
        pushed += carry * state.pushed
        size = jnp.where(going, energy / inner(pushed, pushed), 0)[:, None]
        residual = state.residual - size * pushed
        solution = state.solution + size * direction
        left = inner(residual, residual)
        return _Krylov(
            solution, residual, direction, pushed, energy, left, singular, state.steps + going
        )

    def relax(state: tuple[Array, ...], data: tuple[Batch, Batch]) -> tuple[Array, ...]:
        """A Jacobi step. A row goes on for as long as each one halves its residual."""
        (solution, residual, left, going), (right, weight) = state, data
        solution += jnp.where(going[:, None], residual, 0)
        residual = right - weight * problem.curvature(weight * solution)
        now = inner(residual, residual)
        return solution, residual, now, going & (now > tol**2) & (now < left / 4)

    def finish(solution: Batch, residual: Batch, left: Array) -> Batch:
        zero, steps = jnp.zeros_like(solution), jnp.zeros_like(left, jnp.int32)
        start = _Krylov(solution, residual, zero, zero, jnp.ones_like(left), left, steps > 0, steps)
        end = rows.until_done(step, live, start, weight)
        null = jnp.where(end.singular, inner(end.solution, end.residual) / end.left, 0)
        return end.solution - null[:, None] * end.residual

    left = inner(right, right)
    state: tuple[Array, ...] = jnp.zeros_like(right), right, left
    if opens is not None:
        state = (*state, opens & (left > 0))
        state = rows.until_done(relax, lambda state, _: state[3], state, (right, weight), 2)[:3]
    solution = lax.cond((state[2] > tol**2).any(), finish, lambda *state: state[0], *state)
    return solution * weight * scale

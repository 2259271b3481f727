"""The linear system on each row's support, which derivatives and attacks solve."""

import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jsc import kernels, rows
from jsc.encoder import pivoting, row_by_row
from jsc.encoder.problem import Problem, inner
from jsc.encoder.solvers import Batch

_FEW = 24  # a support this small has a tableau of its own, which is cheaper to fill
_MANY = 768  # the widest tableau


class System(NamedTuple):
    """A prepared problem, and the inverse norms of its atoms."""

    problem: Problem
    unit: Float[Array, " p"]


def system_of(problem: Problem, signals: int) -> System:
    """Do the work that depends on the dictionary alone, and that so many ``signals`` repay."""
    return System(problem.tabulated(signals), problem.inverse_norms())


def solve_on_support(
    system: System, support: Bool[Array, "n p"], right: Batch, tol: float | None = None
) -> Batch:
    """Apply the pseudo-inverse of each row's ``G_SS``, to a relative residual of about ``tol``."""
    problem, size = system.problem, row_by_row.width(system.problem)
    wide = min(3 * size, 32 * math.ceil(min(problem.dictionary.shape) / 32), _MANY)
    aim = tol or (1e-12 if right.dtype == jnp.float64 else 1e-5)

    def iterate(support: Array, right: Batch) -> Batch:
        weight = jnp.where(support, system.unit, 0)
        right = jnp.where(weight != 0, right, 0)
        # Cotangents can be small enough to underflow.
        scale = jnp.abs(right * weight).max(-1, keepdims=True)
        right /= jnp.where(scale > 0, scale, 1)
        return _conjugate_residuals(problem, weight, right, aim) * scale

    def finish(_: object, data: tuple[Array, Batch], real: Array) -> Batch:
        support, right = data[0] & real[:, None], data[1]
        if tol or wide <= size:  # a rough solve takes too few steps to repay a wide tableau
            return iterate(support, right)
        # On many atoms that overlap little, steps cost less too.
        length, crowding = support.sum(-1, right.dtype), problem.crowding()
        slow = (length > size) & (length * crowding.mean + crowding.largest > 1)
        found, failed = _eliminate(system, (wide,), support & slow[:, None], right)
        failed |= ~slow
        return rows.select(failed, iterate(support & failed[:, None], right), found)

    if not kernels.available():
        return iterate(support, right)
    widths = (_FEW, size) if size >= 2 * _FEW else (size,)
    found, failed = _eliminate(system, widths, support, right)
    return rows.update(finish, failed, found, (support, right), 2 * rows.few_rows())


def _eliminate(
    system: System, widths: tuple[int, ...], support: Bool[Array, "n p"], right: Batch
) -> tuple[Batch, Bool[Array, " n"]]:
    """The solutions, and the rows with too many atoms for the ``widths``, or dependent ones."""
    problem, unit = system
    atoms = pivoting.Atoms(problem, unit, unit**-2 + problem.l2)

    def solve_row(atoms: pivoting.Atoms, rooms: dict, row: tuple[Array, Array]) -> tuple:
        listed, length = kernels.listed(row[0], widths[-1])

        def solve(width: int, state: tuple) -> tuple:
            own = atoms._replace(listed=listed[:width], length=length).gathered()
            room, found, trace = pivoting.linear(own, state[0][width], row[1])
            return state[0] | {width: room}, found, trace

        state = rooms, jnp.zeros_like(row[1]), jnp.full_like(row[1][0], jnp.inf)
        for narrower, width in itertools.pairwise((-1, *widths)):
            fits = (length >= narrower + 1) & (length <= width)
            state = kernels.when(fits, functools.partial(solve, width), state)
        rooms, found, trace = state
        # In float32 this allows a relative error of about 0.5%, as steps on a Gram matrix do.
        return rooms, (found, ~(trace < 15 * jnp.finfo(right.dtype).eps ** -0.5))

    return kernels.map_rows(
        solve_row,
        atoms,
        lambda: {width: pivoting.tableau(width, width, right.dtype) for width in widths},
        (support, right),
    )


class _Krylov(NamedTuple):
    solution: Batch
    residual: Batch
    direction: Batch
    pushed: Batch  # G·direction
    energy: Float[Array, " n"]  # residualᵀG·residual, before the last step
    left: Float[Array, " n"]  # ‖residual‖²
    singular: Bool[Array, " n"]
    steps: Array


def _conjugate_residuals(problem: Problem, weight: Batch, right: Batch, tol: float) -> Batch:
    """Solve on the atoms that ``weight`` scales to unit length, and not to zero.

    Where active atoms are dependent (duplicates, say) the residual ends in the null space.
    The iterate's only null component then lies along it, and is projected out. Directions
    whose curvature is at the level of rounding count as null.
    """
    eps = jnp.finfo(right.dtype).eps
    # Only a support that is singular to working precision gets this far.
    limit = 50 * min(problem.dictionary.shape) + 500

    def live(state: _Krylov, _: object = None) -> Array:
        return (state.left > tol**2) & ~state.singular & (state.steps < limit)

    def step(state: _Krylov, data: tuple[Batch, Array]) -> _Krylov:
        weight, noise = data
        pushed = weight * problem.curvature(weight * state.residual)
        energy = inner(state.residual, pushed)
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

    right = weight * right
    zero, left = jnp.zeros_like(right), inner(right, right)
    steps = jnp.zeros_like(left, jnp.int32)
    start = _Krylov(zero, right, zero, zero, jnp.ones_like(left), left, steps > 0, steps)
    noise = 4 * eps * jnp.sqrt((weight != 0).sum(-1, dtype=right.dtype))
    end = rows.until_done(step, live, start, (weight, noise), 2)
    null = jnp.where(end.singular, inner(end.solution, end.residual) / end.left, 0)
    return (end.solution - null[:, None] * end.residual) * weight

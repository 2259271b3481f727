"""The linear system on each row's support, which derivatives and attacks solve."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jsc import rows
from jsc.encoder import working_set
from jsc.encoder.problem import NEARLY_ORTHOGONAL, Problem, inner
from jsc.encoder.solvers import Batch


class System(NamedTuple):
    """A prepared problem, the inverse norms of its atoms, and their overlap plus ``l2``."""

    problem: Problem
    unit: Float[Array, " p"]
    coupling: Float[Array, ""]


def system_of(problem: Problem, signals: int) -> System:
    """Do the work that depends on the dictionary alone, and that so many ``signals`` repay."""
    problem = working_set.tabulated(problem.prepared(), signals)
    return System(problem, problem.inverse_norms(), problem.overlap() + problem.l2)


def solve_on_support(
    system: System, support: Bool[Array, "n p"], right: Batch, tol: float | None = None
) -> Batch:
    """Apply the pseudo-inverse of each row's ``G_SS``, to a relative residual of about ``tol``."""
    problem, unit, coupling = system
    nearly_diagonal = coupling < NEARLY_ORTHOGONAL
    tol = tol or (1e-12 if right.dtype == jnp.float64 else 1e-5)
    right = jnp.where(support, right, 0)
    # Cotangents can be small enough to underflow.
    scale = jnp.abs(right * unit).max(-1, keepdims=True)
    right /= jnp.where(scale > 0, scale, 1)

    def relax(state: tuple[Array, ...], data: tuple[Batch, Array]) -> tuple[Array, ...]:
        """A Jacobi step. A row goes on for as long as each one halves its residual."""
        (guess, before, going, done), (right, support) = state, data
        residual = jnp.where(support & going[:, None], (right - problem.curvature(guess)) * unit, 0)
        now = inner(residual, residual)
        halves = going & (now < before / 4)
        # The step about to be taken will shrink the residual about as much as the last one did,
        # unless what is left of it lies on the most coupled atoms.
        last = halves & (now * jnp.maximum(now / before, coupling**2) <= tol**2)
        return guess + residual * (halves[:, None] * unit), now, halves & ~last, done | last

    def narrowly(_: Batch, data: tuple[Batch, Array], real: Array) -> Batch:
        right, support = data
        chosen = working_set.gather(problem, unit, support, width)
        weight = chosen.pick(support) * chosen.unit * real[:, None]
        found = _conjugate_residuals(problem, chosen.gram, weight, chosen.pick(right), tol)
        return chosen.place(found, problem.atoms)

    def widely(guess: Batch, done: Array) -> Batch:
        weight = jnp.where(support & ~done[:, None], unit, 0)
        return rows.select(done, guess, _conjugate_residuals(problem, None, weight, right, tol))

    size = inner(right * unit, right * unit)
    guess = nearly_diagonal * right * unit**2
    start: tuple[Array, ...] = guess, size, nearly_diagonal & (size > 0), size == 0
    guess, _, _, done = rows.until_done(relax, lambda s, _: s[2], start, (right, support), 2)
    if width := working_set.width(problem):
        fits = ~done & (support.sum(-1, right.dtype) <= width)
        block = working_set.block_rows(width)
        guess, done = rows.update(narrowly, fits, guess, (right, support), block), done | fits
    return lax.cond(done.all(), lambda guess, _: guess, widely, guess, done) * scale


class _Krylov(NamedTuple):
    solution: Batch
    residual: Batch
    direction: Batch
    pushed: Batch  # G·direction
    energy: Float[Array, " n"]  # residualᵀG·residual, before the last step
    left: Float[Array, " n"]  # ‖residual‖²
    singular: Bool[Array, " n"]
    steps: Array


def _conjugate_residuals(
    problem: Problem, grams: Float[Array, "n w w"] | None, weight: Batch, right: Batch, tol: float
) -> Batch:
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

    def step(state: _Krylov, data: tuple[Batch, Array, Array | None]) -> _Krylov:
        weight, noise, grams = data
        own = problem if grams is None else dataclasses.replace(problem, gram=grams)
        pushed = weight * own.curvature(weight * state.residual)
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
    end = rows.until_done(step, live, start, (weight, noise, grams), 2)
    null = jnp.where(end.singular, inner(end.solution, end.residual) / end.left, 0)
    return (end.solution - null[:, None] * end.residual) * weight

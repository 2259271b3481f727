"""Solve on the few atoms that a sieve leaves, in a CPU kernel, without ever forming ``Dᵀx``.

The atoms are nearly orthogonal, so thresholding converges. It runs on ``w = z / give``, the
correlation that each atom explains on its own.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt

from jsc import kernels
from jsc.encoder import estimates
from jsc.encoder.problem import Problem
from jsc.encoder.row_by_row import AIM
from jsc.encoder.sieve import Sieve
from jsc.encoder.solvers import Engine
from jsc.encoder.stepping import Solution, Tolerance, headroom
from jsc.kernels import Index, Vector, at, put

WIDTH = 32
"""The most atoms on a shortlist."""
_GROUP = 8  # products looked up at once


class Tables(NamedTuple):
    """What all signals share."""

    sieve: Sieve
    atoms: Float[Array, "p d"]
    spill: Float[Array, "p p"]  # what a unit of one atom's w takes from each other's correlation
    pays: Bool[Array, ""]


def suits(problem: Problem, signals: int, cores: int) -> bool:
    """Whether ``Dᵀx`` costs enough to be worth avoiding, where so many ``cores`` would share it.

    More atoms are seldom nearly orthogonal, yet all would pay for the tables and for compiling.
    """
    d, p = problem.dictionary.shape
    return 128 <= p < 512 and d >= 256 and estimates.kind().suits(d, signals, cores)


def tables(engine: Engine, orthogonal: Bool[Array, ""], sample: Float[Array, "n d"]) -> Tables:
    """They pay if the atoms are nearly ``orthogonal`` and the ``sample`` has short lists."""
    problem, sieve = engine.problem, Sieve.of(engine.problem, engine.unit)
    assert problem.gram is not None
    spill = jnp.where(jnp.eye(problem.atoms, dtype=bool), 0, engine.give[:, None] * problem.gram)
    short = sieve.expected(sample) <= min(0.6 * WIDTH, problem.atoms / 12)
    return Tables(sieve, problem.dictionary.T, spill, orthogonal & short)


def solve(
    engine: Engine, tables: Tables, x: Float[Array, "n d"], tolerance: Tolerance
) -> tuple[Solution, Float[Array, " n"]]:
    """Solve on the atoms that the sieve leaves, and give each row's absolute tolerance.

    A row with too many is left at zero, and not converged.
    """
    shared = engine, tables.atoms, tables.spill

    def room() -> Float[Array, "w w"]:
        return jnp.zeros((WIDTH, WIDTH), x.dtype)

    if tables.sieve.atoms.by_row:
        return kernels.map_rows(_sift_and_solve_row, (shared, tables.sieve, tolerance), room, x)
    chosen, tol = _sift(tables.sieve, x, tolerance)
    return kernels.map_rows(_solve_row, shared, room, (x, chosen, tol)), tol


def _sift(sieve: Sieve, x: Float[Array, "*n d"], tolerance: Tolerance) -> tuple[Array, Array]:
    estimate = sieve.atoms.estimate(x)
    tol = tolerance.at(estimate.size)
    return sieve.candidates(estimate, tol), tol


def _sift_and_solve_row(shared: tuple, room: Float[Array, "w w"], x: Vector) -> tuple[Array, tuple]:
    for_solve, sieve, tolerance = shared
    chosen, tol = _sift(sieve, x, tolerance)
    room, solution = _solve_row(for_solve, room, (x, lax.optimization_barrier(chosen), tol))
    return room, (solution, tol)


class _Short(NamedTuple):
    """The entries of the listed atoms. Past them, ``unit`` is zero and ``spill`` is stale."""

    spill: Float[Array, "w w"]
    b: Vector
    unit: Vector
    lam: Float[Array, "*w"]


def _solve_row(shared: tuple, room: Float[Array, "w w"], data: tuple) -> tuple[Array, Solution]:
    (engine, atoms, spill), (x, chosen, tol) = shared, data
    listed, length = kernels.listed(chosen, WIDTH)
    fits = length <= WIDTH
    length *= fits
    spill, b, unit, lam = _gather(engine, atoms, spill, room, x, listed, length)
    problem = dataclasses.replace(engine.problem, lam=lam)

    def step(state: tuple) -> tuple:
        _, y, before, _, steps = state
        w = problem.shrink(jnp.where(unit > 0, y, 0))
        y = kernels.combine(b, length, lambda i: (at(w, i), at(spill, i)))
        violation = kernels.largest(problem.descent(w, y - w) * unit)
        return w, y, violation, (violation > AIM * tol) & (violation < before / 2), steps + 1

    def place(i: Index, z: Vector) -> Vector:
        return put(z, at(listed, i), at(w, i) * at(engine.give, at(listed, i)))

    start = b, b, jnp.full_like(tol, jnp.inf), jnp.bool(True), jnp.int32(0)
    w, y, violation, _, steps = lax.while_loop(lambda state: state[3], step, start)
    z = lax.fori_loop(jnp.uint32(0), length, place, jnp.zeros_like(engine.unit))
    residual = kernels.largest(jnp.where(unit > 0, problem.descent(w, y - w), 0))
    norm = kernels.norm(w * unit)
    converged = fits & (violation <= headroom(norm, tol))
    return spill, Solution(z, residual, steps * (norm > 0), converged)


def _gather(
    engine: Engine,
    atoms: Float[Array, "p d"],
    spill: Float[Array, "p p"],
    room: Float[Array, "w w"],
    x: Float[Array, " d"],
    listed: UInt[Array, " w"],
    length: Index,
) -> _Short:
    lam, zeros = engine.problem.lam, jnp.zeros_like(room[0])

    def add(i: Index, short: _Short) -> _Short:
        atom = at(listed, i)
        return short._replace(
            b=put(short.b, i, kernels.dot(x, at(atoms, atom))),
            unit=put(short.unit, i, at(engine.unit, atom)),
            lam=put(short.lam, i, at(lam, atom)) if lam.ndim else lam,
        )

    def look_up(state: tuple[Index, Index, Array]) -> tuple[Index, Index, Array]:
        i, first, room = state
        others = lax.dynamic_slice_in_dim(listed, first, _GROUP, allow_negative_indices=False)
        index = at(listed, i) * len(spill) + others
        part = kernels.pick(spill.ravel(), index)
        last = i + 1 == length
        return (i + 1) * ~last, first + jnp.uint32(_GROUP) * last, put(room, (i, first), part)

    start = jnp.uint32(0), jnp.uint32(0), room
    room = lax.while_loop(lambda state: state[1] < length, look_up, start)[2]
    empty = _Short(room, zeros, zeros, zeros if lam.ndim else lam)
    return lax.fori_loop(jnp.uint32(0), length, add, empty)

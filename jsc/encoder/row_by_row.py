"""Solve one signal after another in a CPU kernel, at a cost that follows each one's support.

A row goes through rounds of three kinds, cheapest first, until it passes the stopping test:
thresholding if the atoms are nearly orthogonal, pivots on a working set if the dictionary is large
enough, and pivots on all atoms. Every round ends with that test, on the whole dictionary.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc import kernels
from jsc.encoder import pivoting
from jsc.encoder.pivoting import Atoms, Tableau
from jsc.encoder.problem import Problem
from jsc.encoder.solvers import Batch, Engine
from jsc.encoder.stepping import Solution, headroom
from jsc.kernels import Index, Vector, at

AIM = 0.8
"""A kernel stops at this share of the tolerance."""
_TEST, _THRESHOLD, _NARROW, _WHOLE, _END = 0, 1, 2, 10, 11  # eight rounds may be narrow
_FEW_PIVOTS, _MANY_PIVOTS = 192, 768  # bounds on the room for pivots on all atoms
_CLOSE = 4  # times the aim: a few conjugate steps settle a violation this small
_MANY_ATOMS = 384  # they repay the rounds that find a working set with no code to choose it


class _Row(NamedTuple):
    stage: Int[Array, ""]
    z: Vector
    c: Vector
    violation: Float[Array, ""]
    steps: Index
    rooms: dict[int, Tableau]  # for _NARROW and _WHOLE


def width(problem: Problem) -> int:
    """How many atoms a working set holds."""
    d, p = problem.dictionary.shape
    # A support may hold d atoms. Among very many, a set with none to spare would miss too often.
    most = min(max(d, p // 16), 2 * d, p)
    return 32 * math.ceil(min(most, 4.5 * p**0.5, 512) / 32)


def _most_pivots(problem: Problem) -> int:
    """Beyond so many on all atoms, even slowly converging conjugate steps cost less.

    ``k`` pivots cost ``k²p/2``, and a step ``p·min(p, 2d)``.
    """
    d, p = problem.dictionary.shape
    return min(max(24 * math.isqrt(min(p, 2 * d)), _FEW_PIVOTS), _MANY_PIVOTS)


def solve(
    engine: Engine,
    orthogonal: Bool[Array, ""] | bool,
    b: Batch,
    tol: Float[Array, " n"],
    init: Batch | None,
) -> Solution:
    """Bring each violation under ``tol``, except in rows that steps on a batch suit better."""
    (d, p), size = engine.problem.dictionary.shape, width(engine.problem)
    shapes = {_WHOLE: (min(4 * min(d, p) + 8, _most_pivots(engine.problem)), p)}
    if 2 * size <= p and (init is not None or p >= _MANY_ATOMS):
        shapes[_NARROW] = 2 * size, size
    return kernels.map_rows(
        _solve_row,
        (engine, 1 / engine.give, orthogonal),
        lambda: {stage: pivoting.tableau(*shape, b.dtype) for stage, shape in shapes.items()},
        (b, tol, init),
    )


def _solve_row(shared: tuple, rooms: dict[int, Tableau], data: tuple) -> tuple[dict, Solution]:
    (engine, diagonal, orthogonal), (b, tol, init) = shared, data
    problem, p, size, aim = engine.problem, len(b), width(engine.problem), AIM * tol
    atoms = Atoms(problem, engine.unit, diagonal)
    pivots, budget = jnp.int32(min(rooms)), _budget(engine, b)
    capacity = jnp.maximum(budget, size * (_NARROW in rooms))

    def threshold(row: _Row) -> _Row:
        return row._replace(z=engine.threshold(row.z, row.c))

    def pivot(kind: int, inside: Array | None, row: _Row) -> _Row:
        """If the pivots run out, a warm start is likely the better code."""
        among = atoms if inside is None else atoms.among(inside, size).gathered()
        space = len(row.rooms[kind].inverses)
        most = jnp.minimum(budget, space) if kind == _WHOLE else space
        room, z, steps = pivoting.lasso(among, row.rooms[kind], b, aim, most)
        full = steps == most
        z = jnp.where(full & (init is not None), row.z, z)
        stage = jnp.where(full, _WHOLE, row.stage)
        return _Row(stage, z, row.c, row.violation, row.steps + steps, row.rooms | {kind: room})

    def narrow(row: _Row) -> _Row:
        inside, fits = _working_set(engine, row.z, row.c, size)
        row = row._replace(stage=jnp.where(fits, row.stage, _WHOLE))
        return kernels.when(fits, functools.partial(pivot, _NARROW, inside), row)

    def advance(row: _Row) -> _Row:
        row = kernels.when(row.stage == _THRESHOLD, threshold, row)
        if _NARROW in rooms:
            row = kernels.when((row.stage >= _NARROW) & (row.stage < _WHOLE), narrow, row)
        row = kernels.when(row.stage == _WHOLE, functools.partial(pivot, _WHOLE, None), row)
        support = atoms.among(row.z != 0, p)
        c = _correlations(support, b, row.z)
        violation = kernels.largest(problem.descent(row.z, c) * engine.unit)
        halves = orthogonal & (violation < row.violation / 2)
        stage = jnp.where(row.stage < _NARROW, jnp.where(halves, _THRESHOLD, pivots), row.stage + 1)
        # Conjugate steps gain from a close start, and pivots do not.
        close = (init is not None) & (violation < _CLOSE * aim)
        most = jnp.where(close, jnp.minimum(budget, _FEW_PIVOTS), capacity)
        crowded = support.length > jnp.where(stage == _THRESHOLD, p // 4 + 48, most * 3 // 4)
        steps = row.steps + ((row.stage == _THRESHOLD) & (support.length > 0))
        return _Row(jnp.where(crowded, _END, stage), row.z, c, violation, steps, row.rooms)

    z, stage = jnp.zeros_like(b), jnp.where(orthogonal, _THRESHOLD, pivots)
    if init is not None:
        z, stage = init, jnp.int32(_TEST)
    end = lax.while_loop(
        lambda row: (row.stage < _END) & (row.violation > aim),
        advance,
        _Row(stage, z, b, jnp.full_like(aim, jnp.inf), jnp.uint32(0), rooms),
    )
    residual = kernels.largest(problem.descent(end.z, end.c))
    converged = end.violation <= headroom(kernels.norm(end.z / engine.unit), tol)
    return end.rooms, Solution(end.z, residual, end.steps.astype(jnp.int32), converged)


def _budget(engine: Engine, b: Vector) -> Index:
    """How many pivots on all atoms to try before conjugate steps.

    Few, if the support looks large and well conditioned. A sparse signal at a small λ looks so
    too, and those few settle it.
    """
    (d, p), most = engine.problem.dictionary.shape, _most_pivots(engine.problem)
    few = 2 * math.isqrt(min(p, 2 * d)) + 4
    above = kernels.count(engine.problem.magnitude(b) > engine.problem.lam).astype(b.dtype)
    # The more the atoms overlap, the fewer of those above the threshold stay.
    support = above / (1 + 1.5 * above * engine.crowding.mean)
    # Close neighbours, such as shifts of one pulse, slow the steps however small the mean is.
    easy = support * (1 - engine.crowding.largest**2) > 2 * few
    return jnp.where(easy | (support > most), jnp.uint32(few), jnp.uint32(most))


def _correlations(support: Atoms, b: Vector, z: Vector) -> Vector:
    """``b − Problem.curvature(z)``, from the atoms in use."""
    problem, dictionary = support.problem, support.problem.dictionary

    def less(start: Vector, line: Callable[[Index], Vector]) -> Vector:
        def term(i: Index) -> tuple[Array, Vector]:
            return at(z, support.atom(i)), line(support.atom(i))

        return kernels.combine(start, support.length, term)

    if problem.products is not None:
        return less(b - problem.l2 * z, functools.partial(at, problem.products))
    atom = functools.partial(lax.dynamic_index_in_dim, dictionary, axis=1, keepdims=False)
    minus = less(jnp.zeros_like(dictionary[:, 0]), atom)
    return b - problem.l2 * z + kernels.project(functools.partial(at, minus), dictionary)


def _working_set(
    engine: Engine, z: Vector, c: Vector, size: int
) -> tuple[Bool[Array, " p"], Bool[Array, ""]]:
    """The atoms in use, then those with the least slack, and whether those are likely enough."""
    problem, unit = engine.problem, engine.unit
    slack = jnp.where(z != 0, -jnp.inf, (problem.lam - problem.magnitude(c)) * unit)

    def widen(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        limit, step = state
        return jnp.where(kernels.count(slack < limit + step) <= size, limit + step, limit), step / 2

    reach = kernels.largest(jnp.maximum(problem.lam, jnp.abs(c)) * unit)
    limit, _ = lax.fori_loop(0, 8, widen, (-reach, reach))
    return slack < limit, kernels.count(z != 0) + size // 16 <= jnp.where(
        limit > 0, size, kernels.count(slack < limit)
    )

"""Each signal's own small problem: the atoms in use, and those closest to entering.

A step on ``w`` atoms costs ``w²`` where one on the whole dictionary costs ``p²``. The choice of
atoms affects speed alone, since convergence is judged on the whole dictionary.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt

from jsc import devices
from jsc.encoder.problem import Problem, gram_matrix, matmul
from jsc.encoder.solvers import Batch, Engine

_TABLE_ENTRIES = 2**28  # 1 GB in float32


class WorkingSet(NamedTuple):
    """Per signal, some atoms and their share of the problem."""

    atoms: UInt[Array, "n w"]
    gram: Float[Array, "n w w"]
    lam: Float[Array, "n w"] | None  # None where one weight serves all atoms
    unit: Float[Array, "n w"]

    def narrow(self, engine: Engine) -> Engine:
        """The engine for codes that hold these atoms alone."""
        lam = engine.problem.lam if self.lam is None else self.lam
        problem = dataclasses.replace(engine.problem, gram=self.gram, lam=lam)
        return engine._replace(problem=problem, unit=self.unit)

    def pick(self, whole: Batch) -> Float[Array, "n w"]:
        """The entries of these atoms."""
        return jnp.take_along_axis(whole, self.atoms, -1, mode="promise_in_bounds")

    def place(self, part: Float[Array, "n w"], atoms: int) -> Batch:
        """Undo `pick`, with zeros for the other ``atoms``."""
        zeros = jnp.zeros((len(part), atoms), part.dtype)
        return jnp.put_along_axis(zeros, self.atoms, part, -1, inplace=False)

    def curvature(self, problem: Problem, part: Float[Array, "n w"]) -> Batch:
        """`Problem.curvature` of `place`. A large Gram matrix is read at these atoms alone."""
        table, z = _table(problem), self.place(part, problem.atoms)
        if table is None or problem.atoms < 512:
            return problem.curvature(z)

        def add(total: Batch, some: tuple[Array, ...]) -> tuple[Batch, None]:
            lines = (table.at[atom].get(mode="promise_in_bounds") for atom in some[0])
            return total + sum(a * b[:, None] for a, b in zip(lines, some[1], strict=True)), None

        groups = (a.T.reshape(-1, 8, len(part)) for a in (self.atoms, part))
        return lax.scan(add, problem.l2 * z, tuple(groups))[0]


def width(problem: Problem, snug: bool = False) -> int:
    """How many atoms a working set holds, or 0 where one would not pay.

    XLA runs the small steps on one core and the full ones on all, so the more cores there are,
    the more a working set has to save. On an accelerator it is never used. A ``snug`` one is for
    codes whose support is nearly known.
    """
    d, p = problem.dictionary.shape
    size, smaller = (min(d // 2, k * math.isqrt(p) // 2, 512) // 16 * 16 for k in (8, 7))
    if size < 32 or jax.default_backend() != "cpu":
        return 0
    # In nanoseconds on one core of an AMD EPYC: the product, and the passes over each vector.
    full = p * (2 * d if problem.gram is None else p) / 130 + 1.3 * p
    if full / (size**2 / 29 + 1.3 * size) < 3 * devices.cores_each() ** 0.75:
        return 0
    return max(smaller, 32) if snug else size


def block_rows(size: int) -> int:
    """How many working sets to hold at once: about a core's cache, if that makes enough rows."""
    least = 64 if devices.cores_each() < 2 else 128
    return min(max(2**18 // size**2, least), 160, 2**22 // size**2)


def tabulated(problem: Problem, signals: int) -> Problem:
    """With a table, if that costs less than multiplying out each signal's own atoms."""
    most = min(2 * signals * width(problem) ** 2, _TABLE_ENTRIES)
    if problem.gram is None and problem.table is None and problem.atoms**2 <= most:
        return dataclasses.replace(problem, table=gram_matrix(problem.dictionary))
    return problem


def _table(problem: Problem) -> Float[Array, "p p"] | None:
    """The Gram matrix, if there is one that 32 bits can index."""
    return problem.table if problem.gram is None or problem.atoms**2 >= 2**31 else problem.gram


def choose(engine: Engine, z: Batch, c: Batch, size: int) -> WorkingSet:
    """The atoms in use and those that want to enter, then those with the least slack."""
    problem, unit = engine.problem, engine.unit
    slack = jnp.where(z != 0, -jnp.inf, (problem.lam - problem.magnitude(c)) * unit)

    # Bisection is several times faster than sorting.
    def widen(limit: Array, step: Array) -> tuple[Array, None]:
        room = (slack < limit + step).sum(-1, z.dtype, keepdims=True) <= size
        return limit + step * room, None

    steps = (problem.lam * unit).max() / 2 ** jnp.arange(1, 6, dtype=z.dtype)
    limit, _ = lax.scan(widen, jnp.zeros_like(z[:, :1]), steps)
    return gather(problem, unit, slack < limit, size)


def gather(
    problem: Problem, unit: Float[Array, " p"], inside: Bool[Array, "n p"], size: int
) -> WorkingSet:
    """The atoms that are ``inside``, and as many others as there is room for."""
    atoms = _first_indices(inside, size)
    lam = problem.lam[atoms] if problem.lam.ndim else None
    return WorkingSet(atoms, _grams(problem, atoms), lam, unit[atoms])


def _first_indices(inside: Bool[Array, "n p"], size: int) -> UInt[Array, "n size"]:
    """The start of a stable ``argsort(~inside)``, many times faster, by counting bits in words."""
    bits = jnp.pad(inside, [(0, 0), (0, -inside.shape[1] % 32)]).reshape(len(inside), -1, 32)
    words = (bits.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)).sum(-1, jnp.uint32)
    half, words = words.shape[1], jnp.concatenate([words, ~words], -1)
    counts, rank = lax.population_count(words), jnp.arange(size, dtype=jnp.uint32)
    ends = jnp.cumsum(counts, -1, jnp.uint32)
    which = (ends[:, :, None] <= rank).sum(1, jnp.uint32)
    word, before = (
        jnp.take_along_axis(a, which, -1, mode="promise_in_bounds") for a in (words, ends - counts)
    )

    def refine(i: Array, index: Array) -> Array:
        further = index + (16 >> i).astype(jnp.uint32)
        below = lax.population_count(word & ((1 << (further & 31)) - 1))
        return jnp.where(before + below <= rank, further, index)

    # Unrolled, XLA would repeat this search for every entry of the Gram matrices.
    return lax.fori_loop(0, 5, refine, which % half * 32)


def _grams(problem: Problem, atoms: UInt[Array, "n w"]) -> Float[Array, "n w w"]:
    """Look the products up if possible."""
    if (gram := _table(problem)) is None:
        chosen = problem.dictionary.T[atoms]
        return matmul(chosen, chosen.mT)
    # Left alone, XLA flattens this lookup and takes up to five times as long. A slice stops that.
    atoms = jnp.pad(atoms, [(0, 1), (0, 0)])
    pairs = atoms[:, :, None] * problem.atoms + atoms[:, None]
    return gram.ravel().at[pairs].get(mode="promise_in_bounds")[:-1]

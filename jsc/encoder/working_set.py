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
from jaxtyping import Array, Bool, Float, Int, UInt

from jsc import devices, rows
from jsc.encoder import stepping
from jsc.encoder.problem import Problem, gram_matrix, matmul
from jsc.encoder.solvers import Batch, Engine, Iterate, Solver
from jsc.encoder.stepping import State, Task

# A row within this factor of its aim has too few steps left to repay the gathering.
_WORTHWHILE = 3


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

    def place(self, whole: Batch, part: Float[Array, "n w"]) -> Batch:
        """``whole``, with the entries of these atoms replaced."""
        return jnp.put_along_axis(whole, self.atoms, part, -1, inplace=False)


def width(problem: Problem) -> int:
    """How many atoms a working set holds, or 0 where one would not pay.

    XLA runs the small steps on one core and the full ones on all, so the more cores there are,
    the more a working set has to save. On an accelerator it is never used.
    """
    d, p = problem.dictionary.shape
    size = min(d // 2, 4 * math.isqrt(p), 512) // 16 * 16
    if size < 32 or jax.default_backend() != "cpu":
        return 0
    # In nanoseconds on one core of an AMD EPYC: the product, and the passes over each vector.
    full, small = p * min(p, 2 * d) / 130 + 1.3 * p, size**2 / 29 + 1.3 * size
    return size if full / small >= 3 * devices.cores_each() ** 0.75 else 0


def block_rows(problem: Problem) -> int:
    """How many working sets to hold at once, so that their matrices stay in the cache."""
    return min(2**21 // width(problem) ** 2, 200)


def suits(problem: Problem, state: State, task: Task) -> Bool[Array, " n"]:
    """Which rows are far from done, with a spare place for each atom that wants to enter."""
    z, descent = state.now.z, state.slope.descent
    places = jnp.where(z != 0, 1, jnp.where(descent != 0, 2, 0).astype(z.dtype)).sum(-1)
    return (places <= width(problem)) & (state.slope.violation > _WORTHWHILE * task.aim)


def descend(
    solver: Solver, engine: Engine, state: State, task: Task
) -> tuple[Batch, Int[Array, " n"]]:
    """Carry on each live row within its working set, and return the codes and step counts."""

    def in_block(start: tuple[Batch, Array], data: tuple, real: Array) -> tuple[Batch, Array]:
        (z, steps), (c, memory, task) = start, data
        chosen = choose(engine, z, c)
        now, b = jax.tree.map(
            lambda a: chosen.pick(a) if a.ndim == 2 else a, (Iterate(z, c, memory), task.b)
        )
        end = rows.until_done(
            lambda state, data: stepping.step(solver, data[1].narrow(engine), state, data[0]),
            lambda state, data: stepping.live(state, data[0]),
            stepping.measure(chosen.narrow(engine), now, steps),
            (Task(b, task.aim, task.last_step * real), chosen),
            levels=2,
        )
        return chosen.place(z, end.now.z), end.steps

    (z, c, memory), _, steps = state
    block = block_rows(engine.problem)
    return rows.update(in_block, stepping.live(state, task), (z, steps), (c, memory, task), block)


def choose(engine: Engine, z: Batch, c: Batch) -> WorkingSet:
    """The atoms in use and those that want to enter, then those with the least slack."""
    problem, unit, _ = engine
    size = width(problem)
    slack = jnp.where(z != 0, -jnp.inf, (problem.lam - problem.magnitude(c)) * unit)

    # Bisection is several times faster than sorting.
    limit, reach = jnp.zeros_like(z[:, :1]), (problem.lam * unit).max()
    for halving in range(1, 6):
        wider = limit + reach / 2**halving
        limit = jnp.where((slack < wider).sum(-1, z.dtype, keepdims=True) <= size, wider, limit)
    return gather(problem, unit, slack < limit)


def gather(problem: Problem, unit: Float[Array, " p"], inside: Bool[Array, "n p"]) -> WorkingSet:
    """The atoms that are ``inside``, and as many others as there is room for."""
    atoms = _first_indices(inside, width(problem))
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
    """Look the products up in the Gram matrix, unless making that would cost more."""
    entries = problem.atoms**2
    if entries >= 2**31 or (problem.gram is None and entries > atoms.size * atoms.shape[1]):
        chosen = problem.dictionary.T[atoms]
        return matmul(chosen, chosen.mT)
    gram = gram_matrix(problem.dictionary) if problem.gram is None else problem.gram
    pairs = atoms[:, :, None] * problem.atoms + atoms[:, None]
    return gram.ravel().at[pairs].get(mode="promise_in_bounds")

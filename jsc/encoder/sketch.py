"""A stand-in of low rank for a large Gram matrix, for the head start.

Atoms learned from images lie close to a subspace of a few hundred dimensions.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jsc.encoder.problem import Problem, inverse_root, matmul

_ENOUGH = 0.92  # of the atoms' squared length


class Sketch(NamedTuple):
    """For unit atoms, ``G ≈ H + diag(missed)`` with ``H·(H + shift·I)⁻¹ = rootᵀ·root``."""

    root: Float[Array, "rank p"]
    missed: Float[Array, " p"]
    suffices: Bool[Array, ""]


def sketch(problem: Problem, unit: Float[Array, " p"], shift: float) -> Sketch | None:
    """Nyström's approximation after a step of subspace iteration; ``None`` for a small problem."""
    d, p = problem.dictionary.shape
    if min(p, 2 * d) < 512:
        return None
    rank = round(6 * min(d, p) ** 0.5 / 32) * 32
    problem = dataclasses.replace(problem, l2=jnp.zeros_like(problem.l2))

    def with_product(root: Array) -> tuple[Array, Array]:
        return root, problem.curvature(root * unit) * unit

    def refine(_: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        root, pushed = now
        ridge = 1e-3 * jnp.eye(rank, dtype=unit.dtype)  # the atoms may span less than the rank
        small = matmul(pushed, (pushed + shift * root).T) + ridge
        return with_product(matmul(inverse_root(small), pushed))

    some = jnp.arange(p) == p // rank * jnp.arange(rank)[:, None]
    root, pushed = with_product(some.astype(unit.dtype))
    # Few eigenvalues can hold most of the trace only if their squares add up to this much.
    hopeful = (pushed**2).sum() > _ENOUGH**2 * p
    root, pushed = lax.fori_loop(0, 2 * hopeful, refine, (root, pushed))
    missed = (problem.atom_norms() * unit) ** 2 - (root * (pushed + shift * root)).sum(0)
    suffices = hopeful & (jnp.abs(missed).mean() < 1 - _ENOUGH)
    return Sketch(root, jnp.where(suffices, jnp.maximum(missed, 0), 0), suffices)

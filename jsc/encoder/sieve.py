"""Prove that most atoms are not in a code, from an estimate of ``Dᵀx`` in integers, on a CPU.

For unit atoms, atom ``j`` has the correlation ``dⱼᵀx − Σᵢ Gⱼᵢzᵢ``. The estimate gives the first
term with a bounded error. The second is at most the atom's largest overlap times ``‖z‖₁``, and a
code with KKT residual ``κ`` has ``(λ − κ)·‖z‖₁ ≤ (x − Dz)ᵀDz ≤ ‖x‖²/4``. So the atoms that fall
through the sieve meet the optimality conditions at any code that is solved on the rest.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jsc.encoder import estimates
from jsc.encoder.estimates import UNDERFLOW, Dense, Estimate, Sparse
from jsc.encoder.problem import Problem, norm


class Sieve(NamedTuple):
    """A problem, and its atoms scaled to unit length and rounded."""

    problem: Problem
    unit: Float[Array, " p"]
    least: Float[Array, ""]  # the smallest λ
    atoms: Dense | Sparse
    overlap: Float[Array, " p"]  # the largest cosine with another atom

    @classmethod
    def of(cls, problem: Problem, unit: Float[Array, " p"]) -> Self:
        """For a problem with its Gram matrix, and the inverse norms of its atoms."""
        atoms = estimates.kind().of(problem.dictionary, unit)
        return cls(problem, unit, (problem.lam * unit).min(), atoms, problem.overlaps())

    def candidates(self, estimate: Estimate, tol: Float[Array, "*n"]) -> Bool[Array, "*n p"]:
        """The atoms that a code with a violation under ``tol`` may need."""
        (b, size, error), lam = estimate, self.problem.lam * self.unit
        mass = size**2 / (4 * jnp.maximum(self.least - tol, 0))
        # This covers the rounding of the product's sums, of the Gram matrix and of the test itself.
        error += (len(self.problem.dictionary) + 8) * 2.0**-22 * (size + mass) + UNDERFLOW
        size, error, mass = (a[..., None] for a in (size, error, mass))
        doubt = error + (size + error) * self.atoms.error + mass * self.overlap
        return ~(self.problem.magnitude(b) + doubt <= lam) | ~jnp.isfinite(b)

    def expected(self, x: Float[Array, "n d"]) -> Float[Array, ""]:
        """About how many `candidates` a signal has, not counting invalid ones."""
        b, size = self.problem.correlate(x) * self.unit, norm(x)
        kept = self.candidates(Estimate(b, size, self.atoms.likely_error(x, size)), 0 * size)
        return (kept & jnp.isfinite(size)[:, None]).sum() / len(x)

"""Prove that most atoms are not in a code, from a product of 8-bit integers, on a CPU.

For unit atoms, atom ``j`` has the correlation ``dⱼᵀx − Σᵢ Gⱼᵢzᵢ``. The rough product gives the
first term with a bounded error. The second is at most the atom's largest overlap times ``‖z‖₁``,
and a code with KKT residual ``κ`` has ``(λ − κ)·‖z‖₁ ≤ (x − Dz)ᵀDz ≤ ‖x‖²/4``. So the atoms that
fall through the sieve meet the optimality conditions at any code that is solved on the rest.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int8

from jsc import kernels
from jsc.encoder.problem import Problem, norm
from jsc.encoder.solvers import Batch
from jsc.kernels import Vector

MAX_DIMENSIONS = 2**17
"""A longer sum of 8-bit products could overflow."""
_UNDERFLOW = 1e-15  # a norm that covers whatever rounds to zero


class Rounded(NamedTuple):
    """Rows as ``rough·scale``, with their norms and the norms of the differences, or more."""

    rough: Int8[Array, "n d"]
    scale: Float[Array, " n"]
    size: Float[Array, " n"]
    error: Float[Array, " n"]


def rounded(a: Float[Array, "n d"]) -> Rounded:
    """Round each row to 8-bit integers."""

    def round_row(_: object, a: Vector) -> Rounded:
        scale = (kernels.largest(a) + _UNDERFLOW) / 127
        steps = a * (1 / scale)
        whole = jnp.rint(steps)
        error = scale * kernels.norm(steps - whole)
        return Rounded(whole.astype(jnp.int8), scale, kernels.norm(a), error)

    return kernels.each_row(round_row, (), a)


class Sieve(NamedTuple):
    """A problem, and its atoms scaled to unit length and `rounded`."""

    problem: Problem
    unit: Float[Array, " p"]
    rough: Int8[Array, "d p"]
    scale: Float[Array, " p"]
    error: Float[Array, " p"]
    overlap: Float[Array, " p"]  # the largest cosine with another atom

    @classmethod
    def of(cls, problem: Problem, unit: Float[Array, " p"]) -> Self:
        """For a problem with its Gram matrix, and the inverse norms of its atoms."""
        rough, scale, _, error = rounded(problem.dictionary.T)
        error = (error + _UNDERFLOW) * unit
        return cls(problem, unit, rough.T, scale * unit, error, problem.overlaps())

    def candidates(self, x: Rounded, tol: Float[Array, " n"]) -> Bool[Array, "n p"]:
        """The atoms that a code with a violation under ``tol`` may need."""
        b = jnp.matmul(x.rough, self.rough, precision="highest", preferred_element_type=jnp.int32)
        return self._kept(b * x.scale[:, None] * self.scale, x.size, x.error, tol)

    def expected(self, x: Float[Array, "n d"]) -> Float[Array, ""]:
        """About how many `candidates` a signal has, not counting invalid ones."""
        b, size = self.problem.correlate(x) * self.unit, norm(x)
        kept = self._kept(b, size, size * self.error.min(), jnp.zeros_like(size))
        return (kept & jnp.isfinite(size)[:, None]).sum() / len(x)

    def _kept(
        self, b: Batch, size: Float[Array, " n"], error: Float[Array, " n"], tol: Float[Array, " n"]
    ) -> Bool[Array, "n p"]:
        lam = self.problem.lam * self.unit
        mass = size**2 / (4 * jnp.maximum(lam.min() - tol, 0))
        # This covers the rounding of the product's sums, of the Gram matrix and of the test itself.
        error += (len(self.rough) + 8) * 2.0**-22 * (size + mass) + _UNDERFLOW
        doubt = error[:, None] + (size + error)[:, None] * self.error + mass[:, None] * self.overlap
        return ~(self.problem.magnitude(b) + doubt <= lam) | ~jnp.isfinite(b)

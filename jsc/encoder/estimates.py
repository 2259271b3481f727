"""``Dᵀx`` for unit atoms in small integers, with a bound on the error, on a CPU.

For each atom, ``|estimate.b − Dᵀx| ≤ estimate.error + (‖x‖ + estimate.error)·atoms.error``, up to
the rounding of sums in floating point.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8, Int16

from jsc import hardware, kernels
from jsc.kernels import Index, Vector, at

UNDERFLOW = 1e-15
"""A norm that covers whatever rounds to zero."""
_ONE = 32000  # in 16 bits, with room for rounding
_MOST_SHARE = 0.5  # of a signal's entries; with more off its level, little is saved


class Estimate(NamedTuple):
    """Rough correlations, the signals' norms, and the errors that do not depend on the atom."""

    b: Float[Array, "*n p"]
    size: Float[Array, "*n"]
    error: Float[Array, "*n"]


class Dense(NamedTuple):
    """Atoms in 8 bits, for one product with a whole batch."""

    rough: Int8[Array, "d p"]
    scale: Float[Array, " p"]
    error: Float[Array, " p"]

    @property
    def by_row(self) -> bool:
        """Whether `estimate` takes one signal, inside a kernel."""
        return False

    @staticmethod
    def suits(dimensions: int, signals: int, cores: int) -> bool:
        """A longer sum could overflow. Half as many signals barely repay the tables."""
        return dimensions <= 2**17 and signals >= 4096

    @classmethod
    def of(cls, dictionary: Float[Array, "d p"], unit: Float[Array, " p"]) -> Self:
        """Given the inverse norms of the atoms."""
        rough, scale, _, error = kernels.each_row(_in_bytes, (), dictionary.T)
        return cls(rough.T, scale * unit, (error + UNDERFLOW) * unit)

    def estimate(self, x: Float[Array, "n d"]) -> Estimate:
        """For a batch."""
        rough, scale, size, error = kernels.each_row(_in_bytes, (), x)
        b = jnp.matmul(rough, self.rough, precision="highest", preferred_element_type=jnp.int32)
        return Estimate(b * scale[:, None] * self.scale, size, error)

    def likely_error(self, x: Float[Array, "n d"], size: Float[Array, " n"]) -> Float[Array, " n"]:
        """Signals round about as well as atoms do."""
        return size * self.error.min()


def _in_bytes(_: object, a: Vector) -> tuple[Int8[Array, " k"], Array, Array, Array]:
    """``a`` as ``rough·scale``, with its norm and the norm of the difference."""
    scale = (kernels.largest(a) + UNDERFLOW) / 127
    steps = a * (1 / scale)
    whole = jnp.rint(steps)
    return whole.astype(jnp.int8), scale, kernels.norm(a), scale * kernels.norm(steps - whole)


class Sparse(NamedTuple):
    """Atoms in 16 bits, for signals whose entries are mostly equal, such as digits on a page.

    For any level ``c``, ``Dᵀx = c·Dᵀ1 + Σ (xᵢ − c)·D[i]``, and entries at that level drop out.
    """

    rough: Int16[Array, "d p"]
    sums: Float[Array, " p"]
    error: Float[Array, " p"]

    @property
    def by_row(self) -> bool:
        """Whether `estimate` takes one signal, inside a kernel."""
        return True

    @staticmethod
    def suits(dimensions: int, signals: int, cores: int) -> bool:
        """A kernel runs on one core. The error grows with the number of terms.

        Fewer signals would save too little to repay compiling.
        """
        return cores == 1 and dimensions <= 4096 and signals >= 1000

    @classmethod
    def of(cls, dictionary: Float[Array, "d p"], unit: Float[Array, " p"]) -> Self:
        """Given the inverse norms of the atoms."""
        rough = _in_shorts(dictionary * (_ONE * unit))
        return cls(rough, dictionary.sum(0) * unit, UNDERFLOW * unit)

    def estimate(self, x: Float[Array, " d"]) -> Estimate:
        """For one signal."""
        size = kernels.norm(x)
        level, reach = _level(x, size)
        weights = _in_shorts((level - x) * (_ONE / reach))

        def subtract(i: Index, counts: Array, now: tuple[Array, Index]) -> tuple[Array, Index]:
            """An entry at the level has weight zero, so a visit there changes nothing."""
            return now[0] - _high_half(at(weights, i), at(self.rough, i)), now[1] + counts

        start = jnp.zeros_like(self.rough[0]), jnp.uint32(0)
        total, terms = kernels.visit(x != level, subtract, start)
        total -= (terms // 2).astype(jnp.int16)  # each term lacks between zero and one
        b = total * (reach * (2**16 / _ONE**2)) + level * self.sums
        return Estimate(b, size, _error(reach, terms.astype(x.dtype)))

    def likely_error(self, x: Float[Array, "n d"], size: Float[Array, " n"]) -> Float[Array, " n"]:
        """Infinite if the signals have too many terms on average."""
        level, reach = _level(x, size)
        terms = (x != level[:, None]).sum(-1, x.dtype)
        return jnp.where(terms.mean() <= _MOST_SHARE * x.shape[-1], _error(reach, terms), jnp.inf)


def _level(x: Float[Array, "*n d"], size: Float[Array, "*n"]) -> tuple[Array, Array]:
    """A level ``c``, and its reach: ``‖x − c‖`` or more.

    It is the median of three entries at the ends, or zero if half the entries cannot be so large.
    """
    root, first, second, last = x.shape[-1] ** 0.5, x[..., 0], x[..., 1], x[..., -1]
    level = jnp.clip(second, jnp.minimum(first, last), jnp.maximum(first, last))
    level = jnp.where(root * jnp.abs(level) <= 2**0.5 * size, level, 0)
    return level, size + root * jnp.abs(level) + UNDERFLOW


def _error(reach: Float[Array, "*n"], terms: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Dropping the products' low halves costs ``(terms + 1)·2¹⁵/_ONE²`` of the ``reach``.

    Rounding each of the two factors costs about ``√terms/2_ONE``.
    """
    return reach * (1.03 * (terms + 1) + 1.1 * jnp.sqrt(terms)) / _ONE


def _in_shorts(a: Float[Array, "..."]) -> Int16[Array, "..."]:
    """The nearest integers, which adding 1.5·2²³ leaves in the last bits. A cast is slower."""
    shifted = a.astype(jnp.float32) + 1.5 * 2**23
    return lax.bitcast_convert_type(shifted, jnp.int32).astype(jnp.int16)


def _high_half(a: Int16[Array, ""], b: Int16[Array, " k"]) -> Int16[Array, " k"]:
    """``⌊a·b/2¹⁶⌋``, which a CPU does in one instruction."""
    return (a.astype(jnp.int32) * b.astype(jnp.int32) >> 16).astype(jnp.int16)


def kind() -> type[Dense | Sparse]:
    """The faster on this CPU."""
    return Dense if hardware.multiplies_fast("int8") else Sparse

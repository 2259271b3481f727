"""The Lasso problem that a batch of signals shares: a dictionary and a penalty.

    F(z) = ½‖x − Dz‖² + Σ λᵢ|zᵢ| + ½·l2·‖z‖²,    optionally with z ≥ 0

Solvers see a signal only through its linear term ``b = Dᵀx`` and the correlations
``c = b − (DᵀD + l2·I)z``. Subtracting ``t·g`` from ``b`` tilts the problem by ``t·gᵀz``.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jsc import inputs, kernels
from jsc.inputs import ArrayLike

Codes = Float[Array, "*batch p"]
Signals = Float[Array, "*batch d"]
NEARLY_ORTHOGONAL = 0.1
"""Below this overlap, plain fixed-point steps gain about as much as conjugate ones, for less."""
_TABLE_ENTRIES = 2**28  # 1 GB in float32


def matmul(a: Array, b: Array) -> Array:
    """A product in full precision, whatever the device's default (TF32, bfloat16)."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def inner(a: Float[Array, "... k"], b: Float[Array, "... k"]) -> Float[Array, "..."]:
    """Inner products along the last axis."""
    return (a * b).sum(-1)


def norm(a: Float[Array, "... k"]) -> Float[Array, "..."]:
    """Euclidean norms along the last axis."""
    return jnp.sqrt(inner(a, a))


def off_diagonal(gram: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """The magnitudes of the entries, with zeros on the diagonal."""
    return jnp.where(jnp.eye(len(gram), dtype=bool), 0, jnp.abs(gram))


def inverse_root(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The lower triangular ``R`` with ``R·A·Rᵀ = I``."""
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lax.linalg.cholesky(matrix), eye, left_side=True, lower=True)


class Crowding(NamedTuple):
    """The squared cosines between atoms."""

    mean: Float[Array, ""]
    largest: Float[Array, ""]


@jax.custom_jvp
def gram_matrix(dictionary: Float[Array, "d p"]) -> Float[Array, "p p"]:
    """``DᵀD``, whose derivative takes one product instead of two."""
    # If a jitted function closes over the dictionary, XLA would spend minutes folding this.
    dictionary, (d, p) = lax.optimization_barrier(dictionary), dictionary.shape
    if d < 256 or not 512 <= p <= 4 * d or jax.default_backend() != "cpu":
        return matmul(dictionary.T, dictionary)
    # Four strips cover the upper triangle with 5/8 of the work, which repays copying them.
    size = -(-p // 4)
    strips = (
        jnp.pad(matmul(dictionary[:, i : i + size].T, dictionary[:, i:]), ((0, 0), (i, 0)))
        for i in range(0, p, size)
    )
    upper = jnp.concatenate(list(strips))
    return jnp.where(jnp.tri(p, dtype=bool), upper.T, upper)


@gram_matrix.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = matmul(primals[0].T, tangents[0])
    return gram_matrix(primals[0]), half + half.T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A dictionary and a penalty. `prepared` adds what solvers reuse across signals."""

    dictionary: Float[Array, "d p"]
    lam: Float[Array, "*p"]
    l2: Float[Array, ""]
    positive: bool = dataclasses.field(metadata={"static": True})
    gram: Float[Array, "p p"] | None = None
    table: Float[Array, "p p"] | None = None  # a Gram matrix too large to multiply by, for look-ups

    @property
    def atoms(self) -> int:
        """The number of atoms, ``p``."""
        return self.dictionary.shape[1]

    @property
    def wants_gram(self) -> bool:
        """Whether one product with the Gram matrix is cheaper than two with ``D``."""
        return self.atoms < 2 * len(self.dictionary)

    @property
    def products(self) -> Float[Array, "p p"] | None:
        """The Gram matrix, if there is one to look products up in."""
        return self.table if self.gram is None else self.gram

    def tabulated(self, signals: int) -> Self:
        """`prepared`, and on a CPU with a table, if so many ``signals`` repay that."""
        # Without the matrix a signal costs about 128 of its rows, and more where p is too small for
        # working sets to help.
        if signals <= max(self.atoms // 128 - 7, 1):
            return self
        problem = self.prepared()
        if problem.products is None and kernels.available() and self.atoms**2 <= _TABLE_ENTRIES:
            return dataclasses.replace(problem, table=gram_matrix(self.dictionary))
        return problem

    def prepared(self) -> Self:
        """With the Gram matrix, if it pays and is not there yet."""
        if self.gram is not None or not self.wants_gram:
            return self
        return dataclasses.replace(self, gram=gram_matrix(self.dictionary))

    def atom_norms(self) -> Float[Array, " p"]:
        """The length of each atom."""
        return jnp.sqrt((self.dictionary**2).sum(0))

    def inverse_norms(self) -> Float[Array, " p"]:
        """What scales each atom to unit length; 1 for an empty atom."""
        norms = self.atom_norms()
        return 1 / jnp.where(norms > 0, norms, 1)

    def overlaps(self) -> Float[Array, " p"]:
        """Each atom's largest cosine with another; taken as 1 where there is no Gram matrix."""
        unit = self.inverse_norms()
        if self.gram is None:
            return jnp.ones_like(unit)
        return off_diagonal(self.gram * unit * unit[:, None]).max(0)

    def crowding(self) -> Crowding:
        """From a sample of the atoms, each beside all others. 1 where there is no Gram matrix."""
        unit, index = self.inverse_norms(), jnp.arange(self.atoms)
        if self.products is None:
            return Crowding(*jnp.ones(2, unit.dtype))
        some = slice(None, None, max(self.atoms // 256, 1))
        cosines = self.products[some] * unit * unit[some, None]
        squares = jnp.where(index == index[some, None], 0, cosines**2)
        return Crowding(squares.mean(), squares.max())

    def correlate(self, x: Signals) -> Codes:
        """``Dᵀx``."""
        if x.shape[:-1] == (1,):  # XLA adds up one row term by term, which is slow and inaccurate
            return self.correlate(lax.optimization_barrier(jnp.tile(x, (2, 1))))[:1]
        return matmul(x, self.dictionary)

    def synthesize(self, z: Codes) -> Signals:
        """``Dz``."""
        return matmul(z, self.dictionary.T)

    def curvature(self, z: Codes) -> Codes:
        """``(DᵀD + l2·I)z``."""
        if self.gram is None:
            return self.correlate(self.synthesize(z)) + self.l2 * z
        return matmul(z, self.gram) + self.l2 * z

    def magnitude(self, c: Codes) -> Codes:
        """The side of ``c`` that optimality holds at or below ``lam``."""
        return c if self.positive else jnp.abs(c)

    def usable(self, z: Codes) -> Codes:
        """``z``, with zeros for entries that are not finite or break the sign constraint."""
        return jnp.where(jnp.isfinite(z) & (self.magnitude(z) > 0), z, 0)

    def shrink(self, c: Codes, step: Array | float = 1.0) -> Codes:
        """The proximal map of ``step`` times the ℓ1 penalty: soft thresholding."""
        threshold = step * self.lam
        # `clip` takes several instructions more, to keep a NaN that the difference keeps anyway.
        held = jnp.where(c < threshold, c, threshold)
        return c - (held if self.positive else jnp.where(held > -threshold, held, -threshold))

    def descent(self, z: Codes, c: Codes) -> Codes:
        """The steepest descent direction of ``F``. Its largest entry is the KKT residual."""
        return jnp.where(z > 0, c - self.lam, jnp.where(z < 0, c + self.lam, self.shrink(c)))

    def is_valid(self) -> Bool[Array, ""]:
        """The traced counterpart of `check`."""
        penalty = (jnp.isfinite(self.lam) & (self.lam > 0)).all() & (self.l2 >= 0)
        return penalty & jnp.isfinite(self.l2) & jnp.isfinite(self.atom_norms().sum())

    def check(self) -> None:
        """Raise if a concrete part is invalid."""
        inputs.check_positive(self.lam, "lam")
        inputs.check_positive(self.l2, "l2", or_zero=True)
        inputs.check_finite(self.dictionary, "The dictionary")


def pose(
    dictionary: ArrayLike, x: ArrayLike, lam: ArrayLike, l2: ArrayLike, positive: bool
) -> tuple[Problem, Signals]:
    """Check the shapes of a user's arguments and give them one working type."""
    dictionary, x = inputs.numbers(dictionary, "The dictionary"), inputs.numbers(x, "x")
    lam, l2 = inputs.numbers(lam, "lam"), inputs.numbers(l2, "l2")
    inputs.check_dictionary(dictionary)
    inputs.check_signals(dictionary, x)
    if lam.shape not in ((), dictionary.shape[1:]):
        raise ValueError(
            f"lam must be a scalar or one weight per atom, {dictionary.shape[1:]}; got shape "
            f"{lam.shape}. For one value per signal, use jax.vmap."
        )
    if l2.shape:
        raise ValueError(f"l2 must be a scalar; got shape {l2.shape}.")
    dtype = inputs.working_dtype(dictionary, x)
    dictionary, x, lam, l2 = (inputs.cast(array, dtype) for array in (dictionary, x, lam, l2))
    return Problem(dictionary, lam, l2, bool(positive)), x

"""Floating-point results with proven error bounds. ``docs/certificates.md`` derives them.

Every bound also covers the rounding of the model's own numbers to the working type.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jsc.encoder.problem import Problem, inner, matmul, norm
from jsc.encoder.solvers import Batch
from jsc.model import Classifier

MAX_TERMS = 2**18
"""The most dimensions or atoms for which `gamma` is proven."""


def gamma(roundings: Array | int, dtype: np.dtype) -> Array:
    """A bound on the relative error that this many roundings add up to.

    It is a fifth above the textbook ``n·u``, which pays for second-order terms and for the
    rounding of the bounds themselves. float64 is treated as 43 bits, which leaves room for the
    rounding of `jsc.verify`.
    """
    return 0.6 * max(float(jnp.finfo(dtype).eps), 2.0**-42) * jnp.asarray(roundings, dtype)


def raised(size: Array) -> Array:
    """A magnitude, raised enough that relative bounds on it also cover underflow."""
    kind = jnp.finfo(size.dtype)
    return size + float(np.sqrt(kind.tiny) / kind.eps)


def accurate_product(
    a: Float[Array, "n d"], b: Float[Array, "d p"]
) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
    """``a @ b``, and per row a factor that bounds the error when multiplied by ``‖aᵢ‖‖bⱼ‖``.

    The leading halves of the numbers multiply exactly, in any order of summation, so the usual
    ``γ(d)`` applies to small remainders only.
    """
    a, b = lax.optimization_barrier((a, b))  # keeps XLA from folding constants, very slowly
    a_high, a_low, a_share = _split(a)
    b_high, b_low, b_share = _split(b.T)
    product = matmul(a_high, b_high.T) + (matmul(a_high, b_low.T) + matmul(a_low, b))
    share = a_share + (1 + a_share) * b_share.max()
    return product, gamma(len(b) + 1, a.dtype) * share + gamma(1, a.dtype)


def _split(a: Float[Array, "n d"]) -> tuple[Array, Array, Float[Array, " n"]]:
    """``a = high + low`` exactly, ``high`` on a coarse grid per row; and ``‖low‖ / ‖a‖``."""
    size, digits = raised(norm(a)), jnp.finfo(a.dtype).nmant
    bits = lax.bitcast_convert_type(size, np.dtype(f"u{a.dtype.itemsize}"))
    power_of_two = lax.bitcast_convert_type(bits >> digits << digits, a.dtype)
    grid = power_of_two[:, None] * 2.0 ** (1 - (digits - 1) // 2)
    high = jnp.round(a / grid) * grid
    return high, a - high, norm(a - high) / size


def with_accurate_gram(problem: Problem) -> tuple[Problem, Float[Array, ""]]:
    """A prepared problem, and the factor that bounds the error of ``dᵢᵀdⱼ`` in its products."""
    dictionary = problem.dictionary
    if not problem.wants_gram:
        return problem, gamma(len(dictionary), dictionary.dtype)
    gram, factor = accurate_product(dictionary.T, dictionary)
    return dataclasses.replace(problem, gram=gram), factor.max()


class Anchor(NamedTuple):
    """What both certificates need to know about a code ``z``, converged or not."""

    z: Batch
    residual: Float[Array, "n d"]  # r, the computed x − Dz
    drift: Float[Array, " n"]  # bounds the distance from r to the exact x − Dz
    reach: Float[Array, " n"]  # bounds √(‖r‖² + l2·‖z‖²)
    c: Batch  # Dᵀr − l2·z
    c_error: Batch
    label: Int[Array, " n"]
    margin: Float[Array, "n K"]  # at most the exact margin of `label` over each class at z
    extent: Float[Array, " n"]  # ‖x‖ + Σ‖dᵢ‖|zᵢ|
    blur: Float[Array, " n"]  # bounds how far rounding to the working type moved x


def anchor(classifier: Classifier, x: Float[Array, "n d"], z: Batch) -> Anchor:
    """Evaluate a code with error bounds."""
    problem, dtype = classifier.problem, x.dtype
    z = jnp.maximum(z, 0) if problem.positive else z
    lengths, terms = raised(problem.atom_norms()), (z != 0).sum(-1)
    residual = x - problem.synthesize(z)
    size = raised(norm(residual))
    c, factor = accurate_product(residual, problem.dictionary)
    c_error = ((factor + gamma(5, dtype)) * size)[:, None] * lengths
    c_error += gamma(6, dtype) * raised(problem.l2) * jnp.abs(z)

    scores = classifier.scores(z)
    bulk = matmul(jnp.abs(z), raised(jnp.abs(classifier.weights))) + jnp.abs(classifier.bias)
    error = gamma(terms + 6, dtype)[:, None] * raised(bulk)
    label = scores.argmax(-1).astype(jnp.int32)
    extent = raised(inner(jnp.abs(z), lengths) + norm(x))
    return Anchor(
        z=z,
        residual=residual,
        drift=gamma(terms + 3, dtype) * extent,
        reach=1.1 * raised(jnp.sqrt(size**2 + problem.l2 * inner(z, z))),
        c=c - problem.l2 * z,
        c_error=c_error,
        label=label,
        margin=jnp.take_along_axis(scores - error, label[:, None], -1) - (scores + error),
        extent=extent,
        blur=gamma(2, dtype) * raised(norm(x)),
    )

"""The radius that a witness proves. The soundness of the dual certificate rests on this file
and on `jsc.certificates.rounding`; the search only proposes witnesses.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jsc import kernels
from jsc.certificates.rounding import Anchor, gamma, raised
from jsc.encoder.solvers import Batch
from jsc.model import Classifier


class Witness(NamedTuple):
    """The evidence for a radius, which `verify` checks with no solver.

    Against class ``j`` the dual point is ``u = residual − D·shift[j]`` with ``t = tilt[j]``,
    both scaled down until they are feasible. The label's own entries are zero.

    Attributes:
        code: The code ``ẑ`` of the signal.
        residual: ``x − Dẑ``, as computed.
        shift: Per class, the tilted solution less ``ẑ``.
        tilt: Per class, ``t``.
    """

    code: Float[Array, "*batch p"]
    residual: Float[Array, "*batch d"]
    shift: Float[Array, "*batch K p"]
    tilt: Float[Array, "*batch K"]


def proven_energy(
    classifier: Classifier,
    gram_error: Float[Array, ""],
    at: Anchor,
    rival: Int[Array, " n"],
    shift: Batch,
    t: Float[Array, " n"],
) -> Float[Array, " n"]:
    """A lower bound on ``R²/2`` against one rival per row, for any ``shift`` and ``t ≥ 0``.

    With ``q = Dᵀu − t·g`` and the scaling ``θ`` that makes ``θ·q`` feasible,
    ``R²/2 = θ·t·margin − ½‖θu − r̂‖² − Σ(λ|ẑᵢ| − θ·ẑᵢqᵢ)``.
    """
    problem = classifier.problem
    margin = jnp.take_along_axis(at.margin, rival[:, None], -1)[:, 0]
    anchored = at.z, at.c, at.c_error, at.reach, at.drift, at.label
    return kernels.each_row(
        _energy_of_row,
        (problem, raised(problem.atom_norms()), classifier.weights.T, gram_error),
        (*anchored, rival, margin, t, shift, problem.curvature(shift)),
    )


def _energy_of_row(shared: tuple, row: tuple) -> Float[Array, ""]:
    problem, lengths, weights, gram_error = shared
    z, c, c_error, reach, drift, label, rival, margin, t, shift, pushed = row
    own, other = kernels.at(weights, label), kernels.at(weights, rival)
    dtype, terms, ridge = shift.dtype, kernels.count(shift != 0), raised(problem.l2)
    mass = raised(kernels.dot(jnp.abs(shift), lengths))
    q = c - pushed - t * (own - other)
    q_error = (
        c_error
        + (gram_error + gamma(terms + 6, dtype)) * mass * lengths
        + gamma(6, dtype) * ridge * jnp.abs(shift)
        + gamma(5, dtype) * t * raised(jnp.abs(own) + jnp.abs(other))
    )
    excess = kernels.largest(jnp.maximum(problem.magnitude(q) + q_error, 0) / problem.lam)
    theta = 1 / jnp.maximum(excess * (1 + gamma(12, dtype)), 1)

    stretch = jnp.maximum(kernels.dot(shift, pushed), 0)
    stretch += (gram_error + gamma(2 * terms + 8, dtype)) * mass**2
    stretch += gamma(terms + 8, dtype) * ridge * kernels.dot(shift, shift)
    distance = (1 - theta) * reach + theta * jnp.sqrt(stretch) + drift
    mismatch = problem.lam - theta * jnp.sign(z) * q
    mismatch += q_error + gamma(3, dtype) * problem.lam
    cost = distance**2 / 2 + kernels.dot(jnp.abs(z), mismatch)
    energy = theta * t * margin - cost * (1 + gamma(kernels.count(z != 0) + 24, dtype))
    proven = jnp.isfinite(energy) & jnp.isfinite(kernels.largest(q)) & (energy > 0) & (t >= 0)
    return jnp.where(proven, energy, 0)


def radius_of(energy: Float[Array, " n"], at: Anchor) -> Float[Array, " n"]:
    """``√(2·energy)``, rounded down, less the rounding of the signal itself."""
    # Room for the rounding of `verify`, so that it confirms float64 radii too.
    terms = at.z.shape[-1] + at.residual.shape[-1] + 8
    energy = jnp.maximum(energy - terms * 2.0**-50 * at.extent**2, 0)
    radius = jnp.sqrt(2 * energy) * (1 - gamma(8, energy.dtype)) - at.blur
    return jnp.where((radius > 0) & jnp.isfinite(radius), radius, 0)

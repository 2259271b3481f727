"""The paper's certificate (Equation 6), with the solver's error and rounding taken off."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc.certificates.gap import babel_of_gram, sorted_slack
from jsc.certificates.rounding import Anchor, accurate_product, gamma, raised
from jsc.encoder.problem import Problem, norm
from jsc.model import Classifier

UNIT_TOLERANCE = 1e-3
"""How far an atom's norm may be from 1. The bound allows for the difference."""


class PaperCertificate(NamedTuple):
    """What ``certify(method="paper")`` returns, per signal.

    Attributes:
        label: The predicted class, or `ABSTAIN`.
        radius: The smaller of the two terms; the label is constant strictly within it.
        s: The sparsity level that gives the largest radius; 0 where none gives any.
        gap_term: ``τ_s / 2``.
        margin_term: ``ρ·√(1 − μ_(s−1)) / c_W``.
    """

    label: Int[Array, "*batch"]
    radius: Float[Array, "*batch"]
    s: Int[Array, "*batch"]
    gap_term: Float[Array, "*batch"]
    margin_term: Float[Array, "*batch"]


class Constants(NamedTuple):
    """The parts of Equation 6 that depend on the model alone."""

    stiffness: Float[Array, " p"]  # entry s is at most √(1 − μ_(s−1)), or 0 if s is ruled out
    spread: Float[Array, ""]  # at least c_W


def has_unit_atoms(problem: Problem) -> Bool[Array, ""]:
    """Whether Equation 6 applies."""
    return (jnp.abs(problem.atom_norms() - 1) <= UNIT_TOLERANCE).all()


def constants(classifier: Classifier) -> Constants:
    """Bound the incoherence and the classifier's spread."""
    problem, weights = classifier.problem, classifier.weights.T
    dtype, s = weights.dtype, jnp.arange(problem.atoms)
    gram, factor = accurate_product(problem.dictionary.T, problem.dictionary)
    overlap = jnp.roll(babel_of_gram(gram), 1) * (1 + gamma(s + 2, dtype))
    # Gershgorin's theorem on any s atoms.
    least = gram.diagonal().min() - overlap - s.astype(dtype) * (factor.max() + gamma(8, dtype))
    usable = (s >= 1) & (least > 0) & has_unit_atoms(problem)
    spread = lax.map(lambda column: norm(weights - column).max(), weights).max()
    spread += gamma(2, dtype) * raised(norm(weights).max())
    return Constants(
        jnp.sqrt(jnp.where(usable, least, 0)),
        raised(spread) * (1 + gamma(problem.atoms + 16, dtype)),
    )


def bound(classifier: Classifier, fixed: Constants, at: Anchor) -> PaperCertificate:
    """Maximise Equation 6 over ``s``.

    On the ``s`` atoms of least slack the objective is strongly convex, so the exact
    reconstruction lies within ``‖descent‖ / stiffness`` of the computed one. Both terms lose
    that much.
    """
    problem, dtype = classifier.problem, at.z.dtype
    error = at.c_error + 1.01 * at.drift[:, None] + gamma(4, dtype) * problem.lam
    gap = sorted_slack(at.z, problem.lam - problem.magnitude(at.c) - error)
    root_s = jnp.sqrt(jnp.arange(problem.atoms, dtype=dtype))
    descent = norm(problem.descent(at.z, at.c))[:, None] + root_s * error.max(-1, keepdims=True)
    loss = 1.1 * raised(descent) / fixed.stiffness + at.blur[:, None]
    own = jax.nn.one_hot(at.label, classifier.classes, dtype=bool)
    margin = jnp.where(own, jnp.inf, at.margin).min(-1, keepdims=True)
    terms = jnp.stack([gap / 2, margin * fixed.stiffness / fixed.spread]) - loss
    terms = jnp.where((terms > 0) & jnp.isfinite(terms), terms * (1 - gamma(8, dtype)), 0)
    s = terms.min(0).argmax(-1)
    chosen = jnp.take_along_axis(terms, s[None, :, None], -1)[..., 0]
    return PaperCertificate(at.label, chosen.min(0), s.astype(jnp.int32), *chosen)

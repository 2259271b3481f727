"""The paper's bound on the robust generalisation gap (Theorem 4.1)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsc import inputs
from jsc.certificates.gap import babel, encoder_gap
from jsc.certificates.paper import UNIT_TOLERANCE, has_unit_atoms
from jsc.encoder.problem import norm
from jsc.inputs import ArrayLike
from jsc.model import Model, pose_model

_FAILURES = {
    "radius": "the radius is not below 1",
    "rip": "the RIP constant eta is not below 1",
    "gap": "the encoder gap is not above twice the radius",
    "samples": "there are too few samples",
    "binary": "the model has more than two classes",
    "no_bias": "the model has a bias",
    "plain_lasso": "the model has non-negative codes or an elastic-net term",
    "unit_atoms": "the atoms are not unit-norm",
    "unit_signals": "some signals have a norm above 1",
}


class GeneralizationBound(NamedTuple):
    """Theorem 4.1, evaluated. ``value`` is a bound only where ``valid``.

    Attributes:
        value: The sum of the three terms; infinite where ``eta ≥ 1``.
        terms: The covering term, the term for unseen samples that lack the gap, and the
            ``1/m`` term.
        conditions: Whether each of the theorem's conditions holds, by name.
        valid: Whether all of them hold.
        vacuous: Whether ``value`` is at least ``loss_bound``, which no gap can exceed.
        samples_needed: What ``m`` must exceed; infinite where no ``m`` will do.
        arguments: What the bound was evaluated at, as keywords of `generalization_bound`.
    """

    value: ArrayLike
    terms: tuple[ArrayLike, ArrayLike, ArrayLike]
    conditions: dict[str, ArrayLike]
    valid: ArrayLike
    vacuous: ArrayLike
    samples_needed: ArrayLike
    arguments: dict[str, ArrayLike]

    def explain(self) -> str:
        """One bound in words: its value, each condition that fails, and if it is vacuous."""
        if np.ndim(self.value):
            raise ValueError(f"explain describes one bound; this holds {np.size(self.value)}.")
        failures = [_FAILURES[name] for name, holds in self.conditions.items() if not holds]
        if failures:
            text = f"No bound: {'; '.join(failures)}. The formula gives {self.value:.3g}."
        else:
            text = f"The robust generalisation gap is at most {self.value:.3g}."
        if not self.conditions["samples"] and np.isfinite(self.samples_needed):
            text += f" It needs more than {math.floor(self.samples_needed):,} samples."
        if self.vacuous:
            text += f" It is vacuous: the loss never exceeds {self.arguments['loss_bound']:.3g}."
        return text


def generalization_bound(
    *,
    d: ArrayLike,
    p: ArrayLike,
    m: ArrayLike,
    s: ArrayLike,
    lam: ArrayLike,
    eta: ArrayLike,
    gap: ArrayLike,
    radius: ArrayLike,
    weight_norm: ArrayLike,
    loss_bound: ArrayLike,
    lipschitz: ArrayLike,
    delta: ArrayLike,
) -> GeneralizationBound:
    """How far the robust risk on ``m`` samples can be from the true one (Theorem 4.1).

    It is for a predictor ``⟨w, φ(x)⟩`` with no bias, unit atoms and ``‖x‖ ≤ 1``. The loss must be
    bounded: a ramp qualifies, cross-entropy does not. Arguments broadcast, and concrete ones are
    evaluated in float64. Invalid traced arguments give NaN, with ``valid`` false.

    Args:
        d: The signals' dimension.
        p: The number of atoms.
        m: The number of samples, at least 2.
        s: The sparsity level.
        lam: The Lasso's penalty.
        eta: An upper bound on the RIP constant ``η_s``, such as ``babel(dictionary)[s - 1]``.
        gap: ``τ*_s``, the smallest encoder gap over the samples.
        radius: The size of the attack, ``ν``.
        weight_norm: ``B ≥ ‖w‖``.
        loss_bound: The loss lies in ``[0, loss_bound]``.
        lipschitz: The loss's Lipschitz constant.
        delta: The failure probability.

    Example:
        >>> import jsc
        >>> bound = jsc.generalization_bound(
        ...     d=100, p=120, m=10**6, s=15, lam=0.2, eta=0.65, gap=0.08, radius=0.02,
        ...     weight_norm=1, loss_bound=1, lipschitz=10, delta=0.05,
        ... )
        >>> bound.explain()
        'The robust generalisation gap is at most 0.459.'
    """
    given = dict(d=d, p=p, m=m, s=s, lam=lam, eta=eta, gap=gap, radius=radius, delta=delta)
    given |= dict(weight_norm=weight_norm, loss_bound=loss_bound, lipschitz=lipschitz)
    xp: Any = jnp if inputs.is_traced(given) else np
    arrays = [xp.asarray(inputs.numbers(value, name), float) for name, value in given.items()]
    arguments = {name: a[()] for name, a in zip(given, xp.broadcast_arrays(*arrays), strict=True)}
    sane = _check(dict(zip(given, arrays, strict=True)), xp)
    d, p, m, s, lam, eta, gap, nu, delta, weight_norm, b, lipschitz = arguments.values()

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # A cover has at least one member, which the formula forgets for a tiny m or weight_norm.
        fineness = xp.log(3 * m / (2 * lam * (1 - eta)))
        cover = d * p * xp.maximum(fineness, 0) + p * xp.maximum(fineness + xp.log(weight_norm), 0)
        terms = (
            xp.where(eta < 1, b * xp.sqrt((cover + xp.log(4 / delta)) / m), np.inf)[()],
            b * xp.sqrt(2 * (xp.log(m / 2) + xp.log(2 / delta)) / m),
            12 * (1 + nu) ** 2 * lipschitz * weight_norm * xp.sqrt(s) / m,
        )
        k_lam = (2 * (1 + (1 + nu) / (2 * lam)) + 5 * (1 + nu) / xp.sqrt(lam)) ** 2
        needed = lam * (1 - eta) * k_lam / (gap - 2 * nu) ** 2
    conditions = {"radius": nu < 1, "rip": eta < 1, "gap": gap > 2 * nu}
    needed = xp.where(conditions["rip"] & conditions["gap"], needed, np.inf)[()]
    conditions["samples"] = m > needed
    value = xp.where(sane, sum(terms), np.nan)[()]
    valid = sane & conditions["radius"] & conditions["samples"]
    return GeneralizationBound(value, terms, conditions, valid, ~(value < b), needed, arguments)


def measure_bound(
    model: Model,
    x: ArrayLike,
    *,
    radius: ArrayLike,
    lipschitz: ArrayLike,
    loss_bound: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
) -> GeneralizationBound:
    """`generalization_bound` for a model and its samples, at the best ``s``.

    The gap is measured on ``x``, ``eta`` is the Babel function, and ``w`` is the difference of
    the two classes' weights. ``s`` gives the smallest valid bound or, if there is none, needs the
    fewest samples; ``.arguments`` holds it. ``.conditions`` also says whether the model and the
    signals are of the kind that the theorem covers.

    Args:
        model: A classifier with one ``lam`` for all atoms.
        x: All ``m`` samples, ``(..., d)``. If the dictionary was learned, the proof wants it
            learned on half of them.
        radius: The size of the attack, a scalar like the remaining arguments.
        lipschitz: The loss's Lipschitz constant: ``1/γ`` for a ramp of width ``γ``.
        loss_bound: The loss lies in ``[0, loss_bound]``.
        delta: The failure probability.
    """
    classifier, x = pose_model(model, x)
    classifier.check()
    problem, (d, p), m = (
        classifier.problem,
        classifier.problem.dictionary.shape,
        math.prod(x.shape[:-1]),
    )
    settings = dict(radius=radius, lipschitz=lipschitz, loss_bound=loss_bound, delta=delta)
    for name, value in dict(settings, lam=problem.lam).items():
        if np.ndim(value):
            raise ValueError(f"The bound takes a scalar {name}; got shape {np.shape(value)}.")
    if min(m, p) < 2:
        raise ValueError(f"The bound needs at least 2 samples and 2 atoms; got {m} and {p}.")

    weights = jnp.asarray(classifier.weights.T)
    bounds = generalization_bound(
        d=d,
        p=p,
        m=m,
        s=np.arange(1, p),
        lam=problem.lam,
        eta=babel(problem.dictionary)[:-1],
        gap=encoder_gap(problem.dictionary, x, problem.lam).reshape(m, p).min(0)[1:],
        weight_norm=jax.lax.map(lambda w: norm(weights - w).max(), weights).max(),
        **settings,
    )
    smallest = jnp.where(bounds.valid, bounds.value, np.inf).argmin()
    best = jnp.where(bounds.valid.any(), smallest, bounds.samples_needed.argmin())
    bound = jax.tree.map(lambda leaf: leaf[best], bounds)
    scope = {
        "binary": classifier.classes == 2,
        "no_bias": (classifier.bias == classifier.bias[0]).all(),
        "plain_lasso": (problem.l2 == 0) & (not problem.positive),
        "unit_atoms": has_unit_atoms(problem),
        "unit_signals": (norm(x) <= 1 + UNIT_TOLERANCE).all(),
    }
    valid = bound.valid & jnp.array(list(scope.values())).all()
    return bound._replace(conditions=bound.conditions | scope, valid=valid)


def _check(arguments: dict[str, ArrayLike], xp: Any) -> ArrayLike:
    """Where the arguments make sense. Raises if concrete ones do not."""
    sane = True
    for name, value in arguments.items():
        if name == "delta":
            good, wanted = (value > 0) & (value < 1), "strictly between 0 and 1"
        elif name in ("lam", "loss_bound"):
            good, wanted = value > 0, "positive"
        else:
            least = {"d": 1, "p": 1, "s": 1, "m": 2}.get(name, 0)
            good, wanted = value >= least, f"at least {least}"
        good &= xp.isfinite(value)
        if not inputs.is_traced(good) and not good.all():
            raise ValueError(f"{name} must be finite and {wanted}; got {value[~good].ravel()[0]}.")
        sane &= good
    return sane

"""`certify` and `certified_accuracy`."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jsc import inputs, rows, threads
from jsc.certificates import dual, paper, rounding
from jsc.certificates.witness import Witness, radius_of
from jsc.encoder import api as encoder
from jsc.encoder import iterate
from jsc.encoder.problem import Signals
from jsc.encoder.solvers import Engine, Solver
from jsc.inputs import ArrayLike
from jsc.model import ABSTAIN, Classifier, Model, pose_model

EFFORT = 16
_STEPS_PER_EFFORT = 20


def certify(
    model: Model,
    x: ArrayLike,
    *,
    method: Literal["dual", "paper"] = "dual",
    witness: bool = True,
    effort: int = EFFORT,
    solver: Solver | None = None,
) -> Any:
    """The label of each signal, and an ℓ2 radius within which it provably stays the same.

    The radius is a lower bound for the exact Lasso classifier. Solver error and rounding only
    shrink it. Ties give 0. It carries no gradient. Under a transformation, invalid rows get
    `ABSTAIN` and radius 0.

    Args:
        model: The classifier.
        x: Signals, ``(..., d)``. A large NumPy matrix, such as a memory map, is read a block
            at a time.
        method: ``"dual"`` holds for any dictionary and returns a `Certificate`. ``"paper"`` is
            Equation 6, needs unit-norm atoms and returns a `PaperCertificate`.
        witness: Keep the dual certificate's evidence for `verify`: ``d + (K + 1)·p + K``
            numbers per signal.
        effort: The most tilted solves for one rival; it also caps their steps. Less is faster
            and can give a smaller radius, never an unsound one.
        solver: The Lasso solver.

    Example:
        >>> import jsc
        >>> eye = [[1.0, 0.0], [0.0, 1.0]]
        >>> cert = jsc.certify(jsc.Model(eye, eye, [0.0, 0.0], 0.1), [0.8, 0.4])
        >>> int(cert.label), round(float(cert.radius), 2)
        (0, 0.28)
    """
    if method not in ("dual", "paper"):
        raise ValueError(f"method must be 'dual' or 'paper'; got {method!r}.")
    inputs.check_count(effort, "effort")
    if isinstance(x, np.ndarray) and x.ndim == 2 and len(blocks := rows.blocks(x)) > 1:
        parts = []
        for block in blocks:
            inputs.check_rows(inputs.cast(x[block], inputs.working_dtype(x)), first=block.start)
            part = certify(
                model, x[block], method=method, witness=witness, effort=effort, solver=solver
            )
            parts.append(jax.block_until_ready(part))
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)

    classifier, x = pose_model(model, x)
    if max(classifier.problem.dictionary.shape) > rounding.MAX_TERMS:
        raise ValueError(
            f"certify bounds rounding for at most {rounding.MAX_TERMS} dimensions and atoms; "
            f"the dictionary has shape {classifier.problem.dictionary.shape}."
        )
    settings = _Settings(encoder.choose(solver), method, bool(witness), effort)
    batch, chunk = x.shape[:-1], search_rows(classifier)
    if (count := threads.count((classifier, x), math.prod(batch), chunk)) == 1:
        result, fine = _certify(settings, classifier, x)
    else:
        setup = settings, classifier, math.prod(batch)
        result, fine = threads.map_rows(
            _certify_chunk, settings, _share, setup, x, batch, chunk, count
        )
    encoder.explain_failure(result, fine, classifier, x, must_converge=False)
    if method == "paper" and not inputs.is_traced(result):
        _check_unit_atoms(classifier)
    return result


def _check_unit_atoms(classifier: Classifier) -> None:
    if not paper.has_unit_atoms(classifier.problem):
        norms = classifier.problem.atom_norms()
        raise ValueError(
            f"The paper's certificate needs unit-norm atoms; their norms run from "
            f"{norms.min():.4g} to {norms.max():.4g}. The default method, 'dual', takes any."
        )


class Setup(NamedTuple):
    """What certifying shares across signals."""

    engine: Engine
    classifier: Classifier
    gram_error: Float[Array, ""]


def set_up(solver: Solver, classifier: Classifier, signals: int, cold: bool = True) -> Setup:
    """Prepare a classifier with a Gram matrix whose error is bounded."""
    problem, gram_error = rounding.with_accurate_gram(classifier.problem)
    engine = iterate.build(solver, problem, signals, cold)
    return Setup(engine, dataclasses.replace(classifier, problem=engine.problem), gram_error)


def bound_rivals(
    solver: Solver, effort: int, setup: Setup, at: rounding.Anchor, window: float = 1
) -> dual.Rivals:
    """`dual.search`, with the steps of each solve capped by ``effort``."""
    steps = min(solver.max_steps, _STEPS_PER_EFFORT * effort)
    return dual.search(dataclasses.replace(solver, max_steps=steps), effort, *setup, at, window)


def search_rows(classifier: Classifier) -> int:
    """The chunk size for work that holds one code per class."""
    plain = rows.chunk_rows(classifier.problem.atoms)
    return max(min(plain // 3, 16 * plain // classifier.classes), 1)


class _Settings(NamedTuple):
    solver: Solver
    method: str
    witness: bool
    effort: int


@functools.partial(jax.jit, static_argnums=(0, 2))
def _share(settings: _Settings, classifier: Classifier, signals: int) -> tuple[Setup, Any]:
    constants = paper.constants(classifier) if settings.method == "paper" else None
    return set_up(settings.solver, classifier, signals), constants


@functools.partial(jax.jit, static_argnums=0)
def _certify(settings: _Settings, classifier: Classifier, x: Signals) -> tuple[Any, Array]:
    batch, chunk = x.shape[:-1], search_rows(classifier)
    result = rows.map_rows(
        functools.partial(_certify_chunk, settings),
        classifier,
        rows.flatten(x, batch),
        chunk,
        lambda classifier, x: _share(settings, classifier, len(x)),
    )
    return rows.unflatten(result, batch)


def _certify_chunk(
    settings: _Settings, shared: tuple[Setup, Any], x: Float[Array, "n d"]
) -> tuple[Any, Bool[Array, " n"]]:
    """The certificates, and which rows have a label."""
    (solver, method, witness, effort), (setup, constants) = settings, shared
    solution = iterate.solve_signals(solver, setup.engine, x)
    at = rounding.anchor(setup.classifier, x, solution.code)
    if method == "paper":
        result: Any = paper.bound(setup.classifier, constants, at)
    else:
        found = bound_rivals(solver, effort, setup, at)
        evidence = Witness(at.z, at.residual, found.shift, found.tilt) if witness else None
        result = dual.Certificate(at.label, radius_of(found.energy.min(-1), at), evidence)
    valid = jnp.isfinite(at.margin).all(-1)
    radius = jnp.where(valid & setup.classifier.weights.any(), result.radius, 0)
    # A positive radius proves the label even if the solver stopped early.
    label = jnp.where(valid & (solution.converged | (radius > 0)), at.label, ABSTAIN)
    return result._replace(label=label, radius=radius), label != ABSTAIN


def certified_accuracy(certificate: Any, y: ArrayLike, radii: ArrayLike) -> Float[Array, "*radii"]:
    """The share of signals that are labelled ``y`` with a radius above each of ``radii``.

    ``certificate`` is any result with ``.label`` and ``.radius``. For image units, pass
    ``certificate._replace(radius=jsc.raw_radius(certificate.radius, scale))``.
    """
    label, radius = jnp.asarray(certificate.label), jnp.asarray(certificate.radius)
    y, radii = inputs.labels(y, label.shape), inputs.numbers(radii, "radii")
    inputs.check_positive(radii, "radii", or_zero=True)
    if not label.size:
        raise ValueError("Certified accuracy needs at least one signal.")
    held = jnp.where((label == y) & (label != ABSTAIN), radius, 0).ravel()
    return (held > jnp.asarray(radii)[..., None]).mean(-1, dtype=radius.dtype)

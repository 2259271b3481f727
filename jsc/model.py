"""A linear classifier on sparse codes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jsc import inputs
from jsc.encoder import api as encoder
from jsc.encoder.problem import Codes, Problem, Signals, matmul, pose
from jsc.encoder.solvers import Solver
from jsc.inputs import ArrayLike

ABSTAIN = -1
"""The label of a signal that cannot be classified."""

Scores = Float[Array, "*batch K"]
ScoreFunction = Callable[[Float[Array, "n d"]], Float[Array, "n K"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """``scores = encode(dictionary, x, lam) @ weights + bias``, as a pytree.

    Attributes:
        dictionary: ``(d, p)``, with atoms as columns.
        weights: ``(p, K)``, for ``K ≥ 2`` classes. The binary classifier ``sign⟨w, φ⟩`` is
            ``[w, −w] / 2``.
        bias: ``(K,)``.
        lam: A positive scalar, or one weight per atom.
        positive: Whether codes are non-negative. Static.
        l2: The elastic-net weight.
    """

    dictionary: Float[Array, "d p"]
    weights: Float[Array, "p K"]
    bias: Float[Array, " K"]
    lam: Float[Array, "*p"] | float
    positive: bool = dataclasses.field(default=False, metadata={"static": True})
    l2: Float[Array, ""] | float = 0.0

    def __post_init__(self) -> None:
        for name in ("dictionary", "weights", "bias", "lam"):
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, inputs.numbers(value, name))

    @property
    def params(self) -> dict[str, Array]:
        """The dictionary, weights and bias: what an optimiser may change."""
        return {"dictionary": self.dictionary, "weights": self.weights, "bias": self.bias}

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classifier:
    """A `Model` with checked shapes and one working type: what compiled code takes."""

    problem: Problem
    weights: Float[Array, "p K"]
    bias: Float[Array, " K"]

    @property
    def classes(self) -> int:
        """The number of classes, ``K``."""
        return self.weights.shape[1]

    def scores(self, z: Codes) -> Scores:
        """The scores of codes."""
        return matmul(z, self.weights) + self.bias

    def against(
        self, label: Int[Array, "*batch"], rival: Int[Array, "*batch"]
    ) -> tuple[Codes, Float[Array, "*batch"]]:
        """``(g, β)`` such that ``gᵀz + β`` is the margin of ``label`` over ``rival``."""
        return self.weights.T[label] - self.weights.T[rival], self.bias[label] - self.bias[rival]

    def check(self) -> None:
        """Raise if a concrete part is invalid."""
        self.problem.check()
        inputs.check_finite(self.weights, "weights")
        inputs.check_finite(self.bias, "bias")


def pose_model(model: Model, x: ArrayLike) -> tuple[Classifier, Signals]:
    """Check the shapes of a model and its signals, and give them one working type."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jsc.Model; got {type(model).__name__}.")
    problem, x = pose(model.dictionary, x, model.lam, model.l2, model.positive)
    weights, bias = inputs.numbers(model.weights, "weights"), inputs.numbers(model.bias, "bias")
    if bias.ndim != 1 or len(bias) < 2 or weights.shape != (problem.atoms, len(bias)):
        raise ValueError(
            f"With {problem.atoms} atoms and K ≥ 2 classes, weights must be ({problem.atoms}, K) "
            f"and bias (K,); got {weights.shape} and {bias.shape}. For a binary classifier w, "
            "stack w / 2 and -w / 2 as columns."
        )
    return Classifier(problem, inputs.cast(weights, x.dtype), inputs.cast(bias, x.dtype)), x


def pose_labelled(
    model: Model, x: ArrayLike, y: ArrayLike
) -> tuple[Classifier, Signals, Int[Array, "*batch"]]:
    """`pose_model`, with one checked label per signal."""
    classifier, x = pose_model(model, x)
    return classifier, x, inputs.labels(y, x.shape[:-1], classifier.classes)


def scores(model: Model, x: ArrayLike, *, solver: Solver | None = None) -> Scores:
    """Class scores, ``(..., K)``. Fails as `encode` does: an error, or NaN when traced."""
    classifier, x = pose_model(model, x)
    result, fine = classifier_scores(encoder.choose(solver), classifier, x)
    encoder.explain_failure(result, fine, classifier, x, must_converge=True)
    return result


def predict(model: Model, x: ArrayLike, *, solver: Solver | None = None) -> Int[Array, "*batch"]:
    """The class with the top score, ``(...,)``. When traced, `ABSTAIN` for rows that fail."""
    return top_class(scores(model, x, solver=solver))


def classifier_scores(
    solver: Solver, classifier: Classifier, x: Signals
) -> tuple[Scores, Bool[Array, "*batch"]]:
    """`scores` with no checks, and which rows are not NaN."""
    solution = encoder.solutions(solver, classifier.problem, x)
    return _score_codes(classifier, solution.code, solution.converged)


@jax.jit
def _score_codes(
    classifier: Classifier, z: Codes, converged: Bool[Array, "*batch"]
) -> tuple[Scores, Bool[Array, "*batch"]]:
    result = classifier.scores(jnp.where(converged[..., None], z, 0))
    fine = converged & jnp.isfinite(result).all(-1)
    return jnp.where(fine[..., None], result, np.nan), fine


@jax.jit
def top_class(scores: Scores) -> Int[Array, "*batch"]:
    """The first class with the top score, or `ABSTAIN` where a score is NaN."""
    return jnp.where(jnp.isnan(scores).any(-1), ABSTAIN, scores.argmax(-1).astype(jnp.int32))

"""A scikit-learn classifier with certified radii. Needs the ``sklearn`` extra."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

import jsc
from jsc import extras
from jsc.inputs import ArrayLike
from jsc.training.batches import training_signals

extras.require("sklearn", "sklearn")

from sklearn import base, utils  # noqa: E402
from sklearn.utils import multiclass, validation  # noqa: E402

_FLOATS = [np.float64, np.float32]
_LAM_SHARE = 0.1


class SparseCodingClassifier(
    base.ClassNamePrefixFeaturesOutMixin,
    base.ClassifierMixin,
    base.TransformerMixin,
    base.BaseEstimator,
):
    """A linear classifier on Lasso codes, trained by `jsc.fit`.

    Rows are used as they are given. Radii are in their units, so in a pipeline they cover this
    step's input, not the pipeline's.

    Args:
        atoms: The number of atoms.
        lam: A positive scalar or one weight per atom, in the units of ``X``. By default, a
            tenth of the root mean square norm of the training rows.
        radius: If given, train to certify this radius; otherwise, on the paper's objective.
        epochs: Passes over the data, as in `jsc.fit`.
        batch_size: Rows per step, as in `jsc.fit`.
        positive: Whether codes are non-negative.
        l2: The elastic-net weight.
        random_state: An integer fixes the result.

    Attributes:
        model_: The fitted `jsc.Model`.
        classes_: The labels, in the order of the model's classes.
        components_: The atoms as rows, ``(atoms, n_features)``.
    """

    def __init__(
        self,
        atoms: int = 64,
        lam: ArrayLike | None = None,
        *,
        radius: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        positive: bool = False,
        l2: float = 0.0,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.atoms = atoms
        self.lam = lam
        self.radius = radius
        self.epochs = epochs
        self.batch_size = batch_size
        self.positive = positive
        self.l2 = l2
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train on rows ``X`` with labels ``y`` of any kind."""
        X, y = validation.validate_data(self, X, y, dtype=_FLOATS)
        multiclass.check_classification_targets(y)
        classes, y = np.unique(y, return_inverse=True)
        model = jsc.fit(
            X,
            y,
            atoms=self.atoms,
            lam=_LAM_SHARE * training_signals(X)[1] if self.lam is None else self.lam,
            key=jax.random.key(utils.check_random_state(self.random_state).randint(2**31 - 1)),
            radius=self.radius,
            epochs=self.epochs,
            batch_size=self.batch_size,
            positive=self.positive,
            l2=self.l2,
        )
        self.model_, self.classes_ = jax.device_get(model), classes
        self.components_ = self.model_.dictionary.T
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The sparse codes, ``(n, atoms)``."""
        return self._apply(
            lambda m, x: jsc.encode(m.dictionary, x, m.lam, positive=m.positive, l2=m.l2), X
        )

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Scores, ``(n, K)``; with two classes, the second's lead over the first, ``(n,)``."""
        scores = self._apply(jsc.scores, X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The labels, from ``classes_``."""
        index = self._apply(jsc.predict, X)
        return self.classes_[index]

    def certified_radius(self, X: ArrayLike) -> np.ndarray:
        """For each row, an ℓ2 distance within which its predicted label cannot change."""

        def radius(model: jsc.Model, x: np.ndarray) -> np.ndarray:
            certificate = jsc.certify(model, x, witness=False)
            return np.where(certificate.label == jsc.predict(model, x), certificate.radius, 0)

        return self._apply(radius, X)

    def _apply(self, function: Callable[[jsc.Model, np.ndarray], Any], X: ArrayLike) -> np.ndarray:
        """Pad with zero rows to one of a few sizes, since each new shape has to be compiled."""
        validation.check_is_fitted(self, "model_")
        X = validation.validate_data(self, X, reset=False, dtype=_FLOATS)
        padding = -len(X) % max(64, 2 ** len(X).bit_length() // 8)
        return np.array(function(self.model_, np.pad(X, [(0, padding), (0, 0)])))[: len(X)]

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

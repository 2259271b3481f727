"""The estimator. The example in docs/adapters.md runs it in a pipeline and a grid search."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.problems import kkt_residual, unit_rows

pytest.importorskip("sklearn")

from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import parametrize_with_checks

from jsc.sklearn import SparseCodingClassifier

X, Y = load_iris(return_X_y=True)
X = X - X.mean(0)
# Each of these trains on data of a shape of its own, which has to be compiled.
SLOW_CHECKS = {
    "check_classifier_data_not_an_array",
    "check_classifiers_classes",
    "check_classifiers_train",
    "check_dict_unchanged",
    "check_dont_overwrite_parameters",
    "check_dtype_object",
    "check_estimators_dtypes",
    "check_estimators_fit_returns_self",
    "check_estimators_nan_inf",
    "check_estimators_overwrite_params",
    "check_fit2d_1feature",
    "check_fit2d_predict1d",
    "check_fit_check_is_fitted",
    "check_fit_idempotent",
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_n_features_in",
    "check_n_features_in_after_fitting",
    "check_positive_only_tag_during_fit",
    "check_readonly_memmap_input",
    "check_f_contiguous_array_estimator",
}


@parametrize_with_checks([SparseCodingClassifier(8, epochs=20)])
def test_estimator_checks(estimator, check):
    if check.func.__name__ in SLOW_CHECKS and not os.environ.get("JSC_SLOW_TESTS"):
        pytest.skip("Compiles for a new shape: set JSC_SLOW_TESTS=1.")
    check(estimator)


def fitted(x, y):
    return SparseCodingClassifier(8, epochs=200, random_state=0).fit(x, y)


@pytest.mark.parametrize("names", [["b", "c", "a"], [1, 2, 3], [-5, 40, 7]])
def test_labels_are_mapped_and_mapped_back(names):
    y = np.array(names)[Y]
    classifier = fitted(X, y)
    assert_array_equal(classifier.classes_, sorted(names))
    assert np.mean(classifier.predict(X) == y) > 0.85


def test_transform_solves_the_lasso_with_the_default_lam():
    classifier, lam = fitted(255 * X, Y), 25.5 * np.sqrt((X**2).sum(1).mean())
    assert_allclose(classifier.model_.lam, lam, rtol=1e-6)
    residual = kkt_residual(classifier.components_.T, 255 * X, lam, classifier.transform(255 * X))
    assert (residual <= 1e-5 * np.linalg.norm(255 * X, axis=1)).all()
    assert len(classifier.get_feature_names_out()) == 8


def test_predictions_hold_within_the_certified_radius():
    classifier, rng = fitted(X, Y), np.random.default_rng(0)
    radius, labels = classifier.certified_radius(X), classifier.predict(X)
    assert radius.shape == (150,) and np.median(radius) > 0.05

    def changes(factor):
        moves = (factor * radius[:, None] * unit_rows(rng, 150, 4) for _ in range(50))
        return sum((classifier.predict(X + move) != labels).sum() for move in moves)

    assert changes(0.999) == 0 < changes(3)

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsc
from tests.problems import random_model, unit_rows

RNG = np.random.default_rng(0)
MODEL, X = random_model(RNG, 24, 32, 4, 0.1), unit_rows(RNG, 7, 24)


@pytest.mark.parametrize(
    "fields", [{}, {"lam": RNG.uniform(0.03, 0.3, 32), "l2": 0.1, "positive": True}]
)
def test_scores_are_linear_in_the_code(fields):
    model = MODEL.replace(**fields)
    z = jsc.encode(model.dictionary, X, model.lam, positive=model.positive, l2=model.l2)
    expected = np.asarray(z) @ model.weights + model.bias
    assert_allclose(jsc.scores(model, X), expected, atol=1e-5)
    assert_array_equal(jsc.predict(model, X), expected.argmax(1))


def test_lists_and_a_single_signal():
    model = jsc.Model([[1, 0], [0, 1]], [[1, -1], [0, 2]], [0, 0.5], 0.25)
    assert_allclose(jsc.scores(model, [1, 0.5]), [0.75, 0.25])
    assert jsc.predict(model, [0, 1]).tolist() == 1


def test_no_rows():
    assert jsc.scores(MODEL, X[:0]).shape == (0, 4)
    assert jsc.predict(MODEL, X[:0]).shape == (0,)


def test_empty_code_is_classified_by_the_bias():
    assert (jsc.predict(MODEL, 0 * X) == MODEL.bias.argmax()).all()


def test_ties_go_to_the_first_class():
    assert not jsc.predict(MODEL.replace(weights=0 * MODEL.weights, bias=0 * MODEL.bias), X).any()


def test_params_leave_out_the_penalty():
    changed = MODEL.replace(**jax.tree.map(lambda a: 2 * a, MODEL.params))
    assert set(MODEL.params) == {"dictionary", "weights", "bias"}
    assert changed.lam == MODEL.lam
    assert_array_equal(changed.weights, 2 * MODEL.weights)


def test_positive_is_static():
    assert jax.tree.structure(MODEL) != jax.tree.structure(MODEL.replace(positive=True))


def test_failed_row_is_named_or_abstains():
    x = X.copy()
    x[5, 0] = np.nan
    with pytest.raises(ValueError, match="row 5"):
        jsc.predict(MODEL, x)
    expected = np.array(jsc.predict(MODEL, X))
    expected[5] = jsc.ABSTAIN
    predict = jax.jit(jax.vmap(jsc.predict, (None, 0)))
    assert_array_equal(predict(MODEL, x), expected)
    for fields in {"lam": -1.0}, {"weights": MODEL.weights * np.nan}:
        assert (predict(MODEL.replace(**fields), X) == jsc.ABSTAIN).all()


def test_failed_row_adds_nothing_to_the_gradient_of_the_weights():
    x = X.copy()
    x[5] = np.inf
    found = jax.jit(jax.grad(lambda model: jax.numpy.nansum(jsc.scores(model, x))))(MODEL)
    z = np.delete(jsc.encode(MODEL.dictionary, X, MODEL.lam), 5, 0)
    assert_allclose(found.weights, z.T @ np.ones((6, 4)), atol=1e-5)
    assert_allclose(found.bias, 6)
    assert np.isfinite(found.dictionary).all() and found.dictionary.any()


def test_unconverged_scores_raise():
    with pytest.raises(jsc.ConvergenceError):
        jsc.scores(MODEL, X, solver=jsc.FISTA(max_steps=1))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": MODEL.weights.T}, r"weights must be \(32, K\)"),
        ({"weights": MODEL.weights[:, 0], "bias": 0.0}, "binary classifier"),
        ({"weights": MODEL.weights[:, :1], "bias": MODEL.bias[:1]}, "K ≥ 2"),
        ({"weights": MODEL.weights * np.inf}, "weights must be finite"),
        ({"bias": MODEL.bias * np.nan}, "bias must be finite"),
        ({"dictionary": MODEL.dictionary.T}, "transpose"),
        ({"lam": 0.0}, "lam must be"),
    ],
)
def test_invalid_model_is_explained(fields, message):
    with pytest.raises(ValueError, match=message):
        jsc.scores(MODEL.replace(**fields), X)


def test_swapped_arguments_are_explained():
    with pytest.raises(TypeError, match=r"must be a jsc\.Model"):
        jsc.predict(X, MODEL)

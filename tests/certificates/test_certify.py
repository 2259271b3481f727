import chex
import jax
import numpy as np
import pytest

import jsc
from jsc import rows
from jsc.certificates import api, rounding
from jsc.model import pose_model
from tests.problems import random_model, unit_rows

RNG = np.random.default_rng(0)
ATOMS = np.linalg.qr(RNG.normal(size=(24, 16)))[0] + 0.005 * RNG.normal(size=(24, 16))
MODEL = random_model(RNG, 24, 16, 4, 0.2)
MODEL = MODEL.replace(dictionary=(ATOMS / np.linalg.norm(ATOMS, axis=0)).astype("f4"))
X = unit_rows(RNG, 37, 24)
traced = jax.jit(jsc.certify, static_argnames="method")
methods = pytest.mark.parametrize("method", ["dual", "paper"])


def test_orthogonal_atoms_give_the_known_radius():
    # Both atoms stay active, so the classifier is linear up to the boundary x₀ = x₁.
    model = jsc.Model(np.eye(2), np.eye(2), np.zeros(2), 0.1)
    radius = float(jsc.certify(model, [0.8, 0.4]).radius)
    assert 0.4 / 2**0.5 - 2e-4 < radius < 0.4 / 2**0.5


def test_paper_radius_is_equation_6():
    cert = jsc.certify(MODEL, X, method="paper")
    gaps, babel = jsc.encoder_gap(MODEL.dictionary, X, 0.2), jsc.babel(MODEL.dictionary)
    second, top = np.sort(jsc.scores(MODEL, X))[:, -2:].T
    spread = np.linalg.norm(MODEL.weights[:, :, None] - MODEL.weights[:, None], axis=0).max()
    terms = np.minimum(gaps[:, 1:] / 2, np.outer(top - second, np.sqrt(1 - babel[:-1])) / spread)
    assert (cert.radius <= terms.max(-1)).all()
    np.testing.assert_allclose(cert.radius, terms.max(-1), atol=1e-4)
    np.testing.assert_array_equal(cert.radius, np.minimum(cert.gap_term, cert.margin_term))
    np.testing.assert_allclose(cert.gap_term, gaps[np.arange(37), cert.s] / 2, atol=1e-4)


@methods
def test_labels_are_the_predictions(method):
    np.testing.assert_array_equal(jsc.certify(MODEL, X, method=method).label, jsc.predict(MODEL, X))


@methods
def test_vmap_gives_the_batched_result(method):
    mapped = jax.jit(jax.vmap(lambda x: jsc.certify(MODEL, x, method=method)))(X)
    batched = jsc.certify(MODEL, X, method=method)
    chex.assert_trees_all_equal_shapes(mapped, batched)
    np.testing.assert_array_equal(mapped.label, batched.label)
    np.testing.assert_allclose(mapped.radius, batched.radius, atol=1e-4)


@methods
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_invalid_row_is_named_or_abstains(method, bad):
    x = X.copy()
    x[5, 0] = bad
    with pytest.raises(ValueError, match="row 5"):
        jsc.certify(MODEL, x, method=method)
    cert, clean = traced(MODEL, x, method=method), traced(MODEL, X, method=method)
    assert (cert.label[5], cert.radius[5]) == (jsc.ABSTAIN, 0)
    np.testing.assert_allclose(np.delete(cert.radius, 5), np.delete(clean.radius, 5), atol=1e-6)


@methods
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lam", 0.0),
        ("lam", -1.0),
        ("lam", np.nan),
        ("l2", -0.1),
        ("bias", np.full(4, np.nan, "f4")),
    ],
)
def test_an_invalid_model_is_named_or_abstains(method, name, value):
    model = MODEL.replace(**{name: value})
    with pytest.raises(ValueError, match=name):
        jsc.certify(model, X, method=method)
    cert = traced(model, X, method=method)
    assert (cert.label == jsc.ABSTAIN).all() and (cert.radius == 0).all()


@methods
def test_ties_give_zero(method):
    twins = MODEL.replace(weights=MODEL.weights[:, [0, 0, 1, 1]], bias=MODEL.bias[[0, 0, 1, 1]])
    blank = MODEL.replace(weights=0 * MODEL.weights)
    for model in (twins, blank, blank.replace(bias=0 * MODEL.bias)):
        cert = jsc.certify(model, X, method=method)
        assert (cert.radius == 0).all() and (cert.label >= 0).all()


def test_a_class_that_can_never_win_costs_nothing():
    weights, bias = MODEL.weights[:, [0, 1, 0, 1]], MODEL.bias[[0, 1, 0, 1]]
    near, far = (
        jsc.certify(MODEL.replace(weights=weights, bias=bias - np.float32([0, 0, drop, drop])), X)
        for drop in (0.05, 50)
    )
    alone = jsc.certify(MODEL.replace(weights=weights[:, :2], bias=bias[:2]), X)
    assert np.median(alone.radius) > 0.05
    np.testing.assert_allclose([near.radius, far.radius], [alone.radius] * 2, atol=1e-3)


def test_a_near_tie_takes_few_solves():
    @jax.jit
    def search(classifier, x, z):
        setup = api.set_up(jsc.ActiveSetCG(), classifier, len(x))
        at = rounding.anchor(setup.classifier, x, z)
        return api.bound_rivals(jsc.ActiveSetCG(), api.EFFORT, setup, at)

    x = np.float32([0.5, 0.5]) + np.outer(np.logspace(-5, -3.5, 9, dtype="f4"), np.float32([1, 0]))
    found = search(*pose_model(jsc.Model(np.eye(2), np.eye(2), np.zeros(2), 0.1), x), x - 0.1)
    assert not found.energy[:, 1].any() and 0 < found.visits.max() <= 3


def test_an_empty_code_has_a_radius():
    cert = jsc.certify(MODEL, 0 * X)
    assert (cert.label == MODEL.bias.argmax()).all() and (cert.radius > 0).all()


def test_only_the_paper_needs_unit_atoms():
    model = MODEL.replace(dictionary=2 * MODEL.dictionary, weights=2 * MODEL.weights, lam=0.4)
    np.testing.assert_allclose(
        jsc.certify(model, X).radius, jsc.certify(MODEL, X).radius, atol=1e-3
    )
    with pytest.raises(ValueError, match="unit-norm"):
        jsc.certify(model, X, method="paper")
    assert (traced(model, X, method="paper").radius == 0).all()


@methods
@pytest.mark.parametrize("scale", [255, 1e4, 1e-4])
def test_radii_scale_with_the_problem(method, scale):
    model = MODEL.replace(lam=0.2 * scale, weights=MODEL.weights / np.float32(scale))
    scaled = jsc.certify(model, X * np.float32(scale), method=method).radius / scale
    np.testing.assert_allclose(scaled, jsc.certify(MODEL, X, method=method).radius, atol=1e-3)


@methods
def test_no_rows(method):
    assert jsc.certify(MODEL, X[:0], method=method).radius.shape == (0,)


def test_large_arrays_stream_without_witnesses(monkeypatch):
    expected = np.tile(jsc.certify(MODEL, X).radius, 3)
    monkeypatch.setattr(rows, "BLOCK_ENTRIES", X.size)
    x = np.tile(X, (3, 1))
    cert = jsc.certify(MODEL, x, witness=False)
    np.testing.assert_allclose(cert.radius, expected, atol=1e-4)
    with pytest.raises(ValueError, match="needs a witness"):
        jsc.verify(MODEL, x, cert)
    x[80] = np.nan
    with pytest.raises(ValueError, match="row 80"):
        jsc.certify(MODEL, x, witness=False)


def test_verify_confirms_and_refutes(each_path):
    cert = jsc.certify(MODEL, X)
    verified = jsc.verify(MODEL, X, cert)
    assert verified.dtype == np.float64 and (verified >= cert.radius).all()
    np.testing.assert_allclose(verified, cert.radius, atol=2e-3)
    assert (jsc.verify(MODEL, X, cert._replace(label=(cert.label + 1) % 4)) == 0).all()
    assert (jsc.verify(MODEL, -X, cert) == 0).all()
    with pytest.raises(ValueError, match="does not fit"):
        jsc.verify(MODEL, X[1:], cert)


def test_radii_carry_no_gradient():
    gradient = jax.jit(jax.grad(lambda model: jsc.certify(model, X).radius.sum()))(MODEL)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient))


def test_certified_accuracy_counts_correct_labels_strictly_above_each_radius():
    cert = jsc.Certificate(np.array([0, 1, 1, -1]), np.array([0.5, 0.25, 9, 0]), None)
    accuracy = jsc.certified_accuracy(cert, [0, 1, 0, 1], [0, 0.25, 0.5])
    assert accuracy.tolist() == [0.5, 0.25, 0]
    with pytest.raises(ValueError, match="one label per signal"):
        jsc.certified_accuracy(cert, [0], 0.1)


@pytest.mark.parametrize("coherent", [False, True])
def test_many_classes_give_the_least_radius_of_their_pairs(coherent):
    rng = np.random.default_rng(1)
    model = random_model(rng, 24, 16, 40, 0.2)
    model = model if coherent else model.replace(dictionary=MODEL.dictionary)
    cert = jsc.certify(model, X)

    def pairwise(x, label, rival):
        pair = jax.numpy.stack([label, rival])
        weights, bias = jax.device_put((model.weights, model.bias))
        return jsc.certify(model.replace(weights=weights[:, pair], bias=bias[pair]), x).radius

    rivals = (cert.label[:, None] + np.arange(1, 40)) % 40
    radii = jax.vmap(jax.vmap(pairwise, (None, None, 0)))(X, cert.label, rivals)
    np.testing.assert_allclose(cert.radius, radii.min(-1), rtol=5e-3, atol=5e-4)
    assert (jsc.verify(model, X, cert) >= cert.radius).all()

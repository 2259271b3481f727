import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsc
from jsc import rows
from tests.problems import random_model, unit_rows

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
MODEL, X = random_model(RNG, 24, 16, 4, 0.2), unit_rows(RNG, 37, 24)
X[:4] *= np.float32([[0], [0.01], [0.1], [0.2]])  # empty codes, where the gradient is zero
PENALISED = random_model(RNG, 24, 60, 4, RNG.uniform(0.1, 0.3, 60), positive=True, l2=0.01)
models = pytest.mark.parametrize(
    "model",
    [MODEL, pytest.param(PENALISED, marks=pytest.mark.slow)],
    ids=["coherent", "overcomplete, with every penalty"],
)


def check(model, x, y, attack):
    """Successes are real and their norms are right; failures return the input."""
    success = np.asarray(attack.success)
    assert (jsc.predict(model, attack.x) != y)[success].all()
    moved = np.linalg.norm(np.float64(attack.x) - x, axis=-1)
    np.testing.assert_allclose(moved[success], attack.norm[success], rtol=1e-5)
    assert (moved[~success] == 0).all() and np.isinf(attack.norm[~success]).all()
    return moved


@models
def test_minimal_attack_changes_every_label_just_outside_the_certificate(model):
    cert, attack = jsc.certify(model, X), jsc.minimal_attack(model, X, key=KEY)
    assert attack.success.all()
    check(model, X, cert.label, attack)
    assert (attack.norm > cert.radius).all()
    assert np.median(cert.radius / attack.norm) > 0.8


@models
def test_pgd_fails_inside_a_radius_and_succeeds_past_the_smallest_attack(model):
    cert = jsc.certify(model, X)
    assert not jsc.pgd(model, X, cert.label, cert.radius, key=KEY).success.any()
    budget = 1.25 * jsc.minimal_attack(model, X, key=KEY).norm
    attack = jsc.pgd(model, X, cert.label, budget, key=KEY)
    assert (check(model, X, cert.label, attack) <= budget).all()
    assert attack.success.mean() > 0.9 and attack.success[:4].sum() >= 3


def test_a_wrong_label_succeeds_at_once():
    attack = jsc.pgd(MODEL, X, (jsc.predict(MODEL, X) + 1) % 4, np.zeros(37, "f4"), key=KEY)
    assert attack.success.all() and (attack.norm == 0).all()


def test_functions_a_linear_classifier_has_a_known_distance(monkeypatch):
    monkeypatch.setattr(rows, "chunk_rows", lambda width: 20)
    weights = RNG.normal(size=(24, 4)).astype("f4")
    scores, x = X[4:] @ weights, X[4:]
    y = scores.argmax(-1)
    gaps = np.linalg.norm(weights.T[y][:, None] - weights.T, axis=-1)
    distance = np.nanmin((scores.max(-1)[:, None] - scores) / np.where(gaps, gaps, np.nan), -1)

    def linear(x):
        return jnp.matmul(x, weights, precision="highest")

    np.testing.assert_allclose(jsc.minimal_attack(linear, x, key=KEY).norm, distance, atol=2e-4)
    both = np.concatenate([0.98 * distance, 1.02 * distance + 1e-4])
    attack = jsc.pgd(linear, np.tile(x, (2, 1)), np.tile(y, 2), both, key=KEY)
    assert attack.success.tolist() == [False] * 33 + [True] * 33


def test_functions_with_a_flat_start_are_still_broken():
    def function(x):
        return jsc.scores(MODEL, x)

    y, attack = jsc.predict(MODEL, X), jsc.minimal_attack(function, X, key=KEY)
    assert attack.success.all()
    check(MODEL, X, y, attack)
    guided = jsc.pgd(function, X, y, 1.05 * attack.norm + 1e-3, key=KEY, init=attack.x - X)
    assert guided.success.mean() > 0.9
    assert jsc.pgd(function, X, y, 1.0, key=KEY).success.all()


def mnist_problem():
    if not os.environ.get("JSC_DATA_DIR"):
        pytest.skip("needs MNIST in JSC_DATA_DIR")
    data = jsc.datasets.load("mnist")
    x, y = jsc.normalize(data.x_train[:10_500])[0], data.y_train[:10_000]
    return jsc.fit(x[:10_000], y, atoms=128, lam=0.2, key=KEY, epochs=5), x[10_000:]


@pytest.mark.parametrize(
    "problem",
    [lambda: (MODEL, jnp.asarray(X[4:])), pytest.param(mnist_problem, marks=pytest.mark.slow)],
    ids=["random", "mnist"],
)
def test_foolbox_finds_nothing_inside_a_radius(problem):
    foolbox = pytest.importorskip("foolbox")
    ours, x = problem()
    cert = jsc.certify(ours, x)
    model = foolbox.JAXModel(jax.jit(lambda x: jsc.scores(ours, x)), bounds=(-3, 3))
    for attack in (
        foolbox.attacks.L2DeepFoolAttack(),
        foolbox.attacks.DDNAttack(init_epsilon=0.1, steps=60),
    ):
        found, _, success = attack(model, x, cert.label, epsilons=None)
        distance = np.where(success, np.linalg.norm(found - x, axis=-1), np.inf)
        assert success.mean() > 0.8 and (distance >= cert.radius).all()
        assert (distance < 1.2 * cert.radius).any()  # so an inflated radius would be caught


def test_invalid_rows_raise_or_fail():
    x, y = X.copy(), np.zeros(37, int)
    x[7] = np.nan
    with pytest.raises(ValueError, match="row 7"):
        jsc.pgd(MODEL, x, y, 0.5, key=KEY)
    attack = jax.jit(jax.vmap(lambda x, y: jsc.pgd(MODEL, x, y, 2.0, key=KEY)))(x, y)
    assert np.flatnonzero(~attack.success).tolist() == [7]
    for name, arguments in {"radius": (y, -1.0), "labels": (y + 4, 0.1)}.items():
        with pytest.raises(ValueError, match=name):
            jsc.pgd(MODEL, X, *arguments, key=KEY)


def test_pgd_is_not_stopped_by_saturated_scores():
    weights = np.random.default_rng(2).normal(size=(X.shape[1], 2)).astype("f4")
    normal = weights[:, 0] - weights[:, 1]
    distance = np.abs(X @ normal) / np.linalg.norm(normal)

    def saturated(x):
        score = jax.numpy.arctan(1e3 * (x * normal).sum(-1))
        return jax.numpy.stack([score, -score], -1)

    y = saturated(X).argmax(-1)
    assert jsc.pgd(saturated, X, y, 1.02 * distance, key=KEY, restarts=1).success[2:].all()

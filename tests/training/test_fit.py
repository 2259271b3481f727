import chex
import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jsc
from jsc import rows
from jsc.training import batches
from tests.problems import unit_columns

KEY = jax.random.key(0)
IMAGES, LABELS = load_digits(return_X_y=True)
SIGNALS = np.asarray(jsc.normalize(IMAGES)[0])
X, Y, X_HELD, Y_HELD = SIGNALS[:1000], LABELS[:1000], SIGNALS[1000:], LABELS[1000:]
SETTINGS = {"atoms": 30, "lam": 0.1, "key": KEY, "epochs": 40}


@pytest.fixture(scope="module")
def model():
    return jsc.fit(X, Y, **SETTINGS)


def test_fit_learns_digits_with_unit_atoms(model):
    assert (jsc.predict(model, X_HELD) == Y_HELD).mean() > 0.88
    np.testing.assert_allclose(np.linalg.norm(model.dictionary, axis=0), 1, atol=1e-6)
    assert model.lam == np.float32(0.1)


def test_a_seed_fixes_the_model(model):
    chex.assert_trees_all_equal(jsc.fit(X, Y, **SETTINGS), model)


def test_the_scale_of_the_signals_does_not_matter(model):
    scaled = jsc.fit(256 * X, Y, **SETTINGS | {"lam": 25.6})
    np.testing.assert_allclose(jsc.scores(scaled, 256 * X), jsc.scores(model, X), atol=1e-3)


@pytest.mark.slow
def test_training_on_the_certificate_certifies_more(model):
    lam = np.linspace(0.08, 0.12, 30)
    robust = jsc.fit(X, Y, **SETTINGS | {"lam": lam}, radius=0.2, positive=True, l2=0.01)
    plain, trained = (
        jsc.certified_accuracy(jsc.certify(m, X_HELD), Y_HELD, 0.2) for m in (model, robust)
    )
    assert trained > plain + 0.1


def test_divergence_stops_and_keeps_the_last_good_checkpoint(tmp_path):
    path = tmp_path / "run.safetensors"
    exploding = optax.sgd(lambda step: jax.numpy.where(step < 8, 0.01, np.inf))
    for _ in range(2):  # the second run resumes from the file
        with pytest.raises(jsc.TrainingError, match=r"epoch 2.*last good epoch"):
            jsc.fit(X, Y, **SETTINGS, optimizer=exploding, checkpoint=path)
    assert path.exists()


@pytest.mark.parametrize("y", [Y + 1, 2 * Y, Y.astype(str), Y + 0.5, 0 * Y, Y[1:]])
def test_bad_labels_are_named(y):
    with pytest.raises(ValueError, match="label"):
        jsc.fit(X, y, **SETTINGS)


@pytest.mark.parametrize(
    ("change", "name"),
    [({"lam": 0}, "lam"), ({"radius": np.nan}, "radius"), ({"atoms": 0}, "atoms")],
)
def test_bad_settings_are_named(change, name):
    with pytest.raises(ValueError, match=name):
        jsc.fit(X, Y, **SETTINGS | change)


def test_bad_signals_are_named():
    x = X.copy()
    x[700, 3] = np.inf
    with pytest.raises(ValueError, match="row 700"):
        jsc.fit(x, Y, **SETTINGS)
    with pytest.raises(ValueError, match="normalize"):
        jsc.fit(X.reshape(-1, 8, 8), Y, **SETTINGS)


@pytest.mark.parametrize(("n", "block"), [(5, 100), (37, 100), (37, 10)])
def test_an_epoch_sees_every_sample(monkeypatch, n, block):
    monkeypatch.setattr(rows, "BLOCK_ENTRIES", block)
    seen = batches.run_epoch(lambda seen, i: seen.at[i].add(1), np.zeros(n), np.arange(n), 8, KEY)
    assert seen.min() == 1 and seen.sum() < n + 8


def planted():
    rng = np.random.default_rng(0)
    truth = unit_columns(rng, 64, 30)
    codes = rng.normal(size=(1000, 30)) * (rng.random((1000, 30)) < 0.08)
    return truth, (codes @ truth.T).astype("f4")


def test_learn_dictionary_recovers_planted_atoms():
    truth, x = planted()
    learned = jsc.learn_dictionary(x, atoms=30, lam=0.3, key=KEY)
    assert (np.abs(truth.T @ learned).max(1) > 0.99).mean() >= 0.9


def test_unused_atoms_are_redrawn_from_the_data():
    truth, x = planted()
    lam = np.where(np.arange(30) < 5, 1e3, 0.3)  # no signal can use the first five
    once, twice = (jsc.learn_dictionary(x, atoms=30, lam=lam, key=KEY, epochs=e) for e in (1, 2))
    assert (np.abs((once * twice).sum(0))[:5] < 0.99).all()
    assert (np.abs(x @ twice[:, :5]) / np.linalg.norm(x, axis=1)[:, None].clip(1e-9)).max(
        0
    ).min() > 0.99
    assert np.linalg.norm(np.linalg.qr(truth)[0].T @ twice[:, :5], axis=0).min() > 0.99

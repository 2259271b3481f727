import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jsc
from jsc.certificates.smoothing import _radius_table
from tests.problems import random_model, unit_rows

KEY = jax.random.key(0)


def halves(x):
    """A linear classifier: smoothing leaves it as it is, so the true radius is ``|x[0]|``."""
    return jnp.stack([x[:, 0], -x[:, 0]], 1)


def clopper_pearson_radius(votes, samples, alpha):
    return stats.norm.ppf(stats.beta.ppf(alpha, votes, samples - votes + 1))


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    return random_model(rng, 12, 8, 3, 0.1), unit_rows(rng, 7, 12)


def test_a_linear_classifiers_radius_is_recovered_from_below():
    distance = np.array([0.2, -0.5, 0.75, -1.0])
    x = np.stack([distance, np.ones(4)], 1)
    cert = jsc.smooth(halves, x, 0.5, key=KEY, samples=200_000)
    np.testing.assert_array_equal(cert.label, [0, 1, 0, 1])
    assert (cert.radius < abs(distance)).all()
    assert (cert.radius > abs(distance) - 0.025).all()


@pytest.mark.parametrize("distance", [0.0, 0.3])
def test_the_failure_rate_over_many_seeds_is_within_alpha(distance):
    """On the boundary, reusing the selection draws would double the rate."""
    alpha, seeds = 0.1, 4000
    smooth = functools.partial(jsc.smooth, halves, [distance], 0.5, samples=100, alpha=alpha)
    cert = jax.vmap(lambda key: smooth(key=key))(jax.random.split(KEY, seeds))
    failures = np.sum((cert.radius > distance) | (cert.label == 1))
    assert alpha * seeds / 2 < failures <= stats.binom.ppf(0.999, seeds, alpha)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("samples", [14, 1000, 10**6])
def test_the_table_is_rounded_down(samples, dtype):
    counts, radii = _radius_table(samples, 1e-4, np.dtype(dtype))
    assert (counts[0], radii[0], counts[-1]) == (0, 0, samples)
    assert len(counts) <= 2**17 + 1 and (np.diff(counts) > 0).all()
    exact = np.maximum(clopper_pearson_radius(counts[1:], samples, 1e-4), 0)
    assert (radii[1:] <= exact).all()
    np.testing.assert_allclose(radii[1:], exact, rtol=1e-6, atol=1e-8)


def test_radii_follow_from_the_votes_and_weak_majorities_abstain():
    cert = jsc.smooth(halves, np.linspace(0, 2, 50)[:, None], 0.3, key=KEY)
    exact = 0.3 * np.maximum(clopper_pearson_radius(np.asarray(cert.votes), 1000, 1e-4), 0)
    assert (np.asarray(cert.radius) <= exact).all()
    np.testing.assert_allclose(cert.radius, exact, rtol=1e-6, atol=1e-8)
    np.testing.assert_array_equal(cert.label, np.where(exact > 0, 0, jsc.ABSTAIN))
    assert cert.label[0] == jsc.ABSTAIN and cert.votes[-1] == 1000


@pytest.mark.parametrize("batch_size", [1, 13, 10_000])
def test_every_signal_gets_exactly_its_draws(batch_size):
    x = 100 * np.eye(3)[[[0, 1, 2], [2, 2, 0]]]
    cert = jsc.smooth(lambda x: x, x, 1, key=KEY, samples=31, selection=5, batch_size=batch_size)
    np.testing.assert_array_equal(cert.votes, np.full((2, 3), 31))
    np.testing.assert_array_equal(cert.label, x.argmax(-1))


def test_draws_with_nan_scores_vote_for_no_class():
    def patchy(x):
        return jnp.where(x[:, 1:] > 0, jnp.nan, halves(x))

    cert = jsc.smooth(patchy, [[-9.0, 0.0], [-9.0, 9.0]], 1.0, key=KEY)
    assert 430 < cert.votes[0] < 570 and cert.votes[1] == 0
    np.testing.assert_array_equal(cert.label, jsc.ABSTAIN)


def test_memory_does_not_grow_with_the_draws():
    def memory(samples):
        smooth = jax.jit(functools.partial(jsc.smooth, halves, samples=samples, batch_size=256))
        compiled = smooth.lower(np.ones((3, 64), np.float32), 0.5, key=KEY).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(10**6) <= 1.1 * memory(1000)


def test_a_model_is_smoothed_like_its_score_function(problem):
    model, x = problem
    cert = jsc.smooth(model, x, 0.02, key=KEY)
    chex.assert_trees_all_equal(cert, jsc.smooth(lambda a: jsc.scores(model, a), x, 0.02, key=KEY))
    decided = cert.label != jsc.ABSTAIN
    assert decided.sum() >= 5
    np.testing.assert_array_equal(cert.label[decided], jsc.predict(model, x)[decided])


def test_traced_invalid_input_abstains():
    x = np.array([[1.0, 0], [1, np.nan], [np.inf, 0]], np.float32)
    smooth = jax.jit(jax.vmap(lambda s, x: jsc.smooth(halves, x, s, key=KEY), (0, None)))
    cert = smooth(np.array([0.1, 0, -1, np.nan, np.inf], np.float32), x)
    good = np.zeros((5, 3), bool)
    good[0, 0] = True
    np.testing.assert_array_equal(cert.label, np.where(good, 0, jsc.ABSTAIN))
    np.testing.assert_array_equal(np.sign(cert.radius), good)


def test_radii_carry_no_gradient():
    def radius(x, sigma, weight):
        return jsc.smooth(lambda a: weight * halves(a), x, sigma, key=KEY).radius

    gradients = jax.grad(radius, (0, 1, 2))(jnp.ones(2), 0.5, 1.0)
    assert not any(np.any(gradient) for gradient in gradients)


def test_float64_signals_give_float64_radii():
    with jax.enable_x64(True):
        radius = jsc.smooth(halves, [9.0], 0.5, key=KEY).radius
        assert radius.dtype == np.float64
        assert 0 < 0.5 * stats.norm.ppf(1e-4 ** (1 / 1000)) - radius < 1e-8


def test_no_rows():
    assert jsc.smooth(halves, np.zeros((0, 2)), 0.5, key=KEY).radius.shape == (0,)


def test_the_number_of_samples_in_the_error_is_the_least_that_certifies():
    with pytest.raises(ValueError, match="at least 14 samples"):
        jsc.smooth(halves, [9.0], 0.5, key=KEY, samples=13)
    assert jsc.smooth(halves, [9.0], 0.5, key=KEY, samples=14).radius > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma": 0}, "sigma must be finite and positive"),
        ({"sigma": [0.1, 0.2]}, "sigma must be a scalar"),
        ({"alpha": 0}, "alpha must lie"),
        ({"alpha": np.nan}, "alpha must lie"),
        ({"samples": 10**10}, "at most 1,000,000,000"),
        ({"samples": 100.5}, "samples must be a whole number"),
        ({"selection": 0}, "selection must be a whole number"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"x": [[1.0], [np.nan]]}, "row 1"),
        ({"x": 1.0}, "x must hold signals"),
        ({"model": lambda x: x[:, 0]}, r"\(n, K\) scores"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        jsc.smooth(**{"model": halves, "x": [[1.0]], "sigma": 0.5, "key": KEY} | change)


def test_an_invalid_model_is_refused(problem):
    model, x = problem
    with pytest.raises(ValueError, match="lam"):
        jsc.smooth(model.replace(lam=0.0), x, 0.1, key=KEY)

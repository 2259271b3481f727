import jax
import numpy as np
import pytest

import jsc
from jsc import synthetic

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def model():
    return synthetic.random_model(jax.random.key(1), synthetic.incoherent_frame(KEY, 100, 120), 0.2)


@pytest.mark.parametrize("seed", range(3))
def test_the_frame_is_as_incoherent_as_the_papers(seed):
    frame = np.asarray(synthetic.incoherent_frame(jax.random.key(seed), 100, 120), np.float64)
    np.testing.assert_allclose(np.linalg.norm(frame, axis=0), 1, atol=1e-6)
    assert 0.041 <= np.abs(frame.T @ frame - np.eye(120)).max() <= 0.054


def test_frames_with_known_optima():
    three = synthetic.incoherent_frame(KEY, 2, 3)
    np.testing.assert_allclose(np.abs(three.T @ three), (1 + np.eye(3)) / 2, atol=1e-2)
    orthonormal = synthetic.incoherent_frame(KEY, 5, 3)
    np.testing.assert_allclose(orthonormal.T @ orthonormal, np.eye(3), atol=1e-5)


def test_sparse_signals(model):
    x, codes = map(np.asarray, synthetic.sparse_signals(KEY, model.dictionary, 40))
    np.testing.assert_allclose(x, codes @ model.dictionary.T, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(x, axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal((codes != 0).sum(1), 15)
    sizes = np.abs(codes[codes != 0]).reshape(40, 15)
    assert 1.9 < (sizes.max(1) / sizes.min(1)).max() <= 2
    assert 0.4 < np.mean(codes[codes != 0] > 0) < 0.6
    noisy, _ = synthetic.sparse_signals(KEY, model.dictionary, 40, noise=0.1)
    assert np.std(noisy - x) == pytest.approx(0.1, rel=0.05)


def test_separable_signals_keep_their_margin(model):
    x, y = synthetic.separable(KEY, model, 40)
    w = model.weights[:, 0] - model.weights[:, 1]
    assert x.shape == (40, 100) and set(y.tolist()) == {0, 1}
    assert np.linalg.norm(w) == pytest.approx(1)
    assert (jsc.encode(model.dictionary, x, 0.2) @ w * (1 - 2 * y) > 0.05).all()


def test_label_noise_makes_signals_non_separable(model):
    def accuracy(noise):
        x, y = synthetic.non_separable(KEY, model, 4096, noise=noise)
        assert len(np.unique(x, axis=0)) == 4096
        return np.mean(jsc.predict(model, x) == y)

    assert 1 > accuracy(0) > accuracy(0.1) > 0.75 > accuracy(2) > 0.5


def test_impossible_requests_are_refused(model):
    with pytest.raises(ValueError, match="Lower margin"):
        synthetic.separable(KEY, model, 10**6, margin=5)
    with pytest.raises(ValueError, match="there are 120 atoms"):
        synthetic.sparse_signals(KEY, model.dictionary, 5, nonzeros=121)
    with pytest.raises(ValueError, match="2 classes"):
        synthetic.separable(KEY, model.replace(weights=np.ones((120, 3)), bias=np.ones(3)), 5)
    with pytest.raises(ValueError, match="p must be a whole number"):
        synthetic.incoherent_frame(KEY, 5, 0)

import itertools

import jax
import numpy as np
import pytest
from sklearn.linear_model import Lasso

import jsc
from tests.problems import unit_columns, unit_rows

RNG = np.random.default_rng(0)
D, X = unit_columns(RNG, 200, 8), unit_rows(RNG, 40, 200)
X = unit_rows(RNG, 40, 8) ** 3 @ D.T + 0.1 * X


def test_gaps_match_an_independent_solver():
    z = Lasso(0.2 / 200, fit_intercept=False, tol=1e-12).fit(D.astype(float), X.T).coef_
    expected = np.sort(0.2 - np.abs((X - z @ D.T) @ D))
    gaps = jsc.encoder_gap(D, X, 0.2)
    np.testing.assert_allclose(gaps, expected, atol=3e-5)
    np.testing.assert_array_equal((gaps == 0).sum(-1), (z != 0).sum(-1))
    mapped = jax.jit(jax.vmap(jsc.encoder_gap, (None, 0, None)))(D, X, 0.2)
    np.testing.assert_allclose(mapped, gaps, atol=1e-6)


def test_an_invalid_row_is_named_or_nan():
    x = X.copy()
    x[3] = np.nan
    with pytest.raises(ValueError, match="row 3"):
        jsc.encoder_gap(D, x, 0.2)
    assert np.isnan(jax.jit(jsc.encoder_gap)(D, x, 0.2)).any(-1).nonzero()[0].tolist() == [3]


def test_babel_matches_enumeration_and_bounds_the_isometry_constant():
    gram, babel = D.T.astype(float) @ D, jsc.babel(D)
    assert babel[0] == 0 and babel[1] == jsc.coherence(D)
    for s in range(1, 9):
        blocks = [gram[np.ix_(S, S)] - np.eye(s) for S in itertools.combinations(range(8), s)]
        assert babel[s - 1] == pytest.approx(np.abs(blocks).sum(-1).max(), abs=1e-6)
        assert np.abs(np.linalg.eigvalsh(blocks)).max() <= babel[s - 1] + 1e-6
    assert jsc.babel(D[:, :1]).tolist() == [0] and jsc.coherence(D[:, :1]) == 0


def test_lemma_5_2_holds_on_random_perturbations():
    z, gaps, babel = jsc.encode(D, X, 0.2), jsc.encoder_gap(D, X, 0.2), jsc.babel(D)
    rng, checked = np.random.default_rng(1), 0
    for s in range(1, 8):
        size = np.asarray(gaps[:, s]) / 2.01
        for _ in range(5):
            v = unit_rows(rng, 40, 8) @ D.T  # within the atoms' span, where it matters
            v *= (size / np.linalg.norm(v, axis=1))[:, None]
            change = jsc.encode(D, X + v, 0.2) - z
            assert (np.linalg.norm(change, axis=1) <= size / np.sqrt(1 - babel[s - 1]) + 3e-5).all()
            assert (np.linalg.norm(change @ D.T, axis=1) <= size + 3e-5).all()
            checked += (size > 0).sum()
    assert checked > 500

"""Codes against independent solvers and the optimality conditions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsc
from jsc.encoder.problem import gram_matrix
from tests.problems import kkt_residual, unit_columns, unit_rows

RNG = np.random.default_rng(0)
D, X = unit_columns(RNG, 24, 32), unit_rows(RNG, 7, 24)
WIDE = unit_columns(RNG, 24, 128)  # solved without a Gram matrix
PENALTIES = {
    "lasso": {"lam": 0.1},
    "elastic-net": {"lam": 0.05, "l2": 0.3},
    "weighted": {"lam": RNG.uniform(0.03, 0.3, 32)},
    "positive": {"lam": 0.05, "positive": True},
    "all": {"lam": RNG.uniform(0.03, 0.3, 32), "l2": 0.1, "positive": True},
}


def scikit_learn(dictionary, x, lam, l2=0.0, positive=False):
    """A plain Lasso: the ridge term becomes extra rows, and the weights rescale the atoms."""
    linear_model = pytest.importorskip("sklearn.linear_model")
    p = dictionary.shape[1]
    design = np.vstack([dictionary, np.sqrt(l2) * np.eye(p)]) / lam
    estimator = linear_model.Lasso(
        1 / len(design), fit_intercept=False, positive=positive, tol=1e-14, max_iter=100_000
    )
    return estimator.fit(design, np.pad(x.astype(float), [(0, 0), (0, p)]).T).coef_ / lam


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
def test_default_solver_matches_scikit_learn(penalty, each_path):
    z, expected = jsc.encode(D, X, **penalty), scikit_learn(D, X, **penalty)
    assert_allclose(z, expected, atol=1e-4)
    assert not z[expected == 0].any()


@pytest.mark.parametrize("solver", [jsc.ISTA(), jsc.FISTA()], ids=["ISTA", "FISTA"])
@pytest.mark.parametrize("name", ["lasso", "all"])
def test_first_order_solvers_match_scikit_learn(solver, name):
    z = jsc.encode(D, X, solver=solver, **PENALTIES[name])
    assert_allclose(z, scikit_learn(D, X, **PENALTIES[name]), atol=3e-4)


def test_momentum_saves_steps():
    ista, fista = (jsc.lasso(D, X, 0.02, solver=s).steps.sum() for s in (jsc.ISTA(), jsc.FISTA()))
    assert fista < ista / 2


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
def test_codes_match_jaxopt(penalty):
    jaxopt = pytest.importorskip("jaxopt")
    positive, l2 = penalty.get("positive", False), penalty.get("l2", 0.0)
    solver = jaxopt.ProximalGradient(
        lambda z, x: ((x - D @ z) ** 2).sum() / 2 + l2 * (z**2).sum() / 2,
        jaxopt.prox.prox_non_negative_lasso if positive else jaxopt.prox.prox_lasso,
        stepsize=1 / (np.linalg.norm(D, 2) ** 2 + l2),
        tol=1e-6,
        maxiter=5000,
    )
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.vmap(lambda x: solver.run(np.zeros(32), penalty["lam"], x)[0]))(X)
    assert_allclose(jsc.encode(D, X, **penalty), expected, atol=2e-4)


def test_float64_reaches_its_tolerance():
    with jax.enable_x64(True):
        for lam in 0.1, 1e-3:
            z = jsc.encode(D.astype(np.float64), X, lam)
            assert z.dtype == np.float64
            assert kkt_residual(D, X, lam, z).max() <= 1e-10
        assert_allclose(
            jsc.encode(D.astype(np.float64), X, 0.1), scikit_learn(D, X, 0.1), atol=1e-8
        )


def unit(dictionary):
    return dictionary / np.linalg.norm(dictionary, axis=0)


def paired(dictionary):
    """Every atom has a duplicate or an opposite."""
    half = dictionary[:, ::2]
    return np.hstack([half, half * np.resize([1, -1], half.shape[1])])


def bumps(dictionary):
    d, p = dictionary.shape
    return unit(np.exp(-50 * (np.linspace(0, 1, d)[:, None] - np.linspace(0, 1, p)) ** 2))


DICTIONARIES = {
    "random": lambda a: a,
    "coherent": lambda a: unit(a + 2 * a[:, :1]),
    "ill-conditioned": lambda a: unit(a * np.logspace(0, -4, len(a))[:, None]),
    "duplicates": paired,
    "near-duplicates": lambda a: unit(paired(a) + 1e-3 * a[::-1]),
    "overlapping-bumps": bumps,
    "rank-two": lambda a: unit(a[:, :2] @ a[:2]),
    "one-direction": lambda a: a[:, [0] * a.shape[1]],
    "not-unit": lambda a: a * np.logspace(-2, 2, a.shape[1]),
}


@pytest.mark.parametrize("base", [D, WIDE], ids=["gram", "wide"])
@pytest.mark.parametrize("make", DICTIONARIES.values(), ids=DICTIONARIES)
def test_default_solver_converges_on_hard_dictionaries(make, base, each_path):
    dictionary = make(base).astype(np.float32)
    norms = np.linalg.norm(dictionary.astype(np.float64), axis=0)
    for lam in 0.1, 0.01, 0.001:
        z = np.asarray(jsc.encode(dictionary, X, lam))
        assert kkt_residual(dictionary / norms, X, lam / norms, z * norms).max() <= 1e-5


def test_no_signal_crawls_once_its_support_has_settled(without_kernels):
    rng = np.random.default_rng(0)
    dictionary, x = unit(rng.random((128, 200), "f4")), unit_rows(rng, 100, 128)
    found = jsc.lasso(dictionary, x, 0.02)
    assert found.converged.all() and np.percentile(found.steps, 90) < 180


def test_support_can_fill_the_dimension():
    z = jsc.encode(WIDE, X, 0.005)
    assert (z != 0).sum(1).min() >= 22
    assert kkt_residual(WIDE, X, 0.005, z).max() <= 1e-5
    # On so ill-conditioned a support, that residual does not pin the reconstruction to 1e-4.
    with jax.enable_x64(True):
        z = np.asarray(jsc.encode(WIDE.astype(np.float64), X, 0.005))
    assert_allclose(z @ WIDE.T, scikit_learn(WIDE, X, 0.005) @ WIDE.T, atol=1e-6)


@pytest.mark.parametrize("solver", [None, jsc.ISTA(), jsc.FISTA()])
def test_empty_atoms_stay_at_zero(solver):
    dictionary = D * (np.arange(32) != 3)
    z = jsc.encode(dictionary, X, 0.1, solver=solver)
    assert not z[:, 3].any()
    assert kkt_residual(dictionary, X, 0.1, z).max() <= 1e-5
    assert not jsc.encode(0 * D, X, 0.1, solver=solver).any()


def test_a_tolerance_below_rounding_fails_soon_with_the_best_code(each_path):
    found = jsc.lasso(D, X, 0.1, solver=jsc.ActiveSetCG(tol=1e-10))
    assert not found.converged.any() and found.steps.max() < 5000
    assert kkt_residual(D, X, 0.1, found.code).max() <= 1e-6


def test_looser_tolerance_stops_sooner(without_kernels):
    loose = jsc.lasso(D, X, 0.1, solver=jsc.ActiveSetCG(tol=1e-2))
    assert (loose.steps < jsc.lasso(D, X, 0.1).steps).all()
    assert kkt_residual(D, X, 0.1, loose.code).max() <= 1e-2


@pytest.mark.parametrize(
    ("name", "value"), [("max_steps", -1), ("max_steps", 2.5), ("tol", -1.0), ("tol", np.nan)]
)
def test_invalid_settings_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        jsc.FISTA(**{name: value})


def test_a_gram_matrix_formed_in_strips_is_whole():
    dictionary = unit_columns(np.random.default_rng(0), 256, 517)
    expected = dictionary.T.astype(float) @ dictionary
    assert_allclose(jax.jit(gram_matrix)(dictionary), expected, atol=2e-6)

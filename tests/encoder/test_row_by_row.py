"""The CPU's solver: what its pivots settle alone, and what they leave to conjugate steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsc
from jsc.encoder import iterate, row_by_row
from jsc.encoder.problem import pose
from tests.problems import kkt_residual, unit_columns, unit_rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="used on a CPU only")


@jax.jit
def kernel_alone(problem, x, init=None):
    engine = iterate.build(jsc.ActiveSetCG(), problem, len(x), cold=False)
    opens = jsc.ActiveSetCG().opens_by_thresholding(engine)
    tol = 6e-6 * (x**2).sum(-1) ** 0.5
    return row_by_row.solve(engine, opens is not None and opens, problem.correlate(x), tol, init)


# The products come from a Gram matrix that is stored, one that is made for them, and the atoms.
@pytest.mark.parametrize(
    ("d", "p", "n", "positive"), [(110, 200, 40, False), (64, 300, 40, True), (30, 1600, 5, False)]
)
def test_pivots_reach_the_optimum_from_any_start(d, p, n, positive):
    rng = np.random.default_rng(p)
    dictionary = unit_columns(rng, d, p) + rng.random(p, "f4") * unit_columns(rng, d, 1)
    dictionary[:, 1], dictionary[:, 2] = dictionary[:, 0], 0
    lam, l2, x = rng.uniform(0.15, 0.25, p), 0.05 * positive, unit_rows(rng, n, d)
    x[:2] *= np.float32([[0], [3]])
    problem, _ = pose(dictionary, x, lam, l2, positive)
    code = kernel_alone(problem, x, None).code
    for init in None, 0 * code, 0.9 * code, code[::-1]:
        found = kernel_alone(problem, x, init)
        residual = kkt_residual(dictionary, x, lam, found.code, l2=l2, positive=positive)
        assert (residual <= 1e-5 * np.linalg.norm(x, axis=1)).all()
        assert_allclose(found.kkt_residual, residual, atol=2e-6)
    assert not kernel_alone(problem, x, code).steps.any()


def test_pivots_exchange_atoms_in_a_support_that_spans_the_space():
    rng = np.random.default_rng(0)
    dictionary, x = unit_columns(rng, 12, 60), unit_rows(rng, 50, 12)
    found = kernel_alone(*pose(dictionary, x, 0.005, 0, False))
    assert np.median((found.code != 0).sum(1)) == 12 and np.median(found.steps) > 16
    assert kkt_residual(dictionary, x, 0.005, found.code).max() <= 1e-5


def test_pivots_settle_a_large_support_of_coherent_atoms_unless_a_start_is_close():
    rng = np.random.default_rng(0)
    dictionary, x = unit_columns(rng, 300, 400) + unit_columns(rng, 300, 1), unit_rows(rng, 6, 300)
    posed = pose(dictionary, x, 0.01, 0, False)
    code = kernel_alone(*posed).code
    assert (code != 0).sum(1).min() > 200
    for found in code, kernel_alone(*posed, 0.9 * code).code:
        assert kkt_residual(dictionary, x, 0.01, found).max() <= 1e-5
    close = code.at[np.arange(6), np.abs(code).argmax(1)].add(8e-6)
    left = kernel_alone(*posed, close)
    assert not left.converged.any() and not left.steps.any()


def test_pivots_settle_atoms_that_overlap_only_their_neighbours():
    """Most atoms pass the threshold and the mean cosine is small, as for a large, easy support."""
    rng, time = np.random.default_rng(0), np.arange(400)
    pulses = np.exp(-(((time[:300, None] - 0.75 * time) / 1.5) ** 2), dtype="f4")
    pulses /= np.linalg.norm(pulses, axis=0)
    x = unit_rows(rng, 6, 300)
    found = kernel_alone(*pose(pulses, x, 0.02, 0, False))
    assert kkt_residual(pulses, x, 0.02, found.code).max() <= 1e-5


def test_pivots_settle_a_sparse_signal_though_most_atoms_pass_the_threshold():
    rng = np.random.default_rng(0)
    dictionary = unit_columns(rng, 300, 400)
    x = unit_rows(rng, 6, 10) @ dictionary[:, :10].T
    assert (np.abs(x @ dictionary) > 0.01).mean() > 0.8
    found = kernel_alone(*pose(dictionary, x, 0.01, 0, False))
    assert kkt_residual(dictionary, x, 0.01, found.code).max() <= 1e-5


def test_working_sets_find_atoms_that_the_signal_barely_correlates_with():
    rng = np.random.default_rng(0)
    dictionary, x = unit_columns(rng, 200, 600), unit_rows(rng, 6, 200)
    problem, _ = pose(dictionary, x, 0.065, 0, False)
    found = kernel_alone(problem, x)
    rank = np.argsort(np.argsort(-np.abs(x @ dictionary)))
    assert ((found.code != 0) & (rank >= row_by_row.width(problem))).any(1).all()
    assert kkt_residual(dictionary, x, 0.065, found.code).max() <= 1e-5


def test_a_problem_with_no_minimum_ends_unconverged():
    dictionary = unit_columns(np.random.default_rng(0), 3, 8)
    problem, _ = pose(dictionary, np.zeros(3), 0.1, 0, False)
    solver, b = jsc.ActiveSetCG(max_steps=100), np.random.default_rng(1).normal(size=(20, 8))

    @jax.jit
    def solve(b):
        return iterate.solve(solver, iterate.build(solver, problem, 20), b, jnp.full(20, 1e-5))

    assert not solve(b).converged.any()


@pytest.mark.parametrize("overlap", ["orthogonal", "slight"])
def test_large_supports_are_left_to_conjugate_steps(overlap):
    rng = np.random.default_rng(1)
    dictionary, x = unit_columns(rng, 200, 150), unit_rows(rng, 30, 200)
    if overlap == "orthogonal":
        dictionary = np.linalg.qr(dictionary)[0] + 0.05 * dictionary
    x[:10] *= 30
    left = kernel_alone(*pose(dictionary, x, 0.12, 0, False)).kkt_residual > 1e-3
    assert left[:10].all() and not left[10:].any()
    x[-1] = np.nan
    found = jax.jit(jsc.lasso)(dictionary, x, 0.12)
    assert found.converged.tolist() == [True] * 29 + [False]
    residual = kkt_residual(dictionary, x, 0.12, found.code) / np.linalg.norm(x, axis=1)
    assert residual[:-1].max() <= 1.1e-5


def test_a_fixed_number_of_steps_reaches_the_limit_of_rounding():
    rng = np.random.default_rng(1)
    dictionary, x = unit_columns(rng, 64, 240), unit_rows(rng, 50, 64)
    found = jsc.lasso(dictionary, x, 0.1, solver=jsc.ActiveSetCG(max_steps=60, tol=0))
    assert kkt_residual(dictionary, x, 0.1, found.code).max() < 4e-6
    assert found.steps.max() == 60


def test_gradients_solve_the_system_on_small_and_large_supports():
    rng = np.random.default_rng(0)
    dictionary, x = unit_columns(rng, 150, 120), unit_rows(rng, 20, 150)
    x[:3] *= 10
    z, pull_back = jax.vjp(lambda x: jsc.encode(dictionary, x, 0.12), x)
    size = row_by_row.width(pose(dictionary, x, 0.12, 0, False)[0])
    assert (z[:3] != 0).sum(1).min() > size > (z[3:] != 0).sum(1).max()
    cotangent = rng.normal(size=z.shape).astype("f4")
    (found,) = pull_back(cotangent)
    for row, code, right in zip(found, np.asarray(z), cotangent, strict=True):
        expected = np.linalg.pinv(dictionary[:, code != 0].astype(float)).T @ right[code != 0]
        assert_allclose(row, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize("d", [784, 3072])
def test_a_single_long_signal_meets_the_tolerance(d):
    """With a constant atom, the roundings of a running sum all go the same way."""
    rng = np.random.default_rng(0)
    dictionary = unit_columns(rng, d, 32)
    dictionary[:, 0] = d**-0.5
    x = (dictionary[:, 0] * (1 + 1e-3 * rng.random((8, d)))).astype("f4")
    z = np.stack([jsc.encode(dictionary, signal, 0.05) for signal in x])
    assert (kkt_residual(dictionary, x, 0.05, z) <= 1e-5 * np.linalg.norm(x, axis=1)).all()

"""The rough steps that large batches begin with: they must help, and nothing may rest on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsc
from jsc.encoder import head_start, iterate
from jsc.encoder.problem import pose
from tests.problems import kkt_residual, unit_columns, unit_rows

SOLVER = jsc.ActiveSetCG()
build = jax.jit(iterate.build, static_argnums=(0, 2))
solve = jax.jit(iterate.solve_signals, static_argnums=0)


def posed(kind):
    """Atoms of unequal length, each with a weight of its own, and an elastic net."""
    rng, d = np.random.default_rng(0), 10 if kind == "overcomplete" else 30
    atoms = unit_columns(rng, d, 24) + 0.7 * unit_columns(rng, d, 1)
    if kind == "orthogonal":
        atoms = np.linalg.qr(atoms)[0] + 0.02 * atoms
    length = rng.uniform(0.5, 2, 24).astype("f4")
    atoms = atoms / np.linalg.norm(atoms, axis=0) * length
    return pose(atoms, unit_rows(rng, 512, d), 0.1 * length, 0.02, False)


def worst_residual(problem, x, z):
    return kkt_residual(problem.dictionary, x, problem.lam, z, l2=problem.l2).max()


@pytest.mark.parametrize("kind", ["orthogonal", "coherent", "overcomplete"])
def test_the_rough_steps_lead_to_the_solution(kind, monkeypatch):
    problem, x = posed(kind)
    engine, b = build(SOLVER, problem, len(x)), problem.correlate(x)
    found = solve(SOLVER, engine, x)
    assert found.converged.all() and worst_residual(problem, x, found.code) < 2e-5
    if kind == "orthogonal":
        rough = engine.threshold(0, head_start.by_thresholding(engine, b, True)[0])
    else:
        monkeypatch.setattr(head_start, "STEPS", 100)
        rough, _ = head_start.by_splitting(engine, b)
    error = np.linalg.norm(rough - found.code) / np.linalg.norm(found.code)
    assert error < (1e-3 if kind == "orthogonal" else 0.02)


@pytest.mark.parametrize("kind", ["orthogonal", "coherent", "overcomplete"])
@pytest.mark.parametrize("factor", [0.0, -0.5, np.nan])
def test_a_wrong_head_start_changes_no_result(kind, factor):
    problem, x = posed(kind)
    engine = build(SOLVER, problem, len(x))
    wrong = engine._replace(factors=tuple(factor * f for f in engine.factors))
    found = solve(SOLVER, wrong, x)
    assert found.converged.all() and worst_residual(problem, x, found.code) < 2e-5


def test_invalid_empty_and_scaled_rows_keep_to_themselves():
    problem, x = posed("coherent")
    engine, odd = build(SOLVER, problem, len(x)), x.copy()
    odd[:4] *= np.float32([[np.nan], [np.inf], [0], [1e-3]])
    found, clean = solve(SOLVER, engine, odd), solve(SOLVER, engine, x)
    assert found.converged.tolist() == [False] * 2 + [True] * 510
    assert (
        np.isnan(found.code[:2]).all() and not found.code[2:4].any() and not found.steps[:4].any()
    )
    np.testing.assert_allclose(found.code[4:], clean.code[4:], atol=1e-4)


@pytest.mark.parametrize("k", [1, 64, 150])
def test_the_inverse_is_numpys(k):
    atoms = unit_columns(np.random.default_rng(k), 20, k) + 0.2
    matrix = atoms.T @ atoms + np.eye(k, dtype="f4")
    found = jax.jit(head_start._inverse)(jnp.asarray(matrix))
    np.testing.assert_allclose(found, np.linalg.inv(matrix.astype(float)), atol=1e-4)

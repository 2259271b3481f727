"""The rough steps that large batches begin with: they must help, and nothing may rest on them."""

import jax
import numpy as np
import pytest

import jsc
from jsc.encoder import head_start, iterate
from jsc.encoder.problem import inverse_root, pose
from tests.problems import kkt_residual, unit_columns, unit_rows

SOLVER = jsc.ActiveSetCG()
SHAPES = {
    "orthogonal": (30, 24),
    "coherent": (30, 24),
    "overcomplete": (10, 24),
    # These are large enough for a sketch.
    "crowded": (270, 512),
    "crowded, overcomplete": (256, 520),
    "spread": (270, 512),
}
build = jax.jit(iterate.build, static_argnums=(0, 2))
solve = jax.jit(iterate.solve_signals, static_argnums=0)


def posed(kind):
    """Atoms of unequal length, each with a weight of its own, and an elastic net."""
    rng, (d, p) = np.random.default_rng(0), SHAPES[kind]
    atoms = unit_columns(rng, d, p) + 0.7 * unit_columns(rng, d, 1)
    if kind == "orthogonal":
        atoms = np.linalg.qr(atoms)[0] + 0.02 * atoms
    if kind.startswith("crowded"):
        atoms[60:] *= 0.01
    length = rng.uniform(0.5, 2, p).astype("f4")
    atoms = atoms / np.linalg.norm(atoms, axis=0) * length
    return pose(atoms, unit_rows(rng, 512, d), 0.1 * length, 0.02, False)


def worst_residual(problem, x, z):
    return kkt_residual(problem.dictionary, x, problem.lam, z, l2=problem.l2).max()


@pytest.mark.parametrize("kind", SHAPES)
def test_the_rough_steps_lead_to_the_solution(kind, monkeypatch, without_kernels):
    problem, x = posed(kind)
    engine, b = build(SOLVER, problem, len(x)), problem.correlate(x)
    found = solve(SOLVER, engine, x)
    assert found.converged.all() and worst_residual(problem, x, found.code) < 2e-5
    if kind == "orthogonal":
        rough = engine.threshold(0, head_start.by_thresholding(engine, engine.factors, b, True)[0])
    else:
        monkeypatch.setattr(head_start, "STEPS", 100)
        rough = engine.threshold(0, head_start.by_splitting(engine, engine.factors, b))
    error = np.linalg.norm(rough - found.code) / np.linalg.norm(found.code)
    sketch, crowded = engine.factors.sketch, kind.startswith("crowded")
    assert bool(sketch and sketch.suffices) == crowded
    # These are the limits that bfloat16 sets.
    assert error < (1e-3 if kind == "orthogonal" else 0.1 if crowded else 0.02)


@pytest.mark.parametrize("kind", ["orthogonal", "coherent", "overcomplete", "crowded"])
@pytest.mark.parametrize("factor", [0.0, -0.5, 3.0, 30.0, np.nan])
def test_a_wrong_head_start_changes_no_result(kind, factor, without_kernels):
    problem, x = posed(kind)
    engine = build(SOLVER, problem, len(x))
    whole, sketched = jax.tree.map(lambda matrix: factor * matrix, engine.factors[:2])
    wrong = engine.factors._replace(whole=whole, sketched=sketched)
    found = solve(SOLVER, engine._replace(factors=wrong), x)
    assert found.converged.all() and worst_residual(problem, x, found.code) < 2e-5


def test_invalid_empty_and_scaled_rows_keep_to_themselves(each_path):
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
def test_the_inverse_root_is_numpys(k):
    atoms = unit_columns(np.random.default_rng(k), 20, k) + 0.2
    matrix = atoms.T @ atoms + np.eye(k, dtype="f4")
    root = jax.jit(inverse_root)(matrix)
    np.testing.assert_allclose(root, np.linalg.inv(np.linalg.cholesky(matrix)), atol=1e-4)

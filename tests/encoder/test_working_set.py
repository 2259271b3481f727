"""Dictionaries large enough that the default solver finishes on a few atoms per signal."""

import jax
import numpy as np
import pytest

import jsc
from jsc import devices
from jsc.encoder import working_set
from tests.problems import kkt_residual, unit_columns, unit_rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="used on a CPU only")


@pytest.fixture
def blocks_solved(monkeypatch):
    seen, gather = [], working_set.gather

    def counted(*arguments):
        jax.debug.callback(lambda: seen.append(1))
        return gather(*arguments)

    monkeypatch.setattr(devices, "cores_each", lambda: 1)
    monkeypatch.setattr(working_set, "gather", counted)
    return seen


# The products come from a Gram matrix that is stored, one that is made for them, and the atoms.
# The largest batch gets a head start, and its stopping test reads a part of the Gram matrix.
@pytest.mark.parametrize(
    ("d", "p", "n", "positive"), [(170, 320, 300, False), (64, 512, 600, True), (64, 300, 9, False)]
)
def test_codes_are_optimal_on_the_whole_dictionary(blocks_solved, d, p, n, positive):
    rng = np.random.default_rng(p)
    dictionary = unit_columns(rng, d, p) + rng.random(p, "f4") * unit_columns(rng, d, 1)
    dictionary[:, 1], dictionary[:, 2] = dictionary[:, 0], 0
    lam, l2 = rng.uniform(0.15, 0.25, p), 0.05 * positive
    x = unit_rows(rng, n, d)
    x[100:120] *= 10  # these use more atoms than a working set holds
    x[0], x[1] = np.nan, 0
    found = jax.jit(lambda x: jsc.lasso(dictionary, x, lam, l2=l2, positive=positive))(x)
    residual = kkt_residual(dictionary, x, lam, found.code, l2=l2, positive=positive)
    longest_atom = np.linalg.norm(dictionary, axis=0).max()
    assert (residual <= 1e-5 * longest_atom * np.linalg.norm(x, axis=1))[1:].all()
    assert found.converged[1:].all() and not found.converged[0]
    assert blocks_solved


def test_a_fixed_number_of_steps_reaches_the_limit_of_rounding(blocks_solved):
    rng = np.random.default_rng(1)
    dictionary, x = unit_columns(rng, 64, 240), unit_rows(rng, 512, 64)
    x[::8] *= 2
    solver = jsc.ActiveSetCG(max_steps=300, tol=0)
    found = jax.jit(lambda x: jsc.lasso(dictionary, x, 0.17, solver=solver))(x)
    sizes = (found.code != 0).sum(1)
    assert sizes.min() < 24 and sizes.max() > 32  # both queues are in use
    assert kkt_residual(dictionary, x, 0.17, found.code).max() < 4e-6
    assert found.steps.max() == 300 and blocks_solved


def test_gradients_solve_the_system_on_the_support(blocks_solved):
    rng = np.random.default_rng(0)
    dictionary, x = unit_columns(rng, 64, 260), unit_rows(rng, 20, 64)
    x[:3] *= 3
    z, pull_back = jax.vjp(lambda x: jsc.encode(dictionary, x, 0.17), x)
    assert (z[:3] != 0).sum(1).min() > 32 > (z[3:] != 0).sum(1).max()
    blocks_solved.clear()
    cotangent = rng.normal(size=z.shape).astype("f4")
    (found,) = pull_back(cotangent)
    for row, code, right in zip(found, np.asarray(z), cotangent, strict=True):
        expected = np.linalg.pinv(dictionary[:, code != 0].astype(float)).T @ right[code != 0]
        np.testing.assert_allclose(row, expected, atol=2e-4 * np.abs(expected).max())
    assert blocks_solved


@pytest.mark.parametrize("p", [64, 75])
def test_atoms_are_listed_as_a_stable_sort_would(p):
    inside = np.random.default_rng(p).random((40, p)) < np.linspace(0, 1, 40)[:, None]
    found = jax.jit(working_set._first_indices, static_argnums=1)(inside, p)
    np.testing.assert_array_equal(found, np.argsort(~inside, -1, kind="stable"))

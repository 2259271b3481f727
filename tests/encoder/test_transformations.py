"""`encode` under ``jit`` and ``vmap``."""

import chex
import jax
import numpy as np
from numpy.testing import assert_allclose

import jsc
from tests.problems import kkt_residual, unit_columns, unit_rows

RNG = np.random.default_rng(0)
D, X = unit_columns(RNG, 24, 32), unit_rows(RNG, 7, 24)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_encode(self):
        z = self.variant(jsc.encode)(D, X, 0.1)
        assert kkt_residual(D, X, 0.1, z).max() <= 1e-5


def test_new_values_are_not_traced_again():
    chex.clear_trace_counter()
    encode = jax.jit(chex.assert_max_traces(jsc.encode, n=1))
    for x, lam in (X, 0.1), (-X, 0.2):
        assert kkt_residual(D, x, lam, encode(D, x, lam)).max() <= 1e-5


def test_second_plain_call_compiles_nothing(caplog):
    with jax.log_compiles():
        jsc.encode(D[:3, :2], X[:, :3], 0.1, solver=jsc.ISTA(max_steps=4321))
        assert "Compiling" in caplog.text
        caplog.clear()
        jsc.encode(D[:3, 2:4], -X[:, :3], 0.2, solver=jsc.ISTA(max_steps=4321))
    assert "Compiling" not in caplog.text


def test_vmap_over_signals_is_the_batched_call():
    z = jax.jit(jax.vmap(jsc.encode, (None, 0, None)))(D, X, 0.1)
    assert_allclose(z, jsc.encode(D, X, 0.1), atol=1e-6)


def test_vmap_over_lam_isolates_an_invalid_value():
    lams = np.array([0.05, -1, 0.3], np.float32)
    z = jax.jit(jax.vmap(jsc.encode, (None, None, 0)))(D, X, lams)
    assert np.isnan(z[1]).all()
    for i in 0, 2:
        assert kkt_residual(D, X, lams[i], z[i]).max() <= 1e-5


def test_vmap_of_grad_over_dictionaries_matches_a_loop():
    dictionaries = np.stack([D, D[::-1]])
    one = jax.jit(jax.value_and_grad(lambda a: (jsc.encode(a, X, 0.1) ** 2).sum()))
    values, gradients = jax.jit(jax.vmap(one))(dictionaries)
    for dictionary, *found in zip(dictionaries, values, gradients, strict=True):
        chex.assert_trees_all_close(tuple(found), one(dictionary), atol=1e-3)


def test_grad_of_vmap_matches_the_closed_form():
    """``dz_S / dλ = −G_SS⁻¹σ``."""
    found = jax.jit(jax.grad(lambda lam: jax.vmap(lambda x: jsc.encode(D, x, lam))(X).sum()))(0.1)
    expected = 0
    for z in np.asarray(jsc.encode(D, X, 0.1)):
        atoms = D[:, z != 0]
        expected -= np.linalg.solve(atoms.T @ atoms, np.sign(z[z != 0])).sum()
    assert_allclose(found, expected, rtol=1e-3)

"""Implicit derivatives against finite differences, unrolling and the closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jsc
from jsc.encoder.derivative import differentiable_solve
from jsc.encoder.problem import pose
from tests.problems import central_difference, unit_columns, unit_rows

RNG = np.random.default_rng(0)
D, X = unit_columns(RNG, 24, 32), unit_rows(RNG, 7, 24)
TARGET = RNG.normal(size=(7, 32)).astype(np.float32)


@jax.jit
def gradients(dictionary, x, lam, cotangent):
    code, pull_back = jax.vjp(jsc.encode, dictionary, x, lam)
    return code, pull_back(cotangent)


# More signals than atoms, and atoms beyond twice the dimension, each take their own path.
@pytest.mark.parametrize(("d", "p", "n", "positive"), [(5, 6, 8, False), (4, 9, 3, True)])
def test_two_orders_and_both_modes_match_finite_differences(d, p, n, positive):
    rng = np.random.default_rng(1)
    parts = unit_columns(rng, d, p), unit_rows(rng, n, d), rng.uniform(0.05, 0.2, p), 0.05
    target = rng.normal(size=(n, p))
    with jax.enable_x64(True):
        point, unravel = ravel_pytree([np.asarray(part, np.float64) for part in parts])
        direction = rng.normal(size=point.shape)

        def loss(point):
            dictionary, x, lam, l2 = unravel(point)
            return ((jsc.encode(dictionary, x, lam, l2=l2, positive=positive) - target) ** 2).sum()

        @jax.jit
        def derivatives(point):
            (value, gradient), (slope, bend) = jax.jvp(
                jax.value_and_grad(loss), (point,), (direction,)
            )
            return value, gradient, slope, bend

        _, gradient, slope, bend = derivatives(point)
        axes = np.eye(len(point))
        expected = [central_difference(lambda a: derivatives(a)[0], point, e) for e in axes]
        assert_allclose(gradient, expected, atol=2e-4)
        assert_allclose(slope, direction @ expected, atol=1e-3)
        expected = central_difference(lambda a: derivatives(a)[1], point, direction)
        assert_allclose(bend, expected, rtol=1e-4, atol=1e-3)


def test_hessian_and_jacfwd_match_finite_differences():
    rng = np.random.default_rng(2)
    dictionary, x = unit_columns(rng, 3, 4).astype(float), unit_rows(rng, 1, 3)[0]

    def loss(dictionary):
        return (jsc.encode(dictionary, x, 0.05) ** 3).sum()

    with jax.enable_x64(True):
        hessian, jacobian = jax.jit(jax.hessian(loss))(dictionary), jax.jit(jax.jacfwd(loss))
        direction = rng.normal(size=dictionary.shape)
        expected = central_difference(jacobian, dictionary, direction)
    assert np.abs(expected).max() > 0.1
    assert_allclose(np.tensordot(hessian, direction), expected, rtol=1e-4, atol=1e-4)


def test_gradients_match_unrolled_ista():
    length = 1 / np.linalg.norm(D, 2) ** 2

    def unrolled(dictionary, x, lam):
        def step(z, _):
            ahead = z + length * (x - z @ dictionary.T) @ dictionary
            return jnp.sign(ahead) * jax.nn.relu(jnp.abs(ahead) - length * lam), None

        return (jax.lax.scan(step, jnp.zeros((7, 32)), length=2000)[0] * TARGET).sum()

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(unrolled, (0, 1, 2)))(D, X, 0.1)
    for found, wanted in zip(gradients(D, X, 0.1, TARGET)[1], expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-3, atol=2e-3)


def test_every_solver_has_the_same_derivative():
    def loss(x):
        return (jsc.encode(D, x, 0.1, solver=jsc.FISTA()) * TARGET).sum()

    assert_allclose(jax.jit(jax.grad(loss))(X), gradients(D, X, 0.1, TARGET)[1][1], atol=1e-4)


def test_support_near_the_dimension_is_solved_on_the_support_alone(each_path):
    rng = np.random.default_rng(3)
    dictionary, cotangent = unit_columns(rng, 24, 128), rng.normal(size=(7, 128))
    code, (_, found, _) = gradients(dictionary, X, 0.02, cotangent)
    for support, row, weights in zip(np.asarray(code) != 0, found, cotangent, strict=True):
        assert support.sum() >= 20
        expected = np.linalg.pinv(dictionary[:, support].astype(float)).T @ weights[support]
        assert np.linalg.norm(row - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_gradient_is_linear_in_extreme_cotangents(scale, each_path):
    scaled, plain = (gradients(D, X, 0.1, s * TARGET)[1][1] for s in (scale, 1))
    assert_allclose(scaled / scale, plain, atol=1e-4)


@pytest.mark.parametrize("value", [0, 1e-3, np.nan, np.inf])
def test_empty_or_failed_row_adds_nothing_to_a_gradient(value):
    x, others = X.copy(), TARGET.copy()
    x[2], others[2] = value, 0
    found, expected = gradients(D, x, 0.1, TARGET)[1], gradients(D, X, 0.1, others)[1]
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, atol=1e-4, equal_nan=False)


def test_empty_duplicate_and_opposite_atoms_keep_the_gradient_of_the_fit(each_path):
    """The code is not unique, but ``Dz`` is: its derivative projects onto the active atoms."""
    dictionary = np.hstack([D[:, :15], D[:, :8], -D[:, 8:15], 0 * D[:, :2]])
    weights = X[::-1]
    code, found = gradients(dictionary, X, 0.1, weights @ dictionary)
    assert all(np.isfinite(part).all() for part in found)
    assert not found[0][:, 30:].any()
    for support, row, weight in zip(np.asarray(code) != 0, found[1], weights, strict=True):
        atoms = dictionary[:, support].astype(float)
        assert_allclose(row, atoms @ np.linalg.pinv(atoms, 1e-6) @ weight, atol=1e-3)


def test_backward_pass_stores_no_iterates():
    def stored(max_steps):
        def forward(dictionary):
            solver = jsc.FISTA(max_steps=max_steps)
            return jax.vjp(lambda a: jsc.encode(a, X, 0.1, solver=solver), dictionary)[1]

        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(forward, D)))

    assert 0 < stored(10) == stored(10_000)


def test_derivatives_over_many_chunks_are_those_of_one(monkeypatch):
    rng = np.random.default_rng(3)
    dictionary = np.linalg.qr(rng.normal(size=(8, 6)))[0] + 0.01 * rng.normal(size=(8, 6))
    point = dictionary.astype("f4"), unit_rows(rng, 23, 8), np.float32(0.1)
    point[1][4] = np.nan
    direction = tuple(rng.normal(size=part.shape).astype("f4") for part in point)

    def derivatives():
        def loss(point):
            solution = differentiable_solve(jsc.ActiveSetCG(), *pose(*point, 0, False), None)
            return (jnp.where(solution.converged[:, None], solution.code, 0) ** 3).sum()

        return ravel_pytree(jax.jit(lambda p: jax.jvp(jax.grad(loss), (p,), (direction,)))(point))[
            0
        ]

    whole = derivatives()
    monkeypatch.setattr("jsc.rows.chunk_rows", lambda width: 20)
    monkeypatch.setattr("jsc.encoder.derivative._LEAST_CHUNK", 1)
    assert np.isfinite(whole).all()
    assert_allclose(derivatives(), whole, rtol=1e-3, atol=1e-3)


def test_a_small_cotangent_on_coupled_atoms_is_solved_to_tolerance():
    dictionary, cotangent = np.eye(3, dtype="f4"), np.array([1, 0.03, 0], "f4")
    dictionary[1, 2] = 0.09
    _, (_, found, _) = gradients(dictionary, np.ones(3, "f4"), 0.1, cotangent)
    assert_allclose(found, np.linalg.inv(dictionary.astype(float)).T @ cotangent, atol=1e-5)

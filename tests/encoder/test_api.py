"""`encode` and `lasso` on hard and invalid input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsc
from tests.problems import kkt_residual, unit_columns, unit_rows

RNG = np.random.default_rng(0)
D, X, LAM = unit_columns(RNG, 24, 32), unit_rows(RNG, 7, 24), 0.1
traced_encode = jax.jit(jsc.encode)


def with_row(row, value):
    x = X.copy()
    x[row] = value
    return x


def test_solution_reports_each_signal():
    solution = jsc.lasso(D, X, LAM)
    assert solution.converged.all() and (solution.steps > 0).all()
    assert_allclose(solution.kkt_residual, kkt_residual(D, X, LAM, solution.code), atol=5e-7)
    assert_array_equal(solution.code, jsc.encode(D, X, LAM))


def test_zero_signal_has_a_zero_code():
    solution = jsc.lasso(D, with_row(2, 0), LAM)
    assert solution.converged.all() and not solution.code[2].any()


@pytest.mark.parametrize("share", [1, 0.5])
def test_row_at_or_below_the_threshold_is_zero_and_leaves_the_others(share):
    x = with_row(2, X[2] * share * LAM / np.abs(X[2] @ D).max())
    z, clean = np.asarray(jsc.encode(D, x, LAM)), np.asarray(jsc.encode(D, X, LAM))
    assert not z[2].any()
    assert_allclose(np.delete(z, 2, 0), np.delete(clean, 2, 0), atol=1e-6)


@pytest.mark.parametrize("scale", [255, 1e4, 1e-4])
def test_scaling_signals_and_lam_scales_the_code(scale):
    z = jsc.encode(D, scale * X, scale * LAM)
    assert_allclose(z / scale, jsc.encode(D, X, LAM), atol=1e-4)


@pytest.mark.parametrize("function", [jsc.encode, jsc.lasso])
@pytest.mark.parametrize("lam", [0.0, -0.1, np.nan, np.inf])
def test_invalid_lam_is_named(function, lam):
    with pytest.raises(ValueError, match="lam must be finite and positive"):
        function(D, X, lam)


@pytest.mark.parametrize("lam", [0.0, -0.1, np.nan, np.inf])
def test_invalid_traced_lam_gives_nan(lam):
    assert np.isnan(traced_encode(D, X, lam)).all()


def test_concrete_lam_is_checked_beside_traced_signals():
    with pytest.raises(ValueError, match="lam"):
        jax.eval_shape(lambda x: jsc.encode(D, x, -1.0), X)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_row_that_is_not_finite_is_named_or_alone_nan(value):
    x = with_row((4, 9), value)
    for function in jsc.encode, jsc.lasso:
        with pytest.raises(ValueError, match="NaN or infinity in row 4"):
            function(D, x, LAM)
    z = np.asarray(traced_encode(D, x, LAM))
    assert np.isnan(z[4]).all()
    assert_allclose(np.delete(z, 4, 0), np.delete(jsc.encode(D, X, LAM), 4, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dictionary": D.T}, ValueError, r"\(7, 24\).*\(32, 24\).*transpose"),
        ({"x": X.reshape(7, 4, 6)}, ValueError, r"\(7, 4, 6\).*\(24, 32\).*Flatten"),
        ({"x": X.T}, ValueError, r"\(24, 7\).*\(24, 32\).*x\.T"),
        ({"x": X[:, :5]}, ValueError, r"shape \(\.\.\., 24\)"),
        ({"x": with_row(3, 1e30)}, ValueError, "overflows float32 in row 3"),
        ({"x": X + 1j}, TypeError, "real numbers"),
        ({"x": X.astype(str)}, TypeError, "real numbers"),
        ({"dictionary": D[0]}, ValueError, "atoms as columns"),
        ({"dictionary": D[:, :0]}, ValueError, "non-empty"),
        ({"dictionary": D * np.nan}, ValueError, "dictionary must be finite"),
        ({"lam": np.ones(7)}, ValueError, "one weight per atom"),
        ({"l2": -1.0}, ValueError, "l2 must be finite"),
        ({"l2": np.ones(32)}, ValueError, "l2 must be a scalar"),
        ({"init": np.zeros((7, 24))}, ValueError, "init must have the shape"),
        ({"solver": "fista"}, TypeError, "solver must be an instance"),
        ({"solver": jsc.FISTA}, TypeError, "solver must be an instance"),
    ],
)
def test_mistakes_name_their_remedy(changes, error, message):
    with pytest.raises(error, match=message):
        jsc.encode(**{"dictionary": D, "x": X, "lam": LAM} | changes)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(np.float64),
        lambda a: a.astype(np.float16),
        lambda a: jnp.asarray(a, jnp.bfloat16),
        np.asfortranarray,
        read_only,
        np.ndarray.tolist,
    ],
    ids=["uint8", "float64", "float16", "bfloat16", "fortran", "read-only", "list"],
)
def test_array_types_give_the_same_code(convert):
    rng = np.random.default_rng(1)
    dictionary = rng.integers(0, 4, D.shape).astype(np.float32)
    x = rng.integers(0, 256, X.shape).astype(np.float32)
    z = jsc.encode(convert(dictionary), convert(x), 100)
    assert z.dtype == np.float32 and z.any()
    assert_array_equal(z, jsc.encode(dictionary, x, 100.0))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_leading_axes_are_kept(batch):
    count = int(np.prod(batch))
    solution = jsc.lasso(D, X[:count].reshape(*batch, 24), LAM)
    assert [part.shape for part in solution] == [(*batch, 32), batch, batch, batch]
    assert_allclose(solution.code.reshape(count, 32), jsc.encode(D, X, LAM)[:count], atol=1e-4)


def test_one_row_and_one_atom_is_soft_thresholding():
    assert_allclose(jsc.encode([[0.6], [0.8]], [[-3, -4]], 1), [[-4]], rtol=1e-5)


def test_prime_number_of_rows_over_several_chunks():
    rng = np.random.default_rng(2)
    dictionary, x = unit_columns(rng, 16, 256), unit_rows(rng, 1031, 16)
    assert kkt_residual(dictionary, x, 0.3, jsc.encode(dictionary, x, 0.3)).max() <= 1e-5


def test_unconverged_rows_raise_or_are_nan_but_lasso_keeps_its_iterate():
    x, solver = with_row(0, 0), jsc.FISTA(max_steps=1)
    with pytest.raises(jsc.ConvergenceError, match=r"rows 1, 2, .*max_steps"):
        jsc.encode(D, x, LAM, solver=solver)
    solution, z = jax.jit(
        lambda x: (jsc.lasso(D, x, LAM, solver=solver), jsc.encode(D, x, LAM, solver=solver))
    )(x)
    assert solution.converged.tolist() == [True] + [False] * 6
    assert solution.steps.tolist() == [0] + [1] * 6
    assert_allclose(solution.kkt_residual, kkt_residual(D, x, LAM, solution.code), atol=1e-6)
    assert not z[0].any() and np.isnan(z[1:]).all()


def test_warm_start_near_the_solution_saves_steps(without_kernels):
    cold = jsc.lasso(D, X, LAM)
    assert jsc.lasso(D, X, LAM, init=cold.code).steps.max() <= 1
    assert jsc.lasso(D, X, 1.001 * LAM, init=cold.code).steps.sum() < cold.steps.sum()


@pytest.mark.parametrize("size", [1, 1e3, 1e8, 1e-30, np.nan])
def test_any_warm_start_gives_the_same_code(size):
    x, init = with_row(0, 0), size * np.random.default_rng(3).normal(size=(7, 32))
    assert_allclose(jsc.encode(D, x, LAM, init=init), jsc.encode(D, x, LAM), atol=1e-4)

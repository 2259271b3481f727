"""Codes that never form Dᵀx: the sieve's promise, and the solve on what it leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsc
from jsc import hardware, kernels
from jsc.encoder import iterate, shortlist, sieve
from jsc.encoder.problem import pose
from jsc.encoder.stepping import Tolerance
from tests.problems import kkt_residual, unit_columns, unit_rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="used on a CPU only")
MANY = 4096  # signals, enough for either estimate


@pytest.fixture(params=["8 bits", "16 bits"])
def flat(request, monkeypatch, with_instructions):
    """Take each estimate in turn, and say whether its signals need a flat background."""
    monkeypatch.setattr(hardware, "cores_each", lambda: 1)
    with with_instructions(*["AVX512VNNI"] * (request.param == "8 bits")):
        yield request.param == "16 bits"


def planted(rng, d, p, n, skew, flat=False):
    """Nearly orthogonal unit atoms, and unit signals with a few of them in noise."""
    dictionary = np.linalg.qr(unit_columns(rng, d, p))[0] + skew * unit_columns(rng, d, p)
    dictionary /= np.linalg.norm(dictionary, axis=0)
    x = (rng.normal(size=(n, p)) * (rng.random((n, p)) < 5 / p)) @ dictionary.T
    x += unit_rows(rng, n, d)
    if flat:
        x *= np.abs(x) > np.quantile(np.abs(x), 0.85, axis=1, keepdims=True)
        x += 0.02 * rng.normal(size=(n, 1))
    return dictionary, (x / np.linalg.norm(x, axis=1, keepdims=True)).astype("f4")


@jax.jit
def pays(problem, sample):
    shared = iterate.share(jsc.ActiveSetCG(), problem, MANY, 1, sample)
    return shared[1].pays


@jax.jit
def sift(problem, x, tol):
    def run(shared, data):
        estimate = shared.atoms.estimate(data[0])
        return shared.candidates(estimate, data[1]), estimate

    shared = sieve.Sieve.of(problem.prepared(), problem.inverse_norms())
    data = x, jnp.full(len(x), tol)
    return kernels.each_row(run, shared, data) if shared.atoms.by_row else run(shared, data)


def candidates(dictionary, x, lam, tol=0.0):
    return np.asarray(sift(*pose(dictionary, x, lam, 0, False), tol)[0])


def test_sixteen_bits_stay_within_their_bound_and_can_nearly_reach_it(with_instructions):
    rng, d = np.random.default_rng(0), 400
    flat = np.r_[0, 0, np.ones(d - 2)]
    x = rng.normal(size=(60, d)) * (rng.random((60, d)) < np.linspace(0, 1, 60)[:, None])
    x = np.vstack([x + rng.normal(size=(60, 1)), x, np.eye(d)[:2], flat, -flat, flat + 1e-3])
    # Some of these atoms round every product with a flat signal the same way.
    even = np.outer(flat, np.ones(50))
    even[0] = np.linspace(0, 5, 50)
    dictionary = np.hstack([even, x[1::4].T, np.eye(d, 2)]) * rng.uniform(0.1, 10, 83)
    unit = dictionary / np.linalg.norm(dictionary, axis=0)
    for scale in 2.0**-30, 1, 2.0**30:
        with with_instructions():
            b, _, bound = sift(
                *pose(dictionary.astype("f4"), np.float32(scale * x), 1, 0, False), 0.0
            )[1]
        assert 0.9 < (np.abs(b - scale * x @ unit) / bound[:, None]).max() <= 1


def test_sixteen_bits_pay_only_on_a_flat_background(with_instructions):
    rng = np.random.default_rng(0)
    dictionary, x = planted(rng, 260, 130, 12, 0.03, flat=True)
    problem, noise = pose(dictionary, x, 0.2, 0, False)[0], np.float32(unit_rows(rng, 12, 260))
    with with_instructions():
        assert pays(problem, x) and not pays(problem, x + 1e-3 * noise)
        assert shortlist.suits(problem, 1000, 1)
        assert not shortlist.suits(problem, 1000, 2) and not shortlist.suits(problem, 500, 1)


def test_rounding_hides_no_atom_above_the_threshold():
    """The entries of the signals and of the atoms all round down by nearly half a step."""
    entry = (64 + 0.49) / 127
    p, block = 8, np.r_[1, np.full(63, entry)]
    dictionary = np.kron(np.eye(p), block[:, None]).astype("f4")
    for scale in 2.0**-30, 1, 2.0**30:
        x = dictionary.T * np.float32(scale)
        exact = (x.astype(float) @ dictionary)[0, 0]
        assert (candidates(dictionary, x, exact * (1 - 1e-6)) == np.eye(p)).all()
        assert not candidates(dictionary, x, exact * 1.03).any()


def test_an_atom_that_only_others_push_over_the_threshold_is_kept():
    dictionary = np.float32([[1, -0.3], [0, 0.91**0.5]])
    x = np.float32([[1, 0.35 / 0.91**0.5]])
    assert abs(x @ dictionary)[0, 1] < 0.06 and jsc.encode(dictionary, x, 0.25)[0, 1] > 0
    assert candidates(dictionary, x, 0.25).all()


def test_the_sieve_keeps_every_support_and_drops_most_other_atoms(flat):
    rng = np.random.default_rng(0)
    for skew, most in (0.01, 6), (0.3, 40):
        dictionary, x = planted(rng, 70, 40, 300, skew, flat)
        lengths = rng.uniform(0.1, 10, 40).astype("f4")
        dictionary, lam = dictionary * lengths, rng.uniform(0.15, 0.25, 40) * lengths
        kept = candidates(dictionary, x, lam, 1e-5)
        assert kept[np.asarray(jsc.encode(dictionary, x, lam, solver=jsc.FISTA())) != 0].all()
        assert kept.sum(1).mean() <= most
    assert candidates(dictionary, x, lam, 0.3).all()


@pytest.mark.parametrize(("dtype", "tol", "positive"), [("f4", 1e-5, False), ("f8", 1e-10, True)])
def test_every_kind_of_row_is_solved_or_refused_on_its_own(dtype, tol, positive, flat):
    rng = np.random.default_rng(1)
    dictionary, x = planted(rng, 260, 130, MANY, 0.03, flat)
    lengths = rng.uniform(0.5, 2, 130) if positive else 1
    dictionary, lam, l2 = (dictionary * lengths).astype(dtype), 0.2 * lengths, 0.1 * positive
    x = x.astype(dtype)
    x[1:7] *= np.array([0, 1e-6, 3, 30, np.nan, np.inf], dtype)[:, None]
    solve = jax.jit(jsc.lasso, static_argnames="positive")
    with jax.enable_x64(dtype == "f8"):
        problem, _ = pose(dictionary, x, lam, l2, positive)
        assert pays(problem, x[8:20])
        for scale in 1, 0.1:  # at the smaller λ, shortlists do not pay
            found = jax.device_get(solve(dictionary, x, scale * lam, l2=l2, positive=positive))
            valid = np.isfinite(x).all(1)
            assert (found.converged == valid).all() and np.isnan(found.code[~valid]).all()
            assert (found.code[4] != 0).sum() > shortlist.WIDTH
            residual = kkt_residual(
                dictionary, x[valid], scale * lam, found.code[valid], l2=l2, positive=positive
            )
            allowed = tol * np.max(lengths) * np.linalg.norm(x[valid], axis=1)
            assert (residual <= allowed).all()
            assert (np.abs(found.kkt_residual[valid] - residual) <= 0.1 * allowed).all()


def test_shortlists_settle_sparse_codes_with_no_further_steps(flat):
    dictionary, x = planted(np.random.default_rng(2), 70, 40, 200, 0.1, flat)
    solver = jsc.ActiveSetCG()

    @jax.jit
    def solve(problem, x):
        engine = iterate.build(solver, problem, len(x))
        return shortlist.solve(engine, shortlist.tables(engine, True, x), x, Tolerance(1e-5))[0]

    found = solve(*pose(dictionary, x, 0.3, 0, False))
    assert found.converged.all()
    assert_allclose(found.code, jsc.encode(dictionary, x, 0.3, solver=jsc.FISTA()), atol=3e-5)


def test_vmap_over_dictionaries_takes_each_its_own_way(monkeypatch):
    monkeypatch.setattr(shortlist, "suits", lambda *_: True)
    rng = np.random.default_rng(3)
    (orthogonal, x), (coherent, _) = (planted(rng, 260, 130, 20, skew) for skew in (0.03, 1))
    dictionaries = np.stack([orthogonal, coherent])
    assert [pays(pose(d, x, 0.2, 0, False)[0], x[:10]) for d in dictionaries] == [True, False]
    codes = jax.jit(jax.vmap(lambda dictionary: jsc.encode(dictionary, x, 0.2)))(dictionaries)
    for dictionary, z in zip(dictionaries, codes, strict=True):
        assert kkt_residual(dictionary, x, 0.2, z).max() <= 1e-5

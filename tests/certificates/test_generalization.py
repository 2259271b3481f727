import jax
import numpy as np
import pytest

import jsc
from jsc import synthetic
from tests.problems import unit_rows

LAM = 0.2
CASE = dict(d=9, p=10, m=10_000, s=4, lam=0.25, eta=0.4, gap=0.23, radius=0.1, weight_norm=2)
CASE |= dict(loss_bound=3, lipschitz=5, delta=0.04)
ENOUGH = CASE | {"m": 100_000}


@pytest.fixture(scope="module")
def problem():
    keys = jax.random.split(jax.random.key(0), 3)
    dictionary = synthetic.incoherent_frame(keys[0], 100, 120)
    x, _ = synthetic.sparse_signals(keys[1], dictionary, 40)
    return synthetic.random_model(keys[2], dictionary, LAM), np.asarray(x)


def test_the_bound_matches_a_value_worked_out_by_hand():
    # 3m / (2λ(1 − η)) = 30,000 / 0.3 = 10⁵, and (d + 1)p = 100:
    #   0.03·√(100·11.512925 + 10·0.693147 + 4.605170) = 0.03·√1162.8292 = 1.023008
    #   3·√((2·8.517193 + 2·3.912023) / 10⁴)           = 0.03·√24.858432 = 0.149575
    #   12·1.21·5·2·2 / 10⁴                                              = 0.029040
    # K = (2·(1 + 2.2) + 11)² = 302.76, so m must exceed 0.15·302.76 / 0.03² = 50,460.
    bound = jsc.generalization_bound(**CASE)
    np.testing.assert_allclose(bound.terms, [1.023008, 0.149575, 0.029040], atol=1e-6)
    assert bound.value == pytest.approx(1.201623, abs=2e-6)
    assert bound.samples_needed == pytest.approx(50_460)
    assert not bound.valid and not bound.vacuous
    assert "more than 50,4" in bound.explain()


@pytest.mark.parametrize(
    ("change", "failing", "words"),
    [
        ({}, set(), "gap is at most"),
        ({"m": 50_459}, {"samples"}, "too few samples"),
        ({"m": 50_461}, set(), "gap is at most"),
        ({"gap": 0.2}, {"gap", "samples"}, "twice the radius"),
        ({"gap": 0.01}, {"gap", "samples"}, "twice the radius"),
        ({"eta": 1}, {"rip", "samples"}, "RIP constant"),
        ({"eta": 1.5}, {"rip", "samples"}, "gives inf"),
        ({"radius": 1, "gap": 3}, {"radius"}, "radius is not below 1"),
    ],
)
def test_failed_conditions_are_named(change, failing, words):
    bound = jsc.generalization_bound(**ENOUGH | change)
    assert {name for name, holds in bound.conditions.items() if not holds} == failing
    assert bound.valid == (not failing)
    assert words in bound.explain()


def test_the_bound_is_vacuous_at_the_size_of_mnist():
    bound = jsc.generalization_bound(**CASE | {"d": 784, "p": 256, "m": 60_000})
    assert bound.valid and bound.vacuous and bound.value > CASE["loss_bound"]
    assert "vacuous" in bound.explain()


def test_zero_weights_and_huge_counts_stay_finite():
    assert 0 < jsc.generalization_bound(**CASE | {"weight_norm": 0}).value < 1.2
    assert 0 < jsc.generalization_bound(**CASE | {"m": 10**15}).value < 1e-4


def test_broadcasting_and_tracing_agree():
    m = np.array([1e3, 1e5, 1e7])
    together = jsc.generalization_bound(**CASE | {"m": m})
    mapped = jax.jit(jax.vmap(lambda m: jsc.generalization_bound(**CASE | {"m": m})))
    np.testing.assert_allclose(mapped(m).value, together.value, rtol=1e-5)
    np.testing.assert_array_equal(mapped(m).valid, [False, True, True])
    assert np.isnan(mapped(-m).value).all() and not mapped(-m).valid.any()
    with pytest.raises(ValueError, match="one bound"):
        together.explain()


@pytest.mark.parametrize(
    ("name", "value"),
    [("lam", 0), ("delta", 1), ("m", 1), ("s", 0), ("radius", -1), ("loss_bound", np.inf)],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        jsc.generalization_bound(**CASE | {name: value})


def test_measuring_a_case_known_in_closed_form():
    """With D = I, τ_s is 0, 0, λ − 0.1, λ, and η is 0: s = 2 is best once m allows it."""
    model = synthetic.binary_model(np.eye(4), [3.0, 0, 4, 0], 0.5)
    x = np.tile([0.7, -0.7, 0.1, 0], (2000, 1))
    for radius, s, gap in [(0.01, 2, 0.4), (0.12, 3, 0.5)]:
        bound = jsc.measure_bound(model, x, radius=radius, lipschitz=2)
        expected = dict(d=4, p=4, m=2000, s=s, lam=0.5, eta=0, gap=gap, radius=radius, delta=0.05)
        expected |= dict(weight_norm=5, loss_bound=1, lipschitz=2)
        assert bound.arguments == pytest.approx(expected, abs=1e-4)
        assert bound.valid and not bound.vacuous
    traced = jax.jit(lambda model, x: jsc.measure_bound(model, x, radius=0.12, lipschitz=2))
    assert traced(model, x).value == pytest.approx(bound.value, rel=1e-5)


def test_with_too_few_samples_s_needs_the_fewest():
    # Equal cosines keep the Babel function clear of 1, near which any number of samples will do.
    dictionary = np.linalg.cholesky(0.94 * np.eye(40) + 0.06).T
    model = synthetic.binary_model(dictionary, np.ones(40) / 40**0.5, LAM)
    x = unit_rows(np.random.default_rng(0), 40, 40)
    bound = jsc.measure_bound(model, x, radius=0.01, lipschitz=20)
    gaps, etas = jsc.encoder_gap(model.dictionary, x, LAM).min(0), jsc.babel(model.dictionary)
    cost = {s: (1 - etas[s - 1]) / (gaps[s] - 0.02) ** 2 for s in range(1, 18) if gaps[s] > 0.02}
    assert len(cost) > 1 and bound.arguments["s"] == min(cost, key=cost.get)
    assert not bound.valid and "too few samples" in bound.explain()


def test_models_outside_the_theorem_are_named():
    model, x = synthetic.binary_model(np.eye(4), np.ones(4), 0.5), np.zeros((2000, 4))
    cases = {
        "no_bias": (model.replace(bias=np.array([0.0, 1.0])), x),
        "binary": (model.replace(weights=np.eye(4)[:, :3], bias=np.zeros(3)), x),
        "unit_atoms": (model.replace(dictionary=2 * np.eye(4)), x),
        "plain_lasso": (model.replace(l2=0.1), x),
        "unit_signals": (model, x + np.array([2, 0, 0, 0])),
    }
    for name, case in cases.items():
        bound = jsc.measure_bound(*case, radius=0.01, lipschitz=1)
        assert [name for name, holds in bound.conditions.items() if not holds] == [name]
        assert not bound.valid and bound.explain().startswith("No bound")
    with pytest.raises(ValueError, match="scalar lam"):
        jsc.measure_bound(model.replace(lam=np.ones(4)), x, radius=0.01, lipschitz=1)
    with pytest.raises(ValueError, match="at least 2 samples"):
        jsc.measure_bound(model, x[0], radius=0.01, lipschitz=1)


def test_lemma_4_2_bounds_how_far_codes_move_with_the_dictionary(problem):
    rng, s, nu = np.random.default_rng(0), 15, 0.01
    dictionary, x = np.array(problem[0].dictionary, np.float64), problem[1].astype(np.float64)
    dictionary /= np.linalg.norm(dictionary, axis=0)
    gap = float(jsc.encoder_gap(problem[0].dictionary, problem[1], LAM)[:, s].min())
    eta = float(jsc.babel(problem[0].dictionary)[s - 1]) + 1e-3  # room for the second dictionary
    largest = ((gap - 2 * nu) / (5 * (1 + nu) / LAM**0.5 + 2 * ((1 + nu) / LAM + 1))) ** 2
    assert gap > 2 * nu and eta < 1 and largest <= 2 * LAM / (1 + nu) ** 2

    with jax.enable_x64(True):
        for signal in x[:10]:
            # A rank-one change spends all of ε on this signal and its code.
            change = np.outer(signal, rng.normal(size=100) @ dictionary + 30 * signal @ dictionary)
            other = dictionary + 0.9 * largest * change / np.linalg.norm(change, 2)
            other /= np.linalg.norm(other, axis=0)
            epsilon = np.linalg.norm(other - dictionary, 2)
            attacked = x + nu * unit_rows(rng, *x.shape)
            moved = jsc.encode(dictionary, attacked, LAM) - jsc.encode(other, attacked, LAM)
            limit = 3 * s**0.5 * (1 + nu) ** 2 * epsilon / (2 * LAM * (1 - eta))
            assert epsilon <= largest
            assert 0.1 * epsilon < np.linalg.norm(moved, axis=1).max() <= limit


@pytest.mark.parametrize("s", [15, 18, 60])
def test_corollary_c_2_keeps_the_slack_atoms_inactive(problem, s):
    dictionary, x = np.asarray(problem[0].dictionary), problem[1]
    c = (x - np.asarray(jsc.encode(dictionary, x, LAM)) @ dictionary.T) @ dictionary
    slack_atoms = np.argsort(-np.abs(c), axis=1)[:, s:]
    gap = np.asarray(jsc.encoder_gap(dictionary, x, LAM))[:, s, None]
    nearest = slack_atoms[:, 0]
    towards_nearest = dictionary.T[nearest] * np.sign(c[np.arange(len(x)), nearest])[:, None]

    def woken(v):
        return np.take_along_axis(np.asarray(jsc.encode(dictionary, x + v, LAM)), slack_atoms, 1)

    rng = np.random.default_rng(s)
    for direction in [towards_nearest, *(unit_rows(rng, *x.shape) for _ in range(20))]:
        assert not woken(0.499 * gap * direction).any()
    assert woken(1.2 * gap * towards_nearest).any(1).all()

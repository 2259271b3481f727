"""No radius may exceed the truth. Set JSC_PROBLEMS=500 for 500 problems a family, not 32."""

import functools
import os
from fractions import Fraction

import jax
import numpy as np
import pytest

import jsc
from jsc.certificates.rounding import accurate_product
from tests.brute_force import KINDS, best_dual_radius, tiny_problem, true_radii
from tests.problems import random_model, unit_rows

PROBLEMS = int(os.environ.get("JSC_PROBLEMS", 32))
FAMILIES = {
    "overcomplete": (3, 5, False),
    "no Gram matrix": (2, 4, False),
    "undercomplete": (4, 3, False),
    "non-negative": (4, 4, True),
}
EARLY = {"solver": jsc.ISTA(max_steps=1), "effort": 2}


@functools.cache
def family(name):
    d, p, positive = FAMILIES[name]
    rng = np.random.default_rng([d, p])
    problems = [tiny_problem(rng, d, p, KINDS[i % len(KINDS)], positive) for i in range(PROBLEMS)]
    return [(model, x, true_radii(model, x)) for model, x in problems]


def radii(name, certify):
    """Certified, verified and true radii of one family."""
    found = []
    for model, x, truth in family(name):
        cert = certify(model, x)
        verified = jsc.verify(model, x, cert) if hasattr(cert, "witness") else np.nan
        found.append((cert.radius, verified, truth[cert.label] if cert.label >= 0 else 0))
    return np.array(found, float).T


def is_sound(radius, truth):
    return (radius <= truth * (1 + 1e-9)).all()


@pytest.mark.parametrize(
    ("name", "wide"),
    [*((name, False) for name in FAMILIES), ("overcomplete", True), ("non-negative", True)],
)
def test_dual_radius_is_sound(name, wide):
    with jax.enable_x64(wide):
        radius, verified, truth = radii(name, jsc.certify)
    assert is_sound(radius, truth)
    assert is_sound(verified, truth)
    assert (radius <= verified).all()
    assert (radius > 0).mean() > 0.7


@pytest.mark.parametrize("name", FAMILIES)
def test_the_search_finds_the_best_witness(name):
    shortfalls = []
    for model, x, _ in family(name):
        cert = jsc.certify(model, x)
        best = best_dual_radius(model, x, int(cert.label), np.asarray(cert.witness.code, float))
        shortfalls.append((best - float(cert.radius) - 2e-3) / max(best, 1e-3))
    # Near ties are left out: there the allowance for rounding is as large as the margin.
    ordinary = [KINDS[i % len(KINDS)] != "tie" for i in range(PROBLEMS)]
    assert np.percentile(np.array(shortfalls)[ordinary], 95) < 0.01


@pytest.mark.parametrize(("name", "wide"), [("overcomplete", False), ("undercomplete", True)])
def test_dual_radius_is_sound_when_the_solver_stops_early(name, wide):
    with jax.enable_x64(wide):
        radius, verified, truth = radii(name, functools.partial(jsc.certify, **EARLY))
    assert is_sound(radius, truth)
    assert is_sound(verified, truth)
    assert (radius <= verified).all()
    assert (radius > 0).any()


@pytest.mark.parametrize(
    ("name", "solver"),
    [("undercomplete", None), ("undercomplete", jsc.ISTA(max_steps=1)), ("non-negative", None)],
)
def test_paper_radius_is_sound_and_below_the_dual(name, solver):
    paper = jax.jit(functools.partial(jsc.certify, method="paper", solver=solver))
    radius, _, truth = radii(name, paper)
    assert is_sound(radius, truth)
    assert (radius > 0).any()
    assert (radius <= radii(name, jsc.certify)[0] + 2e-3).all()


def test_a_step_along_a_null_direction_does_not_derail_the_solver():
    rng = np.random.default_rng([3, 5])
    model, x = [tiny_problem(rng, 3, 5, KINDS[i % len(KINDS)]) for i in range(666)][-1]
    cert = jsc.certify(model, x)
    assert cert.label == jsc.predict(model, x)
    assert 0 < cert.radius <= true_radii(model, x)[cert.label]


def test_long_codes_get_the_radius_that_verify_works_out():
    """Kernels take sums of over 32 terms in stages. Near a tie, rounding decides the radius."""
    rng = np.random.default_rng(0)
    model, x = random_model(rng, 120, 203, 5, rng.uniform(0.1, 0.2, 203)), unit_rows(rng, 300, 120)
    cert = jsc.certify(model, x)
    verified = jsc.verify(model, x, cert)
    assert (cert.radius <= verified).all() and np.median(cert.radius) > 0.01
    np.testing.assert_allclose(cert.radius, verified, atol=4e-3)


def test_inflated_radii_are_caught():
    radius, verified, truth = radii("undercomplete", jsc.certify)
    assert not is_sound(1.005 * radius, truth)
    assert not (1.005 * radius <= verified).all()


def test_verify_is_sound_for_any_witness():
    rng = np.random.default_rng(0)
    for name in ("overcomplete", "non-negative"):
        for model, x, truth in family(name):
            cert = jsc.certify(model, x)
            for size in (1e-3, 0.1, 10):
                parts = (part + size * rng.normal(size=part.shape) for part in cert.witness)
                forged = jsc.Certificate(rng.integers(3), cert.radius, jsc.Witness(*parts))
                assert is_sound(jsc.verify(model, x, forged), truth[forged.label])


def test_minimal_attack_meets_the_true_radius():
    ratios = []
    for i, (model, x, truth) in enumerate(family("overcomplete")):
        found, cert = jsc.minimal_attack(model, x, key=jax.random.key(0)), jsc.certify(model, x)
        assert found.norm >= cert.radius
        if KINDS[i % len(KINDS)] == "tie":  # rounding the weights to float32 moves the boundary
            continue
        true = truth[cert.label]
        assert found.norm >= true * (1 - 1e-5)
        if 1e-3 < true < np.inf:
            ratios.append(float(found.norm) / true)
    assert np.median(ratios) < 1.01


@pytest.mark.parametrize("d", [3, 784])
def test_accurate_product_is_within_its_bound(d):
    rng = np.random.default_rng(d)
    a = np.stack([rng.normal(size=d), rng.random(d), np.exp(8 * rng.normal(size=d))]).astype("f4")
    b = np.stack([rng.normal(size=d), np.full(d, 0.1), 1e-6 * a[1]], 1).astype("f4")
    product, factor = jax.jit(accurate_product)(a, b)
    for i, j in np.ndindex(3, 3):
        exact = sum(
            Fraction(float(s)) * Fraction(float(t)) for s, t in zip(a[i], b[:, j], strict=True)
        )
        size = np.linalg.norm(a[i].astype(float)) * np.linalg.norm(b[:, j].astype(float))
        assert abs(Fraction(float(product[i, j])) - exact) <= float(factor[i]) * size
    assert factor.max() < 2e-6

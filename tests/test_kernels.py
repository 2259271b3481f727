"""The parts of CPU kernels against NumPy, and what the kernels need from XLA."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsc
from jsc import kernels
from jsc.certificates import api, rounding, screening
from jsc.encoder import iterate, shortlist, support
from jsc.encoder.problem import pose
from jsc.encoder.stepping import Tolerance
from jsc.model import pose_model
from tests.problems import kkt_residual, random_model, unit_columns, unit_rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="used on a CPU only")


def each(function, rows, shared=()):
    def kernel(shared, scratch, row):
        return scratch, function(row, *shared)

    return jax.jit(lambda rows: kernels.map_rows(kernel, shared, tuple, rows))(rows)


@pytest.mark.parametrize(("p", "dtype"), [(1, "f4"), (75, "f8"), (256, "f4"), (34_567, "f4")])
def test_reductions_and_lists_are_numpys(p, dtype):
    rows = np.random.default_rng(p).normal(size=(7, p)) + np.linspace(-5, 5, 7)[:, None]
    rows = rows.astype(dtype)
    rows[2, -1], rows[3, p // 2] = 100, np.nan

    def parts(a):
        return kernels.largest(a), kernels.peak(a), kernels.count(a > 0), kernels.listed(a > 0, p)

    with jax.enable_x64(dtype == "f8"):
        largest, (peak, where), count, (listed, length) = jax.device_get(each(parts, rows))
    assert_array_equal(largest, np.abs(rows).max(1))
    assert_array_equal(count, (rows > 0).sum(1))
    for i, row in enumerate(rows):
        assert_array_equal(np.sort(listed[i, : length[i]]), np.flatnonzero(row > 0))
        if row.max() > 0:
            assert_allclose([peak[i], row[where[i]]], row.max(), rtol=2 * p * np.finfo(dtype).eps)


@pytest.mark.parametrize("p", [5, 248, 249])
def test_a_list_that_is_just_full_loses_nothing_to_empty_words(p):
    masks = np.vstack([np.eye(p, dtype=bool), np.zeros(p, bool), np.ones(p, bool)])
    listed, length = each(lambda mask: kernels.listed(mask, 1), masks)
    assert_array_equal(listed[:p, 0], np.arange(p))
    assert_array_equal(length, masks.sum(1))


@pytest.mark.parametrize("k", [1, 33, 113, 784, 3001])
def test_inner_products_are_numpys(k):
    a, b = np.random.default_rng(k).normal(size=(2, 5, k)).astype("f4")
    found = each(lambda pair: (kernels.dot(*pair), kernels.norm(pair[0])), (a, b))
    assert_allclose(found, [(a * b).sum(1, "f8"), np.linalg.norm(a, axis=1)], atol=2e-6 * k**0.5)


def test_combine_reads_nothing_past_its_terms():
    lines = np.random.default_rng(0).normal(size=(10, 5)).astype("f4")
    lines[9] = np.nan

    def combine(terms, lines):
        return kernels.combine(jnp.ones(5), terms, lambda i: (i + 1.0, kernels.at(lines, i)))

    sums = np.cumsum(np.arange(1, 10)[:, None] * lines[:9], 0)
    found = each(combine, np.arange(10, dtype="u4"), (lines,))
    assert_allclose(found, 1 - np.vstack([np.zeros(5), sums]), atol=1e-5)


def test_constant_and_unused_arguments_do_not_abort_the_compiler():
    rng = np.random.default_rng(0)
    dictionary, x = unit_columns(rng, 9, 12), unit_rows(rng, 3, 9)
    z = jax.jit(lambda: jsc.encode(dictionary, x, 0.1))()
    assert kkt_residual(dictionary, x, 0.1, z).max() <= 1e-5


def most_launches(folder, function, *args):
    """If a release of XLA breaks kernels up, results stay right and take many times as long."""
    compiled, options = jax.jit(function).lower(*args).compile(), jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with jax.profiler.trace(folder, profiler_options=options):
        jax.block_until_ready(compiled(*args))
    (path,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = (event.name for plane in planes for line in plane.lines for event in line.events)
    return max(Counter(name for name in events if "fusion" in name).values())


@pytest.mark.parametrize(("d", "p", "n"), [(260, 256, 4096), (24, 1100, 1024)])
def test_xla_launches_nothing_for_single_rows(d, p, n, tmp_path):
    rng = np.random.default_rng(0)
    dictionary = unit_columns(rng, d, p)
    dictionary, x = np.linalg.qr(dictionary)[0] if d > p else dictionary, unit_rows(rng, n, d)
    gradient = jax.grad(lambda d, x: jsc.encode(d, x, 0.25).sum())
    assert most_launches(tmp_path, gradient, dictionary, x) < n / 4


def test_xla_launches_nothing_for_single_pivots_on_a_wide_tableau(tmp_path):
    rng = np.random.default_rng(0)
    problem, _ = pose(unit_columns(rng, 400, 400) + 0.05, np.zeros(400), 0.1, 0, False)
    args = support.system_of(problem, 8), rng.random((8, 400)) < 0.5, np.ones((8, 400), "f4")
    assert most_launches(tmp_path, support.solve_on_support, *args) < 8


def test_xla_launches_nothing_for_single_sparse_signals(tmp_path, with_instructions):
    def solve(problem, x):
        engine = iterate.build(jsc.ActiveSetCG(), problem, len(x))
        return shortlist.solve(engine, shortlist.tables(engine, True, x), x, Tolerance(1e-5))

    rng = np.random.default_rng(0)
    x = unit_rows(rng, 200, 784) * (rng.random((200, 784)) < 0.2)
    with with_instructions():
        posed = pose(unit_columns(rng, 784, 256), x, 0.04, 0, False)
        assert most_launches(tmp_path, solve, *posed) < 200


def test_xla_launches_nothing_for_single_witnesses(tmp_path):
    def screen(classifier, x, z):
        setup = api.set_up(jsc.ActiveSetCG(), classifier, len(x), cold=False)
        return screening.screen(*setup, rounding.anchor(setup.classifier, x, z))

    rng = np.random.default_rng(0)
    posed = pose_model(random_model(rng, 8, 700, 100, 0.25), unit_rows(rng, 200, 8))
    assert most_launches(tmp_path, screen, *posed, np.zeros((200, 700), "f4")) < 200

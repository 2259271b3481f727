"""The linear system on a support, against NumPy in float64."""

import jax
import numpy as np
import pytest

from jsc import kernels
from jsc.encoder import support
from jsc.encoder.problem import pose
from tests.problems import unit_columns


def system_of(dictionary, signals):
    return support.system_of(pose(dictionary, dictionary[:, 0], 0.1, 0, False)[0], signals)


def test_supports_of_every_size_on_overlapping_atoms_of_any_length(monkeypatch):
    rng = np.random.default_rng(0)
    dictionary = ((unit_columns(rng, 400, 200) + 0.02) * rng.uniform(0.5, 2, 200)).astype("f4")
    lengths = np.array([1, 24, 25, 64, 65, 192, 193])  # either side of each tableau's width
    masks = rng.permuted(np.arange(200) < lengths[:, None], axis=1)
    right, stepped = rng.normal(size=masks.shape).astype("f4"), []
    steps = support._conjugate_residuals

    def watched(problem, weight, *rest):
        jax.debug.callback(stepped.extend, (weight != 0).sum(-1))
        return steps(problem, weight, *rest)

    monkeypatch.setattr(support, "_conjugate_residuals", watched)
    found = np.asarray(jax.jit(support.solve_on_support)(system_of(dictionary, 7), masks, right))
    assert not found[~masks].any()
    for mask, row, wanted in zip(masks, found, right, strict=True):
        atoms = dictionary[:, mask].astype(float)
        expected = np.linalg.solve(atoms.T @ atoms, wanted[mask])
        assert np.linalg.norm(row[mask] - expected) <= 1e-4 * np.linalg.norm(expected)
    jax.effects_barrier()
    assert {int(k) for k in stepped} == ({0, 193} if kernels.available() else set(lengths))


@pytest.mark.skipif(not kernels.available(), reason="used on a CPU only")
def test_one_atom_too_many_is_noticed_even_where_rounding_leaves_no_pivot_small():
    rng = np.random.default_rng(1)
    system = system_of(unit_columns(rng, 12, 36), 20_000)
    masks = rng.permuted(np.tile(np.arange(36) < 13, (20_000, 1)), axis=1)
    eliminate = jax.jit(support._eliminate, static_argnums=1)
    assert eliminate(system, (32,), masks, masks.astype("f4"))[1].all()

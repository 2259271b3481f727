import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsc
from tests.problems import kkt_residual, unit_rows

nnx = pytest.importorskip("flax.nnx")

from jsc.flax import SparseCoding  # noqa: E402

X = unit_rows(np.random.default_rng(0), 7, 24)


def test_codes_solve_the_lasso_for_unit_atoms_whatever_the_kernel():
    penalty = {"lam": np.linspace(0.05, 0.2, 32), "l2": 0.1, "positive": True}
    layer = SparseCoding(24, 32, rngs=nnx.Rngs(0), **penalty)
    layer.kernel[...] *= np.arange(1, 33)
    assert_allclose(np.linalg.norm(layer.dictionary, axis=0), 1, rtol=1e-6)
    assert kkt_residual(layer.dictionary, X, z=layer(X), **penalty).max() <= 1e-5


def test_gradients_reach_the_atoms_and_earlier_layers_but_not_the_penalty():
    rngs = nnx.Rngs(0)
    network = nnx.Sequential(nnx.Linear(24, 24, rngs=rngs), SparseCoding(24, 32, 0.1, rngs=rngs))
    stem, coder = nnx.jit(nnx.grad(lambda net: net(X).sum()))(network)["layers"].values()
    assert list(coder) == ["kernel"]
    for gradient in stem["kernel"][...], coder["kernel"][...]:
        assert np.isfinite(gradient).all() and gradient.any()
    along_atoms = (coder["kernel"][...] * network.layers[1].dictionary).sum(0)
    assert_allclose(along_atoms, 0, atol=1e-4)


@pytest.mark.parametrize("use_bias", [True, False])
def test_model_has_the_scores_of_the_layer_and_its_head(use_bias):
    layer = SparseCoding(24, 32, 0.1, l2=0.1, positive=True, rngs=nnx.Rngs(0))
    head = nnx.Linear(32, 4, use_bias=use_bias, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(1))
    assert_allclose(jsc.scores(layer.with_head(head), X), head(layer(X)), atol=1e-3)
    with pytest.raises(TypeError, match=r"nnx\.Linear"):
        layer.with_head(nnx.Sequential(head))


@pytest.mark.parametrize(
    ("name", "value"), [("lam", 0), ("lam", [0.1, 0.2]), ("atoms", 0), ("l2", -1), ("solver", "a")]
)
def test_invalid_settings_are_named_up_front(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        SparseCoding(**{"in_features": 24, "atoms": 32, "lam": 0.1, name: value}, rngs=nnx.Rngs(0))

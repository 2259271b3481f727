"""A CPU gets products in low precision only if it has instructions for them."""

import functools

import jax
import numpy as np
import pytest

import jsc
from jsc import hardware
from tests.problems import kkt_residual, unit_columns, unit_rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about CPUs")
FEW_STEPS = jsc.ActiveSetCG(max_steps=49)  # too few for pivots, so a CPU takes the head start


def test_numpy_knows_the_instructions_by_these_names():
    assert set(sum(hardware._INSTRUCTIONS.values(), ())) <= set(hardware.__cpu_features__)


@pytest.mark.parametrize(
    ("p", "feature", "dtype"), [(256, "AVX512VNNI", "i8["), (512, "AVX512BF16", "bf16[")]
)
def test_low_precision_follows_the_instructions(p, feature, dtype, with_instructions):
    shapes = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(300, p), (4096, 300)]]
    encode = functools.partial(jsc.encode, solver=FEW_STEPS if p == 512 else None)
    for features in [feature], ["AVX2"]:
        with with_instructions(*features):
            program = str(jax.jit(encode).trace(*shapes, 0.1).jaxpr)
        assert (dtype in program) == (feature in features)


def test_the_head_start_works_in_float32(with_instructions):
    rng = np.random.default_rng(0)
    dictionary, x = unit_columns(rng, 48, 24), unit_rows(rng, 512, 48)
    with with_instructions("AVX2"):
        z = jax.jit(functools.partial(jsc.encode, solver=FEW_STEPS))(dictionary, x, 0.2)
    assert kkt_residual(dictionary, x, 0.2, z).max() <= 1e-5

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jsc.cli import report
from jsc.cli.preprocessing import Preprocessing
from tests.damage import many


@pytest.mark.parametrize(
    "shape, kind",
    [
        ((9, 4), "scale"),
        ((9, 4, 1), "scale"),
        ((9, 4, 4), "normalize"),
        ((9, 1, 4, 4), "normalize"),
    ],
)
def test_images_are_told_from_tables(shape, kind):
    assert Preprocessing.choose(np.ones(shape), None).kind == kind
    assert Preprocessing.choose(np.ones(shape), "none") == Preprocessing("none", 1.0)


def test_a_table_gets_one_scale():
    table = np.uint8([[150, 200], [0, 0], [250, 0], [0, 0]] * 600)
    preprocessing = Preprocessing.choose(table, None)
    assert preprocessing.scale == pytest.approx(250 / 2**0.5)
    np.testing.assert_allclose(preprocessing.apply(table).x, table / preprocessing.scale, 1e-7)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_raw_radii_allow_for_rounding_to_float32(offset):
    table = offset + np.random.default_rng(0).normal(size=(50, 6))
    preprocessing = Preprocessing.choose(table, None)
    signals = preprocessing.apply(table)
    radius = np.full(50, 0.5 / preprocessing.scale, np.float32)
    raw = preprocessing.raw_radius(radius, signals)
    moved = np.linalg.norm(np.float64(signals.x) * preprocessing.scale - table, axis=1)
    assert (raw + moved < np.float64(radius) * preprocessing.scale).all()
    np.testing.assert_allclose(raw, 0.5, rtol=0.01)
    np.testing.assert_allclose(preprocessing.signal_radius(0.5, signals), radius, rtol=1e-6)


def test_a_constant_image_has_radius_zero_and_does_not_stop_training():
    images = np.float32([[[7, 7], [7, 7]], [[0, 2], [2, 0]]])
    signals = (preprocessing := Preprocessing("normalize")).apply(images)
    assert preprocessing.raw_radius(np.float32([1, 1]), signals) == pytest.approx([0, 3**0.5], 1e-4)
    assert preprocessing.signal_radius(3**0.5, signals) == pytest.approx([2**0.5, 1], 1e-5)


@many
@given(st.floats(0, 2.0**100, width=32) | st.floats(1e-30, 1e30))
def test_radii_are_written_rounded_down(radius):
    written = float(repr(report.radius_down(radius)))
    assert Fraction(radius) * Fraction(99999, 100000) <= written <= radius

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsc

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 4, 3, 2)).astype(np.float32)


def exact(images):
    flat = np.asarray(images, np.float64).reshape(len(images), -1)
    flat = flat - flat.mean(1, keepdims=True)
    scale = np.linalg.norm(flat, axis=1)
    return flat / scale[:, None], scale


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES.astype(np.uint8),
        jnp.asarray(IMAGES, jnp.bfloat16),
        np.asfortranarray(IMAGES),
        IMAGES.tolist(),
        IMAGES + 1e6,
        IMAGES.astype(np.float64) / 255 + 1000,
    ],
    ids=["float32", "uint8", "bfloat16", "fortran", "list", "offset", "float64-offset"],
)
def test_normalize_matches_float64(images):
    (x, scale), (expected_x, expected_scale) = jsc.normalize(images), exact(images)
    assert x.dtype == scale.dtype == np.float32
    assert_allclose(x, expected_x, atol=2e-7)
    assert_allclose(scale, expected_scale, rtol=1e-6)


@pytest.mark.parametrize("level", [0, 0.1, 255])
def test_constant_image_is_zero_with_a_finite_gradient_and_no_radius(level):
    images = np.full_like(IMAGES, level)
    x, scale = jsc.normalize(images)
    assert not x.any() and not scale.any()
    assert not jsc.raw_radius(0.5, scale).any()
    assert np.isfinite(jax.grad(lambda a: sum(map(jnp.sum, jsc.normalize(a))))(images)).all()


def test_no_images():
    assert [part.shape for part in jsc.normalize(IMAGES[:0])] == [(0, 24), (0,)]


def test_one_flat_image_is_refused():
    with pytest.raises(ValueError, match=r"image\[None\]"):
        jsc.normalize(np.ones(24))


def test_image_that_is_not_finite_is_named_or_alone_nan():
    images = IMAGES.copy()
    images[3, 1] = np.inf
    with pytest.raises(ValueError, match="row 3"):
        jsc.normalize(images)
    assert_array_equal(np.isnan(jax.jit(jsc.normalize)(images)[0]).any(1), np.arange(5) == 3)


@pytest.mark.parametrize("radius", [0.01, 0.3, 1.0, 1.4])
def test_raw_radius_is_sound_and_tight_by_brute_force(radius):
    """With three pixels, random directions cover the sphere of perturbations densely."""
    image = np.array([[0.9, 0.1, 0.4]], np.float32)
    directions = np.random.default_rng(1).normal(size=(200_000, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    raw = float(jsc.raw_radius(radius, jsc.normalize(image)[1])[0])

    def furthest(size):
        return np.linalg.norm(exact(image + size * directions)[0] - exact(image)[0], axis=1).max()

    assert furthest(raw) <= radius < furthest(1.01 * raw)


def test_raw_radius_runs_from_zero_to_the_scale():
    raw = jsc.raw_radius([0, 2**0.5, 2, np.inf], 3.0)
    assert raw[0] == 0 and (raw <= 3).all()
    assert_allclose(raw[1:], 3, rtol=1e-5)


def test_signal_radius_inverts_raw_radius():
    radius = np.array([0, 0.01, 0.3, 1.2])
    assert_allclose(jsc.signal_radius(jsc.raw_radius(radius, 7.0), 7.0), radius, atol=2e-5)
    assert jsc.signal_radius([8.0, 1.0, 0.0], [7.0, 0.0, 0.0]).tolist() == [np.inf, np.inf, 0]


@pytest.mark.parametrize("convert", [jsc.raw_radius, jsc.signal_radius])
@pytest.mark.parametrize(
    ("radius", "scale", "name"), [(-1, 1, "radius"), (np.nan, 1, "radius"), (1, -1, "scale")]
)
def test_invalid_lengths_are_named(convert, radius, scale, name):
    with pytest.raises(ValueError, match=name):
        convert(radius, scale)


def test_invalid_traced_radius_certifies_nothing():
    assert not jax.jit(jsc.raw_radius)(np.array([np.nan, -1.0]), 2.0).any()


def test_normalize_stays_within_the_allowance_when_one_pixel_stands_out():
    images = 0.9 + 1e-3 * np.random.default_rng(0).random((8, 12288), np.float32)
    images[:, 0] = 0.01
    exact = images.astype(float) - images.astype(float).mean(1, keepdims=True)
    length = np.linalg.norm(exact, axis=1)
    x, scale = jsc.normalize(images)
    eps = np.finfo(np.float32).eps
    assert np.linalg.norm(np.float64(x) - exact / length[:, None], axis=1).max() < 16 * eps
    np.testing.assert_allclose(scale, length, rtol=32 * eps)

"""Turn images into signals, and radii from one's units into the other's."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jsc import inputs
from jsc.encoder.problem import inner
from jsc.inputs import ArrayLike


def normalize(images: ArrayLike) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    """Flatten all but axis 0, remove each image's mean and scale it to unit norm.

    Returns:
        The signals, and the norm that was removed from each. A constant image gives zeros.
    """
    images = inputs.numbers(images, "images")
    if images.ndim < 2 or 0 in images.shape[1:]:
        raise ValueError(
            f"normalize takes a batch of images, (n, ...); got shape {images.shape}. "
            "For one image, pass image[None]."
        )
    dtype = inputs.working_dtype(images)
    flat = images.reshape(len(images), math.prod(images.shape[1:]))
    if isinstance(flat, np.ndarray) and not np.can_cast(flat.dtype, dtype):
        # Rounding first would lose the detail of an image with a large offset.
        with np.errstate(invalid="ignore"):
            flat = np.subtract(flat, flat[:, :1], dtype=np.float64)
    x, scale = _normalize(inputs.cast(flat, dtype))
    if not inputs.is_traced(scale) and not jnp.isfinite(scale).all():
        inputs.check_rows(inputs.cast(flat, dtype), "images")
    return x, scale


@jax.jit
def _normalize(flat: Float[Array, "n d"]) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    # This form of the mean is exact for a constant image. The second pass removes its rounding.
    flat -= flat[:, :1] + (flat - flat[:, :1]).mean(-1, keepdims=True)
    flat -= flat.mean(-1, keepdims=True)
    peak = jax.lax.stop_gradient(jnp.abs(flat).max(-1))  # keeps the squares from underflowing
    flat /= jnp.where(peak == 0, 1, peak)[:, None]
    length = jnp.sqrt(jnp.where(peak == 0, 1, inner(flat, flat)))
    return flat / length[:, None], peak * length


# `normalize` rounds, so its signal lies slightly off the exact one and its scale is inexact.
_SIGNAL_ERROR, _SCALE_ERROR = 16, 32


def raw_radius(radius: ArrayLike, scale: ArrayLike) -> Float[Array, "..."]:
    """The radius that ``radius`` certifies in the units of the images given to `normalize`.

    It is ``scale·sin(2·asin(radius/2))``, at most ``scale``, and rounded down.
    """
    radius, scale, eps = _lengths(radius, scale)
    chord = jnp.clip(radius - _SIGNAL_ERROR * eps, 0, 2**0.5)
    raw = scale * chord * jnp.sqrt(1 - chord**2 / 4) * (1 - _SCALE_ERROR * eps)
    return jnp.where(raw > 0, raw, 0)


def signal_radius(radius: ArrayLike, scale: ArrayLike) -> Float[Array, "..."]:
    """The radius that a signal needs to certify ``radius`` in image units.

    The inverse of `raw_radius`, up to its rounding. Infinite where ``radius`` exceeds ``scale``.
    """
    radius, scale, _ = _lengths(radius, scale)
    sine = jnp.where(radius == 0, 0, radius / scale)
    return jnp.where(sine > 1, jnp.inf, 2 * jnp.sin(jnp.arcsin(jnp.minimum(sine, 1)) / 2))


def _lengths(radius: ArrayLike, scale: ArrayLike) -> tuple[Array, Array, float]:
    radius, scale = inputs.floats(radius, "radius"), inputs.floats(scale, "scale")
    inputs.check_positive(scale, "scale", or_zero=True)
    if not inputs.is_traced(valid := (radius >= 0).all()) and not valid:
        raise ValueError("radius must be zero or positive, and not NaN.")
    return radius, scale, max(float(jnp.finfo(a.dtype).eps) for a in (radius, scale))

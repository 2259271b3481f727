"""Guesses at tilted solutions that treat the atoms as orthogonal, and so need no solver."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jsc import kernels, rows
from jsc.certificates.rounding import Anchor
from jsc.certificates.witness import proven_energy
from jsc.encoder.solvers import Batch, Engine
from jsc.kernels import Vector
from jsc.model import Classifier


def first_tilt(
    engine: Engine, z: Batch, c: Batch, g: Batch, margin: Float[Array, " n"]
) -> Float[Array, " n"]:
    """The ``t`` at which each margin would reach zero if the atoms were orthogonal."""
    return kernels.each_row(_root, engine._replace(factors=None), (z, c, g, margin))


def _root(engine: Engine, row: tuple[Vector, Vector, Vector, Array]) -> Float[Array, ""]:
    z, c, g, margin = row
    lam, unit, give = engine.problem.lam, engine.unit, engine.give
    point, margin = (z / give + c) * unit, jnp.maximum(margin, 0)

    def halved(low: Array, high: Array) -> tuple[Array, Array, Array, Vector]:
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        return low, middle, high, engine.threshold(z, c - middle * g) - z

    def halve(_: int, state: tuple) -> tuple:
        low, middle, high, shift = state  # XLA would not vectorise a threshold within the sum
        short = margin + kernels.dot(g, shift) > 0
        return halved(jnp.where(short, middle, low), jnp.where(short, high, middle))

    # The margin falls by at most `slope` per unit of t, and each atom rests for at most 2λ.
    size = kernels.dot(point, point) + kernels.largest(1 / (lam * unit)) ** -2
    least = 1e-6 * margin**2 / size + jnp.finfo(z.dtype).tiny
    slope = jnp.maximum(kernels.dot(g * give, g), least)
    high = (margin + 2 * kernels.dot(jnp.abs(g) * give, lam)) / slope
    return lax.fori_loop(0, 8, halve, halved(jnp.maximum(margin / slope, 1e-6 * high), high))[1]


def screen(
    engine: Engine, classifier: Classifier, gram_error: Float[Array, ""], at: Anchor
) -> tuple[Float[Array, "n K"], Float[Array, "n K p"], Float[Array, "n K"]]:
    """An energy, a shift and a tilt for every class, with no solve.

    A bound grows at first as ``t·margin``, so a far rival passes the nearest one's at a small
    tilt. There the code barely moves, and the overlap of the atoms matters little.
    """
    classes = jnp.arange(classifier.classes)
    margins = jnp.where(at.label[:, None] == classes, jnp.inf, at.margin)
    g, _ = classifier.against(at.label, margins.argmin(-1))
    aim = margins.min(-1) * first_tilt(engine, at.z, at.c, g, margins.min(-1))

    def against(rival: Array, t: Array) -> tuple[Array, Batch]:
        rival = jnp.full_like(at.label, rival)
        g, _ = classifier.against(at.label, rival)
        shift = engine.threshold(at.z, at.c - t[:, None] * g) - at.z
        return proven_energy(classifier, gram_error, at, rival, shift, t), shift

    tilt = aim[:, None] / margins
    energy, shift = rows.in_chunks(
        lambda _, part: jax.vmap(against)(*part),
        (),
        (classes, tilt.T),
        max(rows.chunk_rows(4 * engine.problem.atoms) // len(aim), 1),
    )
    proven = energy.T > 0
    return (
        energy.T,
        jnp.where(proven[..., None], shift.swapaxes(0, 1), 0),
        jnp.where(proven, tilt, 0),
    )

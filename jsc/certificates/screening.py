"""Guesses at tilted solutions that treat the atoms as orthogonal, and so need no solver."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jsc import rows
from jsc.certificates.rounding import Anchor
from jsc.certificates.witness import proven_energy
from jsc.encoder.problem import inner
from jsc.encoder.solvers import Batch, Engine
from jsc.model import Classifier


def margin_after(
    engine: Engine, z: Batch, c: Batch, g: Batch, margin: Float[Array, " n"], t: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Each margin at the solution tilted by ``t``, if the atoms were orthogonal."""
    return margin + inner(g, engine.threshold(z, c - t[:, None] * g) - z)


def first_tilt(
    engine: Engine, z: Batch, c: Batch, g: Batch, margin: Float[Array, " n"]
) -> Float[Array, " n"]:
    """The ``t`` at which each margin would reach zero if the atoms were orthogonal."""
    problem, unit = engine.problem, engine.unit
    give = engine.give
    point, margin = z / give + c, jnp.maximum(margin, 0)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bracket[0]) * jnp.sqrt(bracket[1])
        short = margin_after(engine, z, c, g, margin, middle) > 0
        return jnp.where(short, middle, bracket[0]), jnp.where(short, bracket[1], middle)

    # The margin falls by at most `slope` per unit of t, and each atom rests for at most 2λ.
    size = inner(point * unit, point * unit) + (problem.lam * unit).min() ** 2
    slope = jnp.maximum(inner(g * give, g), 1e-6 * margin**2 / size + jnp.finfo(z.dtype).tiny)
    high = (margin + 2 * inner(jnp.abs(g) * give, problem.lam)) / slope
    low, high = lax.fori_loop(0, 8, halve, (jnp.maximum(margin / slope, 1e-6 * high), high))
    return (low + high) / 2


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

    def against(rival: Array, t: Array, at: Anchor) -> tuple[Array, Batch]:
        rival = jnp.full_like(at.label, rival)
        g, _ = classifier.against(at.label, rival)
        shift = engine.threshold(at.z, at.c - t[:, None] * g) - at.z
        energy = proven_energy(classifier, gram_error, at, rival, shift, t)
        return energy, rows.select(energy > 0, shift, 0)

    tilt = aim[:, None] / margins
    energy, shift = rows.in_chunks(
        lambda _, part: jax.vmap(against, (0, 1, None), 1)(classes, *part),
        (),
        (tilt, at),
        max(rows.chunk_rows(engine.problem.atoms) // classifier.classes, 1),
    )
    return energy, shift, jnp.where(energy > 0, tilt, 0)

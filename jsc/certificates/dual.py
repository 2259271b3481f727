"""The search for the witness that proves the largest radius.

Against one rival the bound is concave in the tilt ``t``, and its slope is the margin at the
tilted solution, so the search looks for that margin's root. Only the smallest bound matters:
each round improves each signal's weakest rival, and stops when that one cannot be improved.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc import rows
from jsc.certificates.rounding import Anchor
from jsc.certificates.witness import Witness, proven_energy
from jsc.encoder import iterate
from jsc.encoder.problem import inner, norm
from jsc.encoder.solvers import Batch, Engine, Solver
from jsc.model import Classifier

# The share of R² that a solve may lose: on the first visit to a rival, and on later ones.
_ROUGH, _FINE = 0.03, 1e-3


class Certificate(NamedTuple):
    """What `certify` returns, per signal.

    Attributes:
        label: The predicted class, or `ABSTAIN`.
        radius: The exact Lasso classifier gives ``label`` strictly within this ℓ2 distance.
        witness: The evidence that `verify` checks, or ``None`` if it was left out.
    """

    label: Int[Array, "*batch"]
    radius: Float[Array, "*batch"]
    witness: Witness | None


class Rivals(NamedTuple):
    """The state of the search, per signal and class."""

    energy: Float[Array, "n K"]  # the best proven R²/2, and its witness
    shift: Float[Array, "n K p"]
    tilt: Float[Array, "n K"]
    trial: Float[Array, "n K"]  # the next t
    low: Float[Array, "n K"]  # a bracket on the best t
    high: Float[Array, "n K"]
    last: Float[Array, "n K"]  # the last t that was solved, and the margin there
    last_margin: Float[Array, "n K"]
    visits: Int[Array, "n K"]
    settled: Bool[Array, "n K"]


def first_tilt(
    engine: Engine, z: Batch, c: Batch, g: Float[Array, "n K p"], margin: Float[Array, "n K"]
) -> Float[Array, "n K"]:
    """The ``t`` at which each margin would reach zero if the atoms were orthogonal."""
    problem, unit, _ = engine
    give = 1 / (unit**-2 + problem.l2)
    point, z = (z / give + c)[:, None], z[:, None]
    margin = jnp.maximum(margin, 0)

    def margin_at(t: Array) -> Array:
        return margin + inner(g, give * problem.shrink(point - t[..., None] * g) - z)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bracket[0]) * jnp.sqrt(bracket[1])
        short = margin_at(middle) > 0
        return jnp.where(short, middle, bracket[0]), jnp.where(short, bracket[1], middle)

    # The margin falls by at most `slope` per unit of t, and each atom rests for at most 2λ.
    size = inner(point * unit, point * unit) + (problem.lam * unit).min() ** 2
    slope = jnp.maximum(inner(g * give, g), 1e-6 * margin**2 / size + jnp.finfo(z.dtype).tiny)
    high = (margin + 2 * inner(jnp.abs(g) * give, problem.lam)) / slope
    low, high = lax.fori_loop(0, 8, halve, (jnp.maximum(margin / slope, 1e-6 * high), high))
    return (low + high) / 2


def search(
    solver: Solver,
    effort: int,
    engine: Engine,
    classifier: Classifier,
    gram_error: Float[Array, ""],
    at: Anchor,
) -> Rivals:
    """Bound every rival, with at most ``effort`` tilted solves for each."""
    problem, dtype = engine.problem, at.z.dtype
    classes = jnp.arange(classifier.classes)
    own = at.label[:, None] == classes
    hopeless = ~(own | (at.margin > 0)).all(-1, keepdims=True)
    g, _ = classifier.against(at.label[:, None], classes[None])
    zero = jnp.zeros_like(at.margin)
    start = Rivals(
        energy=jnp.where(own, jnp.inf, zero),
        shift=jnp.zeros_like(g),
        tilt=zero,
        trial=first_tilt(engine, at.z, at.c, g, at.margin),
        low=zero,
        high=zero + jnp.inf,
        last=zero,
        last_margin=at.margin,
        visits=jnp.zeros_like(zero, jnp.int32),
        settled=own | hopeless,
    )

    def live(state: Rivals, _: object) -> Array:
        return jnp.where(state.settled, jnp.inf, state.energy).min(-1) < jnp.where(
            state.settled, state.energy, jnp.inf
        ).min(-1)

    def step(state: Rivals, data: tuple[Anchor, Batch]) -> Rivals:
        at, b = data
        going = live(state, data)
        index = jnp.arange(len(b)), jnp.where(state.settled, jnp.inf, state.energy).argmin(-1)
        old, rival = rows.take(state, index), index[1]
        g, beta = classifier.against(at.label, rival)
        t = old.trial
        tilted = b - t[:, None] * g

        # A KKT residual of κ·λ costs about κ times `weight`, through the scaling to feasibility.
        expected = jnp.maximum(old.energy, t * at.margin[index] / 3)
        weight = inner(jnp.abs(at.z), problem.lam) + expected + at.reach * jnp.sqrt(2 * expected)
        tol = jnp.where(old.visits == 0, _ROUGH, _FINE) * expected / weight
        noise = jnp.abs(tilted * engine.unit).max(-1) + norm(at.z / engine.unit)
        tol = jnp.maximum(tol * (problem.lam * engine.unit).min(), 6 * jnp.finfo(dtype).eps * noise)
        found = iterate.solve(
            solver, engine, tilted, jnp.where(going, tol, jnp.inf), at.z + old.shift
        )

        shift = found.code - at.z
        energy = proven_energy(classifier, gram_error, at, rival, shift, t)
        new = _advance(old, energy, shift, inner(g, found.code) + beta, found.converged, effort)
        new = rows.select(going, new, old)
        return jax.tree.map(lambda whole, part: whole.at[index].set(part), state, new)

    return rows.until_done(step, live, start, (at, at.c + problem.curvature(at.z)), levels=2)


def _advance(
    old: Rivals, energy: Array, shift: Batch, margin: Array, converged: Array, effort: int
) -> Rivals:
    """Take in one solve: keep the best witness, narrow the bracket and choose the next ``t``."""
    t, better = old.trial, energy > old.energy
    # A solve that neither converges nor helps is taken to be unbounded: its t is too large.
    short = (margin > 0) & (converged | better)
    # A rough solve cannot place a root that lies close by, so it narrows the bracket less.
    doubt = jnp.where(old.visits == 0, 1.1, 1)
    low = jnp.where(short, t / doubt, old.low)
    high = jnp.where(short, old.high, t * doubt)
    secant = t - margin * (t - old.last) / (margin - old.last_margin)
    trusted = converged & (secant >= low) & (secant <= high)
    fallback = jnp.where(jnp.isinf(high), 4 * t, (low + high) / 2)
    trial = jnp.where(trusted, jnp.minimum(secant, 4 * t), fallback)
    energy, shift, tilt = rows.select(better, (energy, shift, t), old[:3])
    to_gain = jnp.abs(margin) * jnp.where(trusted, jnp.abs(secant - t), high - low)
    settled = (old.visits > 0) & (to_gain <= _FINE * energy) | (old.visits + 1 >= effort)
    last, last_margin = rows.select(converged, (t, margin), (old.last, old.last_margin))
    return Rivals(energy, shift, tilt, trial, low, high, last, last_margin, old.visits + 1, settled)

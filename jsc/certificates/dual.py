"""The search for the witness that proves the largest radius.

Against one rival the bound is concave in the tilt ``t``, and its slope is the margin at the
tilted solution, so the search looks for that margin's root. Only the smallest bound matters:
the rival with the least margin is settled first, and the others only have to pass it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc import rows
from jsc.certificates.rounding import Anchor
from jsc.certificates.screening import first_tilt, screen
from jsc.certificates.witness import Witness, proven_energy
from jsc.encoder import iterate
from jsc.encoder.problem import inner, norm
from jsc.encoder.solvers import Batch, Engine, Solver
from jsc.model import Classifier

# The share of R² that a solve may lose: for a rival that only has to pass the nearest one, on a
# first look at a rival that may be the nearest, and after that.
_FAR, _ROUGH, _FINE = 0.4, 0.03, 1e-3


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
    trial: Float[Array, "n K"]  # the next t, after a first visit
    low: Float[Array, "n K"]  # a bracket on the best t
    high: Float[Array, "n K"]
    last: Float[Array, "n K"]  # the last t that was solved, and the margin there
    last_margin: Float[Array, "n K"]
    visits: Int[Array, "n K"]
    settled: Bool[Array, "n K"]


class _Visit(NamedTuple):
    t: Float[Array, " n"]
    rough: Bool[Array, " n"]
    converged: Bool[Array, " n"]
    shift: Batch
    energy: Float[Array, " n"]
    margin: Float[Array, " n"]  # at the tilted solution


def search(
    solver: Solver,
    effort: int,
    engine: Engine,
    classifier: Classifier,
    gram_error: Float[Array, ""],
    at: Anchor,
    window: float,
) -> Rivals:
    """Bound every rival, with at most ``effort`` tilted solves for each.

    A rival is left alone once its energy is ``window`` times the least settled one.
    """
    problem, dtype = engine.problem, at.z.dtype
    own = at.label[:, None] == jnp.arange(classifier.classes)
    hopeless = ~(own | (at.margin > 0)).all(-1, keepdims=True)
    zero = jnp.zeros_like(at.margin)
    energy, shift, tilt = screen(engine, classifier, gram_error, at)
    start = Rivals(
        energy=jnp.where(own, jnp.inf, energy),
        shift=shift,
        tilt=tilt,
        trial=zero,
        low=zero,
        high=zero + jnp.inf,
        last=zero,
        last_margin=at.margin,
        visits=jnp.zeros_like(zero, jnp.int32),
        settled=own | hopeless,
    )

    def bar(state: Rivals) -> Array:
        return window * jnp.where(state.settled, state.energy, jnp.inf).min(-1)

    def waiting(state: Rivals) -> Array:
        return ~state.settled & (state.energy < bar(state)[:, None])

    def advance(state: Rivals) -> Rivals:
        """Visit the nearest waiting rival in a block of the rows that have one."""
        real, row = rows.first(waiting(state).any(-1), rows.even_size(len(b), 2 * rows.few_rows()))
        left, margins = rows.take((waiting(state), at.margin), row)
        # On a CPU these two reductions are several times as fast as argmin.
        nearest = left & (margins == jnp.where(left, margins, jnp.inf).min(-1, keepdims=True))
        rival = (nearest * jnp.arange(classifier.classes, dtype=dtype)).max(-1).astype(jnp.int32)
        old, margin = rows.take((state, at.margin), (row, rival))
        new = visit(old, rival, margin, real, *rows.take((at, b, bar(state)), row))
        return rows.put(state, (jnp.where(real, row, len(b)), rival), new)

    def visit(
        old: Rivals, rival: Array, margin: Array, real: Array, at: Anchor, b: Batch, bar: Array
    ) -> Rivals:
        (g, beta), first = classifier.against(at.label, rival), old.visits == 0
        # A parabola that rises at `margin` is above the bar at `enough`, if it ever gets there.
        enough, root = 2 * bar / margin, first_tilt(engine, at.z, at.c, g, margin)
        t = jnp.where(first, jnp.minimum(root, enough), old.trial)
        rough = first & (old.energy < t * margin / 5)
        tilted = b - t[:, None] * g

        # A KKT residual of κ·λ costs about κ times `weight`, through the scaling to feasibility.
        expected = jnp.maximum(old.energy, t * margin / 3)
        weight = inner(jnp.abs(at.z), problem.lam) + expected + at.reach * jnp.sqrt(2 * expected)
        tol = jnp.where(rough, jnp.where(enough < root, _FAR, _ROUGH), _FINE) * expected / weight
        noise = jnp.abs(tilted * engine.unit).max(-1) + norm(at.z / engine.unit)
        tol = jnp.maximum(tol * (problem.lam * engine.unit).min(), 6 * jnp.finfo(dtype).eps * noise)
        found = iterate.solve(
            solver, engine, tilted, jnp.where(real, tol, jnp.inf), at.z + old.shift
        )

        shift = found.code - at.z
        energy = proven_energy(classifier, gram_error, at, rival, shift, t)
        after = inner(g, found.code) + beta
        return _taken_in(
            old, _Visit(t, rough, found.converged, shift, energy, after), margin, effort
        )

    b = at.c + problem.curvature(at.z)
    return lax.while_loop(lambda state: waiting(state).any(), advance, start)


def _taken_in(old: Rivals, visit: _Visit, slope: Float[Array, " n"], effort: int) -> Rivals:
    """Keep the best witness, narrow the bracket and choose the next ``t``.

    ``slope`` is the margin before any tilt.
    """
    t, rough, converged, shift, energy, margin = visit
    better = energy > old.energy
    # A solve that neither converges nor helps is taken to be unbounded: its t is too large.
    short = (margin > 0) & (converged | better)
    # A rough solve cannot place a root that lies close by, so it narrows the bracket less.
    doubt = jnp.where(rough, 1.1, 1)
    low = jnp.where(short, t / doubt, old.low)
    high = jnp.where(short, old.high, t * doubt)
    secant = t - margin * (t - old.last) / (margin - old.last_margin)
    trusted = converged & (secant >= low) & (secant <= high)
    fallback = jnp.where(jnp.isinf(high), 4 * t, (low + high) / 2)
    trial = jnp.where(trusted, jnp.minimum(secant, 4 * t), fallback)
    energy, shift, tilt = rows.select(better, (energy, shift, t), old[:3])
    to_gain = jnp.abs(margin) * jnp.where(trusted, jnp.abs(secant - t), high - low)
    # Near a tie rounding leaves no energy, and `t·slope` is the most that there could have been.
    scale = jnp.where(energy > 0, energy, t * slope)
    settled = ~rough & (to_gain <= _FINE * scale) | (old.visits + 1 >= effort)
    last, last_margin = rows.select(converged, (t, margin), (old.last, old.last_margin))
    return Rivals(energy, shift, tilt, trial, low, high, last, last_margin, old.visits + 1, settled)

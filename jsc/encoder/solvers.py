"""The update rules. Each takes one product with the Gram matrix per step.

`jsc.encoder.together` owns the loops, `jsc.encoder.stepping` the stopping test, and
`jsc.encoder.derivative` knows no solver, so a new solver is `setup`, `start` and `step`.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jsc import inputs, rows
from jsc.encoder.problem import NEARLY_ORTHOGONAL, Crowding, Problem, inner, norm
from jsc.encoder.sketch import Sketch

Batch = Float[Array, "n p"]
Chain = tuple[Float[Array, "_ _"], ...]
"""Matrices to multiply by, in turn."""


class Iterate(NamedTuple):
    """A code, its correlations ``b − Gz``, and whatever else the solver carries per row."""

    z: Batch
    c: Batch
    memory: Any


class Slope(NamedTuple):
    """The steepest descent direction for unit atoms, and its largest entry: the KKT residual."""

    descent: Batch
    violation: Float[Array, " n"]


@dataclasses.dataclass(frozen=True)
class Solver(abc.ABC):
    """The settings that all solvers share.

    Attributes:
        max_steps: The most steps spent on one signal.
        tol: Stop at a KKT residual of ``tol·‖x‖``, each atom's share being divided by its norm.
            The default is 1e-5 in float32 and 1e-10 in float64.
    """

    max_steps: int = 50_000
    tol: float | None = None
    takes_shortcuts: ClassVar[bool] = False  # a head start, and pivots

    def __post_init__(self) -> None:
        inputs.check_count(self.max_steps, "max_steps", least=0)
        if self.tol is not None:
            inputs.check_positive(self.tol, "tol", or_zero=True)

    def tolerance(self, dtype: np.dtype) -> float:
        """``tol``, or its default for ``dtype``."""
        default = 1e-10 if dtype == np.float64 else 1e-5
        return default if self.tol is None else self.tol

    @abc.abstractmethod
    def setup(self, problem: Problem, unit: Float[Array, " p"]) -> Array:
        """What all rows share. ``unit`` holds the inverse norms of the atoms."""

    def opens_by_thresholding(self, engine: "Engine") -> Array | None:
        """Whether to begin with plain unit steps, ``z ← shrink(z + c)``; ``None`` for never."""
        return None

    def start(self, z: Batch, c: Batch) -> Any:
        """The memory before the first step."""
        return ()

    @abc.abstractmethod
    def step(self, engine: "Engine", b: Batch, now: Iterate, slope: Slope) -> Iterate:
        """One update."""


class Factors(NamedTuple):
    """What the steps of a head start multiply by."""

    whole: Chain
    sketched: Chain = ()  # the same from the sketch
    sketch: Sketch | None = None


class Engine(NamedTuple):
    """What a solver shares across signals."""

    problem: Problem  # prepared
    unit: Float[Array, " p"]  # the inverse norms of the atoms
    give: Float[Array, " p"]  # how far each coefficient moves for a unit of correlation, on its own
    crowding: Crowding
    setting: Array  # the result of `Solver.setup`
    factors: Factors | None = None  # where there are enough signals for a head start

    def threshold(self, z: Batch, c: Batch) -> Batch:
        """The solution if the atoms were orthogonal, from any code and its correlations."""
        return self.problem.shrink(z + self.give * c, self.give)


@dataclasses.dataclass(frozen=True)
class ISTA(Solver):
    """Proximal gradient descent with a constant step. Takes ``max_steps`` and ``tol``."""

    def setup(self, problem: Problem, unit: Float[Array, " p"]) -> Float[Array, " p"]:
        """One step length per atom, from power iteration on the normalised Gram matrix."""

        def multiply(_: int, v: Array) -> Array:
            return unit * problem.curvature(unit * v / jnp.maximum(norm(v), 1e-30))

        start = np.random.default_rng(0).normal(size=problem.atoms).astype(unit.dtype)
        largest = norm(lax.fori_loop(0, 30, multiply, start))
        return unit**2 / jnp.maximum(1.02 * largest, 1)

    def step(self, engine: Engine, b: Batch, now: Iterate, slope: Slope) -> Iterate:
        """A gradient step, then soft thresholding."""
        problem, length = engine.problem, engine.setting
        z = problem.shrink(now.z + length * now.c, length)
        return Iterate(z, b - problem.curvature(z), ())


@dataclasses.dataclass(frozen=True)
class FISTA(ISTA):
    """ISTA with Nesterov's momentum and restarts. Takes ``max_steps`` and ``tol``."""

    def start(self, z: Batch, c: Batch) -> tuple[Batch, Batch, Float[Array, " n"]]:
        """The previous code and correlations, and the steps since the last restart."""
        return z, c, jnp.zeros_like(z[:, 0])

    def step(self, engine: Engine, b: Batch, now: Iterate, slope: Slope) -> Iterate:
        """An ISTA step from an extrapolated point. One that goes uphill is dropped."""
        z, c, (z_before, c_before, age) = now
        momentum = (age / (age + 3))[:, None]
        ahead = Iterate(z + momentum * (z - z_before), c + momentum * (c - c_before), ())
        z_new, c_new, _ = super().step(engine, b, ahead, slope)
        rise = engine.problem.lam * (jnp.abs(z_new) - jnp.abs(z)) - (c + c_new) / 2 * (z_new - z)
        keep = (rise.sum(-1) <= 0) | (age == 0)
        z_new, c_new = rows.select(keep, (z_new, c_new), (z, c))
        return Iterate(z_new, c_new, (z, c, jnp.where(keep, age + 1, 0)))


class _Move(NamedTuple):
    shift: Batch
    pushed: Batch  # G·shift
    stiffness: Float[Array, " n"]  # shiftᵀG·shift, or infinity to forget the move
    length: Float[Array, " n"]  # the running guess at a good step length
    age: Int[Array, " n"]  # steps since `start`


@dataclasses.dataclass(frozen=True)
class ActiveSetCG(Solver):
    """An active-set method that ends in conjugate gradients; the default solver.

    While the signs of the code stay fixed the Lasso is a quadratic, a linear system on the support.
    On a CPU, if ``max_steps`` is at least 50, each signal solves that system exactly, by pivots
    that add or remove one atom. Large supports, and all signals on other devices, take conjugate
    steps instead, whose number depends on the conditioning of the atoms in use, where FISTA's
    depends on that of the whole dictionary. An atom leaves when it reaches zero, and enters only
    when its violation is near the largest. Every step is an exact line search, so the objective
    never rises. Without pivots, large batches may start from a few rough steps of another kind.
    Takes ``max_steps`` and ``tol``.
    """

    takes_shortcuts: ClassVar[bool] = True

    def setup(self, problem: Problem, unit: Float[Array, " p"]) -> Float[Array, ""]:
        """The share of the largest violation that lets an atom enter.

        Coherent atoms that enter together mostly have to leave again. Nearly orthogonal ones
        can all enter at once.
        """
        return jnp.minimum(0.7, 4 * problem.overlaps().max() ** 2)

    def opens_by_thresholding(self, engine: Engine) -> Array | None:
        """Yes, for nearly orthogonal atoms."""
        return None if engine.problem.gram is None else engine.setting < 4 * NEARLY_ORTHOGONAL**2

    def start(self, z: Batch, c: Batch) -> _Move:
        """No previous move."""
        ones = jnp.ones_like(z[:, 0])
        return _Move(
            jnp.zeros_like(z),
            jnp.zeros_like(z),
            jnp.inf * ones,
            ones,
            jnp.zeros_like(ones, jnp.int32),
        )

    def step(self, engine: Engine, b: Batch, now: Iterate, slope: Slope) -> Iterate:
        """Bend a conjugate direction so that no sign flips, then search along it."""
        problem, unit, gate = engine.problem, engine.unit, engine.setting
        z, c, last = now
        active = z != 0
        allowed = active | (jnp.abs(slope.descent) >= gate * slope.violation[:, None])
        steepest = jnp.where(allowed, slope.descent * unit, 0)
        carry = jnp.maximum(-inner(steepest, last.pushed) / last.stiffness, 0)
        shift = last.length[:, None] * (steepest + carry[:, None] * last.shift * active)
        shift = jnp.where(shift * jnp.sign(z) < -jnp.abs(z), -z, shift)

        pushed = problem.curvature(shift)
        # Along a null direction of the atoms the stiffness can round to zero or below.
        tiny = jnp.finfo(z.dtype).tiny
        stiffness = jnp.maximum(inner(shift, pushed), tiny)
        ideal = inner(shift, slope.descent / unit) / stiffness
        # An atom reaches zero after 1 / closing of the shift.
        closing = jnp.where(active, -shift / z, 0)
        first = closing.max(-1)
        blocked = ideal * first >= 1
        size = jnp.where(blocked, 1 / first, jnp.clip(ideal, 0, 1e6))
        leaves = blocked[:, None] & (closing >= first[:, None] * (1 - 4 * jnp.finfo(z.dtype).eps))
        # A direction left over from another support slows convergence to a linear rate.
        # It is dropped after 32, 64, 128, … steps.
        age = last.age + 1
        stale = (age >= 32) & (age & last.age == 0)
        move = _Move(
            shift,
            pushed,
            jnp.where((size > 0) & (stiffness > tiny) & ~stale, stiffness, jnp.inf),
            jnp.clip(last.length * jnp.sqrt(jnp.clip(ideal, 0.1, 10)), 1e-8, 1e8),
            age,
        )
        size = size[:, None]
        return Iterate(jnp.where(leaves, 0, z + size * shift), c - size * pushed, move)

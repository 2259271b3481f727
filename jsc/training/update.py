"""One optimiser step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jsc.encoder import api as encoder
from jsc.encoder.solvers import Solver
from jsc.inputs import ArrayLike
from jsc.model import Model, pose_model
from jsc.training import losses

Loss = Callable[[Model, Any, Any], Float[Array, ""] | tuple[Float[Array, ""], Bool[Array, " n"]]]


class State(NamedTuple):
    """Everything that training carries from step to step.

    Attributes:
        model: The current model.
        optimizer_state: The optax state.
        steps: The number of steps taken.
        loss: The loss of the last batch, before the update.
        failed: How many rows so far were invalid or did not converge, and so were left out.
    """

    model: Model
    optimizer_state: optax.OptState
    steps: Int[Array, ""]
    loss: Float[Array, ""]
    failed: Int[Array, ""]


def init(model: Model, optimizer: optax.GradientTransformation) -> State:
    """The state before the first step."""
    classifier, _ = pose_model(model, jnp.zeros_like(model.dictionary, jnp.float32).T)
    classifier.check()
    problem = classifier.problem
    model = Model(
        problem.dictionary,
        classifier.weights,
        classifier.bias,
        problem.lam,
        model.positive,
        problem.l2,
    )
    model, zero = jax.tree.map(jnp.asarray, model), jnp.zeros((), jnp.int32)
    return State(model, optimizer.init(model.params), zero, jnp.zeros((), problem.l2.dtype), zero)


@functools.partial(jax.jit, static_argnames=("optimizer", "loss", "solver"))
def step(
    state: State,
    x: ArrayLike,
    y: Any,
    optimizer: optax.GradientTransformation,
    loss: Loss = losses.loss,
    solver: Solver | None = None,
) -> State:
    """Update ``state.model.params`` on one batch, and return the new state.

    The step is compiled once for each ``optimizer`` and ``loss`` object, so create those
    outside your loop.

    Args:
        state: From `init` or an earlier step.
        x: Signals, ``(n, d)``.
        y: What ``loss`` takes as its third argument: labels, or any pytree.
        optimizer: The one given to `init`. Chain it with `unit_atoms`.
        loss: A function of ``(model, x, y)`` that returns a scalar, or a scalar and a mask of the
            rows it kept.
        solver: The solver that decides which rows count as failed, where ``loss`` gives no mask.
            If it is the one that `loss` uses, the compiler shares their work.
    """
    model = state.model

    def objective(params: dict[str, Array]) -> tuple[Array, Array | None]:
        result = loss(model.replace(**params), x, y)
        return result if isinstance(result, tuple) else (result, None)

    (value, kept), gradient = jax.value_and_grad(objective, has_aux=True)(model.params)
    updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, model.params)
    if kept is None:
        classifier, x = pose_model(model, x)
        kept = encoder.solutions(encoder.choose(solver), classifier.problem, x).converged
    return State(
        model.replace(**optax.apply_updates(model.params, updates)),
        optimizer_state,
        state.steps + 1,
        value.astype(state.loss.dtype),
        state.failed + (~kept).sum(dtype=jnp.int32),
    )


def unit_atoms() -> optax.GradientTransformation:
    """Adjust updates so that the atoms of ``params["dictionary"]`` end at unit norm.

    Put it last in an ``optax.chain``. An empty atom stays empty.
    """

    def adjust(updates: Any, params: Any) -> Any:
        if params is None:
            raise ValueError("unit_atoms needs params: call update(updates, state, params).")
        moved = normalize_atoms(params["dictionary"] + updates["dictionary"])
        return {**updates, "dictionary": moved - params["dictionary"]}

    return optax.stateless(adjust)


def normalize_atoms(dictionary: Float[Array, "d p"]) -> Float[Array, "d p"]:
    """Scale each non-empty atom to unit norm."""
    energy = (dictionary**2).sum(0)
    return dictionary / jnp.sqrt(jnp.where(energy == 0, 1, energy))

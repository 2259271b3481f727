"""`encode` and `lasso`: the public face of the encoder."""

import functools
import math
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jsc import inputs, rows, threads
from jsc.encoder import iterate
from jsc.encoder.derivative import differentiable_solve
from jsc.encoder.problem import Codes, Problem, Signals, pose
from jsc.encoder.solvers import ActiveSetCG, Solver
from jsc.encoder.stepping import Solution
from jsc.inputs import ArrayLike


class Checked(Protocol):
    """A problem or a classifier."""

    def check(self) -> None:
        """Raise if a concrete part is invalid."""


class ConvergenceError(RuntimeError):
    """The solver stopped before it reached its tolerance."""


def encode(
    dictionary: ArrayLike,
    x: ArrayLike,
    lam: ArrayLike,
    *,
    solver: Solver | None = None,
    init: ArrayLike | None = None,
    positive: bool = False,
    l2: ArrayLike = 0.0,
) -> Codes:
    """The sparse code ``argmin ½‖x − Dz‖² + λ‖z‖₁ + ½·l2·‖z‖²``, with exact zeros.

    Derivatives in ``dictionary``, ``x``, ``lam`` and ``l2`` are implicit, in both modes and to
    second order. Under a transformation, rows that are invalid or do not converge are NaN and
    add nothing to a gradient.

    Args:
        dictionary: ``(d, p)``, with atoms as columns.
        x: Signals, ``(..., d)``.
        lam: A positive scalar, or one weight per atom.
        solver: `ActiveSetCG` (the default), `FISTA` or `ISTA`.
        init: Codes to start from, ``(..., p)``.
        positive: Constrain the code to be non-negative.
        l2: The elastic-net weight.

    Raises:
        ValueError: An argument is invalid.
        ConvergenceError: A signal did not reach the tolerance.

    Example:
        >>> import jsc
        >>> jsc.encode([[1.0, 0.0], [0.0, 1.0]], [1.0, 0.125], 0.25).tolist()
        [0.75, 0.0]
    """
    problem, x = pose(dictionary, x, lam, l2, positive)
    solution = solutions(choose(solver), problem, x, _warm_start(init, problem, x))
    explain_failure(solution, solution.converged, problem, x, must_converge=True)
    return code_or_nan(solution) if inputs.is_traced(solution) else solution.code


def lasso(
    dictionary: ArrayLike,
    x: ArrayLike,
    lam: ArrayLike,
    *,
    solver: Solver | None = None,
    init: ArrayLike | None = None,
    positive: bool = False,
    l2: ArrayLike = 0.0,
) -> Solution:
    """Like `encode`, but return the best iterate and say per signal whether it converged."""
    problem, x = pose(dictionary, x, lam, l2, positive)
    solution = solutions(choose(solver), problem, x, _warm_start(init, problem, x))
    explain_failure(solution, solution.converged, problem, x, must_converge=False)
    return solution


def choose(solver: Solver | None) -> Solver:
    """The user's solver, or the default."""
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as jsc.FISTA(); got {solver!r}.")
    return solver or ActiveSetCG()


def solutions(solver: Solver, problem: Problem, x: Signals, init: Codes | None = None) -> Solution:
    """`lasso` for posed arguments, with no checks."""
    batch, chunk = x.shape[:-1], iterate.chunk_rows(problem)
    # A large Gram matrix takes longer than threads do to start, so fewer signals repay them.
    enough = min(chunk, 256) if problem.dictionary.size * problem.atoms >= 2**26 else chunk
    if (count := threads.count((problem, x, init), math.prod(batch), enough)) == 1:
        return _solutions(solver, problem, x, init)
    sample = iterate.sample(rows.flatten(np.asarray(x), batch), init)
    setup = solver, problem, math.prod(batch), 1, sample
    whole = init is None and iterate.streams(solver, problem, math.prod(batch))
    return threads.map_rows(
        iterate.solve_chunk, solver, _share, setup, (x, init), batch, chunk, count, whole
    )


_share = jax.jit(iterate.share, static_argnums=(0, 2, 3))


@functools.partial(jax.jit, static_argnums=0)
def _solutions(solver: Solver, problem: Problem, x: Signals, init: Codes | None) -> Solution:
    batch = x.shape[:-1]
    x, init = jax.tree.map(lambda a: rows.flatten(a, batch), (x, init))
    return rows.unflatten(differentiable_solve(solver, problem, x, init), batch)


@jax.jit
def code_or_nan(solution: Solution) -> Codes:
    """The codes, with NaN in rows that did not converge."""
    return jnp.where(solution.converged[..., None], solution.code, jnp.nan)


def explain_failure(
    result: object, fine: Bool[Array, "*batch"], problem: Checked, x: Signals, must_converge: bool
) -> None:
    """Raise the error behind any rows that are not ``fine``.

    Compiled code has already found those rows, so a call that succeeds never scans its input.
    """
    if inputs.is_traced(result):
        problem.check()
        return
    if fine.size and (np.all(np.asarray(fine)) if fine.is_fully_addressable else fine.all()):
        return
    problem.check()
    inputs.check_rows(x)
    if must_converge and fine.size:
        raise ConvergenceError(
            f"The Lasso solver did not converge in {inputs.name_rows(~fine)}. Use the default "
            "solver, or raise its max_steps or tol. A very small lam or nearly dependent atoms "
            "may need float64, and signals with a norm under 1e-12 need scaling up. "
            "jsc.lasso returns the best iterate without raising."
        )


def _warm_start(init: ArrayLike | None, problem: Problem, x: Signals) -> Codes | None:
    if init is None:
        return None
    init, shape = inputs.numbers(init, "init"), (*x.shape[:-1], problem.atoms)
    if init.shape not in (shape, shape[-1:]):
        raise ValueError(f"init must have the shape of the codes, {shape}; got {init.shape}.")
    return jnp.broadcast_to(inputs.cast(init, x.dtype), shape)

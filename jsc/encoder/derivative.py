"""One implicit derivative for every solver.

On the support ``S`` with signs ``σ``, a solution satisfies ``(Dᵀ(x − Dz) − l2·z − λσ)_S = 0``.
Differentiating gives ``(G + l2·I)_SS dz_S`` = the change of the left side at fixed ``z``.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jsc import hardware, rows
from jsc.encoder import iterate
from jsc.encoder.problem import Problem, gram_matrix, matmul
from jsc.encoder.solvers import Batch, Solver
from jsc.encoder.stepping import Solution
from jsc.encoder.support import solve_on_support, system_of

# Each chunk of a backward pass adds to a whole dictionary's gradient, which its rows must repay.
_LEAST_CHUNK = 1024


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable_solve(
    solver: Solver, problem: Problem, x: Float[Array, "n d"], init: Batch | None
) -> Solution:
    """Solve for each row of ``x``, in chunks."""
    return rows.map_rows(
        functools.partial(iterate.solve_chunk, solver),
        problem,
        (x, init),
        iterate.chunk_rows(problem),
        lambda problem, data: iterate.share(
            solver, problem, rows.count(data), hardware.cores_each(), iterate.sample(*data)
        ),
    )


def _implicit_jvp(solver: Solver, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    problem, x, init = primals
    solution = differentiable_solve(solver, problem, x, init)
    motion, dx = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents[:2])
    system = system_of(problem, len(x))
    if len(x) > problem.atoms:  # so many signals that the Gram matrix's own change pays
        problem = system.problem
        motion = dataclasses.replace(motion, gram=_gram_change(problem, motion))
    dz = rows.map_tangents(
        _code_change,
        (problem, motion, system),
        (x, solution.code, solution.converged),
        dx,
        max(rows.chunk_rows(problem.atoms) // 4, _LEAST_CHUNK),
    )
    discrete = np.zeros(len(x), jax.dtypes.float0)
    return solution, Solution(dz, jnp.zeros_like(solution.kkt_residual), discrete, discrete)  # type: ignore[arg-type]


differentiable_solve.defjvp(_implicit_jvp, symbolic_zeros=True)


def _gram_change(prepared: Problem, motion: Problem) -> Float[Array, "p p"] | None:
    if prepared.gram is None or motion.dictionary is None:
        return motion.gram
    return jax.jvp(gram_matrix, (prepared.dictionary,), (motion.dictionary,))[1]


def _code_change(shared: tuple, chunk: tuple, dx: Float[Array, "n d"] | None) -> Batch:
    """``dz`` for some rows. ``motion`` and ``dx`` hold tangents, and ``None`` for what is fixed."""
    (problem, motion, system), (x, z, converged) = shared, chunk
    z = jnp.where(converged[:, None], z, 0)
    support = z != 0
    point = vars(problem) | {"x": x}
    tangents = vars(motion) | {"x": dx, "positive": None}
    moving = {name: tangent for name, tangent in tangents.items() if tangent is not None}

    def stationarity(moved: dict[str, Array]) -> Batch:
        parts = point | moved
        x, problem = parts.pop("x"), Problem(**parts)
        x = jnp.where(converged[:, None], x, 0)
        # `correlate` would double the rows that `vmap` passes one at a time.
        if problem.gram is None:
            c = matmul(x - problem.synthesize(z), problem.dictionary) - problem.l2 * z
        else:
            c = matmul(x, problem.dictionary) + problem.curvature(-z)
        return c - problem.lam * jnp.sign(z)  # `invert` reads the support only

    def invert(_: object, right: Batch) -> Batch:
        return rows.map_rows(
            lambda system, part: solve_on_support(system, *part),
            system,
            (support, right),
            rows.chunk_rows(problem.atoms),
            lambda system, data: system._replace(
                problem=system.problem.tabulated(rows.count(data))
            ),
        )

    return lax.custom_linear_solve(
        lambda v: jnp.where(support, system.problem.curvature(jnp.where(support, v, 0)), 0),
        jax.jvp(stationarity, ({name: point[name] for name in moving},), (moving,))[1],
        invert,
        symmetric=True,
    )

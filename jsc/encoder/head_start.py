"""A rough code for many signals at once, from a few cheap steps in bfloat16.

Each step is one product that all signals share, and a threshold. The result is only where a solver
starts: it affects speed, and no convergence flag or certificate rests on it.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Bool, Float, Int

from jsc.encoder.problem import Problem, matmul
from jsc.encoder.solvers import Batch, Engine, Solver

STEPS = 10
"""No head start takes more."""
_RELAXATION = 1.7
_PIVOTS = 64


def pays(solver: Solver, problem: Problem, signals: int) -> bool:
    """Whether the solver has steps to spare, and there are enough signals to repay `factorize`."""
    return solver.max_steps > STEPS and signals >= max(min(problem.dictionary.shape) // 2, 512)


def factorize(engine: Engine, orthogonal: Array | None) -> tuple[BFloat16[Array, "_ _"], ...]:
    """The matrices that a step multiplies by, in turn.

    For `by_thresholding`, on nearly ``orthogonal`` atoms, that is ``G`` off its diagonal.
    For `by_splitting` it is ``G·(G + diag G)⁻¹``, by way of the smaller of the two Gram matrices.
    """
    problem, unit, gram = engine.problem, engine.unit, engine.problem.gram
    eye = jnp.eye(len(problem.dictionary if gram is None else gram), dtype=unit.dtype)
    factors: tuple[Array, ...]
    if gram is None:
        atoms = problem.dictionary * unit
        factors = problem.dictionary.T, matmul(_inverse(matmul(atoms, atoms.T) + eye), atoms) * unit
    else:
        factors = lax.cond(
            orthogonal,
            lambda: (gram * (1 - eye) * engine.give(),),
            lambda: ((eye - _inverse(gram * unit * unit[:, None] + eye)) * unit / unit[:, None],),
        )
    return tuple(factor.astype(jnp.bfloat16) for factor in factors)


def by_thresholding(
    engine: Engine, b: Batch, orthogonal: Bool[Array, ""]
) -> tuple[Batch, Int[Array, ""]]:
    """Rough steps of `Engine.threshold` from zero, if the atoms are nearly ``orthogonal``.

    Returns what is left of ``b`` for each atom to explain on its own, and the number of steps.
    """
    give = engine.give()

    def step(_: Array, overlap: Batch) -> Batch:
        return _multiply(engine, engine.problem.shrink(give * b - overlap, give))

    # A step leaves about twice the largest overlap of the error. This many reach bfloat16's limit.
    steps = jnp.log(5e-5) / jnp.log(2 * jnp.abs(engine.factors[0]).max().astype(b.dtype))
    steps = orthogonal * jnp.clip(steps, 0, STEPS - 1).astype(jnp.int32)
    return b - lax.fori_loop(0, steps, step, jnp.zeros_like(b)) / give, steps


def by_splitting(engine: Engine, b: Batch) -> tuple[Batch, Batch]:
    """A code, and an estimate of the correlations at the solution, from `STEPS` of ADMM.

    These find nearly all of the support however coherent the atoms are.
    """
    problem, give = engine.problem, engine.unit**2

    def code(v: Batch) -> Batch:
        return problem.shrink(v, give) / (1 + problem.l2 * give)

    def step(_: Array, v: Batch) -> Batch:
        z = code(v)
        return v + _RELAXATION * (ridge + z - v - _multiply(engine, 2 * z - v))

    ridge = give * b - _multiply(engine, give * b)
    v = lax.fori_loop(1, STEPS, step, _RELAXATION * ridge)
    v = jnp.where(jnp.isfinite(v), v, 0)
    return code(v), (v - problem.shrink(v, give)) / give


def _multiply(engine: Engine, v: Batch) -> Batch:
    for factor in engine.factors:
        rough = v.astype(factor.dtype)
        v = jnp.matmul(rough, factor, precision="highest", preferred_element_type="f4").astype(
            v.dtype
        )
    return v


def _inverse(matrix: Float[Array, "k k"], pivots: int = _PIVOTS) -> Float[Array, "k k"]:
    """Invert a symmetric matrix with eigenvalues of at least 1, by the sweep operator.

    LAPACK takes several times as long, and its threads go on spinning afterwards.
    """
    k = len(matrix)
    if k <= pivots:
        return 1 / matrix if k == 1 else _inverse(matrix, 1)
    index = jnp.arange(k + -k % pivots)

    def sweep(i: Array, matrix: Array) -> Array:
        band = lax.dynamic_slice_in_dim(matrix, i * pivots, pivots)
        pivot = _inverse(lax.dynamic_slice_in_dim(band, i * pivots, pivots, 1))
        band -= index == i * pivots + index[:pivots, None]
        return matrix - matmul(band.T, matmul(pivot, band))

    # Each sweep leaves 2 too much on the diagonal of its pivots, which no later sweep reads.
    eye = jnp.eye(len(index), dtype=matrix.dtype)
    swept = lax.fori_loop(0, len(index) // pivots, sweep, eye.at[:k, :k].set(matrix))
    return (2 * eye - swept)[:k, :k]

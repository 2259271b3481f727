"""A rough code for many signals at once, from a few cheap steps, in bfloat16 where that is fast.

Each step is one product that all signals share, and a threshold. The result is only where a solver
starts: it affects speed, and no convergence flag or certificate rests on it.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc import hardware
from jsc.encoder.problem import Problem, inverse_root, matmul
from jsc.encoder.sketch import sketch
from jsc.encoder.solvers import Batch, Chain, Engine, Factors, Solver

STEPS = 8
"""No head start takes more."""
_RELAXATION = 1.7
_SHIFT = 1.0  # ADMM's penalty, for unit atoms
_SKETCH_SHIFT = 1.6  # atoms that crowd into a subspace want more


def pays(solver: Solver, problem: Problem, signals: int) -> bool:
    """Whether the solver has steps to spare, and there are enough signals to repay `factorize`."""
    return solver.max_steps > STEPS and signals >= max(min(problem.dictionary.shape) // 2, 512)


def factorize(engine: Engine, orthogonal: Array | None) -> Factors:
    """What a step multiplies by.

    For `by_thresholding`, on nearly ``orthogonal`` atoms, that is ``G`` off its diagonal.
    For `by_splitting` it is ``G·(G + shift·diag G)⁻¹``, by way of the smaller of the two Gram
    matrices. Where the sketch suffices, that inverse is not computed.
    """
    problem, unit, gram = engine.problem, engine.unit, engine.problem.gram
    eye = jnp.eye(len(problem.dictionary if gram is None else gram), dtype=unit.dtype)

    def squared(root: Float[Array, "k p"]) -> Chain:
        """``rootᵀ·root`` for unit atoms. Unequal factors would magnify their rounding."""
        return _rough((root / unit).T, root * unit)

    def inverted() -> Chain:
        if gram is None:
            atoms = problem.dictionary * unit
            return squared(matmul(inverse_root(matmul(atoms, atoms.T) + _SHIFT * eye), atoms))
        root = inverse_root(gram * unit * unit[:, None] + _SHIFT * eye)
        return _rough((eye - _SHIFT * matmul(root.T, root)) * unit / unit[:, None])

    def plain() -> Chain:
        if gram is None:  # never read
            return squared(problem.dictionary)
        return _rough(gram * (1 - eye) * engine.give)

    if (thin := sketch(problem, unit, _SKETCH_SHIFT)) is None:
        return Factors(inverted() if orthogonal is None else lax.cond(orthogonal, plain, inverted))
    spared = thin.suffices if orthogonal is None else thin.suffices | orthogonal
    return Factors(lax.cond(spared, plain, inverted), squared(thin.root), thin)


def by_thresholding(
    engine: Engine, factors: Factors, b: Batch, orthogonal: Bool[Array, ""]
) -> tuple[Batch, Int[Array, ""]]:
    """Rough steps of `Engine.threshold` from zero, if the atoms are nearly ``orthogonal``.

    Returns what is left of ``b`` for each atom to explain on its own, and the number of steps.
    """
    give, whole = engine.give, factors.whole

    def step(_: Array, overlap: Batch) -> Batch:
        return _multiply(whole, engine.problem.shrink(give * b - overlap, give)).astype(b.dtype)

    # A step leaves about twice the largest overlap of the error. This many reach bfloat16's limit.
    steps = jnp.log(5e-5) / jnp.log(2 * jnp.abs(whole[0]).max().astype(b.dtype))
    steps = orthogonal * jnp.clip(steps, 0, STEPS - 1).astype(jnp.int32)
    return b - lax.fori_loop(0, steps, step, jnp.zeros_like(b)) / give, steps


def by_splitting(engine: Engine, factors: Factors, b: Batch) -> Batch:
    """An estimate of ``c + diag(G)·z`` at the solution, from a few steps of ADMM.

    `Engine.threshold` makes it a code, with most of the support however coherent the atoms are.
    """
    problem, (whole, sketched, thin) = engine.problem, factors
    shift = _SHIFT if thin is None else jnp.where(thin.suffices, _SKETCH_SHIFT, _SHIFT)
    give = engine.unit**2 / shift
    damping = 1 + problem.l2 * give + (0 if thin is None else thin.missed / _SKETCH_SHIFT)

    def multiply(v: Batch) -> Batch:
        if thin is None:
            return _multiply(whole, v)
        branches = (functools.partial(_multiply, chain) for chain in (sketched, whole))
        return lax.cond(thin.suffices, *branches, *_rough(v))

    def step(_: Array, v: Batch) -> Batch:
        z = problem.shrink(v, give) / damping
        return v + _RELAXATION * (ridge + z - v - multiply(2 * z - v))

    ridge = give * b - multiply(give * b)
    steps = STEPS if whole[0].dtype == jnp.bfloat16 else STEPS // 2  # each costs twice as much
    v = lax.fori_loop(1, steps, step, _RELAXATION * ridge)
    # An inverse that rounding has ruined makes the steps diverge.
    sane = ((v**2 - 1e4 * (give * b) ** 2) / give).sum(-1, keepdims=True) <= 0
    v = jnp.where(sane, v, 0)
    z = problem.shrink(v, give)
    return z / damping / engine.give + (v - z) / give


def _rough(*matrices: Float[Array, "_ _"]) -> Chain:
    dtype = jnp.bfloat16 if hardware.multiplies_fast("bfloat16") else jnp.float32
    return tuple(matrix.astype(dtype) for matrix in matrices)


def _multiply(chain: Chain, v: Batch) -> Batch:
    for factor in chain:
        rough = v.astype(factor.dtype)
        v = jnp.matmul(rough, factor, precision="highest", preferred_element_type="f4")
    return v

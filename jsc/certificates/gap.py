"""The encoder gap and the incoherence of a dictionary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jsc import inputs
from jsc.encoder import api as encoder
from jsc.encoder.problem import Codes, Problem, Signals, gram_matrix, off_diagonal, pose
from jsc.encoder.solvers import Solver
from jsc.inputs import ArrayLike


def encoder_gap(
    dictionary: ArrayLike,
    x: ArrayLike,
    lam: ArrayLike,
    *,
    solver: Solver | None = None,
    positive: bool = False,
    l2: ArrayLike = 0.0,
) -> Codes:
    """The gaps ``τ_s(x)`` for ``s = 0 … p − 1``: the slacks ``λ − |Dᵀ(x − Dz)|``, sorted.

    Entry ``s`` is 0 while ``s`` is below the size of the support. The minimum over a data set
    is the paper's ``τ*_s``. The gaps are as accurate as the code; `certify` bounds that error
    itself. Arguments and failures are those of `encode`.
    """
    problem, x = pose(dictionary, x, lam, l2, positive)
    solution = encoder.solutions(encoder.choose(solver), problem, x)
    encoder.explain_failure(solution, solution.converged, problem, x, must_converge=True)
    return _gaps(problem, x, solution.code, solution.converged)


@jax.jit
def _gaps(problem: Problem, x: Signals, z: Codes, fine: Bool[Array, "*batch"]) -> Codes:
    x, z = (jnp.where(fine[..., None], a, 0) for a in (x, z))
    slack = problem.lam - problem.magnitude(problem.correlate(x - problem.synthesize(z)))
    return jnp.where(fine[..., None], sorted_slack(z, slack), jnp.nan)


def sorted_slack(z: Codes, slack: Codes) -> Codes:
    """Slacks in rising order, clipped at 0 and exactly 0 for active atoms."""
    return jnp.sort(jnp.where(z != 0, 0, jnp.maximum(slack, 0)), stable=False)


def coherence(dictionary: ArrayLike) -> Float[Array, ""]:
    """``μ``, the largest ``|dᵢᵀdⱼ|`` over distinct atoms. The atoms are taken as they are."""
    return off_diagonal(gram_matrix(_checked(dictionary))).max()


def babel(dictionary: ArrayLike) -> Float[Array, " p"]:
    """The Babel function: entry ``k`` is the largest sum of ``k`` overlaps with one atom.

    For unit atoms, entry ``s − 1`` bounds the restricted isometry constant ``η_s``.
    """
    return babel_of_gram(gram_matrix(_checked(dictionary)))


@jax.jit
def babel_of_gram(gram: Float[Array, "p p"]) -> Float[Array, " p"]:
    """`babel`, from ``DᵀD``."""
    sums = jnp.sort(off_diagonal(gram), descending=True, stable=False).cumsum(-1).max(0)
    return jnp.pad(sums[:-1], (1, 0))


def _checked(dictionary: ArrayLike) -> Float[Array, "d p"]:
    dictionary = inputs.numbers(dictionary, "The dictionary")
    inputs.check_dictionary(dictionary)
    inputs.check_finite(dictionary, "The dictionary")
    return inputs.floats(dictionary, "The dictionary")

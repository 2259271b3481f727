"""A sparse-coding layer for Flax NNX. Needs the ``flax`` extra."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jsc import extras, inputs
from jsc.encoder.api import choose, encode
from jsc.encoder.problem import Codes, pose
from jsc.encoder.solvers import Solver
from jsc.inputs import ArrayLike
from jsc.model import Model
from jsc.training.update import normalize_atoms

extras.require("flax", "flax")

from flax import nnx  # noqa: E402


class SparseCoding(nnx.Module):
    """Maps ``(..., in_features)`` to Lasso codes, ``(..., atoms)``, with implicit gradients.

    The only parameter is ``kernel``. Its columns are scaled to unit norm in every call, so any
    optimiser will do. Under ``nnx.jit``, rows that fail are NaN, as with `jsc.encode`.

    Args:
        in_features: The dimension of the layer's input.
        atoms: The number of atoms.
        lam: A positive scalar or one weight per atom, in the units of the input. Not trained.
        positive: Whether codes are non-negative.
        l2: The elastic-net weight. Not trained.
        solver: The Lasso solver.
        rngs: Draws the atoms.
    """

    def __init__(
        self,
        in_features: int,
        atoms: int,
        lam: ArrayLike,
        *,
        positive: bool = False,
        l2: ArrayLike = 0.0,
        solver: Solver | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        inputs.check_count(in_features, "in_features")
        inputs.check_count(atoms, "atoms")
        kernel = normalize_atoms(jax.random.normal(rngs.params(), (in_features, atoms), "float32"))
        problem, _ = pose(kernel, np.zeros(in_features, np.float32), lam, l2, positive)
        problem.check()
        self.kernel = nnx.Param(kernel)
        self.lam = nnx.Variable(jnp.asarray(problem.lam))
        self.l2 = nnx.Variable(jnp.asarray(problem.l2))
        self.positive = problem.positive
        self.solver = choose(solver)

    @property
    def dictionary(self) -> Float[Array, "d p"]:
        """The unit-norm atoms."""
        return normalize_atoms(self.kernel[...])

    def __call__(self, x: ArrayLike) -> Codes:
        """The codes of ``x``."""
        lam, l2 = self.lam[...], self.l2[...]
        return encode(self.dictionary, x, lam, solver=self.solver, positive=self.positive, l2=l2)

    def with_head(self, head: nnx.Linear) -> Model:
        """This layer followed by ``head``, as a `jsc.Model` to certify, attack or save.

        A certificate covers this layer's input, not the input of any layer before it.
        """
        if not isinstance(head, nnx.Linear):
            raise TypeError(f"head must be an nnx.Linear; got {type(head).__name__}.")
        weights = head.kernel[...]
        bias = jnp.zeros_like(weights[0]) if head.bias is None else head.bias[...]
        return Model(self.dictionary, weights, bias, self.lam[...], self.positive, self.l2[...])

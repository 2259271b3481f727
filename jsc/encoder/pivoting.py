"""Gauss–Jordan elimination on one signal's atoms, for use in a kernel.

A pivot moves an atom into or out of the support, and solves the linear system on the new support.
One vector holds the whole state: ``y = c + diag(G)·z``, since an atom outside the support has no
coefficient, and one inside has a known correlation.

The eliminated matrix is never formed. It is ``G`` less one term of rank one for each pivot so far,
so pivot ``t`` on ``w`` atoms costs ``t·w``.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt

from jsc import kernels
from jsc.encoder.problem import Problem
from jsc.kernels import Index, Vector, at, put


class Atoms(NamedTuple):
    """All atoms of a problem, or the first ``length`` of those ``listed``."""

    problem: Problem
    unit: Float[Array, " p"]
    diagonal: Float[Array, " p"]  # of G + l2·I
    listed: UInt[Array, " w"] | None = None
    length: Index | int = 0
    columns: Float[Array, "d w"] | None = None  # the listed atoms, where there is no Gram matrix

    def among(self, mask: Bool[Array, " p"], size: int) -> Self:
        """The atoms in ``mask``, of which there may be at most ``size``."""
        listed, length = kernels.listed(mask, size)
        return self._replace(listed=listed, length=length)

    def gathered(self) -> Self:
        """Ready for pivots on the listed atoms."""
        if self.problem.products is not None:
            return self
        return self._replace(columns=self.pick(self.problem.dictionary))

    def pick(self, whole: Float[Array, "..."]) -> Array:
        """The entries of these atoms, along the last axis. A scalar stands for all."""
        if self.listed is None or not whole.ndim:
            return whole
        return kernels.pick(whole, self.listed)

    def atom(self, slot: Index) -> Index:
        """The index in the dictionary of one of these atoms."""
        return slot if self.listed is None else at(self.listed, slot)

    def place(self, part: Vector) -> Float[Array, " p"]:
        """Undo `pick`, with zeros for the other atoms."""
        if self.listed is None:
            return part
        zeros = jnp.zeros_like(self.unit)
        return lax.fori_loop(
            jnp.uint32(0), self.length, lambda i, z: put(z, self.atom(i), at(part, i)), zeros
        )

    def products(self, slot: Index) -> Vector:
        """The inner products of one of these atoms with each."""
        if self.problem.products is not None:
            return self.pick(at(self.problem.products, self.atom(slot)))
        columns = self.problem.dictionary if self.columns is None else self.columns
        return kernels.project(lambda i: at(columns, i, slot), columns)


class Tableau(NamedTuple):
    """The terms of rank one. Entries past the last pivot are never read, so rows can share it."""

    columns: Float[Array, "pivots w"]
    inverses: Float[Array, " pivots"]


def tableau(pivots: int, width: int, dtype: jnp.dtype) -> Tableau:
    """Room for so many pivots."""
    return Tableau(jnp.zeros((pivots, width), dtype), jnp.zeros(pivots, dtype))


def _eliminate(
    atoms: Atoms, past: Tableau, t: Index, slot: Index, leaves: Array | bool, diagonal: Vector
) -> tuple[Tableau, Vector, Float[Array, ""]]:
    """Record pivot ``t``. Returns its column and its value.

    For an atom that enters, that is its squared distance from the span of the support.
    """
    column = kernels.combine(
        atoms.products(slot),
        t,
        lambda s: (at(past.columns, s, slot) * at(past.inverses, s), at(past.columns, s)),
    )
    own, diagonal = at(column, slot) + atoms.problem.l2, at(diagonal, slot)
    value = own - 2 * leaves * diagonal
    columns = put(put(past.columns, t, column), (t, slot), own - diagonal)
    return Tableau(columns, put(past.inverses, t, 1 / value)), at(columns, t), value


class _Move(NamedTuple):
    """An atom on its way in, and the next to pivot: the same, or one that has to leave first."""

    violation: Float[Array, ""]
    entering: Index
    gained: Float[Array, ""]  # its coefficient so far
    slot: Index
    y: Float[Array, ""]  # read ahead, these two entries at `slot` let XLA update in place
    sign: Float[Array, ""]


def lasso(
    atoms: Atoms, room: Tableau, b: Float[Array, " p"], aim: Float[Array, ""], most: Index | int
) -> tuple[Tableau, Float[Array, " p"], Index]:
    """The code, from zero until no violation is above ``aim``, and its pivots: ``most`` at most.

    The atom with the worst violation enters. Any that reach zero as it grows leave first, so the
    objective falls and the support stays independent. Most codes take one pivot for each atom.
    """
    problem, width = atoms.problem, room.columns.shape[1]
    b, lam, unit, diagonal = map(atoms.pick, (b, problem.lam, atoms.unit, atoms.diagonal))
    if atoms.listed is not None:
        unit = jnp.where(jnp.arange(width, dtype=jnp.uint32) < atoms.length, unit, 0)

    def worst(y: Vector, signs: Vector) -> tuple[Array, Index]:
        return kernels.peak(jnp.where(signs == 0, (problem.magnitude(y) - lam) * unit, 0))

    def pivot(state: tuple) -> tuple:
        t, move, y, signs, past = state
        slot, leaves = move.slot, move.sign != 0
        past, column, value = _eliminate(atoms, past, t, slot, leaves, diagonal)
        own = move.y - jnp.where(leaves, 0, move.gained * at(diagonal, slot))
        side = jnp.where(leaves, move.sign, jnp.sign(own))
        gap = side * own - (at(lam, slot) if lam.ndim else lam)
        # The first atom reaches zero after a step of 1 / rate.
        left = jnp.abs(signs * y - lam) + jnp.finfo(b.dtype).eps * lam
        rate, first = kernels.peak(side * signs * column / left)
        blocked = ~leaves & (rate > 0) & (rate * gap > value)
        step = side * jnp.where(blocked, 1 / rate, gap / value)
        y -= step * column
        signs = put(signs, slot, jnp.where(blocked, 0, side - move.sign))
        enters, (violation, entering) = ~(leaves | blocked), worst(y, signs)
        # With no such atom and no curvature, the objective has no minimum.
        violation = jnp.where(enters, violation * (value > 0), move.violation)
        entering = jnp.where(enters, entering, move.entering)
        gained = jnp.where(enters, 0, move.gained + step * blocked)
        slot = jnp.where(blocked, first, entering)
        move = _Move(violation, entering, gained, slot, at(y, slot), at(signs, slot))
        return t + ~blocked, move, y, signs, past

    none = jnp.zeros_like(b)
    violation, slot = worst(b, none)
    t, _, y, signs, room = lax.while_loop(
        lambda state: (state[0] < most) & (state[1].violation > aim),
        pivot,
        (jnp.uint32(0), _Move(violation, slot, none[0], slot, at(b, slot), none[0]), b, none, room),
    )
    return room, atoms.place(jnp.where(signs * y > lam, (y - signs * lam) / diagonal, 0)), t


def linear(
    atoms: Atoms, room: Tableau, right: Float[Array, " p"]
) -> tuple[Tableau, Float[Array, " p"], Float[Array, ""]]:
    """Solve ``(G + l2·I)v = right`` on the listed atoms.

    Also returns the trace of the inverse for unit atoms, to within twice the width. Times ``eps``,
    that is about the relative error of ``v``. Dependent atoms take it to about ``1/eps``.
    """
    diagonal, y = map(atoms.pick, (atoms.diagonal, right))

    def pivot(t: Index, state: tuple[Tableau, Vector]) -> tuple[Tableau, Vector]:
        (past, _, value), steps = _eliminate(atoms, state[0], t, t, False, diagonal), state[1]
        own = kernels.combine(at(y, t), t, lambda s: (at(steps, s), at(past.columns, s, t)))
        return past, put(steps, t, own / value)

    def square(t: Index) -> tuple[Array, Vector]:
        """On the atoms so far, a column is about the term of rank one that the inverse gains."""
        return -jnp.abs(at(room.inverses, t)), at(room.columns, t) ** 2

    room, steps = lax.fori_loop(jnp.uint32(0), atoms.length, pivot, (room, jnp.zeros_like(y)))
    v = kernels.combine(y, atoms.length, lambda t: (at(steps, t), at(room.columns, t))) / diagonal
    # Starting from `v` keeps the two passes over the tableau in order, as a kernel needs.
    squares = kernels.combine(0 * v, atoms.length, square)
    return room, atoms.place(v), kernels.dot(squares, 1 / diagonal)

"""Solve with working sets: each row waits in one of two queues, served a block at a time.

A row whose support fits a working set takes its steps there. Any other takes them on the whole
dictionary until it fits. The slowest rows of a block go back to their queue, to join a later block.
Every visit ends with the stopping test, on the whole dictionary.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jsc import rows
from jsc.encoder import stepping, working_set
from jsc.encoder.solvers import Batch, Engine, Iterate, Solver
from jsc.encoder.stepping import Goal, State, Task

_WIDE, _NARROW = 1, 2
# A visit starts the solver afresh, which costs an ill-conditioned row many steps.
_VISIT_STEPS = 2000


class _Row(NamedTuple):
    z: Batch
    c: Batch
    steps: Int[Array, " n"]
    queue: Int[Array, " n"]  # 0 when done


def width(engine: Engine) -> int:
    """The size of the working sets, or 0. After a head start they need fewer spare places."""
    return working_set.width(engine.problem, snug=bool(engine.factors))


def finish(
    solver: Solver, engine: Engine, state: State, goal: Goal, pending: Bool[Array, " n"]
) -> State:
    """Take the ``pending`` rows to their goal. Their correlations may be mere estimates."""
    size = width(engine)
    block = min(working_set.block_rows(size), len(pending))

    def noise(z: Batch) -> Float[Array, " n"]:
        """The violation below which a working set and the whole dictionary can disagree."""
        return 30 * stepping.rounding(engine, z)

    def suits(state: State, floor: Array) -> Bool[Array, " n"]:
        """Whether there is a place for each atom in use, and two for each that wants one."""
        z, (descent, violation) = state.now.z, state.slope
        places = jnp.where(z != 0, 1, jnp.where(descent != 0, 2, 0).astype(z.dtype)).sum(-1)
        return (places <= size) & (violation > floor)

    def enqueue(state: State, pending: Array, narrow: Array) -> _Row:
        queue = jnp.where(pending, jnp.where(narrow, _NARROW, _WIDE), 0).astype(jnp.int32)
        return _Row(state.now.z, state.now.c, state.steps, queue)

    def descend(engine: Engine, state: State, task: Task, enough: Callable) -> State:
        return lax.while_loop(
            lambda state: ~enough(state, stepping.live(state, task)),
            lambda state: stepping.step(solver, engine, state, task),
            stepping.started(solver, state),
        )

    def narrowly(row: _Row, task: Task, floor: Array, spare: Array) -> tuple[Batch, Array]:
        chosen = working_set.choose(engine, row.z, row.c, size)
        small = chosen.narrow(engine)
        task = Task(chosen.pick(task.b), jnp.maximum(task.aim, floor / 3), task.last_step)
        start = stepping.exact(small, task.b, chosen.pick(row.z), (), row.steps)
        end = descend(small, start, task, lambda _, live: live.sum() <= spare)
        return chosen.place(row.z, end.now.z), end.steps

    def widely(row: _Row, task: Task, floor: Array, spare: Array) -> tuple[Batch, Array]:
        def enough(state: State, live: Array) -> Array:
            return (live & ~(suits(state, floor) & (state.steps > row.steps))).sum() <= spare

        end = descend(engine, stepping.exact(engine, task.b, row.z, (), row.steps), task, enough)
        return end.now.z, end.steps

    def serve(everyone: _Row) -> _Row:
        wide, narrow = (everyone.queue == jnp.array([[_WIDE], [_NARROW]])).sum(-1)
        narrows = (wide == 0) | (narrow >= block)
        spare = jnp.where(jnp.where(narrows, narrow, wide) > block, block // 8, 0)

        def visit(row: _Row, goal: Goal, real: Array) -> _Row:
            task = stepping.plan(solver, engine, row.z, row.steps, goal, real * _VISIT_STEPS)
            floor = noise(row.z)
            z, steps = lax.cond(narrows, narrowly, widely, row, task, floor, spare)
            # A row that did not move still pays a step, so that the loop must end.
            state = stepping.exact(engine, goal.b, z, (), jnp.maximum(steps, row.steps + 1))
            pending = stepping.unfinished(solver, engine, state, goal)
            return enqueue(state, pending, suits(state, floor) & (steps > row.steps))

        waiting = everyone.queue == jnp.where(narrows, _NARROW, _WIDE)
        return rows.update_block(visit, waiting, everyone, goal, block)

    start = enqueue(state, pending, suits(state, jnp.zeros_like(goal.tol)))
    end = lax.while_loop(lambda everyone: everyone.queue.any(), serve, start)
    return stepping.measure(engine, Iterate(end.z, end.c, ()), end.steps)

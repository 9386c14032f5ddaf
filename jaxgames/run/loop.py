"""The loop over steps, for one run (no lanes) and for a tile of runs alike."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgames.run import lanes
from jaxgames.run.draws import Draws, at_step
from jaxgames.run.program import Code
from jaxgames.run.stages import split, varying
from jaxgames.tracing.graph import Graph
from jaxgames.tracing.simplify import simplified


class Loop:
    """The steps of a `Code`, given its fixed inputs (numbers and key words), which end in `rank` lane axes."""

    def __init__(self, code: Code, fixed: Sequence[Any], rank: int) -> None:
        self.code, self.fixed, self.rank = code, list(fixed), rank

    def _evaluate(self, graph: Graph, state: Sequence[Any], step: Any) -> list[Any]:
        return lanes.evaluate(graph, [*self.fixed, *state, lanes.with_lanes(jnp.int32(step), self.rank)], self.rank)

    def start(self) -> list[Any]:
        """The first state, with all the lanes that it will come to vary along."""
        state = self._evaluate(self.code.start, [None] * self.code.state_size, 0)
        for axis in range(-self.rank, 0):
            width = max(value.shape[axis] for value in self.fixed)
            inputs, first = ([value.shape[axis] > 1 for value in values] for values in (self.fixed, state))
            for k, varies in enumerate(varying(self.code.advance, inputs, len(state), first)):
                shape = list(state[k].shape)
                shape[axis] = width if varies else 1
                state[k] = jnp.broadcast_to(state[k], shape)
        return [jnp.asarray(value, value.dtype) for value in map(jnp.asarray, state)]

    def answer(self, state: Sequence[Any]) -> list[Any]:
        return self._evaluate(self.code.answer, state, 0)

    def run(
        self, state: list[Any], first: Any, steps: Any, records: Any, every_step: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """Take `steps` steps from step `first`; a Python int makes the loop differentiable.

        Args:
            records: the numbers of steps, rising and perhaps padded with −1, after which to measure.
            every_step: whether these are known to hold all steps from 1, which spares the loop a branch.

        Returns:
            The state, and for each metric an array with the records on its first axis.
        """
        rank, stages = self.rank, split(simplified(self.code.advance.inlined()), self.fixed, self.rank)
        constants = lanes.evaluate(stages.once, self.fixed, rank)
        records = jnp.append(records, jnp.int32(-1))

        def measure(state: list[Any], taken: Any) -> list[Any]:
            return self._evaluate(self.code.measure, state, first + taken)

        shapes = jax.eval_shape(measure, state, 0)

        def record(state: list[Any], taken: Any, position: Any, trace: list[Any], surely: bool) -> list[Any]:
            if not trace:
                return [state, position, trace]
            if surely:
                state = lax.optimization_barrier(state)
                due, values = jnp.array(True), measure(state, taken)
            else:
                due = lax.dynamic_index_in_dim(records, position, keepdims=False, allow_negative_indices=False) == taken
                values = lax.cond(due, lambda: measure(state, taken), lambda: jax.tree.map(jnp.zeros_like, shapes))
            # Writing every step, to be overwritten until one is due, keeps the buffer out of the branch.
            trace = [
                lax.dynamic_update_index_in_dim(buffer, value, position, 0, allow_negative_indices=False)
                for buffer, value in zip(trace, values, strict=True)
            ]
            return [state, position + due.astype(jnp.int32), trace]

        alone = all(math.prod(value.shape[value.ndim - rank :]) == 1 for value in self.fixed)
        draws = Draws(stages.ahead, constants, self.fixed[-1].shape[1:], alone)
        block = draws.block

        def run_block(number: Any, carry: Any, length: Any) -> Any:
            taken = jnp.int32(number) * block
            drawn = draws.make(first + taken, length if isinstance(length, int) else block)

            def step(j: Any, carry: Any) -> Any:
                state, position, trace = carry
                moved = lanes.evaluate(stages.each, [*constants, *at_step(drawn, j), *state], rank)
                state = [jnp.broadcast_to(new, old.shape) for new, old in zip(moved, state, strict=True)]
                return record(state, taken + jnp.int32(j) + 1, position, trace, every_step)

            return lax.fori_loop(0, length, step, carry)

        trace = [jnp.zeros((len(records), *shape.shape), shape.dtype) for shape in shapes]
        carry = record(state, jnp.int32(0), jnp.int32(0), trace, False)
        if isinstance(steps, int):
            if steps >= block:
                carry = lax.fori_loop(0, steps // block, lambda number, carry: run_block(number, carry, block), carry)
            if steps % block:
                carry = run_block(steps // block, carry, steps % block)
        else:
            carry = lax.fori_loop(
                0,
                -(-steps // block),
                lambda n, carry: run_block(n, carry, jnp.minimum(block, steps - n * block)),
                carry,
            )
        return carry[0], [buffer[:-1] for buffer in carry[2]]

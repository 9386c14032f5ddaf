"""The loop over steps, for one run (no lanes) and for a tile of runs alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.run import lanes
from jaxgames.run.draws import LONGEST_BLOCK, Draws, at_step
from jaxgames.run.program import Code
from jaxgames.run.stages import Stages, split
from jaxgames.tracing.graph import Graph
from jaxgames.tracing.like_terms import with_like_terms_collected
from jaxgames.tracing.simplify import simplified

# Up to this many operations, compiling a step three times costs little.
_SHORT_STEP = 40


class Pace(NamedTuple):
    """What is worth knowing of a run's length and records when its loop is compiled.

    Attributes:
        every_step: whether all steps from 1 are recorded, which spares the loop its branch.
        longest_block: a short run has no use for the draws of many steps.
    """

    every_step: bool = False
    longest_block: int = LONGEST_BLOCK

    @staticmethod
    def of(steps: int, recorded: np.ndarray) -> "Pace":
        block = 16 if steps <= 16 else 64 if steps <= 128 else LONGEST_BLOCK
        return Pace(bool(np.count_nonzero(recorded) == steps), block)


class _Carry(NamedTuple):
    """`position` is that of the next record in `trace`."""

    state: list[Any]
    position: Any
    trace: list[Any]


class _Recorder:
    """Writes `measure(state, steps taken)` into the trace after the numbers of steps in `records`."""

    def __init__(self, measure: Callable[[list[Any], Any], list[Any]], state: list[Any], records: Any) -> None:
        self.measure, self.records = measure, jnp.append(records, jnp.int32(-1))
        self.shapes = jax.eval_shape(measure, state, 0)

    def start(self, state: list[Any]) -> _Carry:
        trace = [jnp.zeros((len(self.records), *shape.shape), shape.dtype) for shape in self.shapes]
        return self.if_due(_Carry(state, jnp.int32(0), trace), jnp.int32(0))

    def next_due(self, carry: _Carry) -> Any:
        return lax.dynamic_index_in_dim(self.records, carry.position, keepdims=False, allow_negative_indices=False)

    def _write(self, carry: _Carry, values: list[Any], moves_on: Any) -> _Carry:
        trace = [
            lax.dynamic_update_index_in_dim(buffer, value, carry.position, 0, allow_negative_indices=False)
            for buffer, value in zip(carry.trace, values, strict=True)
        ]
        return _Carry(carry.state, carry.position + jnp.int32(moves_on), trace)

    def now(self, carry: _Carry, taken: Any) -> _Carry:
        return self._write(carry, self.measure(carry.state, taken), 1)

    def if_due(self, carry: _Carry, taken: Any) -> _Carry:
        due = self.next_due(carry) == taken
        # Writing in any case, to be overwritten until one is due, keeps the buffer out of the branch.
        values = lax.cond(due, self.measure, lambda *_: jax.tree.map(jnp.zeros_like, self.shapes), carry.state, taken)
        return self._write(carry, values, due)


def _in_pairs(start: Any, stop: Any, step: Callable[[Any, Any], Any], carry: Any) -> Any:
    """`fori_loop`, two steps at a time: the state goes to a second buffer and back, where XLA would copy it."""

    def pair(j: Any, carry: Any) -> Any:
        return j + 2, step(j + 1, lax.optimization_barrier(step(j, carry)))

    j, carry = lax.while_loop(lambda at: at[0] + 1 < stop, lambda at: pair(*at), (jnp.int32(start), carry))
    return lax.fori_loop(j, stop, step, carry)


class Loop:
    """The steps of a `Code`, given its fixed inputs (numbers and key words), which end in `rank` lane axes."""

    def __init__(self, code: Code, fixed: Sequence[Any], rank: int) -> None:
        self.code, self.fixed, self.rank = code, list(fixed), rank

    def _evaluate(self, graph: Graph, state: Sequence[Any], step: Any) -> list[Any]:
        return lanes.evaluate(graph, [*self.fixed, *state, lanes.with_lanes(jnp.int32(step), self.rank)], self.rank)

    def start(self) -> list[Any]:
        state = self._evaluate(self.code.start, [None] * self.code.state_size, 0)
        state = lanes.widened(self.code.advance, self.fixed, state, self.rank)
        return [jnp.asarray(value, value.dtype) for value in map(jnp.asarray, state)]

    def answer(self, state: Sequence[Any]) -> list[Any]:
        return self._evaluate(self.code.answer, state, 0)

    def _stages(self) -> Stages:
        advance = simplified(self.code.advance.inlined())
        if self.rank:
            advance = with_like_terms_collected(advance, self.code.state_slots(advance)).inlined()
        return split(advance, self.fixed, self.rank)

    def run(self, state: list[Any], first: Any, steps: Any, records: Any, pace: Pace) -> tuple[list[Any], list[Any]]:
        """Take `steps` steps from step `first`; a Python int makes the loop differentiable.

        Args:
            records: the numbers of steps, rising and perhaps padded with −1, after which to measure.

        Returns:
            The state, and for each metric an array with the records on its first axis.
        """
        rank, stages = self.rank, self._stages()
        constants = lanes.evaluate(stages.once, self.fixed, rank)
        recorder = _Recorder(lambda now, taken: self._evaluate(self.code.measure, now, first + taken), state, records)
        alone = all(math.prod(value.shape[value.ndim - rank :]) == 1 for value in self.fixed)
        draws = Draws(stages.ahead, constants, self.fixed[-1].shape[1:], alone, pace.longest_block)
        block, repeat = draws.block, _in_pairs if rank and len(stages.each.ops) <= _SHORT_STEP else lax.fori_loop

        def run_block(number: Any, carry: _Carry, length: Any) -> _Carry:
            taken = jnp.int32(number) * block
            drawn = draws.make(first + taken, length if isinstance(length, int) else block)

            def step(j: Any, state: list[Any]) -> list[Any]:
                moved = lanes.evaluate(stages.each, [*constants, *at_step(drawn, j), *state], rank)
                return [jnp.broadcast_to(new, old.shape) for new, old in zip(moved, state, strict=True)]

            def step_and_record(j: Any, carry: _Carry) -> _Carry:
                state = step(j, carry.state)
                carry = carry._replace(state=lax.optimization_barrier(state) if rank else state)
                return (recorder.now if pace.every_step else recorder.if_due)(carry, taken + jnp.int32(j) + 1)

            def to_next_record(j: Any, carry: _Carry) -> tuple[Any, _Carry]:
                due = recorder.next_due(carry) - taken
                end = jnp.where(due > j, jnp.minimum(due, length), length)
                carry = carry._replace(state=repeat(j, end, step, carry.state))
                return end, recorder.if_due(carry, taken + end)

            if not carry.trace:
                return carry._replace(state=repeat(0, length, step, carry.state))
            if pace.every_step or isinstance(length, int):
                return repeat(0, length, step_and_record, carry)
            return lax.while_loop(lambda at: at[0] < length, lambda at: to_next_record(*at), (jnp.int32(0), carry))[1]

        carry = recorder.start(state)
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
        return carry.state, [buffer[:-1] for buffer in carry.trace]

"""What the back ends for accelerators share: a run as a series of blocks of steps, of one known length.

A loop of unknown length, or a branch, makes the host wait for the device. So a block has neither: its draws are made
ahead, it measures after every step, and the rows that are due are picked afterwards. A metric that is too costly for
that is computed after the block, from a copy of the state at each step.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgames.compiler.backends.interface import Span, Summarise
from jaxgames.compiler.backends.rewriting import Rewriting, rank_of
from jaxgames.compiler.lanes.evaluation import evaluate, with_lanes
from jaxgames.compiler.lanes.rules import Style
from jaxgames.compiler.passes.stages import Stages
from jaxgames.compiler.program import Program
from jaxgames.tracing.graph import Graph, Op, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import retraced
from jaxgames.tracing.work import work

# What a block's draws and measurements may take: a share of the device, up to a size that gains no more.
_BLOCK_SHARE, _MOST_BLOCK_BYTES, _CPU_BLOCK_BYTES = 16, 2**31, 2**23
# Under the user's own `vmap`, one run stands for an unknown number of them.
_LONGEST_TRACED_BLOCK = 13


class Block(NamedTuple):
    """The inputs of one block.

    Attributes:
        each: (*constants, *draws of one step, *state) -> (*the next state, *the values to watch).
        draws: each with the steps on a first axis.
        real_steps: how many of the steps are real; the others come after the end of the run.
        due: for each step, whether it is recorded.
    """

    each: Graph
    constants: list[Value]
    draws: list[Value]
    real_steps: jax.Array | int
    due: jax.Array
    rank: int


@dataclasses.dataclass(frozen=True)
class InBlocks(Rewriting):
    block_lengths: ClassVar[tuple[int, ...]]

    @abc.abstractmethod
    def run_block(self, block: Block, state: list[Value]) -> tuple[list[Value], list[Value]]:
        """The state after the real steps, and the watched values with the steps first. Only rows that are due count."""

    def can_run(self, op: Op) -> bool:
        """Whether `run_block` can compute this."""
        return True

    @abc.abstractmethod
    def most_steps(self, each: Graph, runs: int) -> int:
        """A limit on the steps of a block, besides that of the memory."""

    @property
    def style(self) -> Style:
        return Style(self.platform == "cpu", False, False, self.passes.lane_rules)

    def _measures_every_step(self, program: Program) -> bool:
        measure = program.measure.inlined()
        stateful = measure.dependents(program.state_slots(measure))
        ops = [op for op in measure.ops if not stateful.isdisjoint(op.outputs)]
        is_simple = not measure.contains(Trait.LOOP | Trait.LAPACK) and not any(op.must_run for op in measure.ops)
        return is_simple and all(map(self.can_run, ops)) and work(measure) <= 2 * work(program.advance)

    def _watching_step(
        self, program: Program, watch: Callable[[list[Value], list[Value], Value], list[Value]]
    ) -> Graph:
        """The step, which also gives `watch(fixed, next state, next step)`."""

        def step(*inputs: Value) -> list[Value]:
            state = program.advance(inputs)
            return [*state, *watch(list(inputs[: -1 - program.state_size]), state, inputs[-1] + 1)]

        return retraced(program.advance.inputs, step)

    def _block_length(self, stages: Stages, shapes: Sequence[Value], fixed: Sequence[Value]) -> int:
        """One of `block_lengths`, given the shapes of what one step draws and watches."""
        rank = rank_of(fixed)
        runs = math.prod(max(value.shape[axis] for value in fixed) for axis in range(-rank, 0))
        widest = max((slot.bytes for op in stages.ahead.ops for slot in op.outputs), default=0) * fixed[-1].size // 2
        per_step = max(1, widest + sum(shape.size * shape.dtype.itemsize for shape in shapes))
        room = _CPU_BLOCK_BYTES if self.memory is None else min(_MOST_BLOCK_BYTES, self.memory // _BLOCK_SHARE)
        most = max(1, min(room // per_step, self.most_steps(stages.each, runs)))
        return max(length for length in self.block_lengths if length <= most)

    def advance(
        self, program: Program, fixed: list[Value], state: list[Value], span: Span, summarise: Summarise
    ) -> tuple[list[Value], list[Value]]:
        (first, steps, records), rank, style = span, rank_of(fixed), self.style
        every_step = self._measures_every_step(program)
        read = [k for k, slot in enumerate(program.state_slots(program.measure)) if slot in program.measure.reads()]

        def watch(own: list[Value], state: list[Value], step: Value) -> list[Value]:
            return program.measure([*own, *state, step]) if every_step else [state[k] for k in read]

        stages = self.stages(self._watching_step(program, watch), fixed, self._goes_ahead)
        constants = evaluate(stages.once, fixed, rank, style)
        # Constants that only the draws need, such as a table of rows, stay out of the block.
        reads, given = stages.each.reads(), stages.each.inputs[: len(constants)]
        used = [value for slot, value in zip(given, constants, strict=True) if slot in reads]
        inputs = *(slot for slot in given if slot in reads), *stages.each.inputs[len(constants) :]
        each = Graph(inputs, stages.each.ops, stages.each.outputs)

        def draw(step: Value) -> list[Value]:
            return evaluate(stages.ahead, [*constants, with_lanes(step, rank)], rank, style)

        def summary(state: Sequence[Value], taken: Value) -> list[Value]:
            return summarise([value[None] for value in self.evaluate(program.measure, fixed, state, first + taken)])

        def summary_if(due: Value, state: Callable[[], Sequence[Value]], taken: Value) -> list[Value]:
            return lax.cond(due, lambda: summary(state(), taken), lambda: jax.tree.map(jnp.zeros_like, shapes))

        def record_later(watched: list[Value], taken: Value, rows: Value, table: list[Value]) -> list[Value]:
            def record(j: Value, table: list[Value]) -> list[Value]:
                def state() -> list[Value]:
                    copies = dict(zip(read, watched, strict=True))
                    return [copies[k][j] if k in copies else None for k in range(program.state_size)]

                return _written(table, rows[j][None], summary_if(rows[j] < len(records), state, taken + j + 1))

            if isinstance(steps, int):
                return lax.fori_loop(0, len(rows), lambda j, table: record(jnp.int32(j), table), table)
            due = jnp.flatnonzero(rows < len(records), size=len(rows)).astype(jnp.int32)
            return lax.fori_loop(0, jnp.sum(rows < len(records)), lambda k, table: record(due[k], table), table)

        def run(
            taken: Value, count: Value, length: int, carry: tuple[list[Value], list[Value]]
        ) -> tuple[list[Value], list[Value]]:
            state, table = carry
            ends = taken + jnp.arange(1, length + 1, dtype=jnp.int32)
            # For each step, its row in the table, or one past the end.
            is_row = ends[:, None] == records[None]
            rows = jnp.where(is_row, jnp.arange(len(records), dtype=jnp.int32)[None], len(records)).min(1)
            block = Block(each, used, jax.vmap(draw)(first + ends - 1), count, rows < len(records), rank)
            # The name shows in profiles, and tells the benchmark how long a block is.
            with jax.named_scope(f"block_of_{length}_steps"):
                state, watched = self.run_block(block, state)
            if not table:
                return state, table
            return state, _written(table, rows, summarise(watched)) if every_step else record_later(
                watched, taken, rows, table
            )

        shapes = jax.eval_shape(summary, state, jnp.int32(0))
        at_start = summary(state, 0) if every_step else summary_if(records[0] == 0, lambda: state, 0)
        carry = state, [jnp.broadcast_to(row, (len(records), *row.shape[1:])) for row in at_start]
        drawn = jax.eval_shape(draw, jnp.int32(0))
        watched = jax.eval_shape(lambda *inputs: evaluate(each, inputs, rank, style), *used, *drawn, *state)
        length = self._block_length(stages, [*drawn, *watched[len(state) :]], fixed)
        if not isinstance(steps, int):

            def run_next(number: Value, carry: tuple[list[Value], list[Value]]) -> tuple[list[Value], list[Value]]:
                return run(number * length, jnp.minimum(length, steps - number * length), length, carry)

            return lax.fori_loop(jnp.int32(0), -(-steps // length), run_next, carry)
        length = min(length, _LONGEST_TRACED_BLOCK)
        whole, rest = divmod(steps, length)
        carry = lax.fori_loop(
            0, whole, lambda number, carry: run(jnp.int32(number) * length, length, length, carry), carry
        )
        return run(jnp.int32(whole * length), rest, rest, carry) if rest else carry

    def _goes_ahead(self, op: Op) -> bool:
        """A loop would make the host wait, and in code on single numbers a look-up is a chain of choices."""
        return op.contains(Trait.LOOP) or op.has(Trait.READS) or not self.can_run(op)


def _written(table: list[Value], rows: jax.Array, values: list[Value]) -> list[Value]:
    return [column.at[rows].set(new, mode="drop") for column, new in zip(table, values, strict=True)]

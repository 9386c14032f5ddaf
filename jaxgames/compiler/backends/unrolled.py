"""The general back end for accelerators: a block is a loop of known length, with several steps in each turn.

XLA then fuses neighbouring steps, so that a step costs a fraction of the launches and of the passes over memory.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxgames.compiler.backends.blocks import Block, InBlocks
from jaxgames.compiler.lanes.evaluation import evaluate
from jaxgames.tracing.graph import Graph, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.work import work
from jaxgames.types import PyTree

# With more than the first, XLA splits the kernel that measures them.
STEPS_PER_TURN = (13, 3, 1)
# The operations in one turn, beyond which compiling takes too long for what it gains. A CPU gains nothing.
_MOST_OPERATIONS, _MOST_CPU_OPERATIONS = 2800, 200
# The last block runs to its end even after the run has. This much work takes a few milliseconds.
_MOST_WORK, _MOST_CPU_WORK = 2**35, 2**26
_WARP = 32


@dataclasses.dataclass(frozen=True)
class Unrolled(InBlocks):
    name = "unrolled"
    # Whole turns. The longest wastes little on runs of a round number of steps.
    block_lengths = (1, 3, 39, 78, 117, 273, 507)

    def cells_last(self, cells: int, seeds: int) -> bool:
        return seeds < _WARP and cells > seeds

    def most_steps(self, each: Graph, runs: int) -> int:
        return (_MOST_CPU_WORK if self.platform == "cpu" else _MOST_WORK) // max(1, work(each) * runs)

    def run_block(self, block: Block, state: list[Value]) -> tuple[list[Value], list[Value]]:
        length = len(block.due)
        # Flat rows leave XLA no choice of layout, which it would otherwise change in every turn.
        flat = [rows.reshape(length, -1) for rows in block.draws]

        def step(state: list[Value], draws: list[Value]) -> tuple[list[Value], list[Value]]:
            draws = [row.reshape(rows.shape[1:]) for row, rows in zip(draws, block.draws, strict=True)]
            results = evaluate(block.each, [*block.constants, *draws, *state], block.rank, self.style)
            moved = [jnp.broadcast_to(new, old.shape) for new, old in zip(results, state, strict=False)]
            return moved, results[len(state) :]

        if isinstance(block.real_steps, int):
            return lax.scan(step, state, flat, length, unroll=self._steps_per_turn(block))

        def if_real(state: list[Value], inputs: PyTree) -> tuple[list[Value], list[Value]]:
            is_real, draws = inputs
            if "while" in block.each.primitives or any(op.must_run for op in block.each.ops):
                # The host waits in such a step anyway, and it must not run after the end.
                blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, draws)[1])
                return lax.cond(is_real, lambda: step(state, draws), lambda: (state, blank))
            moved, watched = step(state, draws)
            return [lax.select(is_real, new, old) for new, old in zip(moved, state, strict=True)], watched

        inputs = jnp.arange(length, dtype=jnp.int32) < block.real_steps, flat
        return lax.scan(if_real, state, inputs, length, unroll=self._steps_per_turn(block))

    def _steps_per_turn(self, block: Block) -> int:
        if block.each.contains(Trait.LOOP | Trait.CALLBACK):
            return 1
        most = _MOST_CPU_OPERATIONS if self.platform == "cpu" else _MOST_OPERATIONS
        return next((steps for steps in STEPS_PER_TURN if steps * len(block.each.ops) <= most), 1)

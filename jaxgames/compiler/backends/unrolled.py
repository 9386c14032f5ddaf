"""The general back end for accelerators: a block is a loop of known length, with several steps in each turn.

XLA then fuses neighbouring steps, so that a step costs a fraction of the launches and of the passes over memory.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxgames.compiler.backends.blocks import Block, InBlocks
from jaxgames.compiler.lanes.evaluation import evaluate
from jaxgames.compiler.program import work
from jaxgames.tracing.graph import Graph, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.types import PyTree

STEPS_PER_TURN = 8
# The operations in one turn, beyond which compiling takes too long for what it gains.
_MOST_OPERATIONS = 1600
# The last block runs to its end even after the run has. This much work takes a few milliseconds.
_MOST_WORK = {"cpu": 2**26}
_MOST_ACCELERATOR_WORK = 2**35
_WARP = 32


@dataclasses.dataclass(frozen=True)
class Unrolled(InBlocks):
    name = "unrolled"
    longest_block = 256

    def cells_last(self, cells: int, seeds: int) -> bool:
        return seeds < _WARP and cells > seeds

    def most_steps(self, each: Graph, runs: int) -> int:
        return min(
            self.longest_block, _MOST_WORK.get(self.platform, _MOST_ACCELERATOR_WORK) // max(1, work(each) * runs)
        )

    def run_block(self, block: Block, state: list[Value]) -> tuple[list[Value], list[Value]]:
        length = len(block.due)

        def step(state: list[Value], draws: list[Value]) -> tuple[list[Value], list[Value]]:
            results = evaluate(block.each, [*block.constants, *draws, *state], block.rank, self.style)
            return [jnp.broadcast_to(new, old.shape) for new, old in zip(results, state, strict=False)], results[
                len(state) :
            ]

        if isinstance(block.real_steps, int):
            return lax.scan(step, state, block.draws, length, unroll=self._steps_per_turn(block))

        def if_real(state: list[Value], inputs: PyTree) -> tuple[list[Value], list[Value]]:
            is_real, draws = inputs
            if "while" in block.each.primitives or any(op.must_run for op in block.each.ops):
                # The host waits in such a step anyway, and it must not run after the end.
                blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, draws)[1])
                return lax.cond(is_real, lambda: step(state, draws), lambda: (state, blank))
            moved, watched = step(state, draws)
            return [lax.select(is_real, new, old) for new, old in zip(moved, state, strict=True)], watched

        inputs = jnp.arange(length, dtype=jnp.int32) < block.real_steps, block.draws
        return lax.scan(if_real, state, inputs, length, unroll=self._steps_per_turn(block))

    def _steps_per_turn(self, block: Block) -> int:
        if block.each.contains(Trait.LOOP | Trait.CALLBACK):
            return 1
        steps = STEPS_PER_TURN
        while steps > 1 and steps * len(block.each.ops) > _MOST_OPERATIONS:
            steps //= 2
        return steps

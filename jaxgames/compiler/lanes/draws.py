"""Compute what a step needs that does not depend on its state (mostly random numbers) for a block of steps at once."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.compiler.lanes.evaluation import evaluate
from jaxgames.compiler.lanes.rules import VECTOR, Style
from jaxgames.tracing.graph import Graph, Slot, Value
from jaxgames.tracing.primitives import HASH, HASH_WORDS

# A block's draws should stay in the cache until its steps have used them, and still fill the vector instructions.
BLOCK_BYTES, MOST_BYTES = 2**17, 2**23
SHORTEST_BLOCK, LONGEST_BLOCK = 32, 256


def _first_of_four(ahead: Graph) -> list[Slot]:
    """Where the step is rounded down to the first of those that share a hash; see `tracing/hashes.py`."""
    masks = [op for op in ahead.ops if op.name == "and" and op.inputs[0] is ahead.inputs[-1]]
    return [op.outputs[0] for op in masks if np.array_equal(op.inputs[1].constant, -HASH_WORDS)]


class Draws:
    """The `ahead` stage of a step, with two more lanes: the groups of steps in a block, and the steps of a group.

    Args:
        seed_lanes: the lanes of the run's key.
        alone: whether there is just one run.
        longest: the most steps in a block.

    Attributes:
        group: how many steps share a hash that is computed once. A block starts at a multiple of it.
    """

    def __init__(
        self, ahead: Graph, constants: Sequence[Value], seed_lanes: tuple[int, ...], alone: bool, longest: int
    ) -> None:
        self.constants, self.rank, self.alone, seeds = constants, len(seed_lanes), alone, math.prod(seed_lanes)
        # The innermost axis must be long. That is the seeds if they fill a vector, and else the groups.
        self.steps_last = seeds < VECTOR
        widest = max((slot.bytes for op in ahead.ops for slot in op.outputs), default=1) * seeds or 1
        hashed = sum(op.outputs[0].bytes for op in ahead.ops if op.name == HASH) * seeds
        # A group may leave the cache, if the hashes that it saves are more than a small part of its values.
        least = SHORTEST_BLOCK if self.steps_last else HASH_WORDS if 8 * hashed >= widest else 1
        block = max(BLOCK_BYTES // widest, min(least, MOST_BYTES // widest), 1)
        self.block: int = min(longest, 2 ** int(math.log2(block)))
        is_long = self.block >= HASH_WORDS * (VECTOR if self.steps_last else 1)
        self._firsts = _first_of_four(ahead) if is_long else []
        self.group = HASH_WORDS if self._firsts else 1
        self.ahead = ahead.between([*ahead.inputs, *self._firsts], ahead.outputs, effects=True)

    def make(self, first: Value, length: int, style: Style) -> Callable[[Value], list[Value]]:
        """Compute at least `length` steps from `first`. The result gives the values of the j-th."""
        groups, group, rank = -(-length // self.group), np.int32(self.group), self.rank
        of_group, within = (-1, -2) if self.steps_last else (-2 - rank, -1 - rank)

        def along(axis: int, count: int) -> Value:
            return jnp.expand_dims(jnp.arange(count, dtype=jnp.int32), [k for k in range(-2 - rank, 0) if k != axis])

        # Tied to the step, the keys' part in each round of a hash is not made a kernel of its own before the loop.
        tied = [lax.optimization_barrier((x, first))[0] if x.dtype == "uint32" else x for x in self.constants]
        starts = first + self.group * along(of_group, groups)
        inputs = [*(jnp.expand_dims(x, (of_group, within)) for x in tied), starts + along(within, self.group)]

        def laid_out(value: Value) -> Callable[[Value], Value]:
            shape = list(value.shape)
            shape[of_group], shape[within] = groups, self.group
            # Stored first, or XLA would loop over the merged axis and divide to find its parts.
            value = lax.optimization_barrier(jnp.broadcast_to(value, shape))
            # Within a step, what is read as a vector must be contiguous.
            if self.steps_last and (self.alone or value.shape[-3] > 1):
                return functools.partial(_row, lax.collapse(jnp.moveaxis(value, (-1, -2), (0, 1)), 0, 2), 0)
            axis = value.ndim + min(of_group, within)
            merged = lax.collapse(value, axis, axis + 2)
            if self.steps_last and self.group > 1:
                return lambda j: _row(merged, axis, lax.rem(j, group) * groups + lax.div(j, group))
            return functools.partial(_row, merged, axis)

        readers = list(map(laid_out, evaluate(self.ahead, [*inputs, *[starts] * len(self._firsts)], rank + 2, style)))
        return lambda j: [read(jnp.int32(j)) for read in readers]


def _row(value: Value, axis: int, j: Value) -> Value:
    return lax.dynamic_index_in_dim(value, j, axis, False, allow_negative_indices=False)

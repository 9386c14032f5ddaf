"""Compute once what a function of (x, index) does before it looks at x, such as drawing the noise of a group."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgames.tracing.traced import Traced
from jaxgames.types import PyTree


def tabulated(traced: Traced, count: int, most_numbers: int) -> Callable[..., PyTree]:
    """The same function for indices below `count`. It looks that part up, if the table is not too large."""
    graph = traced.graph.inlined()
    *given, x_slot, index_slot = graph.inputs
    late, indexed = graph.dependents([x_slot]), graph.dependents([index_slot])
    read = [*(slot for op in graph.ops if not late.isdisjoint(op.outputs) for slot in op.inputs), *graph.outputs]
    early = [slot for slot in dict.fromkeys(read) if slot in indexed and slot not in late]
    if count * sum(slot.aval.size for slot in early) > most_numbers:
        return traced
    before, after = graph.between([*given, index_slot], early), graph.between([*given, x_slot, *early], graph.outputs)
    tables = jax.lax.map(lambda index: before([*traced.captured, index]), jnp.arange(count, dtype=jnp.int32))
    return lambda x, index: traced.out_tree.unflatten(after([*traced.captured, x, *(table[index] for table in tables)]))

"""Write out short loops, so that rewrites which look at one operation at a time reach inside them."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jaxgames.tracing.flow import loop_operands
from jaxgames.tracing.graph import Graph, Op, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import retraced

# A loop is written out if that gives at most so many operations.
_MOST_OPERATIONS = 800


def is_short_scan(op: Op) -> bool:
    if op.name != "scan" or op.must_run or op.body.contains(Trait.LOOP):
        return False
    return 0 < op.params["length"] * sum(1 for _ in op.body.walk()) <= _MOST_OPERATIONS


def unrolled(op: Op, operands: Sequence[Value], apply: Callable[..., Sequence[Value]] = Op.bind) -> list[Value]:
    """The results of a scan, with `apply(op, *operands)` for each operation of each turn."""
    (constants, carry, scanned), turns = loop_operands(op, operands), range(op.params["length"])
    outputs = {}
    for turn in reversed(turns) if op.params["reverse"] else turns:
        results = op.body([*constants, *carry, *(rows[turn] for rows in scanned)], apply)
        carry, outputs[turn] = results[: len(carry)], results[len(carry) :]
    return [*carry, *map(jnp.stack, zip(*(outputs[turn] for turn in turns), strict=True))]


def without_short_scans(graph: Graph) -> Graph:
    def apply(op: Op, *operands: Value) -> list[Value]:
        return unrolled(op, operands) if is_short_scan(op) else op.bind(*operands)

    if not any(map(is_short_scan, graph.ops)):
        return graph
    return retraced(graph.inputs, lambda *inputs: graph(inputs, apply)).inlined()

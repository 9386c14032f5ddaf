"""On a CPU, a LAPACK call on a batch of matrices waits for XLA's thread pool from inside it.

Tiles that make such calls side by side fill the pool and deadlock. A call on one matrix does not use the pool.
"""

from collections.abc import Sequence

import jax

from jaxgames.compiler.lanes.rules import Shape, Style, vmapped
from jaxgames.tracing.graph import Graph, Op, Value
from jaxgames.tracing.primitives import Trait


def needs_the_pool(graph: Graph) -> bool:
    """Whether even one run alone makes such a call."""
    return any(op.has(Trait.USES_POOL) or (op.has(Trait.LAPACK) and op.inputs[0].aval.ndim > 2) for op in graph.walk())


def lane_by_lane(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    return vmapped(op, operands, lanes, style, jax.custom_batching.sequential_vmap(op.bind))

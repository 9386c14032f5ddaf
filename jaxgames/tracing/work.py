"""Estimate what a graph costs to run."""

import math

from jaxgames.tracing.graph import Graph, Op
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import Traced

# The turns that a loop of unknown length is taken to make.
_TYPICAL_TURNS = 20
# A gamma draw is one operation that hides a loop.
_GAMMA_WORK = 500


def terms(op: Op) -> int:
    """How many terms a matrix product or a reduction combines into one element."""
    if op.name == "dot_general":
        return math.prod(op.inputs[0].aval.shape[axis] for axis in op.params["dimension_numbers"][0][0])
    return op.inputs[0].aval.size // max(1, op.outputs[0].aval.size) if op.name.startswith("reduce_") else 1


def work(graph: Graph) -> int:
    """Roughly how many operations on single numbers the graph takes."""

    def of_op(op: Op) -> int:
        if op.bodies and not op.has(Trait.WRITES):
            turns = op.params.get("length", _TYPICAL_TURNS) if op.has(Trait.LOOP) else 1
            return turns * sum(work(body) for bodies in op.bodies.values() for body in bodies)
        if op.name == "random_gamma":
            return int(_GAMMA_WORK * op.outputs[0].aval.size)
        return 0 if op.has(Trait.FREE) else sum(getattr(slot.aval, "size", 0) for slot in op.outputs) * terms(op)

    return sum(map(of_op, graph.ops))


def work_on(traced: Traced, variables: slice) -> int:
    """The work that must be done again when only these leaves of the arguments change."""
    graph = traced.graph.inlined()
    reached = graph.dependents(traced.arguments[variables])
    return work(Graph((), tuple(op for op in graph.ops if not reached.isdisjoint(op.inputs)), ()))

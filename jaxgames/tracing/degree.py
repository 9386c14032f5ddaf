"""How high a polynomial a graph is in some of its inputs."""

import math
from collections.abc import Iterable

from jaxgames.tracing.graph import Graph, Op, Slot, is_call
from jaxgames.tracing.traced import is_float

_LINEAR = frozenset(
    [
        "add",
        "add_any",
        "broadcast_in_dim",
        "concatenate",
        "convert_element_type",
        "copy",
        "cumsum",
        "dynamic_slice",
        "dynamic_update_slice",
        "gather",
        "neg",
        "pad",
        "reduce_sum",
        "reshape",
        "rev",
        "scatter",
        "scatter-add",
        "select_n",
        "slice",
        "split",
        "squeeze",
        "stack",
        "sub",
        "tile",
        "transpose",
        "unstack",
    ]
)


def _degree_of(op: Op, degrees: list[float]) -> float:
    if not any(degrees):
        return 0
    if not all(is_float(slot.aval) for slot in op.outputs):
        return math.inf
    if op.name in _LINEAR:
        return max(degrees)
    if op.name in ("mul", "dot_general"):
        return sum(degrees)
    if op.name == "div" and not degrees[1]:
        return degrees[0]
    power = {"square": 2, "integer_pow": op.params.get("y"), "pow": op.inputs[-1].constant}.get(op.name)
    if power is None or power not in (0, 1, 2, 3):
        return math.inf
    return degrees[0] * int(power) if power else 0


def degree(graph: Graph, variables: Iterable[Slot]) -> float:
    """An upper bound on the degree of the outputs in `variables`; infinite unless they are clearly polynomials."""
    graph = graph.inlined(is_call)
    degrees: dict[Slot, float] = dict.fromkeys(variables, 1)
    for op in graph.ops:
        degrees.update(dict.fromkeys(op.outputs, _degree_of(op, [degrees.get(slot, 0) for slot in op.inputs])))
    return max((degrees.get(slot, 0) for slot in graph.outputs), default=0)

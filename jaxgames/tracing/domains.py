"""Whether a function may turn finite numbers into NaN, as a logarithm does. Overflow is left aside."""

import numpy as np

from jaxgames.tracing.arrays import is_float
from jaxgames.tracing.caches import cached
from jaxgames.tracing.graph import Graph, Op, Slot, is_call
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import Traced


def _not_negative(graph: Graph) -> dict[Slot, bool]:
    """The values that are seen never to be negative, each with whether it is positive, as a sum of exponentials is."""
    found = {
        slot: bool(np.all(slot.constant > 0))
        for slot in graph.reads()
        if slot.constant is not None and is_float(slot.aval) and np.all(slot.constant >= 0)
    }
    for op in graph.ops:
        signs = [found.get(slot) for slot in op.inputs]
        if op.name in ("exp", "exp2", "logistic", "cosh"):
            found[op.outputs[0]] = True
        elif op.name in ("abs", "square") or (op.name == "integer_pow" and op.params["y"] % 2 == 0):
            found[op.outputs[0]] = False
        elif op.name in ("add", "broadcast_in_dim", "reduce_sum", "reshape", "squeeze") and None not in signs:
            found[op.outputs[0]] = any(signs)
    return found


def _is_partial(op: Op, varying: set[Slot], signs: dict[Slot, bool]) -> bool:
    if not varying.isdisjoint(op.inputs) and any(
        s.constant is not None and is_float(s.aval) and not np.isfinite(s.constant).all() for s in op.inputs
    ):
        # An infinite bound in a comparison, a maximum or a minimum gives no NaN.
        return not op.has(Trait.SWITCHES | Trait.KINKS) or any(
            np.isnan(s.constant).any() for s in op.inputs if s.constant is not None
        )
    if not any(is_float(slot.aval) for slot in op.outputs) or varying.isdisjoint(op.inputs):
        return False
    if op.bodies and not op.has(Trait.WRITES):
        return any(_may_give_nan(body, range(len(body.inputs))) for bodies in op.bodies.values() for body in bodies)
    if op.name == "div":
        return op.inputs[1] in varying and not signs.get(op.inputs[1])
    if op.name in ("log", "log1p", "rsqrt", "sqrt") and op.inputs[0] in signs:
        return op.name in ("log", "rsqrt") and not signs[op.inputs[0]]
    if op.name == "pow" and op.inputs[1].constant is not None:
        return bool(np.any(op.inputs[1].constant % 1))
    return not op.has(Trait.TOTAL)


@cached
def _may_give_nan(graph: Graph, variables: range) -> bool:
    graph = graph.inlined(is_call)
    varying = graph.dependents(graph.inputs[k] for k in variables)
    signs = _not_negative(graph)
    return any(_is_partial(op, varying, signs) for op in graph.ops)


def may_give_nan(traced: Traced, variables: range) -> bool:
    """For some finite values of these leaves of its arguments."""
    return _may_give_nan(
        traced.graph, range(variables.start + len(traced.captured), variables.stop + len(traced.captured))
    )

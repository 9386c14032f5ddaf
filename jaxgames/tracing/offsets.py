"""Take the additive constants out of a function. Beside a large one, rounding hides how the value changes."""

from typing import NamedTuple

from jaxgames.tracing.arrays import is_float
from jaxgames.tracing.caches import cached
from jaxgames.tracing.graph import Graph, Op, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import Traced, retraced


class _Term(NamedTuple):
    """A value, and the same less a constant. The second is None if the value is a constant itself."""

    whole: Value
    varying: Value = None


def _is_linear(op: Op, varies: list[bool]) -> bool:
    """Whether a constant added to the operands that vary only adds a constant to the result."""
    if not all(is_float(slot.aval) for slot, moves in zip(op.inputs, varies, strict=True) if moves):
        return False
    if op.has(Trait.LINEAR):
        return all(is_float(slot.aval) for slot in op.outputs)
    return varies == [True, False] if op.name == "div" else op.name in ("mul", "dot_general") and sum(varies) == 1


def _apply(op: Op, *terms: _Term) -> list[_Term]:
    whole, varies = op.bind(*(term.whole for term in terms)), [term.varying is not None for term in terms]
    if not any(varies):
        return list(map(_Term, whole))
    if not _is_linear(op, varies):
        return list(map(_Term, whole, whole))
    # Times zero, so that a constant which is not finite still shows.
    adds = op.name in ("add", "sub")
    operands = [t.varying if t.varying is not None else 0 * t.whole if adds else t.whole for t in terms]
    return list(map(_Term, whole, op.bind(*operands)))


@cached
def _without_offset(graph: Graph, variables: int) -> Graph:
    def evaluate(*inputs: Value) -> list[Value]:
        terms = [_Term(x, x if k >= len(inputs) - variables else None) for k, x in enumerate(inputs)]
        results = graph.inlined()(terms, _apply, lambda slot: _Term(slot.constant))
        return [term.whole if term.varying is None else term.varying for term in results]

    return retraced(graph.inputs, evaluate)


def without_offset(traced: Traced, variables: int) -> Traced:
    """The function, less the terms that are seen not to depend on its last `variables` leaves."""
    return traced.unchecked(graph=_without_offset(traced.graph, variables))

"""Find where a step number is used to count, which fails once it is too large for its float to hold exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgames.tracing.arrays import is_float, is_integer, is_key, is_traced
from jaxgames.tracing.flow import Analysis
from jaxgames.tracing.graph import Graph, Op, Slot
from jaxgames.tracing.primitives import Trait
from jaxgames.types import Numbers


class _Number(NamedTuple):
    """Whether a value grows in proportion to the step, or else the value itself if it is one known number."""

    grows: bool = False
    value: float | None = None


def _known(value: Numbers) -> _Number:
    is_number = value is not None and not is_traced(value) and not is_key(value) and np.size(value) == 1
    return _Number(value=float(np.asarray(value).item().real) if is_number else None)


class _Counting(Analysis[_Number]):
    unknown = _Number(grows=True)

    def __init__(self, exact_up_to: int) -> None:
        self.exact_up_to = exact_up_to
        self.found: list[str] = []

    def constant(self, slot: Slot) -> _Number:
        return _known(slot.constant)

    def either(self, a: _Number, b: _Number) -> _Number:
        return a if a == b else _Number(a.grows or b.grows)

    def apply(self, op: Op, facts: Sequence[_Number]) -> _Number:
        keeps_value = op.has(Trait.MOVES) or op.name == "convert_element_type"
        if not any(fact.grows for fact in facts):
            return facts[0] if keeps_value and len(facts) == 1 else _Number()
        if any(fact.grows and is_float(slot.aval) for fact, slot in zip(facts, op.inputs, strict=True)):
            counts = op.has(Trait.COUNTS) or (op.name == "convert_element_type" and is_integer(op.outputs[0].aval))
            if op.name in ("eq", "ne"):
                counts = not any(fact.value is not None and abs(fact.value) < self.exact_up_to for fact in facts)
            elif op.name == "pow":
                counts = facts[1].grows and (facts[0].value or 0) < 0
            if counts:
                self.found.append(op.name)
        if op.name == "div":
            return _Number(facts[0].grows and not facts[1].grows)
        # Keys are derived from the step in unsigned integers, which are exact.
        is_unsigned = is_integer(op.outputs[0].aval) and op.outputs[0].aval.dtype.kind == "u" if op.outputs else False
        return _Number(not is_unsigned and (op.has(Trait.LINEAR) or op.name in ("abs", "max", "min", "mul")))


def counting_operation(graph: Graph, values: Sequence[Numbers], exact_up_to: int) -> str | None:
    """An operation that needs the exact step, which is the last input. `values` are those of the first inputs."""
    facts = [*map(_known, values), *[_Number()] * (len(graph.inputs) - len(values) - 1), _Number(grows=True)]
    analysis = _Counting(exact_up_to)
    analysis.follow(graph, facts)
    return analysis.found[0] if analysis.found else None

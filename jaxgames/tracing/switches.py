"""Find where a function switches from one formula to another, which autodiff does not see."""

from collections.abc import Sequence

import numpy as np

from jaxgames.tracing.arrays import is_float
from jaxgames.tracing.flow import Analysis
from jaxgames.tracing.graph import Op, Slot
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import Traced

# A fact is a set of bits: the groups of arguments that a value depends on, and whether a switch came before it.
_SWITCHED = 1
_KINDS = {
    "a sorting": "argmax argmin sort top_k",
    "a rounding": "ceil convert_element_type floor rem round",
    "a sign": "sign",
    "a loop's test": "while",
}


def _is_switch(op: Op) -> bool:
    if op.name == "convert_element_type":
        return is_float(op.inputs[0].aval) and not is_float(op.outputs[0].aval)
    if op.name == "sort" and len(op.inputs) == 1:
        # The sorted values move smoothly; only what is carried along with them jumps.
        return False
    if op.has(Trait.ELEMENTWISE) and not any(is_float(slot.aval) for slot in op.inputs):
        # Integers have switched already if they come from floats, and the pivots of a solve do not matter.
        return False
    # A comparison with infinity is a guard, not a case of the model.
    return op.has(Trait.SWITCHES) and not any(
        slot.constant is not None and np.isinf(slot.constant).all() for slot in op.inputs
    )


class _Switches(Analysis[int]):
    def __init__(self, groups: int) -> None:
        self.groups, self.unknown = groups, groups | _SWITCHED

    def constant(self, slot: Slot) -> int:
        return 0

    def either(self, a: int, b: int) -> int:
        return a | b

    def chosen(self, op: Op, deciding: int, fact: int) -> int:
        return fact | deciding

    def enters(self, op: Op) -> bool:
        # A custom rule is the author's word that the derivative is right, as for softplus.
        return not op.has(Trait.CUSTOM_RULE) and op.name != "custom_linear_solve"

    def apply(self, op: Op, facts: Sequence[int]) -> int:
        found = 0
        for fact in facts:
            found |= fact
        switches = self.enters(op) and found & self.groups == self.groups and any(map(_is_switch, op.walk()))
        return found | _SWITCHED if switches else found


def switched_results(traced: Traced, *groups: slice) -> list[bool]:
    """For each result, whether it depends on a case that these groups of leaves of the arguments all help to decide."""
    bits = {slot: 2 << number for number, group in enumerate(groups) for slot in traced.arguments[group]}
    analysis = _Switches(sum(2 << number for number in range(len(groups))))
    facts = analysis.follow(traced.graph, [bits.get(slot, 0) for slot in traced.graph.inputs])
    return [bool(fact & _SWITCHED) for fact in facts]


def has_switch(traced: Traced, *groups: slice) -> bool:
    return any(switched_results(traced, *groups))


def switch_names(traced: Traced) -> str:
    """The kinds of operation on floats that choose between cases in this function, in words."""
    ops = (op for op in traced.graph.walk() if _is_switch(op) and any(is_float(slot.aval) for slot in op.inputs))
    words = (next((word for word, names in _KINDS.items() if op.name in names.split()), "a comparison") for op in ops)
    return " or ".join(dict.fromkeys(words))


def has_open_loop(traced: Traced, variables: slice) -> bool:
    """Whether these leaves of the arguments may decide how long a loop runs."""
    graph = traced.graph.inlined()
    reached = graph.dependents(traced.arguments[variables])
    return any(inner.name == "while" for op in graph.ops if not reached.isdisjoint(op.inputs) for inner in op.walk())

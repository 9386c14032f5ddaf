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


def _is_switch(op: Op) -> bool:
    if op.name == "convert_element_type":
        return is_float(op.inputs[0].aval) and not is_float(op.outputs[0].aval)
    if op.name == "sort" and len(op.inputs) == 1:
        # The sorted values move smoothly; only what is carried along with them jumps.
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
        return not op.has(Trait.CUSTOM_RULE)

    def apply(self, op: Op, facts: Sequence[int]) -> int:
        found = 0
        for fact in facts:
            found |= fact
        switches = self.enters(op) and found & self.groups == self.groups and any(map(_is_switch, op.walk()))
        return found | _SWITCHED if switches else found


def has_switch(traced: Traced, *groups: slice) -> bool:
    """Whether a result depends on a case that these groups of leaves of the arguments all help to decide."""
    bits = {slot: 2 << number for number, group in enumerate(groups) for slot in traced.arguments[group]}
    analysis = _Switches(sum(2 << number for number in range(len(groups))))
    return any(
        fact & _SWITCHED for fact in analysis.follow(traced.graph, [bits.get(s, 0) for s in traced.graph.inputs])
    )

"""Sort the operations of a step by how often they must run: once, a block of steps ahead, or in every step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgames.tracing.graph import Graph, Slot


class Stages(NamedTuple):
    """Three graphs that together are one step.

    Attributes:
        once: (*fixed) -> constants.
        ahead: (*constants, step) -> draws. It reads no state, so a whole block of steps is computed at once.
        each: (*constants, *draws, *state) -> the next state.
    """

    once: Graph
    ahead: Graph
    each: Graph


def varying(graph: Graph, inputs: Sequence[bool], state_size: int, initially: Sequence[bool]) -> list[bool]:
    """Which parts of the state come to vary along a lane, if these fixed inputs and these first states do."""
    state, found = graph.inputs[len(inputs) : len(inputs) + state_size], list(initially)
    while True:
        sources = zip([*graph.inputs[: len(inputs)], *state], [*inputs, *found], strict=True)
        reached = graph.dependents(slot for slot, varies in sources if varies)
        now = [before or slot in reached for before, slot in zip(found, graph.outputs, strict=True)]
        if now == found:
            return found
        found = now


def split(step: Graph, fixed: Sequence[Any], rank: int) -> Stages:
    """Split a graph of (*fixed, *state, step). The fixed values end in `rank` lane axes."""
    fixed_slots, state, counter = step.inputs[: len(fixed)], step.inputs[len(fixed) : -1], step.inputs[-1]
    timed = step.dependents([counter])
    late = {*state, *(slot for op in step.ops if op.has_effects for slot in op.outputs)}
    if rank > 1:
        # What differs in every lane is as large as the state: cheaper to compute in place than to store.
        along = [
            step.dependents(slot for slot, value in zip(fixed_slots, fixed, strict=True) if value.shape[axis] > 1)
            for axis in range(-rank, 0)
        ]
        late |= timed.intersection(*along)
    late = step.dependents(late)
    # Pure constants stay where they are used, so that XLA can fold them.
    early = step.dependents(fixed_slots) - timed - late
    drawn = timed - late

    # Storing a broadcast, or the rows that drawn indices pick from a table, would only make them larger.
    spread = {op.outputs[0] for op in step.ops if op.name == "broadcast_in_dim"}
    rows = set[Slot]()
    for op in step.ops:
        picks_rows = op.name in ("gather", "dynamic_slice") and op.inputs[0] not in timed and op.outputs[0] in drawn
        if picks_rows or (op.name in ("reshape", "squeeze") and op.inputs[0] in rows):
            rows.add(op.outputs[0])

    def handed_over(stored: set[Slot], outputs: Sequence[Slot], effects: bool) -> list[Slot]:
        stored = stored - spread - rows
        return [slot for slot in step.between(stored, outputs, effects=effects).reads() if slot in stored]

    crossing = handed_over(early | drawn, step.outputs, True)
    draws = [slot for slot in crossing if slot in drawn]
    constants = list(dict.fromkeys([slot for slot in crossing if slot in early] + handed_over(early, draws, False)))
    return Stages(
        step.between(fixed_slots, constants),
        step.between([*constants, counter], draws),
        step.between([*constants, *draws, *state], step.outputs, effects=True),
    )

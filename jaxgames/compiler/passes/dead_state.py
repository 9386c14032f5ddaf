"""Drop the parts of the state that no result depends on, such as the last deployed actions."""

from collections.abc import Sequence

from jaxgames.compiler.program import Program
from jaxgames.tracing.caches import cached
from jaxgames.tracing.graph import Graph, Slot, is_call


@cached
def without_dead_state(program: Program) -> Program:
    """Calls are inlined too, which drops custom derivatives: the result is for running, not for differentiating."""
    start, advance, measure, answer = (graph.inlined(is_call) for graph in program.graphs)

    def state_read(graph: Graph, outputs: Sequence[Slot]) -> set[int]:
        read = graph.between(graph.inputs, outputs, effects=True).reads()
        return {k for k, slot in enumerate(program.state_slots(graph)) if slot in read}

    kept = state_read(measure, measure.outputs) | state_read(answer, answer.outputs)
    while more := state_read(advance, [advance.outputs[k] for k in kept]) - kept:
        kept |= more

    def narrowed(graph: Graph, gives_state: bool) -> Graph:
        fixed, state = graph.inputs[: -1 - program.state_size], [program.state_slots(graph)[k] for k in sorted(kept)]
        outputs = [graph.outputs[k] for k in sorted(kept)] if gives_state else graph.outputs
        return graph.between([*fixed, *state, graph.inputs[-1]], outputs, effects=True)

    graphs = narrowed(start, True), narrowed(advance, True), narrowed(measure, False), narrowed(answer, False)
    return Program((*program.identity, "without dead state"), *graphs)

"""What the compiler takes: one run, as four graphs over flat lists of arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from jaxgames.tracing.caches import cached
from jaxgames.tracing.graph import Graph, Slot
from jaxgames.tracing.primitives import HASH, Trait
from jaxgames.tracing.traced import Traced
from jaxgames.tracing.work import terms, work
from jaxgames.types import Array

# In multiplications. From here on, a matrix product fills the vector instructions by itself.
_LARGE_PRODUCT = 2**14


class Footprint(NamedTuple):
    """The bytes of one run: its state, its draws in a step, what it works on in every step, and the most at once."""

    state: int
    drawn: int
    working: int
    peak: int


@dataclasses.dataclass(frozen=True)
class Program:
    """Every graph takes (*fixed, *state, step). The fixed values hold for the whole run; the last is its key's data.

    Attributes:
        identity: equal for programs that compute the same thing.
        start: gives the first state, and does not read the state that it takes.
        advance: gives the next state.
        measure: gives the values to record.
        answer: gives the values to keep from the end of the run.
    """

    identity: tuple[object, ...]
    start: Graph = dataclasses.field(compare=False, repr=False)
    advance: Graph = dataclasses.field(compare=False, repr=False)
    measure: Graph = dataclasses.field(compare=False, repr=False)
    answer: Graph = dataclasses.field(compare=False, repr=False)

    @staticmethod
    def of(start: Traced, advance: Traced, measure: Traced, answer: Traced) -> tuple["Program", list[Array]]:
        """From traces of (*fixed, *state, step), where `start` takes no state. What they captured comes first."""
        parts = start, advance, measure, answer
        program = _joined(tuple(part.graph for part in parts), tuple(len(part.captured) for part in parts))
        return program, [value for part in parts for value in part.captured]

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.start, self.advance, self.measure, self.answer

    @property
    def _captured_counts(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.identity[len(self.graphs)])

    def describe_measure(self) -> str:
        """A text for `measure` that leaves out the inputs which only the other graphs read."""
        graph, read = self.measure, self.measure.reads()
        places = [k - len(graph.inputs) for k, slot in enumerate(graph.inputs) if slot in read]
        first_fixed = sum(self._captured_counts) - len(graph.inputs)
        narrowed = graph.between([graph.inputs[k] for k in places], graph.outputs, effects=True)
        return f"{narrowed!r} of {[k for k in places if k >= first_fixed]}"

    def captured_by_graph[Item](self, captured: Sequence[Item]) -> list[Sequence[Item]]:
        """Split a list with an item for each number that `of` gave beside this program."""
        ends = list(itertools.accumulate(self._captured_counts, initial=0))
        return [captured[start:end] for start, end in itertools.pairwise(ends)]

    @property
    def state_size(self) -> int:
        return len(self.advance.outputs)

    @property
    def state_inputs(self) -> slice:
        """Where the state is among the inputs of each graph."""
        return slice(-1 - self.state_size, -1)

    def state_slots(self, graph: Graph) -> tuple[Slot, ...]:
        return graph.inputs[self.state_inputs]

    @functools.cached_property
    def calls_python(self) -> bool:
        return any(op.must_run for graph in self.graphs for op in graph.ops)

    @functools.cached_property
    def has_loop(self) -> bool:
        """Whether a step may cost any amount, whatever the size of its arrays."""
        return self.calls_python or self.advance.contains(Trait.LOOP) or self.measure.contains(Trait.LOOP)

    @functools.cached_property
    def costs(self) -> tuple[int, int]:
        """The `work` of one step and of one record, each at least 1."""
        return max(1, work(self.advance)), max(1, work(self.measure))

    @functools.cached_property
    def multiplies_own_matrices(self) -> bool:
        """Whether much of a step is large products of matrices that differ from run to run, as in a neural network."""
        step = self.advance
        own = step.dependents(step.inputs[-2 - self.state_size :])
        products = [
            op for op in step.ops if op.name in ("dot_general", "conv_general_dilated") and own.issuperset(op.inputs)
        ]
        sizes = [op.outputs[0].aval.size * terms(op) for op in products]
        # Beside a factorisation, products are those of a small regression, whose other operations need the lanes.
        least = 8 * _LARGE_PRODUCT if step.contains(Trait.LAPACK) else _LARGE_PRODUCT
        return 3 * sum(size for size in sizes if size >= least) > work(step)

    @functools.cached_property
    def adds_to_matrices(self) -> bool:
        """Whether each step adds to the whole of a part of the state that dwarfs its draws, such as an estimate."""
        large = {slot.bytes for slot in self.advance.outputs if slot.bytes > 8 * self.footprint.drawn > 0}
        return any(op.name in ("add", "sub") and op.outputs[0].bytes in large for op in self.advance.inlined().ops)

    @functools.cached_property
    def footprint(self) -> Footprint:
        state = sum(slot.bytes for slot in self.advance.outputs)
        drawn = sum(op.outputs[0].bytes for op in self.advance.walk() if op.name in ("random_bits", HASH))
        step, measure = (_largest_value(g, g.inputs[-2 - self.state_size :]) for g in (self.advance, self.measure))
        return Footprint(state, drawn, state + step, 2 * state + 4 * max(step, measure))


@cached
def _joined(graphs: tuple[Graph, ...], captured: tuple[int, ...]) -> Program:
    def with_common_inputs(own: int) -> Graph:
        graph = graphs[own]
        numbers = [
            slot if other == own else Slot(slot.aval)
            for other, count in enumerate(captured)
            for slot in graphs[other].inputs[:count]
        ]
        *arguments, step = graph.inputs[captured[own] :]
        unused = [Slot(slot.aval) for slot in graph.outputs] if own == 0 else []
        return graph.between([*numbers, *arguments, *unused, step], graph.outputs, effects=True)

    return Program((*graphs, captured), *map(with_common_inputs, range(len(graphs))))


def _largest_value(graph: Graph, varying: Iterable[Slot]) -> int:
    reached = graph.dependents(varying)
    ops = (inner for op in graph.ops if not reached.isdisjoint(op.inputs) for inner in op.walk())
    return max([0, *(slot.bytes for op in ops for slot in op.outputs if hasattr(slot.aval, "dtype"))])

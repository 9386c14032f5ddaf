"""A run as four traced graphs over flat lists of arrays, which is what gets compiled and cached."""

import functools
from typing import Any

import jax
import numpy as np

from jaxgames.algorithms.protocol import Algorithm
from jaxgames.problem.game import Game
from jaxgames.problem.inspection import check_constant_indices
from jaxgames.run import stepping
from jaxgames.run.metrics import Metrics, measure
from jaxgames.tracing.graph import Graph, Slot, is_call
from jaxgames.tracing.node import Node
from jaxgames.tracing.traced import CACHE_SIZE, Traced, shape_of, trace, trace_uncached

KEY_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)
STEP = jax.ShapeDtypeStruct((), np.int32)
_PLAIN = (jax.Array, np.ndarray, np.generic, int, float, str, Graph, jax.tree_util.PyTreeDef)
# Fields of a game that a step reads only as data, or through functions that are already traced.
_DATA = ("x0", "params", "observation_shapes")


class Code(Node):
    """Every graph takes (*numbers, key words, *state, step), where the numbers are the same for all four.

    Attributes:
        start: gives the first state.
        advance: gives the next state.
        measure: gives the `metrics`.
        answer: gives the leaves of x, then whether it is sound.
    """

    start: Graph
    advance: Graph
    measure: Graph
    answer: Graph
    state_tree: Any
    metrics: tuple[str, ...]
    observations_per_step: int

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.start, self.advance, self.measure, self.answer

    @property
    def state_size(self) -> int:
        return len(self.advance.outputs)

    def state_slots(self, graph: Graph) -> tuple[Slot, ...]:
        return graph.inputs[-1 - self.state_size : -1]

    def essential(self) -> "Code":
        """Without the state that no result depends on, and without custom derivatives."""
        start, advance, measure, answer = (graph.inlined(is_call) for graph in self.graphs)

        def state_read(graph: Graph, outputs: Any) -> set[int]:
            read = graph.between(graph.inputs, outputs, effects=True).reads()
            return {k for k, slot in enumerate(self.state_slots(graph)) if slot in read}

        kept = state_read(measure, measure.outputs) | state_read(answer, answer.outputs)
        while more := state_read(advance, [advance.outputs[k] for k in kept]) - kept:
            kept |= more

        def narrowed(graph: Graph, gives_state: bool) -> Graph:
            state = [self.state_slots(graph)[k] for k in sorted(kept)]
            outputs = [graph.outputs[k] for k in sorted(kept)] if gives_state else graph.outputs
            return graph.between(
                [*graph.inputs[: -1 - self.state_size], *state, graph.inputs[-1]], outputs, effects=True
            )

        graphs = narrowed(start, True), narrowed(advance, True), narrowed(measure, False), narrowed(answer, False)
        return Code(*graphs, None, self.metrics, self.observations_per_step)


def is_self_contained(value: Any) -> bool:
    """Whether tracing this runs library code alone, so that its structure says all that it computes."""
    if isinstance(value, Node):
        return type(value).__module__.startswith("jaxgames.") and all(
            is_self_contained(part) for name, part in vars(value).items() if name in value._names and name not in _DATA
        )
    if type(value) in (tuple, list, dict):
        return all(map(is_self_contained, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, _PLAIN)


def _trace_code(structure: Any, shapes: tuple[Any, ...], metrics: Metrics, capture: bool) -> tuple[Code, list[Any]]:
    def traced(function: Any, state: Any) -> Traced:
        def call(numbers: Any, words: jax.Array, state: Any, step: jax.Array) -> Any:
            return function(*structure.unflatten(numbers), words, state, step)

        arguments = call, shapes, KEY_WORDS, state, STEP
        return trace_uncached(*arguments) if capture else trace(*arguments, capture_floats=False)

    start = traced(lambda game, algorithm, _, words, state, step: stepping.start(game, algorithm, words), None)
    state = start.out_shapes
    parts = [
        start,
        traced(lambda game, algorithm, _, *rest: stepping.advance(game, algorithm, *rest), state),
        traced(
            lambda game, algorithm, reference, *rest: measure(game, algorithm, reference, metrics, *rest),
            state,
        ),
        traced(lambda game, algorithm, _, words, state, step: stepping.answer(game, algorithm, state), state),
    ]

    if metrics:
        check_constant_indices(parts[2], "a metric")

    def with_common_inputs(part: Traced) -> Graph:
        captured = [
            slot if other is part else Slot(slot.aval)
            for other in parts
            for slot in other.graph.inputs[: len(other.captured)]
        ]
        *arguments, step = part.arguments
        unused = [Slot(slot.aval) for slot in start.graph.outputs] if part is start else []
        return part.graph.between([*captured, *arguments, *unused, step], part.graph.outputs, effects=True)

    batch_size = structure.unflatten(shapes)[1].batch_size
    per_step = jax.tree.leaves(state.deployed)[0].shape[0] * batch_size
    first, advance, measured, answer = map(with_common_inputs, parts)
    code = Code(first, advance, measured, answer, start.out_tree, tuple(sorted(parts[2].out_shapes)), per_step)
    return code, [value for part in parts for value in part.captured]


@functools.lru_cache(CACHE_SIZE)
def _known_code(structure: Any, shapes: tuple[Any, ...], x64: bool) -> tuple[Code, list[Any]]:
    return _trace_code(structure, shapes, {}, capture=False)


def program_of(game: Game, algorithm: Algorithm, reference: Any, metrics: Metrics) -> tuple[Code, list[Any]]:
    """The code of a run, and the numbers that it captured. These come before the leaves of the three arguments.

    The game is prepared, so its functions have just been traced. If other functions of the user's take part (a
    schedule, a metric, an optimiser, an algorithm), the whole step is traced again, and compared by what it computes.
    """
    leaves, structure = jax.tree.flatten((game, algorithm, reference))
    shapes = tuple(map(shape_of, leaves))
    if not metrics and is_self_contained((game, algorithm)):
        return _known_code(structure, shapes, jax.enable_x64.value)
    return _trace_code(structure, shapes, metrics, capture=True)

"""The step as it was traced, in a loop, under `vmap`.

It shares no rewrite and no option with the other back ends. That makes it the oracle of the tests, and the fallback.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgames.compiler.backends.interface import Backend, Passes, Span, Summarise
from jaxgames.compiler.program import Program
from jaxgames.tracing.graph import Graph, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.types import PyTree


def _for_every_run(function: Callable[..., PyTree], fixed: list[Value], state: list[Value]) -> PyTree:
    """`function(*fixed, *state)` under one `vmap` for each lane axis."""
    rank, arguments = fixed[-1].ndim - 1, [*fixed, *state]
    for axis in range(-rank, 0):
        width = max(value.shape[axis] for value in arguments)
        function = jax.vmap(function, [-1 if x.shape[axis] > 1 else None for x in arguments], -1, axis_size=width)
    return function(*(jnp.squeeze(x, [axis for axis in range(-rank, 0) if x.shape[axis] == 1]) for x in arguments))


def _call(graph: Graph, *inputs: Value) -> list[jax.Array]:
    return [jnp.asarray(value, slot.aval.dtype) for value, slot in zip(graph(inputs), graph.outputs, strict=True)]


@dataclasses.dataclass(frozen=True)
class Plain(Backend):
    name = "plain"
    passes: Passes = Passes(*[False] * len(Passes._fields))  # noqa: RUF009

    def start(self, program: Program, fixed: list[Value]) -> list[Value]:
        no_state = [None] * program.state_size
        return _for_every_run(lambda *own: _call(program.start, *own, *no_state, jnp.int32(0)), fixed, [])

    def advance(
        self, program: Program, fixed: list[Value], state: list[Value], span: Span, summarise: Summarise
    ) -> tuple[list[Value], list[Value]]:
        records = jnp.append(span.records, jnp.int32(-1))
        blank = [jnp.zeros(slot.aval.shape, slot.aval.dtype) for slot in program.measure.outputs]

        def run(*arguments: Value) -> tuple[list[Value], list[Value]]:
            own, first_state = arguments[: len(fixed)], list(arguments[len(fixed) :])

            def record(state: list[Value], taken: Value, row: Value, trace: list[Value]) -> PyTree:
                due = records[row] == taken
                values = lax.cond(due, lambda: _call(program.measure, *own, *state, span.first + taken), lambda: blank)
                trace = [rows.at[row].set(value) for rows, value in zip(trace, values, strict=True)]
                return state, row + due.astype(row.dtype), trace

            def step(taken: Value, carry: PyTree) -> PyTree:
                taken, (state, row, trace) = jnp.int32(taken), carry
                return record(_call(program.advance, *own, *state, span.first + taken), taken + 1, row, trace)

            empty = [jnp.zeros((len(records), *value.shape), value.dtype) for value in blank]
            # With a Python int for the steps this is a `lax.scan`; otherwise it is the same loop with a traced bound.
            last, _, trace = lax.fori_loop(0, span.steps, step, record(first_state, jnp.int32(0), jnp.int32(0), empty))
            return last, [rows[:-1] for rows in trace]

        state, trace = _for_every_run(run, fixed, state)
        return state, summarise(trace)

    def answer(self, program: Program, fixed: list[Value], state: list[Value]) -> list[Value]:
        return _for_every_run(lambda *own: _call(program.answer, *own, jnp.int32(0)), fixed, state)

    def can_share_cores(self, program: Program) -> bool:
        return not program.calls_python and not any(graph.contains(Trait.LAPACK) for graph in program.graphs)

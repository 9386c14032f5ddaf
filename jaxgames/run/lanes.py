"""Evaluate a graph for many runs at once, with the runs on trailing axes ("lanes").

`vmap` moves the batch to the front, which leaves vector instructions a handful of numbers to work on. Here every value
has its own shape followed by the lane axes, each of size 1 where the value does not vary along it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.run import lapack
from jaxgames.run.fusion import worth_storing
from jaxgames.run.lane_rules import RULES, Shape, expand, vmapped
from jaxgames.run.stages import varying
from jaxgames.tracing.graph import Graph, Op, is_call


def with_lanes(value: Any, rank: int) -> Any:
    """A value that is the same in all lanes."""
    return value.reshape((*value.shape, *[1] * rank))


def widened(step: Graph, fixed: Sequence[Any], state: Sequence[Any], rank: int) -> list[Any]:
    """The first state of a loop over `step(*fixed, *state)`, with all the lanes that it will come to vary along."""
    state = list(state)
    for axis in range(-rank, 0):
        width = max(value.shape[axis] for value in (*fixed, *state))
        inputs, first = ([value.shape[axis] > 1 for value in values] for values in (fixed, state))
        for k, varies in enumerate(varying(step, inputs, len(state), first)):
            shape = list(state[k].shape)
            shape[axis] = width if varies else 1
            state[k] = jnp.broadcast_to(state[k], shape)
    return state


def _while(op: Op, operands: Sequence[Any], lanes: Shape) -> list[Any]:
    """All lanes loop until the last is done; the others keep their values."""
    test, body = (Graph.of(op.params[name]).inlined(is_call) for name in ("cond_jaxpr", "body_jaxpr"))
    rank, tested, fixed = len(lanes), op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
    state = widened(body, operands[tested:fixed], operands[fixed:], rank)

    def is_going(state: list[Any]) -> Any:
        return evaluate(test, [*operands[:tested], *state], rank)[0]

    def advance(carry: Any) -> Any:
        going, state = carry
        moved = evaluate(body, [*operands[tested:fixed], *state], rank)
        state = [jnp.broadcast_to(new, old.shape) for new, old in zip(moved, state, strict=True)]
        if going.size > 1:
            state = [lax.select(expand(going, a.shape, rank), a, b) for a, b in zip(state, carry[1], strict=True)]
        return is_going(state), state

    def loop() -> list[Any]:
        if lapack.is_called_by(op):
            return lapack.lane_by_lane(op, operands, lanes)
        return lax.while_loop(lambda carry: carry[0].any(), advance, (going, state))[1]

    if lapack.is_called_by(op) or jax.eval_shape(is_going, state).size > 1:
        state = [jnp.broadcast_to(value, (*value.shape[:-rank], *lanes)) for value in state]
    # Without the branch, XLA computes the invariants of a loop that may never be entered.
    going = is_going(state)
    return lax.cond(going.any(), loop, lambda: state)


def _rule(op: Op, operands: Sequence[Any], lanes: Shape) -> Any:
    if math.prod(lanes) == 1 or any(x.size == 0 for x in operands) or op.has_effects:
        return vmapped
    if op.name == "while":
        return _while
    return lapack.lane_by_lane if lapack.is_called_by(op) else RULES.get(op.name, vmapped)


def evaluate(graph: Graph, arguments: Iterable[Any], rank: int) -> list[Any]:
    """Evaluate a graph whose arguments, and results, end in `rank` lane axes."""
    arguments = list(arguments)
    if all(x is None or math.prod(x.shape[x.ndim - rank :]) == 1 for x in arguments):
        results = graph(None if x is None else x.reshape(x.shape[: x.ndim - rank]) for x in arguments)
        return [
            with_lanes(jnp.asarray(y, slot.aval.dtype), rank) for y, slot in zip(results, graph.outputs, strict=True)
        ]
    stored = worth_storing(graph)

    def apply(op: Op, *operands: Any) -> list[Any]:
        lanes = np.broadcast_shapes((1,) * rank, *(x.shape[-rank:] for x in operands))
        results = _rule(op, operands, lanes)(op, operands, lanes)
        return [
            lax.optimization_barrier(y) if slot in stored else y for y, slot in zip(results, op.outputs, strict=True)
        ]

    return graph(arguments, apply, lambda slot: with_lanes(jnp.asarray(slot.constant, slot.aval.dtype), rank))

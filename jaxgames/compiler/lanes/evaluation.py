"""Evaluate a graph for many runs at once, with the runs on trailing axes ("lanes").

`vmap` moves the batch to the front, which leaves vector instructions a handful of numbers to work on. Here every value
has its own shape followed by the lane axes, each of size 1 where the value does not vary along it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.compiler.lanes.functions import in_place_of
from jaxgames.compiler.lanes.gamma import gamma
from jaxgames.compiler.lanes.lapack import lane_by_lane
from jaxgames.compiler.lanes.rules import Rule, Shape, Style, dot, expand, in_one_pass, is_shared, rule_for, vmapped
from jaxgames.compiler.passes.cheap_draws import KeyWords
from jaxgames.compiler.passes.storage import CHAIN, products_of_picked_rows, worth_storing
from jaxgames.tracing.flow import loop_operands
from jaxgames.tracing.graph import Graph, Op, Value, is_call
from jaxgames.tracing.primitives import HASH, Trait
from jaxgames.tracing.traced import retraced


def with_lanes(value: Value, rank: int) -> Value:
    """A value that is the same in all lanes."""
    return value.reshape((*value.shape, *[1] * rank))


def varying(step: Graph, fixed: Sequence[bool], first_state: Sequence[bool]) -> list[bool]:
    """Which parts of the state of `step(*fixed, *state, …)` come to vary along a lane, given what does at first."""
    found = list(first_state)
    while True:
        reached = step.dependents(slot for slot, varies in zip(step.inputs, [*fixed, *found], strict=False) if varies)
        now = [before or slot in reached for before, slot in zip(found, step.outputs, strict=True)]
        if now == found:
            return found
        found = now


def widened(step: Graph, fixed: Sequence[Value], state: Sequence[Value], rank: int) -> list[Value]:
    """The first state of a loop over `step`, with all the lanes that it will come to vary along."""
    state = list(state)
    for axis in range(-rank, 0):
        width = max(value.shape[axis] for value in (*fixed, *state))
        inputs, first = ([value.shape[axis] > 1 for value in values] for values in (fixed, state))
        for k, varies in enumerate(varying(step, inputs, first)):
            shape = list(state[k].shape)
            shape[axis] = width if varies else 1
            state[k] = jnp.broadcast_to(state[k], shape)
    return state


def _while(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    """All lanes loop until the last is done; the others keep their values."""
    test, body = op.bodies["cond_jaxpr"][0].inlined(is_call), op.body.inlined(is_call)
    (tested, fixed, state), rank = loop_operands(op, operands), len(lanes)
    state, one_by_one = widened(body, fixed, state, rank), style.on_cpu and op.contains(Trait.LAPACK)

    def is_going(state: list[Value]) -> jax.Array:
        return evaluate(test, [*tested, *state], rank, style)[0]

    def advance(carry: tuple[jax.Array, list[Value]]) -> tuple[jax.Array, list[Value]]:
        going, state = carry
        moved = evaluate(body, [*fixed, *state], rank, style)
        state = [jnp.broadcast_to(new, old.shape) for new, old in zip(moved, state, strict=True)]
        if going.size > 1:
            state = [lax.select(expand(going, a.shape, rank), a, b) for a, b in zip(state, carry[1], strict=True)]
        return is_going(state), state

    def loop() -> list[Value]:
        if one_by_one:
            return lane_by_lane(op, operands, lanes, style)
        return lax.while_loop(lambda carry: carry[0].any(), advance, (going, state))[1]

    if one_by_one or jax.eval_shape(is_going, state).size > 1:
        state = [jnp.broadcast_to(value, (*value.shape[:-rank], *lanes)) for value in state]
    # Without the branch, XLA computes the invariants of a loop that may never be entered.
    going = is_going(state)
    return lax.cond(going.any(), loop, lambda: state)


def _scan(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    body, rank = op.body.inlined(is_call), len(lanes)
    fixed, state, scanned = loop_operands(op, operands)
    # `widened` takes the carry last.
    carried, rows = body.inputs[len(fixed) : len(fixed) + len(state)], body.inputs[len(fixed) + len(state) :]
    carrying = Graph((*body.inputs[: len(fixed)], *rows, *carried), body.ops, body.outputs[: len(state)])

    def turn(state: list[Value], own_rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = evaluate(body, [*fixed, *state, *own_rows], rank, style)
        return [jnp.broadcast_to(new, old.shape) for new, old in zip(results, state, strict=False)], results[
            len(state) :
        ]

    state = widened(carrying, [*fixed, *scanned], state, rank)
    state, stacked = lax.scan(turn, state, scanned, op.params["length"], op.params["reverse"])
    return [*state, *stacked]


def _cond(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    """All lanes take the same branch."""
    (index, *given), rank = operands, len(lanes)
    branches = [branch.inlined(is_call) for branch in op.bodies["branches"]]
    shapes = [list(slot.aval.shape) for slot in op.outputs]
    for axis in range(-rank, 0):
        reached = [
            branch.dependents(slot for slot, value in zip(branch.inputs, given, strict=True) if value.shape[axis] > 1)
            for branch in branches
        ]
        for k, shape in enumerate(shapes):
            varies = any(branch.outputs[k] in slots for branch, slots in zip(branches, reached, strict=True))
            shape.append(lanes[axis] if varies else 1)

    def take(branch: Graph) -> list[Value]:
        return list(map(jnp.broadcast_to, evaluate(branch, given, rank, style), shapes))

    return lax.switch(index.reshape(()), [functools.partial(take, branch) for branch in branches])


def _gamma(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    def in_lanes(function: Callable[..., Sequence[Value]], *arguments: Value) -> list[Value]:
        alone = Graph.of(jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape[:-1], x.dtype) for x in arguments)))
        return evaluate(retraced(alone.inputs, lambda *x: alone(x, KeyWords())).inlined(), arguments, 1, style)

    @in_place_of(lambda *operands: vmapped(op, operands, lanes)[0])
    def draw(keys: Value, shapes: Value) -> Value:
        keys = expand(keys, (*op.inputs[0].aval.shape, *lanes), len(lanes)).reshape(-1, math.prod(lanes))
        shapes = jnp.broadcast_to(shapes, (*op.outputs[0].aval.shape, *lanes))
        return gamma(keys, shapes.ravel(), op.params["log_space"], in_lanes).reshape(shapes.shape)

    return [draw(*operands)]


def _rule(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> Rule:
    if math.prod(lanes) == 1 or any(x.size == 0 for x in operands) or op.has_effects:
        return vmapped
    if op.name == "while" and style.rules:
        return _while
    if op.name == "random_gamma" and style.rules and style.on_cpu and op.inputs[0].aval.dtype.itemsize == 8:
        return _gamma
    if op.name == "cond" and style.rules and is_shared(operands[0], lanes):
        return _cond
    if style.on_cpu and op.contains(Trait.LAPACK):
        return lane_by_lane
    if op.name == "scan" and style.rules and style.for_cpu:
        return _scan
    return rule_for(op) if style.rules else vmapped


def evaluate(graph: Graph, arguments: Iterable[Value], rank: int, style: Style) -> list[Value]:
    """Evaluate a graph whose arguments, and results, end in `rank` lane axes. An unused argument may be None."""
    arguments = list(arguments)
    if all(x is None or math.prod(x.shape[x.ndim - rank :]) == 1 for x in arguments):
        results = graph(None if x is None else x.reshape(x.shape[: x.ndim - rank]) for x in arguments)
        return [
            with_lanes(jnp.asarray(y, slot.aval.dtype), rank) for y, slot in zip(results, graph.outputs, strict=True)
        ]
    stored, in_chains = (worth_storing(graph), products_of_picked_rows(graph)) if style.barriers else (set(), set())

    def apply(op: Op, *operands: Value) -> list[Value]:
        lanes = np.broadcast_shapes((1,) * rank, *(x.shape[-rank:] for x in operands))
        rule = _rule(op, operands, lanes, style)
        if rule is dot and op in in_chains:
            rule = functools.partial(dot, longest=CHAIN)
        results = rule(op, operands, lanes, style)
        kept = {slot: y for y, slot in zip(results, op.outputs, strict=True) if slot in stored}
        if op.name == HASH and len(kept) > 1:
            kept = dict(zip(kept, in_one_pass(list(kept.values())), strict=True))
        return [style.stored(kept[slot]) if slot in kept else y for y, slot in zip(results, op.outputs, strict=True)]

    return graph(arguments, apply, lambda slot: with_lanes(jnp.asarray(slot.constant, slot.aval.dtype), rank))

"""One row of a gradient, without computing the other rows.

Player i needs row i of the gradient of its loss in the joint action. Taken naively for all players that is an N x N
array. Two rewrites leave work in proportion to the players and their links. From the start of the backward pass, long
arrays are kept as the terms of `row_terms`. From its end, the choice of the row is moved up through every operation
that allows it. What neither reaches is computed whole, which is slower and just as right.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgames.tracing.arrays import is_float, is_traced
from jaxgames.tracing.graph import Graph, Op, Slot, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.row_rules import Known, NoRule, contracted, is_long, terms_of, whole_of
from jaxgames.tracing.row_terms import Pick, Term
from jaxgames.tracing.traced import retraced, trace
from jaxgames.tracing.unrolling import without_short_scans
from jaxgames.types import Action, JointAction, Player, PyTree


class _Part(NamedTuple):
    """The player's share of a value: `width` entries along an axis."""

    slot: Slot
    axis: int = 0
    width: int = 1


def _parts_needed(op: Op, part: _Part) -> list[_Part | None] | None:
    """The part of each operand that gives this part of the result, with None for a whole one; or None if none does."""
    shape, axis, first = op.outputs[0].aval.shape, part.axis, op.inputs[0] if op.inputs else part.slot
    if op.has(Trait.ELEMENTWISE):
        return [part._replace(slot=s) if s.aval.shape[axis : axis + 1] == (shape[axis],) else None for s in op.inputs]
    if op.name == "broadcast_in_dim":
        source = [k for k, to in enumerate(op.params["broadcast_dimensions"]) if to == axis and first.aval.shape[k] > 1]
        return [_Part(first, source[0], part.width) if source else None]
    if op.name == "transpose":
        return [_Part(first, op.params["permutation"][axis], part.width)]
    if op.name == "reshape" and axis == 0 and op.params["dimensions"] is None and first.aval.ndim:
        factor, remainder = divmod(first.aval.shape[0], shape[0])
        return None if remainder else [_Part(first, 0, part.width * factor)]
    if op.name == "dot_general":
        summed, kept = op.params["dimension_numbers"]
        free = [
            (side, k)
            for side in (0, 1)
            for k in range(op.inputs[side].aval.ndim)
            if k not in (*summed[side], *kept[side])
        ]
        if axis < len(kept[0]):
            return [_Part(op.inputs[side], kept[side][axis], part.width) for side in (0, 1)]
        side, k = free[axis - len(kept[0])]
        return [_Part(op.inputs[side], k, part.width) if own == side else None for own in (0, 1)]
    if part[1:] != (0, 1) or is_long(part.slot):
        return None
    if op.name == "dynamic_update_slice" and op.inputs[1].aval.shape[0] == 1:
        return [_Part(first), *[None] * (len(op.inputs) - 1)]
    if op.name == "scatter-add" and op.inputs[2].aval.shape[:1] == (1,):
        # JAX 0.12 turns a slice under `vmap` into a gather, whose transpose this is.
        axes, numbers = tuple(range(len(shape))), op.params["dimension_numbers"]
        if op.inputs[1].aval.ndim == 1 and numbers.update_window_dims == numbers.scatter_dims_to_operand_dims == axes:
            return [_Part(first), None, None]
    return None


def _updated(row: Value, update: Value, starts: list[Value], index: Player) -> Value:
    if update.shape != row.shape:
        update = lax.dynamic_update_slice(row, update, [jnp.zeros_like(starts[0]), *starts[1:]])
    return jnp.where(jnp.asarray(starts[0], jnp.int32) == index, update, row)


def _part_of(op: Op, part: _Part, known: list[Known], index: Player) -> Value:
    operands, shape = [value.whole for value in known], list(part.slot.aval.shape)
    shape[part.axis] = part.width
    if op.name in ("broadcast_in_dim", "reshape"):
        return op.bind(*operands, **{"shape" if op.name == "broadcast_in_dim" else "new_sizes": tuple(shape)})[0]
    if op.name == "dynamic_update_slice":
        return _updated(operands[0], operands[1], operands[2:], index)
    if op.name == "scatter-add":
        return operands[0] + _updated(jnp.zeros_like(operands[0]), operands[2], list(operands[1]), index)
    with contextlib.suppress(NoRule):
        return contracted(op, known)
    return op.bind(*operands)[0]


def _with_terms(graph: Graph, inputs: list[Known], index_slot: Slot | None) -> dict[Slot, Known]:
    """Every value of the graph."""
    known, has_many = dict(zip(graph.inputs, inputs, strict=True)), is_long(graph.outputs[0])

    def pick_of(slot: Slot) -> Pick:
        needed = graph.between(graph.inputs, [slot])
        return lambda j: needed([j if given is index_slot else known[given].whole for given in graph.inputs])[0]

    for op in graph.ops:
        operands = [_read(known, slot) for slot in op.inputs]
        is_own = any(value.is_own for value in operands)
        try:
            results = [contracted(op, operands)]
        except NoRule:
            results = op.bind(*(value.whole for value in operands))
        for number, (slot, whole) in enumerate(zip(op.outputs, results, strict=True)):
            terms: list[Term] | None = [] if op.name == "broadcast_in_dim" and operands[0].terms == [] else None
            if is_own and has_many and is_float(slot.aval) and slot.aval.size and slot.aval.ndim:
                with contextlib.suppress(NoRule):
                    terms = terms_of(op, operands, number, pick_of)
                    if not is_long(slot) and any(map(is_long, op.inputs)):
                        whole = whole_of(terms, slot)
            known[slot] = Known(whole, is_own, terms)
    return known


def _read(known: dict[Slot, Known], slot: Slot) -> Known:
    if slot in known:
        return known[slot]
    return Known(slot.constant, False, [] if not slot.aval.shape and slot.constant == 0 else None)


def _rows(graph: Graph, is_own: Sequence[bool], index_slot: Slot | None, index: Player, *inputs: Value) -> list[Value]:
    known = _with_terms(graph, list(map(Known, inputs, is_own)), index_slot)
    wanted, plan = {slot: {_Part(slot): None} for slot in graph.outputs}, []
    for op in reversed(graph.ops):
        # A value that all players share is computed once, and whole.
        for part in list(wanted.get(op.outputs[0], ())) if op.outputs and known[op.outputs[0]].is_own else ():
            if needed := _parts_needed(op, part):
                plan.append((op, part, needed))
                del wanted[part.slot][part]
                for each in filter(None, needed):
                    wanted.setdefault(each.slot, {})[each] = None

    def sliced(part: _Part) -> Value:
        value = _read(known, part.slot)
        if value.terms and part[1:] == (0, 1):
            row = functools.reduce(jnp.add, (term.row(index) for term in value.terms))
            return jnp.broadcast_to(row, (1, *part.slot.aval.shape[1:]))
        if value.terms == []:
            return jnp.zeros_like(lax.slice_in_dim(value.whole, 0, part.width, axis=part.axis))
        start = index * part.width if part.width > 1 else index
        return lax.dynamic_slice_in_dim(value.whole, start, part.width, part.axis, allow_negative_indices=False)

    parts = {part: sliced(part) for each in wanted.values() for part in each}
    for op, part, needed in reversed(plan):
        operands = [
            Known(parts[each], True) if each else _read(known, slot)
            for slot, each in zip(op.inputs, needed, strict=True)
        ]
        parts[part] = _part_of(op, part, operands, index)
    return [parts[_Part(slot)][0] for slot in graph.outputs]


def gradient_row(
    objective: Callable[[JointAction], jax.Array], x: JointAction, index: Player, shared: PyTree
) -> Action:
    """`jax.tree.map(lambda g: g[index], jax.grad(objective)(x))`, for a concrete or traced index.

    Args:
        shared: arrays besides `x` that are the same for all players. This bears on the speed alone.
    """
    gradient = trace(jax.grad(objective), x, capture_floats=False)
    graph, inputs = without_short_scans(gradient.graph.inlined().pruned()), [*gradient.captured, *jax.tree.leaves(x)]
    common = {id(leaf) for leaf in jax.tree.leaves((x, shared))}
    is_own = [is_traced(value) and id(value) not in common for value in inputs]
    index_slot = next((slot for slot, value in zip(graph.inputs, inputs, strict=True) if value is index), None)
    if not is_traced(index):
        return gradient.out_tree.unflatten([whole[index] for whole in graph(inputs)])
    # Traced apart, so that the whole arrays are dropped before anyone maps them over the players.
    rows = retraced([Slot(jax.typeof(index)), *graph.inputs], functools.partial(_rows, graph, is_own, index_slot))
    return gradient.out_tree.unflatten(rows([index, *inputs]))

"""One row of a gradient, without computing the other rows.

Player i needs row i of the gradient of its loss in the joint action. Taken naively for all players that is an
N x N array built by scatters. Moving the row selection to the front of the backward pass leaves O(N) work when
players interact through sums or neighbours, and no scatter.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgames.tracing.graph import Op, Slot, Value
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import trace
from jaxgames.types import Action, JointAction, Player


def _operands_by_row(op: Op) -> list[bool] | None:
    """Which operands are needed only in the selected row, or None if the operation needs all rows."""
    rows = op.outputs[0].aval.shape[:1]
    if op.has(Trait.ELEMENTWISE):
        return [slot.aval.shape[:1] == rows for slot in op.inputs]
    if op.name == "broadcast_in_dim":
        return [op.params["broadcast_dimensions"][:1] == (0,) and op.inputs[0].aval.shape[:1] == rows]
    if op.name == "dynamic_update_slice" and op.inputs[1].aval.shape[0] == 1:
        return [True] + [False] * (len(op.inputs) - 1)
    if op.name == "scatter-add" and op.inputs[2].aval.shape[:1] == (1,):
        # JAX 0.12 turns a slice under `vmap` into a gather, whose transpose this is.
        axes, numbers = tuple(range(op.inputs[0].aval.ndim)), op.params["dimension_numbers"]
        if op.inputs[1].aval.ndim == 1 and numbers.update_window_dims == numbers.scatter_dims_to_operand_dims == axes:
            return [True, False, False]
    return None


def _updated(row: Value, update: Value, starts: list[Value], index: Player) -> Value:
    if update.shape != row.shape:
        update = lax.dynamic_update_slice(row, update, [jnp.zeros_like(starts[0]), *starts[1:]])
    return jnp.where(jnp.asarray(starts[0], jnp.int32) == index, update, row)


def _row_of(op: Op, operands: list[Value], index: Player) -> Value:
    if op.name == "broadcast_in_dim":
        return op.bind(*operands, shape=(1, *op.params["shape"][1:]))[0]
    if op.name == "dynamic_update_slice":
        return _updated(operands[0], operands[1], operands[2:], index)
    if op.name == "scatter-add":
        return operands[0] + _updated(jnp.zeros_like(operands[0]), operands[2], list(operands[1]), index)
    return op.bind(*operands)[0]


def gradient_row(objective: Callable[[JointAction], jax.Array], x: JointAction, index: Player) -> Action:
    """`jax.tree.map(lambda g: g[index], jax.grad(objective)(x))`, for a concrete or traced index."""
    gradient = trace(jax.grad(objective), x, capture_floats=False)
    graph = gradient.graph.inlined()
    by_row, whole = dict.fromkeys(graph.outputs), dict[Slot, None]()
    plan = []
    for op in reversed(graph.ops):
        if op.outputs and op.outputs[0] in by_row and (flags := _operands_by_row(op)):
            plan.append((op, flags))
            del by_row[op.outputs[0]]
            for slot, flag in zip(op.inputs, flags, strict=True):
                (by_row if flag else whole)[slot] = None

    needed = whole | by_row
    front = graph.between(graph.inputs, needed, effects=True)
    values = dict(zip(needed, front([*gradient.captured, *jax.tree.leaves(x)]), strict=True))
    rows = {slot: lax.dynamic_slice_in_dim(values[slot], index, 1, allow_negative_indices=False) for slot in by_row}
    for op, flags in reversed(plan):
        operands = [(rows if flag else values)[slot] for slot, flag in zip(op.inputs, flags, strict=True)]
        rows[op.outputs[0]] = _row_of(op, operands, index)
    return gradient.out_tree.unflatten([rows[slot][0] for slot in graph.outputs])

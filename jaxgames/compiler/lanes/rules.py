"""One operation on values that end in lane axes.

Sums and small matrix products become chains of vector additions, which XLA's CPU backend does not form by itself.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.compiler.lanes.functions import FUNCTIONS
from jaxgames.compiler.passes.storage import CHAIN
from jaxgames.tracing.graph import Op, Value
from jaxgames.tracing.primitives import HASH, REDUCTIONS, UPDATES, Trait
from jaxgames.tracing.work import terms

Shape = tuple[int, ...]
# The floats in the shortest vector instruction that is common.
VECTOR = 8
_LONGEST_PRODUCT, _COPIES = 32, 8
# Up to so many multiplications, calling the library for matrix products costs more than it gains.
_LEAST_LIBRARY_WORK = 2**17
# Up to so many places, a look-up whose index differs from run to run is a chain of choices.
_MOST_CHOICES = 10
# On an accelerator, a chain saves a launch for a small product or sum, and wastes the device on a large one.
_MOST_CHAINED_WORK = 2048


class Style(NamedTuple):
    """How operations are laid out.

    Attributes:
        on_cpu: whether the device is a CPU, where LAPACK must get one matrix at a time.
        for_cpu: whether to make chains of any length, as suits a CPU.
        barriers: whether to tell XLA which values to store. Each barrier costs a launch on an accelerator.
        rules: whether to use this module's rules. Without them, every operation goes through `vmap`.
    """

    on_cpu: bool
    for_cpu: bool
    barriers: bool
    rules: bool = True

    def stored(self, value: Value) -> Value:
        return lax.optimization_barrier(value) if self.barriers else value

    def chains(self, op: Op) -> bool:
        work = terms(op) * op.outputs[0].aval.size
        return self.for_cpu or (terms(op) <= _LONGEST_PRODUCT and work <= _MOST_CHAINED_WORK)


Rule = Callable[[Op, Sequence[Value], Shape, Style], list[Value]]


def fold(combine: Callable[[Value, Value], Value], x: jax.Array, axis: int, style: Style) -> jax.Array:
    """Reduce over one axis with elementwise operations, in chains of bounded length."""
    length = x.shape[axis]
    width = -(-length // CHAIN)
    parts = [lax.slice_in_dim(x, start, start + width, axis=axis) for start in range(0, length - width + 1, width)]
    total = functools.reduce(combine, parts)
    if width == 1:
        return lax.squeeze(total, [axis])
    total = fold(combine, style.stored(total), axis, style)
    rest = lax.slice_in_dim(x, len(parts) * width, length, axis=axis)
    return combine(total, fold(combine, rest, axis, style)) if rest.size else total


def in_one_pass(words: Sequence[jax.Array]) -> list[jax.Array]:
    """Arrays of integers as they are, but from one loop, so that what they have in common is computed once.

    On a CPU, XLA gives each result a loop of its own, except for a reduction of several operands.
    """
    twice = [jnp.broadcast_to(x, (2, *x.shape)) for x in words]
    zeros = [np.zeros((), x.dtype) for x in words]
    return list(lax.reduce(twice, zeros, lambda these, those: list(map(lax.bitwise_or, these, those)), [0]))


def expand(x: jax.Array, shape: Shape, rank: int) -> jax.Array:
    """Broadcast a value to a shape that starts with its own axes and ends in `rank` lanes."""
    own = x.ndim - rank
    return lax.broadcast_in_dim(x, shape, (*range(own), *range(len(shape) - rank, len(shape))))


def _elementwise(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    shape = (*op.outputs[0].aval.shape, *lanes)
    return op.bind(*(expand(x, shape, len(lanes)) for x in operands))


def _function(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    is_ours = style.for_cpu and operands[0].dtype == np.float32 and op.params.get("accuracy") is None
    return [FUNCTIONS[op.name](*operands)] if is_ours else op.bind(*operands)


def _reduce(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    (x,) = operands
    if not style.chains(op):
        return op.bind(x)
    # The longest axis first, so that what is stored in between is small.
    for done, axis in enumerate(sorted(op.params["axes"], key=lambda axis: -x.shape[axis])):
        x = style.stored(x) if done and x.shape[axis] > 1 else x
        x = jnp.expand_dims(fold(REDUCTIONS[op.name], x, axis, style), axis)
    return [lax.squeeze(x, op.params["axes"])]


def _running_total(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    """Each pass adds shifted copies, and so covers `_COPIES` times as many entries as the last."""
    (x,), axis, reach = operands, op.params["axis"], 1
    if not style.for_cpu:
        return vmapped(op, operands, lanes)
    length, is_reversed = x.shape[axis], op.params["reverse"]
    while reach < length:
        shifts = range(0, min(_COPIES * reach, length), reach)
        width = (0, shifts[-1]) if is_reversed else (shifts[-1], 0)
        padded = style.stored(jnp.pad(x, [width if k == axis else (0, 0) for k in range(x.ndim)]))
        x = functools.reduce(lax.add, (lax.slice_in_dim(padded, s, s + length, axis=axis) for s in shifts))
        reach *= _COPIES
    return [style.stored(x)]


def _align(x: jax.Array, op: Op, side: int, shape: Shape, keep_inner: bool) -> jax.Array:
    """Broadcast one operand of a matrix product to (contracted axes, if kept, then the axes of the result)."""
    summed, kept = (axes[side] for axes in op.params["dimension_numbers"])
    own, skip = op.inputs[side].aval.ndim, len(summed) * keep_inner
    free = [axis for axis in range(own) if axis not in (*summed, *kept)]
    first_free = op.outputs[0].aval.ndim - len(free) if side else len(kept)
    place = {axis: k for k, axis in enumerate(summed) if keep_inner}
    place |= {axis: skip + k for k, axis in [*enumerate(kept), *enumerate(free, first_free)]}
    places = [place[axis] for axis in sorted(place)]
    places += range(len(shape) - (x.ndim - len(places)), len(shape))
    return lax.broadcast_in_dim(
        lax.transpose(x.astype(op.outputs[0].aval.dtype), np.argsort(places)), shape, sorted(places)
    )


def _shared_dot(op: Op, operands: Sequence[Value], lanes: Shape) -> list[Value]:
    """With the matrix that all runs share on the left, the lanes are columns and come out last."""
    if not is_shared(operands[1], lanes):
        return vmapped(op, operands, lanes)
    (summed, kept), (varying, shared) = op.params["dimension_numbers"], operands
    matrix = shared.reshape(op.inputs[1].aval.shape)
    (swapped,) = op.bind(matrix, varying, dimension_numbers=(summed[::-1], kept[::-1]))
    first, middle, last = len(kept[0]), matrix.ndim - len(summed[0]), op.outputs[0].aval.ndim
    return [swapped.transpose(*range(first), *range(middle, last), *range(first, middle), *range(last, swapped.ndim))]


def dot(op: Op, operands: Sequence[Value], lanes: Shape, style: Style, longest: int = _LONGEST_PRODUCT) -> list[Value]:
    """A product of up to `longest` terms is one chain."""
    contracted = op.params["dimension_numbers"][0]
    out = op.outputs[0].aval
    inner = tuple(op.inputs[0].aval.shape[axis] for axis in contracted[0])
    if not style.chains(op) or not jnp.issubdtype(out.dtype, jnp.number) or out.dtype.itemsize < 4:
        # Booleans have no sum, and a product of short floats is summed in longer ones.
        return vmapped(op, operands, lanes)
    is_small = terms(op) * out.size * math.prod(lanes) <= _LEAST_LIBRARY_WORK and lanes[-1] >= 4 * VECTOR
    has_shared_matrix = out.size > 1 and any(is_shared(x, lanes) for x in operands)
    if has_shared_matrix and terms(op) > _LONGEST_PRODUCT and not is_small:
        return _shared_dot(op, operands, lanes)
    if terms(op) > longest:
        factors = (
            _align(x, op, side, (*inner, *out.shape, *lanes), keep_inner=True) for side, x in enumerate(operands)
        )
        return [fold(lax.add, lax.mul(*factors).reshape(-1, *out.shape, *lanes), 0, style)]

    def factor(side: int, index: Shape) -> jax.Array:
        x = operands[side]
        for axis, position in zip(contracted[side], index, strict=True):
            x = lax.slice_in_dim(x, position, position + 1, axis=axis)
        return _align(lax.squeeze(x, contracted[side]), op, side, (*out.shape, *lanes), keep_inner=False)

    return [functools.reduce(lax.add, (factor(0, index) * factor(1, index) for index in np.ndindex(*inner)))]


def _broadcast(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    shape = op.outputs[0].aval.shape
    places = (*op.params["broadcast_dimensions"], *range(len(shape), len(shape) + len(lanes)))
    return [lax.broadcast_in_dim(operands[0], (*shape, *lanes), places)]


def _reshape(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    if op.params.get("dimensions") is not None and op.name == "reshape":
        return vmapped(op, operands, lanes)
    return [lax.reshape(operands[0], (*op.outputs[0].aval.shape, *lanes))]


def _transpose(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    order = op.params["permutation"]
    return [lax.transpose(operands[0], (*order, *range(len(order), operands[0].ndim)))]


def _join(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    """Operations that name a leading axis and leave the trailing ones alone."""
    return op.bind(*(jnp.broadcast_to(x, (*x.shape[: -len(lanes)], *lanes)) for x in operands))


def _choose(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    """A gather along one short axis: the rows at every index, and then a choice among them."""
    if op.name != "gather" or not style.for_cpu or op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return vmapped(op, operands, lanes)
    (x, indices), numbers, rank = operands, op.params["dimension_numbers"], len(lanes)
    axis, *others = numbers.start_index_map
    places = x.shape[axis] - op.params["slice_sizes"][axis] + 1
    if others or places > _MOST_CHOICES or is_shared(x, lanes):
        return vmapped(op, operands, lanes)
    shape, own = (*op.outputs[0].aval.shape, *lanes), op.inputs[1].aval
    index_axes = [k for k in range(len(shape)) if k not in numbers.offset_dims]
    chosen = lax.broadcast_in_dim(lax.squeeze(indices, [own.ndim - 1]), shape, index_axes)

    def at(place: int) -> Value:
        constant = jnp.full((*own.shape, *[1] * rank), place, own.dtype)
        return expand(_look_up(op, [x, constant], x.shape[-rank:], style)[0], shape, rank)

    return [
        functools.reduce(lambda found, place: lax.select(chosen >= place, at(place), found), range(1, places), at(0))
    ]


def _look_up(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    x, *indices = operands
    if not all(is_shared(index, lanes) for index in indices):
        return _choose(op, operands, lanes, style)
    indices = [index.reshape(index.shape[: -len(lanes)]) for index in indices]
    sizes = (*op.params["slice_sizes"], *lanes)
    if op.name == "dynamic_slice":
        return op.bind(x, *indices, *[jnp.zeros_like(indices[0])] * len(lanes), slice_sizes=sizes)
    numbers, own = op.params["dimension_numbers"], op.outputs[0].aval.ndim
    numbers = numbers._replace(offset_dims=(*numbers.offset_dims, *range(own, own + len(lanes))))
    return op.bind(x, *indices, dimension_numbers=numbers, slice_sizes=sizes)


def is_shared(value: Value, lanes: Shape) -> bool:
    return math.prod(value.shape[-len(lanes) :]) == 1


def _update_slice(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    (x, update, *indices), rank = operands, len(lanes)
    if not all(is_shared(index, lanes) for index in indices):
        return vmapped(op, operands, lanes)
    x, update = (jnp.broadcast_to(value, (*value.shape[:-rank], *lanes)) for value in (x, update))
    starts = [index.reshape(()) for index in indices]
    return op.bind(x, update, *starts, *[jnp.zeros_like(starts[0])] * rank) if starts else [update]


def _scatter(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    """With the same indices in all runs, each update is a whole row of lanes."""
    (x, indices, updates), numbers, rank = operands, op.params["dimension_numbers"], len(lanes)
    if not is_shared(indices, lanes) or not style.for_cpu:
        return vmapped(op, operands, lanes)
    window = (*numbers.update_window_dims, *range(updates.ndim - rank, updates.ndim))
    x, updates = (jnp.broadcast_to(value, (*value.shape[:-rank], *lanes)) for value in (x, updates))
    return op.bind(
        x,
        indices.reshape(indices.shape[:-rank]),
        updates,
        dimension_numbers=numbers._replace(update_window_dims=window),
    )


def _sparse_dot(op: Op, operands: Sequence[Value], lanes: Shape, style: Style) -> list[Value]:
    """With the same sparse matrix in all runs, the lanes are further columns of the dense one."""
    *matrix, dense = operands
    if not all(is_shared(part, lanes) for part in matrix):
        return vmapped(op, operands, lanes)
    return op.bind(*(part.reshape(part.shape[: -len(lanes)]) for part in matrix), dense)


def vmapped(
    op: Op,
    operands: Sequence[Value],
    lanes: Shape,
    style: Style | None = None,
    function: Callable[..., list[Value]] | None = None,
) -> list[Value]:
    """Value operation, by JAX's own batching rule or that of a `function` which stands for it."""
    rank, function = len(lanes), function or op.bind
    for axis in range(rank):
        if lanes[axis] > 1:
            function = jax.vmap(function, [-1 if x.shape[axis - rank] > 1 else None for x in operands], -1)
    results = function(*(x.reshape(*x.shape[:-rank], *(n for n in x.shape[-rank:] if n > 1)) for x in operands))
    return [jnp.reshape(y, (*slot.aval.shape, *lanes)) for y, slot in zip(results, op.outputs, strict=True)]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(["reshape", "squeeze"], _reshape),
    **dict.fromkeys(["concatenate", "rev", "split", "stack", "unstack"], _join),
    **dict.fromkeys(["dynamic_slice", "gather"], _look_up),
    **dict.fromkeys(FUNCTIONS, _function),
    **dict.fromkeys(UPDATES, _scatter),
    "bcoo_dot_general": _sparse_dot,
    "broadcast_in_dim": _broadcast,
    "cumsum": _running_total,
    "dot_general": dot,
    "dynamic_update_slice": _update_slice,
    HASH: _elementwise,
    "transpose": _transpose,
}


def rule_for(op: Op) -> Rule:
    return _RULES.get(op.name, _elementwise if op.has(Trait.ELEMENTWISE) else vmapped)

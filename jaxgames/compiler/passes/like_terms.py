"""Collect like terms: a·(b·v) becomes (a·b)·v and a·v + b·v becomes (a + b)·v, where a and b can be had beforehand.

Autodiff leaves many such chains, and XLA will not reorder floats. Sums are never multiplied out, and a bare v is never
merged with a multiple of it: either would lose digits.
"""

import collections
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp

from jaxgames.tracing.arrays import is_float
from jaxgames.tracing.graph import Graph, Op, Slot, Value
from jaxgames.tracing.traced import retraced


class _Term(NamedTuple):
    """factor · value, both without axes of size 1. The factor is None for a bare value."""

    factor: Value
    value: Value
    source: Slot


def _long_axes(slot: Slot) -> tuple[int, ...]:
    return tuple(length for length in slot.aval.shape if length != 1)


def _squeezed(value: Value, like: Slot) -> Value:
    """An operand of the operation that gives `like`, without the axes at which that has size 1."""
    if not jnp.ndim(value):
        return value
    return jnp.reshape(value, [own for own, length in zip(value.shape, like.aval.shape, strict=True) if length != 1])


def _keeps_order(op: Op) -> bool:
    return op.name in ("broadcast_in_dim", "squeeze") or (op.name == "reshape" and op.params["dimensions"] is None)


def _is_product(op: Op) -> bool:
    if op.name == "dot_general":
        return not all(slot.aval.shape for slot in op.inputs)
    return op.name == "mul"


class _Collector:
    def __init__(self, graph: Graph, variables: Iterable[Slot]) -> None:
        self.varying = graph.dependents(variables)
        self.uses = collections.Counter([*(slot for op in graph.ops for slot in op.inputs), *graph.outputs])
        self.sums: dict[Slot, list[_Term]] = {}

    def _terms(self, slot: Slot, value: Value, *, single: bool = False) -> list[_Term]:
        """A value that is also used elsewhere must be computed anyway, so it stays whole."""
        terms = self.sums.get(slot, [])
        is_bare = len(terms) == 1 and terms[0].factor is None
        if is_bare or (terms and self.uses[slot] == 1 and not (single and len(terms) > 1)):
            return terms
        return [_Term(None, _squeezed(value, slot), slot)]

    def _collect(self, op: Op, operands: tuple[Value, ...]) -> tuple[list[_Term], bool] | None:
        """The result as a sum of terms, and whether that is cheaper than it was."""
        (result,) = op.outputs
        whole = [_long_axes(slot) == _long_axes(result) and slot.aval.dtype == result.aval.dtype for slot in op.inputs]
        if _keeps_order(op) and whole[0]:
            return self._terms(op.inputs[0], operands[0]), False
        if op.name in ("add", "add_any") and all(whole):
            return _merged([term for pair in zip(op.inputs, operands, strict=True) for term in self._terms(*pair)])
        if op.name == "neg":
            side, factor = 0, -1
        elif _is_product(op) and not self.varying.issuperset(op.inputs):
            side = int(op.inputs[1] in self.varying)
            factor = _squeezed(operands[1 - side], result)
        else:
            return None
        if not whole[side]:
            return None
        (term,) = self._terms(op.inputs[side], operands[side], single=True)
        return [term._replace(factor=factor if term.factor is None else term.factor * factor)], term.factor is not None

    def apply(self, op: Op, *operands: Value) -> list[Value]:
        found = None
        if len(op.outputs) == 1 and op.outputs[0] in self.varying and is_float(op.outputs[0].aval):
            found = self._collect(op, operands)
        if found is None:
            return op.bind(*operands)
        self.sums[op.outputs[0]], cheaper = found
        if not cheaper:
            return op.bind(*operands)
        parts = (term.value if term.factor is None else term.factor * term.value for term in found[0])
        return [functools.reduce(jnp.add, parts).reshape(op.outputs[0].aval.shape)]


def _merged(terms: list[_Term]) -> tuple[list[_Term], bool]:
    merged: dict[int | Slot, _Term] = {}
    for position, term in enumerate(terms):
        key = position if term.factor is None else term.source
        merged[key] = term._replace(factor=merged[key].factor + term.factor) if key in merged else term
    return list(merged.values()), len(merged) < len(terms)


def with_like_terms_collected(graph: Graph, variables: Iterable[Slot]) -> Graph:
    """The graph with fewer operations on the values that depend on `variables`."""
    return retraced(graph.inputs, lambda *inputs: graph(inputs, _Collector(graph, variables).apply))

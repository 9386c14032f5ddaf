"""Bounds on the integers of a graph, to prove that its indices are in range and that its products do not overflow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxgames.tracing.arrays import is_integer, is_traced
from jaxgames.tracing.compiling import OWN_CALL
from jaxgames.tracing.flow import Analysis
from jaxgames.tracing.graph import Graph, Op, Slot
from jaxgames.tracing.primitives import Trait
from jaxgames.types import Numbers


class Range(NamedTuple):
    """Every element lies between these, both included. Booleans count as 0 and 1."""

    low: float
    high: float

    @staticmethod
    def of(value: Numbers) -> "Range":
        if value is None or is_traced(value) or not (is_integer(value) or isinstance(value, int) or _is_bool(value)):
            return ANY
        array = np.asarray(value)
        return Range(int(array.min()), int(array.max())) if array.size else Range(0, 0)

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


ANY, TRUE, FALSE = Range(-math.inf, math.inf), Range(1, 1), Range(0, 0)


def _is_bool(value: object) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind == "b"


def _of_type(slot: Slot) -> Range:
    if is_integer(slot.aval):
        return Range(np.iinfo(slot.aval.dtype).min, np.iinfo(slot.aval.dtype).max)
    return Range(0, 1) if _is_bool(slot.aval) else ANY


def _spanning(*values: float) -> Range:
    return Range(min(values), max(values))


def _either(ranges: Sequence[Range]) -> Range:
    return _spanning(*(end for each in ranges for end in each))


def index_operands(op: Op) -> range:
    """The positions of the indices among the operands of a read or a write."""
    if op.name.startswith("dynamic_"):
        return range(2 if op.has(Trait.WRITES) else 1, len(op.inputs))
    return range(1, 2)


def index_limits(op: Op) -> dict[int, int]:
    """For each axis that a read or a write indexes, the largest index that is in range."""
    shape = op.inputs[0].aval.shape
    if op.name.startswith("dynamic_"):
        window = op.params["slice_sizes"] if op.has(Trait.READS) else op.inputs[1].aval.shape
        return {axis: shape[axis] - window[axis] for axis in range(len(shape))}
    numbers = op.params["dimension_numbers"]
    if op.name == "gather":
        return {axis: shape[axis] - op.params["slice_sizes"][axis] for axis in numbers.start_index_map}
    lengths = iter(op.inputs[2].aval.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = [1 if axis in single else next(lengths) for axis in range(len(shape))]
    return {axis: shape[axis] - window[axis] for axis in numbers.scatter_dims_to_operand_dims}


def must_be_in_range(op: Op) -> bool:
    """Whether this reads or writes at an index for which the user chose no `mode`."""
    promised = lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return op.has(Trait.READS | Trait.WRITES) and op.params.get("mode", promised) == promised


def is_own_call(op: Op) -> bool:
    return op.name == "jit" and op.params["name"].startswith(OWN_CALL)


def _compare(name: str, a: Range, b: Range) -> Range:
    if name in ("gt", "ge"):
        return _compare({"gt": "lt", "ge": "le"}[name], b, a)
    if name in ("eq", "ne"):
        always, never = a == b and a.low == a.high, a.high < b.low or b.high < a.low
        always, never = (always, never) if name == "eq" else (never, always)
    else:
        always, never = (a.high < b.low, a.low >= b.high) if name == "lt" else (a.high <= b.low, a.low > b.high)
    return TRUE if always else FALSE if never else Range(0, 1)


class _Ranges(Analysis[Range]):
    """Collects in `doubtful` what it cannot prove, by the id of its `params`, which inlining and copying keep."""

    unknown = ANY

    def __init__(self) -> None:
        self.doubtful: dict[int, Op] = {}
        self._made_by: dict[Slot, tuple[Op, Sequence[Range]]] = {}

    def constant(self, slot: Slot) -> Range:
        return Range.of(slot.constant)

    def either(self, a: Range, b: Range) -> Range:
        return _either([a, b])

    def enters(self, op: Op) -> bool:
        # These two are simple as a whole, and their bodies are not.
        return not is_own_call(op) and not (op.name == "jit" and op.params["name"] in ("remainder", "_randint"))

    def apply(self, op: Op, facts: Sequence[Range]) -> Range:
        facts = [fact if fact.within(*_of_type(s)) else _of_type(s) for fact, s in zip(facts, op.inputs, strict=True)]
        if must_be_in_range(op) and not self._is_in_range(op, facts):
            self.doubtful[id(op.params)] = op
        if len(op.outputs) != 1 or (possible := _of_type(op.outputs[0])) == ANY:
            return _either(facts) if op.has(Trait.MOVES) else ANY
        self._made_by[op.outputs[0]] = op, facts
        if (found := self._result(op, facts)).within(*possible):
            return found
        if op.name in ("mul", "integer_pow", "square") and possible.low < 0:
            self.doubtful[id(op.params)] = op
        return possible

    def _is_in_range(self, op: Op, facts: Sequence[Range]) -> bool:
        limits, indices = list(index_limits(op).values()), [facts[k] for k in index_operands(op)]
        if len(indices) < len(limits):
            # One array holds the indices of several axes, and is usually joined from one array for each.
            made_by, parts = self._made_by.get(op.inputs[1], (op, ()))
            is_joined = made_by.name == "concatenate" and made_by.params["dimension"] == op.inputs[1].aval.ndim - 1
            indices = list(parts) if is_joined and len(parts) == len(limits) else indices * len(limits)
        return all(index.within(0, limit) for index, limit in zip(indices, limits, strict=False))

    def _select(self, op: Op, facts: Sequence[Range]) -> Range:
        which, *cases = facts
        (test, tested), (shift, shifted) = (self._made_by.get(slot, (op, ())) for slot in (op.inputs[0], op.inputs[-1]))
        # JAX lets a negative index count from the end with `where(k < 0, k + n, k)`.
        wraps = (test.name, shift.name) == ("lt", "add") and test.inputs[0] is shift.inputs[0] is op.inputs[1]
        if wraps and tested[1] == FALSE and which == Range(0, 1):
            return _spanning(0, cases[0].high, cases[0].low + shifted[1].low, shifted[1].high - 1)
        return _either(cases[int(max(0, which.low)) : int(which.high) + 1] or cases)

    def _result(self, op: Op, facts: Sequence[Range]) -> Range:
        name, (a, b) = op.params["name"] if op.name == "jit" else op.name, [*facts, ANY, ANY][:2]
        if op.has(Trait.MOVES):
            return _either(facts)
        if name == "gather" and op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return a if self._is_in_range(op, facts) else ANY
        if op.has(Trait.READS) or name in ("copy", "reduce_max", "reduce_min", "stop_gradient"):
            return a
        if name in ("eq", "ne", "lt", "le", "gt", "ge"):
            return _compare(name, a, b)
        if name == "convert_element_type" and not _is_bool(op.outputs[0].aval):
            return a
        if name == "select_n":
            return self._select(op, facts)
        if name == "iota":
            return Range(0, op.params["shape"][op.params["dimension"]] - 1)
        if name in ("argmax", "argmin"):
            return Range(0, op.inputs[0].aval.shape[op.params["axes"][0]] - 1)
        if name == "_randint" and len(facts) == 3:
            return _spanning(b.low, b.high, facts[2].high - 1)
        if ANY in facts:
            return ANY
        if name == "add":
            return Range(a.low + b.low, a.high + b.high)
        if name == "sub":
            return Range(a.low - b.high, a.high - b.low)
        if name == "neg":
            return Range(-a.high, -a.low)
        if name == "mul":
            return _spanning(*(x * y for x in a for y in b))
        if name in ("integer_pow", "square"):
            return _spanning(*(end ** op.params.get("y", 2) for end in (*a, min(max(0, a.low), a.high))))
        if name in ("max", "min"):
            return Range(*map(max if name == "max" else min, a, b))
        if name == "clamp":
            return Range(*map(min, map(max, a, b), facts[2]))
        if name == "and" and min(a.low, b.low) >= 0:
            return Range(0, min(a.high, b.high))
        if name == "div" and b.low > 0:
            return _spanning(*(math.trunc(x / y) for x in a for y in b))
        if name in ("rem", "remainder") and len(facts) == 2 and b.low > 0:
            return Range(0 if a.low >= 0 or name == "remainder" else 1 - b.high, b.high - 1)
        return ANY


def doubts(graph: Graph, inputs: Sequence[Range]) -> tuple[dict[int, Op], list[Range]]:
    """The operations that are not proved safe, by the id of their `params`, and the ranges of the outputs."""
    analysis = _Ranges()
    outputs = analysis.follow(graph, inputs)
    return analysis.doubtful, outputs

"""Rewrite a graph on small arrays as straight-line code on single numbers, which is what one GPU thread runs.

An array becomes a NumPy array of objects, each a traced scalar or a known number. Moving elements then costs nothing,
and sums and products become chains of arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax import lax

from jaxgames.compiler.backends.interface import Refusal
from jaxgames.tracing.arrays import shape_of
from jaxgames.tracing.flow import loop_operands
from jaxgames.tracing.graph import Graph, Op, Slot, Value, is_call
from jaxgames.tracing.primitives import REDUCTIONS, RUNNING_TOTALS, UPDATES, Trait
from jaxgames.tracing.ranges import index_limits, index_operands

# For each elementwise primitive that can be used: None to keep it, or a function of scalars to put in its place.
Arithmetic = Mapping[str, Callable[..., Value] | None]
DTYPES: tuple[np.dtype, ...] = tuple(map(np.dtype, (np.float32, np.int32, np.uint32, bool)))
_COMPOUND = (
    "argmax",
    "argmin",
    "cond",
    "dot_general",
    "empty",
    "empty2",
    "iota",
    "scan",
    "sort",
    *REDUCTIONS,
    *RUNNING_TOTALS,
)


def obstacle(op: Op, arithmetic: Arithmetic) -> str | None:
    """What keeps an operation from becoming scalar code, if anything does."""
    for inner in op.walk():
        is_known = inner.name in arithmetic or inner.name in _COMPOUND or is_call(inner)
        is_custom_scatter = inner.name == "scatter" and inner.bodies
        if not (is_known or inner.has(Trait.MOVES | Trait.READS | Trait.WRITES)) or inner.must_run or is_custom_scatter:
            return f"the operation {inner.name!r}"
        if inner.name == "sort" and inner.params["num_keys"] > 1:
            return "a sort by several keys"
        if inner.name == "rem" and inner.outputs[0].aval.dtype.kind == "f":
            return "a remainder of floats"
        for slot in (*inner.inputs, *inner.outputs):
            if slot.aval.dtype not in DTYPES:
                return f"the operation {inner.name!r} on {slot.aval.dtype}"
    return None


def _objects(values: Sequence[Value], shape: Sequence[int]) -> np.ndarray:
    # One by one, since NumPy would look inside a tracer.
    array = np.empty(len(values), object)
    for position, value in enumerate(values):
        array[position] = value
    return array.reshape(shape)


def _numbers(value: Value, slot: Slot) -> np.ndarray:
    return _objects(list(np.asarray(value, slot.aval.dtype).ravel()), slot.aval.shape)


def _is_known(element: Value) -> bool:
    return isinstance(element, np.generic)


def _moved(op: Op, x: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    params, shape = op.params, op.outputs[0].aval.shape
    match op.name:
        case "broadcast_in_dim":
            new_axes = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            return [np.broadcast_to(np.expand_dims(x, new_axes), shape)]
        case "reshape" | "squeeze":
            return [
                (x.transpose(params["dimensions"]) if op.name == "reshape" and params["dimensions"] else x).reshape(
                    shape
                )
            ]
        case "transpose":
            return [x.transpose(params["permutation"])]
        case "rev":
            return [np.flip(x, params["dimensions"])]
        case "slice":
            steps = params["strides"] or [1] * x.ndim
            index: Value = *map(slice, params["start_indices"], params["limit_indices"], steps), ...
            return [x[index]]
        case "concatenate":
            return [np.concatenate([x, *others], params["dimension"])]
        case "stack":
            return [np.stack([x, *others], params["axis"])]
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "unstack":
            return [np.moveaxis(x, params["axis"], 0)[k, ...] for k in range(len(op.outputs))]
        case "tile":
            return [np.tile(x, params["reps"])]
    padded = np.broadcast_to(others[0], shape).copy()
    for index in np.ndindex(x.shape):
        place = tuple(low + k * (gap + 1) for k, (low, _, gap) in zip(index, params["padding_config"], strict=True))
        if all(0 <= k < length for k, length in zip(place, shape, strict=True)):
            padded[place] = x[index]
    return [padded]


def _addresses(op: Op, operands: Sequence[np.ndarray]) -> Iterator[tuple[list[int], list[Value]]]:
    """For each element that is read or written: its place when all indices are zero, and its indices."""
    rank, moving = (
        operands[0].ndim,
        op.outputs[0] if op.has(Trait.READS) else op.inputs[2 if "scatter" in op.name else 1],
    )
    if op.name.startswith("dynamic_"):
        starts = [operands[k][()] for k in index_operands(op)]
        yield from ((list(index), starts) for index in np.ndindex(moving.aval.shape))
        return
    window, single, _, batching, index_batching = op.params["dimension_numbers"]
    long_axes = [axis for axis in range(rank) if axis not in (*single, *batching)]
    for index in np.ndindex(moving.aval.shape):
        which = tuple(k for axis, k in enumerate(index) if axis not in window)
        place = dict(zip(long_axes, (index[axis] for axis in window), strict=True))
        place |= {axis: which[other] for axis, other in zip(batching, index_batching, strict=True)}
        yield [place.get(axis, 0) for axis in range(rank)], list(operands[1][which])


class _Scalariser:
    def __init__(self, arithmetic: Arithmetic, most_operations: int) -> None:
        self.arithmetic, self.most_operations = arithmetic, most_operations
        # By function and operands, so that nothing is computed twice. The operands are kept to keep their ids.
        self._results: dict[tuple[object, ...], tuple[Value, Sequence[Value]]] = {}

    def _once(self, name: object, function: Callable[..., Value], *xs: Value) -> Value:
        key = name, *((x.dtype, x.tobytes()) if _is_known(x) else id(x) for x in xs)
        if key not in self._results:
            if len(self._results) >= self.most_operations:
                raise Refusal(f"a step takes more than {self.most_operations:,} operations on single numbers")
            self._results[key] = function(*xs), xs
        return self._results[key][0]

    def _do(self, function: Callable[..., Value], *xs: Value) -> Value:
        """One of `lax`'s binary operations."""
        if function in (lax.add, lax.mul):
            for x, other in (xs, xs[::-1]):
                if _is_known(x) and x == (function is lax.mul):
                    return other
        return self._once(function, self.arithmetic.get(function.__name__) or function, *xs)

    def _choose(self, which: Value, *cases: Value) -> Value:
        if _is_known(which):
            return cases[int(which)]
        if len(cases) == 1 or all(case is cases[0] for case in cases):
            return cases[0]
        if which.dtype == bool:
            return self._once("select", lax.select, which, cases[1], cases[0])
        is_last = self._do(lax.ge, which, which.dtype.type(len(cases) - 1))
        return self._choose(is_last, self._choose(which, *cases[:-1]), cases[-1])

    def _elementwise(self, op: Op, *xs: Value) -> Value:
        dtype = op.outputs[0].aval.dtype
        if op.name == "select_n":
            return self._choose(*xs)
        if op.name in ("copy", "stop_gradient") or (op.name == "convert_element_type" and xs[0].dtype == dtype):
            return xs[0]
        if op.name in ("add", "add_any", "mul"):
            return self._do(lax.mul if op.name == "mul" else lax.add, *xs)
        replacement = self.arithmetic[op.name]
        function = functools.partial(replacement, **op.params) if replacement else lambda *xs: op.bind(*xs)[0]
        return self._once((op.name, dtype, op.params.get("y"), op.params.get("rounding_method")), function, *xs)

    def _cases(self, op: Op, place: list[int], starts: list[Value]) -> Iterator[tuple[Value, tuple[int, ...]]]:
        """The places that an element may be at, each with whether it is."""
        clamps = op.name.startswith("dynamic_") or op.params["mode"] == lax.GatherScatterMode.CLIP
        clamps |= op.name == "gather" and op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
        limits = index_limits(op)

        def options(start: Value, limit: int) -> list[tuple[Value, int]]:
            if _is_known(start) or (clamps and not limit):
                k = min(max(int(start), 0), limit) if _is_known(start) else 0
                return [(np.True_, k)] if clamps or k == start else []
            tests = [
                lax.le if clamps and k == 0 else lax.ge if clamps and k == limit else lax.eq for k in range(limit + 1)
            ]
            return [(self._do(test, start, start.dtype.type(k)), k) for k, test in enumerate(tests)]

        for chosen in itertools.product(*map(options, starts, limits.values())):
            shifts = dict(zip(limits, (k for _, k in chosen), strict=True))
            tests = [test for test, _ in chosen if not _is_known(test)]
            holds = functools.reduce(functools.partial(self._do, lax.bitwise_and), tests) if tests else np.True_
            yield holds, tuple(k + shifts.get(axis, 0) for axis, k in enumerate(place))

    def _read(self, op: Op, *operands: np.ndarray) -> np.ndarray:
        def element(place: list[int], starts: list[Value]) -> Value:
            fill = op.params.get("fill_value")
            found = None if fill is None else op.outputs[0].aval.dtype.type(fill)
            for holds, index in self._cases(op, place, starts):
                found = operands[0][index] if found is None else self._choose(holds, found, operands[0][index])
            return found

        return _objects([element(*address) for address in _addresses(op, operands)], op.outputs[0].aval.shape)

    def _write(self, op: Op, *operands: np.ndarray) -> np.ndarray:
        result, updates = operands[0].copy(), operands[2 if "scatter" in op.name else 1]
        for update, (place, starts) in zip(updates.flat, _addresses(op, operands), strict=True):
            for holds, index in self._cases(op, place, starts):
                new = self._do(UPDATES[op.name], result[index], update) if op.name in UPDATES else update
                result[index] = self._choose(holds, result[index], new)
        return result

    def _fold(self, combine: Callable[..., Value], x: np.ndarray, axes: Sequence[int], out: Slot) -> np.ndarray:
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(out.aval.size, -1)
        if not rows.shape[1]:
            return _numbers(np.full(out.aval.shape, combine in (lax.mul, lax.bitwise_and)), out)
        return _objects([functools.reduce(functools.partial(self._do, combine), row) for row in rows], out.aval.shape)

    def _dot(self, op: Op, *operands: np.ndarray) -> np.ndarray:
        if {slot.aval.dtype for slot in (*op.inputs, *op.outputs)} not in ({DTYPES[0]}, {DTYPES[1]}):
            raise Refusal("a step has a matrix product of booleans, or of mixed dtypes")
        sides = []
        for x, summed, batch in zip(operands, *op.params["dimension_numbers"], strict=True):
            free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
            sides.append(
                x.transpose(*batch, *free, *summed).reshape(
                    [math.prod(x.shape[a] for a in axes) for axes in (batch, free, summed)]
                )
            )
        zero = op.outputs[0].aval.dtype.type(0)
        add, multiply = (functools.partial(self._do, function) for function in (lax.add, lax.mul))
        sums = [
            functools.reduce(add, map(multiply, a, b), zero)
            for left, right in zip(*sides, strict=True)
            for a in left
            for b in right
        ]
        return _objects(sums, op.outputs[0].aval.shape)

    def _comes_before(self, test: Callable[..., Value], a: Value, b: Value, nan: Value, number: Value) -> Value:
        """`test(a, b)`, or that `nan` is NaN and `number` is not."""
        if a.dtype.kind != "f":
            return self._do(test, a, b)
        is_nan = self._once("not", lax.bitwise_not, self._do(lax.eq, nan, nan))
        return self._do(
            lax.bitwise_or, self._do(test, a, b), self._do(lax.bitwise_and, is_nan, self._do(lax.eq, number, number))
        )

    def _sort(self, op: Op, *operands: np.ndarray) -> list[np.ndarray]:
        """Swaps of neighbours, which keep equal keys in order. NaN goes last."""
        results = [np.moveaxis(x, op.params["dimension"], -1).copy() for x in operands]
        *outer, length = results[0].shape
        for row, turn in itertools.product(np.ndindex(*outer), range(length)):
            for k in range(turn % 2, length - 1, 2):
                a, b = results[0][row][k : k + 2]
                swaps = self._comes_before(lax.lt, b, a, a, b)
                for values in (x[row] for x in results):
                    a, b = values[k : k + 2]
                    values[k], values[k + 1] = self._choose(swaps, a, b), self._choose(swaps, b, a)
        return [np.moveaxis(x, -1, op.params["dimension"]) for x in results]

    def _position(self, op: Op, x: np.ndarray) -> np.ndarray:
        """That of the first largest or smallest element, or of the first NaN."""

        def of_row(row: np.ndarray) -> Value:
            best, position = row[0], np.int32(0)
            for k, value in enumerate(row[1:], 1):
                wins = self._comes_before(lax.gt if op.name == "argmax" else lax.lt, value, best, value, best)
                best, position = self._choose(wins, best, value), self._choose(wins, position, np.int32(k))
            return position

        rows = np.moveaxis(x, op.params["axes"][0], -1).reshape(op.outputs[0].aval.size, -1)
        return _objects(list(map(of_row, rows)), op.outputs[0].aval.shape)

    def _scan(self, op: Op, *operands: np.ndarray) -> list[np.ndarray]:
        fixed, carry, scanned = loop_operands(op, operands)
        stacked = [np.empty(slot.aval.shape, object) for slot in op.outputs[len(carry) :]]
        for turn in range(op.params["length"])[:: -1 if op.params["reverse"] else 1]:
            results = self.evaluate(op.body, [*fixed, *carry, *(x[turn, ...] for x in scanned)])
            for rows, result in zip(stacked, results[len(carry) :], strict=True):
                rows[turn, ...] = result
            carry = results[: len(carry)]
        return carry + stacked

    def _each(self, function: Callable[..., Value], operands: Sequence[np.ndarray], out: Slot) -> np.ndarray:
        columns = [np.broadcast_to(x, out.aval.shape).ravel() for x in operands]
        return _objects(list(map(function, *columns)), out.aval.shape)

    def _apply(self, op: Op, *operands: np.ndarray) -> list[np.ndarray]:
        out = op.outputs[0]
        if max(slot.aval.size for slot in op.outputs) > self.most_operations:
            raise Refusal(f"a step has an array of shape {out.aval.shape}, which is too large for one thread")
        if is_call(op):
            return self.evaluate(op.body, operands)
        if op.has(Trait.MOVES):
            return _moved(op, *operands)
        if op.has(Trait.READS | Trait.WRITES):
            return [(self._read if op.has(Trait.READS) else self._write)(op, *operands)]
        if op.name in REDUCTIONS:
            return [self._fold(REDUCTIONS[op.name], operands[0], op.params["axes"], out)]
        if op.name in RUNNING_TOTALS:
            axis, order = op.params["axis"], slice(None, None, -1 if op.params["reverse"] else 1)
            rows = np.moveaxis(operands[0], axis, -1)[..., order]
            combine = functools.partial(self._do, RUNNING_TOTALS[op.name])
            totals = [
                total for row in np.ndindex(rows.shape[:-1]) for total in itertools.accumulate(rows[row], combine)
            ]
            return [np.moveaxis(_objects(totals, rows.shape)[..., order], -1, axis)]
        match op.name:
            case "dot_general":
                return [self._dot(op, *operands)]
            case "argmax" | "argmin":
                return [self._position(op, *operands)]
            case "empty" | "empty2":
                return [_numbers(np.zeros(out.aval.shape), out)]
            case "iota":
                return [_numbers(np.indices(out.aval.shape)[op.params["dimension"]], out)]
            case "sort":
                return self._sort(op, *operands)
            case "scan":
                return self._scan(op, *operands)
            case "cond":
                results = zip(*(self.evaluate(branch, operands[1:]) for branch in op.bodies["branches"]), strict=True)
                return [
                    self._each(self._choose, [operands[0], *cases], s)
                    for cases, s in zip(results, op.outputs, strict=True)
                ]
        return [self._each(functools.partial(self._elementwise, op), operands, out)]

    def evaluate(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return graph(inputs, self._apply, lambda slot: _numbers(slot.constant, slot))


def scalarised(graph: Graph, arithmetic: Arithmetic, most_operations: int) -> Graph:
    """The graph with one input for each element of each input, in order, and likewise for the outputs."""
    graph = graph.inlined(is_call).pruned()
    variable = graph.dependents(graph.inputs)
    ops = [op for op in graph.ops if op.must_run or not variable.isdisjoint(op.outputs)]
    for cause in filter(None, (obstacle(op, arithmetic) for op in ops)):
        raise Refusal(f"a step has {cause}")
    for slot in graph.inputs:
        if slot.aval.size > most_operations or slot.aval.dtype not in DTYPES:
            raise Refusal(f"a step reads an array of {slot.aval.dtype} and shape {slot.aval.shape}")

    rest = Graph(graph.inputs, tuple(ops), graph.outputs)
    known = [slot for slot in rest.reads() if slot not in variable and slot.constant is None]
    with jax.core.eval_context():
        values = jax.device_get(jax.jit(lambda: graph.between([], known)([]))()) if known else []

    def evaluate(*scalars: Value) -> list[Value]:
        remaining = iter(scalars)
        inputs = [_objects(list(itertools.islice(remaining, slot.aval.size)), slot.aval.shape) for slot in graph.inputs]
        whole = Graph((*graph.inputs, *known), rest.ops, rest.outputs)
        results = _Scalariser(arithmetic, most_operations).evaluate(whole, [*inputs, *map(_numbers, values, known)])
        return [element for result in results for element in result.flat]

    shapes = [shape_of(np.zeros((), slot.aval.dtype)) for slot in graph.inputs for _ in range(slot.aval.size)]
    return Graph.of(jax.make_jaxpr(evaluate)(*shapes)).inlined(is_call).pruned()

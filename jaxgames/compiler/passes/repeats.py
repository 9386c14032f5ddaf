"""Compute each value once. A step draws its data and then draws it again to differentiate it, for instance."""

import numpy as np

from jaxgames.tracing.arrays import is_key, is_traced
from jaxgames.tracing.graph import Graph, Op, Slot


def _identity(slot: Slot) -> object:
    """Equal constants count as one."""
    if slot.constant is None or is_traced(slot.constant) or is_key(slot.constant):
        return slot
    return slot.aval.dtype, slot.aval.shape, np.asarray(slot.constant).tobytes()


def without_repeats(graph: Graph) -> Graph:
    """The graph in which no operation is done twice on the same operands, however those were reshaped in between."""
    renamed: dict[Slot, Slot] = {}
    sources: dict[Slot, Slot] = {}
    results: dict[object, tuple[Slot, ...]] = {}
    ops = []
    for old in graph.ops:
        op = Op(
            old.primitive,
            old.params,
            tuple(renamed.get(slot, slot) for slot in old.inputs),
            old.outputs,
            old.has_effects,
        )
        if op.must_run or not op.outputs:
            ops.append(op)
            continue
        if op.only_reshapes:
            source = sources[op.outputs[0]] = sources.get(op.inputs[0], op.inputs[0])
            results.setdefault((_identity(source), source.aval.shape), (source,))
            key: object = _identity(source), op.outputs[0].aval.shape
        else:
            blanks = tuple(Slot(slot.aval) for slot in op.inputs)
            alone = Graph(blanks, (Op(op.primitive, op.params, blanks, op.outputs, False),), op.outputs)
            key = alone.text, *map(_identity, op.inputs)
        if results.setdefault(key, op.outputs) is op.outputs:
            ops.append(op)
        else:
            renamed.update(zip(op.outputs, results[key], strict=True))
    return Graph(graph.inputs, tuple(ops), tuple(renamed.get(slot, slot) for slot in graph.outputs)).pruned()

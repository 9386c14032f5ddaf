"""Remove the indexing that mapping over alike players leaves behind."""

from collections.abc import Callable

import jax
import numpy as np

from jaxgames.tracing.graph import Graph, Op, Value
from jaxgames.tracing.traced import retraced

# Constants larger than this are cheaper to compute than to store in the program.
_LARGEST_CONSTANT = 2**16
_UFUNCS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "convert_element_type": np.asarray,
    "eq": np.equal,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "sub": np.subtract,
}


def _takes_every_row(op: Op, indices: np.ndarray) -> bool:
    """Whether a gather is x[i] for i = 0, 1, …, N − 1."""
    operand, numbers = op.inputs[0].aval, op.params["dimension_numbers"]
    return (
        tuple(op.params["slice_sizes"]) == (1, *operand.shape[1:])
        and indices.shape[0] == operand.shape[0] == indices[..., 0].size
        and numbers.start_index_map[:1] == (0,)
        and 0 not in numbers.offset_dims
        and not numbers.operand_batching_dims
        and np.array_equal(indices[..., 0].ravel(), np.arange(len(indices)))
        and not indices[..., 1:].any()
    )


def _values(constants: Graph) -> list[np.ndarray]:
    """The results of a graph without inputs. NumPy does the usual ones, for which compiling would take far longer."""

    def in_numpy(op: Op, *operands: np.ndarray) -> list[np.ndarray]:
        out = op.outputs[0].aval
        if op.name in _UFUNCS:
            result = _UFUNCS[op.name](*operands)
        elif op.name == "iota":
            result = np.indices(out.shape, sparse=True)[op.params["dimension"]]
        elif op.name == "concatenate":
            result = np.concatenate(operands, op.params["dimension"])
        elif op.name == "broadcast_in_dim":
            kept = op.params["broadcast_dimensions"]
            result = np.expand_dims(operands[0], [axis for axis in range(out.ndim) if axis not in kept])
        else:
            result = np.reshape(operands[0], out.shape)
        return [np.broadcast_to(result, out.shape).astype(out.dtype)]

    def is_usual(op: Op) -> bool:
        is_known = op.only_reshapes or op.name in (*_UFUNCS, "broadcast_in_dim", "concatenate", "iota")
        return is_known and all(slot.aval.dtype in (np.int32, np.bool_) for slot in (*op.inputs, *op.outputs))

    if all(map(is_usual, constants.ops)):
        return constants([], in_numpy, lambda slot: np.asarray(slot.constant, slot.aval.dtype))
    with jax.core.eval_context():
        return jax.device_get(jax.jit(lambda: constants([]))())


def simplified(graph: Graph) -> Graph:
    """The graph without gathers and selections whose outcome is known from constants alone."""
    graph = graph.pruned()
    unknown = graph.dependents([*graph.inputs, *(slot for op in graph.ops if op.must_run for slot in op.outputs)])
    deciding = {op.outputs[0]: op.inputs[op.name == "gather"] for op in graph.ops if op.name in ("gather", "select_n")}
    deciding = {
        result: slot
        for result, slot in deciding.items()
        if result in unknown and slot not in unknown and slot.aval.size <= _LARGEST_CONSTANT
    }
    if not deciding:
        return graph
    known = dict(zip(deciding, _values(graph.between([], deciding.values())), strict=True))

    def apply(op: Op, *operands: Value) -> list[Value]:
        value = known.get(op.outputs[0]) if op.outputs else None
        if value is None:
            return op.bind(*operands)
        if op.name == "select_n" and value.size and (value == value.flat[0]).all():
            return [operands[1 + int(value.flat[0])]]
        if op.name == "gather" and _takes_every_row(op, value):
            return [jax.lax.reshape(operands[0], op.outputs[0].aval.shape)]
        if op.name == "gather" and _takes_every_row(op, value[::-1]):
            return [jax.lax.reshape(jax.lax.rev(operands[0], [0]), op.outputs[0].aval.shape)]
        return op.bind(operands[0], value) if op.name == "gather" else op.bind(value, *operands[1:])

    return retraced(graph.inputs, lambda *inputs: graph(inputs, apply))

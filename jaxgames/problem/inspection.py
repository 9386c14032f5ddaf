"""Mistakes in a game's functions that JAX would turn into a wrong number without a word."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxgames.problem import checks
from jaxgames.tracing.graph import Graph, Op, Slot, is_call
from jaxgames.tracing.traced import CACHE_SIZE, Traced, is_float, is_traced, shape_of


def check_captured(traced: Traced, name: str) -> None:
    for array in traced.captured:
        if is_float(array) and array.ndim and not is_traced(array):
            checks.require(~np.isnan(array), f"an array that {name} reads", "free of NaN", array)


def check_uses_key(sampler: Traced, trace_again: Callable[[], Traced]) -> None:
    """A draw that does not come from the key is made once, while tracing, and is then the same in every step."""
    graph = sampler.graph
    if graph.inputs[-1] in graph.reads() or is_traced(sampler):
        return
    pairs = zip(sampler.captured, trace_again().captured, strict=False)
    if "random_bits" in graph.primitives or not all(np.array_equal(a, b) for a, b in pairs if is_float(a)):
        raise ValueError("sample must draw from its `key` argument with jax.random, got one that draws without it")


def _index_limits(op: Op) -> list[int]:
    """The largest valid value of each index of a look-up that JAX would clamp."""
    if op.name == "dynamic_slice":
        axes = range(op.inputs[0].aval.ndim)
    elif op.name == "gather" and op.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        axes = op.params["dimension_numbers"].start_index_map
    else:
        return []
    return [op.inputs[0].aval.shape[axis] - op.params["slice_sizes"][axis] for axis in axes]


@functools.lru_cache(CACHE_SIZE)
def _index_program(graph: Graph, index: int, tables: tuple[int, ...]) -> tuple[list[Op], list[int], Any]:
    """The look-ups whose indices follow from `i` and tables of integers, the tables used, and their indices."""
    graph = graph.inlined(is_call)
    known = {graph.inputs[position] for position in (index, *tables)}
    unknown = graph.dependents(set(graph.inputs) - known)
    ops = [op for op in graph.ops if _index_limits(op) and unknown.isdisjoint(op.inputs[1:])]
    indices = [slot for op in ops for slot in op.inputs[1:]]
    read = graph.between(known, indices).reads()
    used = [position for position in tables if graph.inputs[position] in read]
    program = graph.between([graph.inputs[position] for position in (index, *used)], indices)
    return ops, used, jax.jit(jax.vmap(lambda i, arrays: program([i, *arrays]), (0, None)))


def check_indices(traced: Traced, name: str, params: list[Any], players: range) -> None:
    """Raise if a look-up such as x[i + 1] is out of range for some player."""
    values: list[Any] = [*traced.captured, None, *params]
    tables = tuple(
        position
        for position, value in enumerate(values)
        if hasattr(value, "dtype") and jax.numpy.issubdtype(value.dtype, np.integer) and not is_traced(value)
    )
    program = traced.graph, len(traced.captured), tables
    arrays = [values[position] for position in _index_program(*program)[1]]
    (_check_indices if arrays else _check_fixed_indices)(program, name, players, *arrays)


def check_constant_indices(traced: Traced, name: str) -> None:
    """`check_indices` for a function that has no player index."""
    inputs = traced.graph.inputs[: len(traced.captured)], traced.arguments
    index = Slot(jax.typeof(np.int32(0)))
    graph = Graph((*inputs[0], index, *inputs[1]), traced.graph.ops, traced.graph.outputs)
    check_indices(traced.replace(graph=graph), name, [], range(-1, 0))


def _check_indices(program: Any, name: str, players: range, *tables: Any) -> None:
    ops, _, evaluate = _index_program(*program)
    if not ops:
        return
    with jax.core.eval_context():
        found = iter(jax.device_get(evaluate(np.array(players, np.int32), tables)))
    for op in ops:
        indices = np.stack([next(found) for _ in op.inputs[1:]], -1) if op.name == "dynamic_slice" else next(found)
        outside = np.argwhere((indices < 0) | (indices > _index_limits(op)))
        if len(outside):
            index = indices[tuple(outside[0])]
            player = players[outside[0][0]]
            raise IndexError(
                f"{name} indexes an array of shape {op.inputs[0].aval.shape} out of range"
                f"{f' for player {player}' * (player >= 0)}, {f'at {index}' if index >= 0 else 'before its start'}; "
                "to wrap around write (i + 1) % players, and to stop at the end use jnp.minimum"
            )


_check_fixed_indices = functools.lru_cache(CACHE_SIZE)(_check_indices)


@functools.lru_cache(CACHE_SIZE)
def _step_dependence(graph: Graph) -> list[set[int]]:
    """For each output, the inputs that it uses and that its derivative does not."""
    shapes = [shape_of(slot.aval) for slot in graph.inputs]
    floats = [position for position, shape in enumerate(shapes) if is_float(shape)]

    def with_tangents(inputs: list[Any], tangents: list[Any]) -> Any:
        def call(*moving: Any) -> Any:
            changed = dict(zip(floats, moving, strict=True))
            return graph([changed.get(position, value) for position, value in enumerate(inputs)])

        return jax.jvp(call, [inputs[position] for position in floats], tangents)

    jaxpr = jax.make_jaxpr(with_tangents)(shapes, [shapes[position] for position in floats]).jaxpr

    def used_by(output: int) -> list[bool]:
        return dce_jaxpr(jaxpr, [position == output for position in range(len(jaxpr.outvars))])[1]

    found = []
    for output in range(len(graph.outputs)):
        value, slope = used_by(output), used_by(len(graph.outputs) + output)[len(shapes) :]
        found.append({position for position, smooth in zip(floats, slope, strict=True) if value[position] > smooth})
    return found


def step_inputs(sampler: Traced, action_leaves: int, must_be_smooth: bool) -> tuple[int, ...]:
    """The inputs of a sampler in which autodiff must be refused. A smooth sampler has no action among them."""
    inputs = sampler.graph.inputs
    if not must_be_smooth:
        return tuple(position for position, slot in enumerate(inputs) if is_float(slot.aval))
    actions = range(len(inputs) - 1 - action_leaves, len(inputs) - 1)
    dependence = _step_dependence(sampler.graph)
    for (path, _), steps in zip(jax.tree.leaves_with_path(sampler.out_shapes), dependence, strict=True):
        if not steps.isdisjoint(actions):
            raise ValueError(
                f"Reparameterized's sample must be differentiable in x, but z{jax.tree_util.keystr(path)} depends on "
                "x only through a step (a Bernoulli, Poisson or categorical draw, or rounding), so autodiff would "
                "find the wrong point; use jg.ScoreFunction(sample, log_prob), or jg.BlackBox(sample)"
            )
    return tuple(sorted(set().union(*dependence)))


@jax.custom_jvp
def refuse_derivative(value: Any) -> Any:
    return value


@refuse_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "cannot differentiate through draws that are not differentiable (a ScoreFunction, a BlackBox, or a discrete "
        "draw in a sampler): the result would miss how the distribution moves. Differentiate jg.nash or "
        "jg.expected_loss of a ScoreFunction game instead. A sampled equilibrium of a loss with a kink (min, max, abs) "
        "has no usable derivative either; smooth the kink, for instance with softplus"
    )

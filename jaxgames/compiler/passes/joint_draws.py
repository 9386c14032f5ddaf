"""Make alike draws together. Unlike players each have code of their own, and XLA takes long to compile a draw."""

import collections

import jax
import jax.numpy as jnp

from jaxgames.tracing.arrays import is_key
from jaxgames.tracing.graph import Graph, Op, Slot, Value, is_call
from jaxgames.tracing.primitives import HASH
from jaxgames.tracing.traced import retraced

_LEAST_DRAWS = 6


def _stacked(values: list[Value]) -> Value:
    """Arrays or keys. Keys go word by word, which `cheap_draws` can follow."""
    if not is_key(values[0]):
        return jnp.stack(values)
    words = zip(*(jnp.unstack(jax.random.key_data(key), axis=-1) for key in values), strict=True)
    return jax.random.wrap_key_data(jnp.stack(list(map(jnp.stack, words)), -1), impl=jax.random.key_impl(values[0]))


def _together(step: Graph, name: str, state: slice) -> Graph:
    """Alike operations become one, if they depend neither on the `state` nor on another of them."""
    ops = [op for op in step.ops if op.name == name]
    late = step.dependents([*step.inputs[state], *(slot for op in ops for slot in op.outputs)])
    kinds = collections.defaultdict[object, list[Op]](list)
    for op in ops:
        if late.isdisjoint(op.inputs):
            kinds[*(slot.aval for slot in (*op.inputs, *op.outputs))].append(op)
    groups = [alike for alike in kinds.values() if len(alike) >= _LEAST_DRAWS]
    if not groups:
        return step

    def evaluate(*inputs: Value) -> list[Value]:
        done: dict[Slot, Value] = {}
        for alike in groups:
            read = [slot for op in alike for slot in op.inputs]
            values = dict(zip(read, step.between(step.inputs, read)(inputs), strict=True))
            columns = zip(*(map(values.get, op.inputs) for op in alike), strict=True)
            results = jax.vmap(alike[0].bind)(*(_stacked(list(column)) for column in columns))
            for k, op in enumerate(alike):
                done.update(zip(op.outputs, (rows[k] for rows in results), strict=True))
        return step.between([*step.inputs, *done], step.outputs, effects=True)([*inputs, *done.values()])

    return retraced(step.inputs, evaluate)


def with_joint_draws(step: Graph, state: slice) -> Graph:
    """The hashes are joined, and then the function that makes them normal."""
    step = step.inlined(is_call)
    for name in ("random_bits", HASH, "erf_inv"):
        step = _together(step, name, state)
    return step

"""Let forward-mode autodiff pass a `custom_vjp`. Its rule is linear, so transposing it gives the forward one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxgames.tracing.arrays import is_float
from jaxgames.tracing.graph import Op, Value
from jaxgames.tracing.traced import Traced, retraced

_REVERSE_ONLY = "custom_vjp_call"


def _forward(op: Op, primals: tuple[Value, ...], tangents: tuple[Value, ...]) -> tuple[list[Value], list[Value]]:
    # What the rule closed over has no derivative.
    first = op.params["num_consts"] if op.name == _REVERSE_ONLY else 0
    moving = [k for k in range(first, len(primals)) if not isinstance(tangents[k], SymbolicZero)]

    def pushed(*arguments: Value) -> list[Value]:
        def call(*changed: Value) -> list[Value]:
            own = dict(enumerate(arguments[: len(primals)])) | dict(zip(moving, changed, strict=True))
            return list(filter(is_float, op.bind(*own.values())))

        floats, pull = jax.vjp(call, *(arguments[k] for k in moving))
        return jax.vjp(pull, jax.tree.map(jnp.zeros_like, floats))[1](arguments[len(primals) :])[0]

    # A rule often calls its own function, which a second derivative must pass too.
    graph = retraced([*op.inputs, *(op.inputs[k] for k in moving)], pushed).inlined()
    slopes, results = iter(graph([*primals, *(tangents[k] for k in moving)], _apply)), _apply(op, *primals)
    return results, [next(slopes) if is_float(y) else np.zeros(y.shape, jax.dtypes.float0) for y in results]


def _apply(op: Op, *operands: Value) -> list[Value]:
    if all(inner.name != _REVERSE_ONLY for inner in op.walk()):
        return op.bind(*operands)
    call = jax.custom_jvp(lambda *own: op.bind(*own))
    call.defjvp(functools.partial(_forward, op), symbolic_zeros=True)
    return call(*operands)


def with_forward_rules(traced: Traced) -> Traced:
    """The same function, with a forward rule for each operation that has or holds a `custom_vjp`."""
    if _REVERSE_ONLY not in traced.graph.primitives:
        return traced
    graph = traced.graph.inlined()
    return traced.unchecked(graph=retraced(graph.inputs, lambda *inputs: graph(inputs, _apply)))

"""A text that two graphs share only if they compute the same thing."""

import hashlib
import re
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

# jax.numpy's own jitted functions give the same jaxpr object on every trace.
_known: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def describe(graph: Any, graph_of: Callable[[Any], Any], derivatives: bool = True) -> str:
    names = {slot: f"{number}:{slot.aval.dtype}{slot.aval.shape}" for number, slot in enumerate(graph.inputs)}

    def operands(slots: Any) -> str:
        return ",".join(names.get(slot) or f"{slot.aval.dtype}={array_digest(slot.constant)}" for slot in slots)

    def parameter(value: Any) -> str:
        if isinstance(value, (Jaxpr, ClosedJaxpr)):
            if value in _known:
                return _known[value]
            text = describe(graph_of(_closed(value)), graph_of, derivatives)
            return _known.setdefault(value, text) if derivatives else text
        if isinstance(value, (tuple, list)):
            return f"({','.join(map(parameter, value))})"
        return array_digest(value) if isinstance(value, (np.ndarray, jax.Array)) else repr(value)

    lines = [operands(graph.inputs)]
    for op in graph.ops:
        params = op.params
        if op.name in ("custom_jvp_call", "custom_vjp_call"):
            # The rule is a new closure on every trace, so compare what it computes.
            params = {"call": params["call_jaxpr"], "rule": derivatives and _describe_rule(op, graph_of)}
        elif "callback" in params:
            # Its text may leave things out, as NumPy's does for long arrays.
            params = params | {
                "identity": f" at {id(getattr(params['callback'], 'callback_func', params['callback'])):#x}"
            }
        lines.append(f"{op.name}[{','.join(f'{k}={parameter(v)}' for k, v in params.items())}]{operands(op.inputs)}")
        for slot in op.outputs:
            names[slot] = str(len(names))
    return "\n".join([*lines, operands(graph.outputs)])


def _closed(jaxpr: Any) -> Any:
    if isinstance(jaxpr, ClosedJaxpr):
        return jaxpr
    variables = {"invars": [*jaxpr.constvars, *jaxpr.invars], "constvars": [], "outvars": jaxpr.outvars}
    return types.SimpleNamespace(jaxpr=types.SimpleNamespace(eqns=jaxpr.eqns, **variables), consts=[])


def _describe_rule(op: Any, graph_of: Callable[[Any], Any]) -> str:
    closed_over = op.params["num_consts"]

    def pull_back(*arguments: Any) -> Any:
        outputs, pull = jax.vjp(lambda *free: op.bind(*arguments[:closed_over], *free), *arguments[closed_over:])
        return pull(outputs)

    shapes = [jax.ShapeDtypeStruct(slot.aval.shape, slot.aval.dtype) for slot in op.inputs]
    try:
        return describe(graph_of(jax.make_jaxpr(pull_back)(*shapes)), graph_of, derivatives=False)
    except (TypeError, ValueError, NotImplementedError):
        return "not differentiable"


def array_digest(value: Any) -> str:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return repr(array.item()) if array.ndim == 0 else f"{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def portable_digest(text: str) -> str:
    """A digest that is the same in every process: memory addresses are left out."""
    return hashlib.sha256(re.sub(r" at 0x[0-9a-fA-F]+", "", text).encode()).hexdigest()

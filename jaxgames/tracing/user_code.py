"""Trace a function of the user's as it stands at this moment, and keep nothing that can change afterwards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxgames.tracing.arrays import is_integer, is_key, is_traced
from jaxgames.tracing.caches import Cache
from jaxgames.tracing.compiling import past_jax_caches
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.snapshot import Snapshot, snapshot
from jaxgames.tracing.traced import Traced, trace
from jaxgames.tracing.watch import watching
from jaxgames.types import Numbers, PyTree, Shapes

TOO_LARGE = (
    "holds the integer {value}, which does not fit in the {dtype} that JAX would wrap it into; make it a float, or "
    "call jax.config.update('jax_enable_x64', True)"
)
# A grid may give every cell a closure of its own.
_traces = Cache[Traced | str](most_entries=4096)
# What a list, a dict, NumPy or a name made of it raise for an integer that is traced.
_NEEDS_VALUE = (TypeError, KeyError, AttributeError, jax.errors.TracerIntegerConversionError)


class NeedsIndex(TypeError):
    """The function needs the value of a player's index, which was traced."""


def _with_constants(part: Any, change: Callable[[Numbers], Numbers]) -> Any:
    """A jaxpr, or a parameter that may hold some, with its constants changed at every depth."""
    if type(part) in (tuple, list):
        changed = [_with_constants(item, change) for item in part]
        return part if all(a is b for a, b in zip(changed, part, strict=True)) else type(part)(changed)
    if not isinstance(part, (Jaxpr, ClosedJaxpr)):
        return part
    original = jaxpr = part.jaxpr if isinstance(part, ClosedJaxpr) else part
    for number, eqn in enumerate(original.eqns):
        values = list(eqn.params.values())
        if (changed := _with_constants(values, change)) is not values:
            edited = eqn.replace(params=dict(zip(eqn.params, changed, strict=True)))
            jaxpr = jaxpr.replace(eqns=[*jaxpr.eqns[:number], edited, *jaxpr.eqns[number + 1 :]])
    if not isinstance(part, ClosedJaxpr) or not part.consts:
        return part if jaxpr is original else part.replace(jaxpr=jaxpr) if isinstance(part, ClosedJaxpr) else jaxpr
    return ClosedJaxpr(jaxpr, list(map(change, part.consts)))


def _with_own_arrays(jaxpr: ClosedJaxpr, seen: Snapshot) -> ClosedJaxpr:
    """The jaxpr with copies of the NumPy arrays that it closed over, which the user may go on to change.

    JAX narrows a 64-bit array once and reuses that copy for as long as anything holds it, so its copy may be old.
    """
    wide = [array for array in seen.arrays if array.ndim and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype]
    wide = [array for array in wide if array.dtype.kind in "fiuc"]
    narrowed = [jax.make_jaxpr(functools.partial(lambda given: given, array))().consts for array in wide]
    sources = {id(copy): array for copies, array in zip(narrowed, wide, strict=True) for copy in copies}

    def copied(constant: Numbers) -> Numbers:
        if isinstance(constant, jax.Array):
            return constant
        return np.array(sources.get(id(constant), constant), constant.dtype)

    return _with_constants(jaxpr, copied)


def overflowing(array: np.ndarray) -> np.ndarray:
    """The entries of an array of integers that JAX would wrap around."""
    if not is_integer(array) or (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return np.zeros(0, int)
    return array[array != array.astype(dtype)]


def _check_constants(traced: Traced, seen: Snapshot, name: str) -> None:
    for array in seen.arrays:
        if (large := overflowing(array)).size:
            wrapped = large.astype(jax.dtypes.canonicalize_dtype(large.dtype))
            slots = [*traced.graph.outputs, *(slot for op in traced.graph.walk() for slot in op.inputs)]
            for constant in [*traced.captured, *(slot.constant for slot in slots)]:
                if constant is not None and not is_traced(constant) and not is_key(constant):
                    values = np.asarray(constant)
                    for value in large[np.isin(wrapped.astype(values.dtype), values) & (values.dtype != bool)][:1]:
                        raise ValueError(
                            f"an array that {name} reads {TOO_LARGE.format(value=value, dtype=wrapped.dtype)}"
                        )


def _bytes_to_keep(traced: Traced | str, seen: Snapshot) -> int | None:
    if isinstance(traced, str):
        return seen.bytes_held
    # These hold on to a Python function, which may read other objects than an equal function does.
    if traced.graph.contains(Trait.CALLBACK) or "custom_vjp_call" in traced.graph.primitives or is_traced(traced):
        return None
    return seen.bytes_held + sum(array.nbytes for array in traced.captured) + len(traced.graph.text)


def trace_users(
    function: Callable[..., PyTree],
    *arguments: Shapes,
    name: str,
    reads: object,
    check: Callable[[Traced], None] | None = None,
    has_traced_index: bool = False,
    reuse: bool = True,
) -> Traced:
    """`trace`, for a function that runs Python of the user's. It is traced again only if it might now differ.

    Args:
        name: what to call the function in an error.
        reads: all that `function` closes over and the shapes of the arguments, or anything else that decides both.
        check: raises for a bad new trace.
        has_traced_index: whether to raise `NeedsIndex` where the cause may be that an integer is traced.
        reuse: whether an earlier trace may serve, in which case the function is not called.
    """
    seen = snapshot((name, reads))

    def trace_now() -> Traced | str:
        """The trace, or why it needs the index."""
        with past_jax_caches():
            try:
                with watching() as watch:
                    traced = trace(function, *arguments, edit=lambda jaxpr: _with_own_arrays(jaxpr, seen))
            except _NEEDS_VALUE as error:
                if not has_traced_index:
                    raise
                return f"{name} raised {type(error).__name__}: {error}"
            # JAX traces a custom derivative when it is first needed, and then keeps it. The text needs them all.
            if traced.graph.contains(Trait.CUSTOM_RULE):
                _ = traced.graph.text
        if has_traced_index and watch.inspected_an_integer:
            return f"{name} uses the value of `i` in Python: in a text, a condition or the index of a list"
        _check_constants(traced, seen, name)
        if check:
            check(traced)
        return traced

    found = (
        trace_now()
        if seen.key is None or not reuse
        else _traces.get(seen.key, trace_now, lambda new: _bytes_to_keep(new, seen))
    )
    if isinstance(found, str):
        raise NeedsIndex(found)
    return found

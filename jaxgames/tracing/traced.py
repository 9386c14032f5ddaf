"""Turn a Python function into a pytree, and compile by what functions compute instead of by their identity."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.tracing.graph import Graph, Slot
from jaxgames.tracing.node import Node

CACHE_SIZE = 128
_CACHING = ("jit", "cond", "scan", "while", "checkpoint", "remat2")
_cache_key, _serial = jax.make_user_context(0), itertools.count(1)
Function = TypeVar("Function", bound=Callable[..., Any])


class Traced(Node):
    """A function as traced once: its program is static, and the numbers that it closed over are leaves."""

    graph: Graph
    captured: list[Any]
    out_tree: Any

    @property
    def arguments(self) -> tuple[Slot, ...]:
        return self.graph.inputs[len(self.captured) :]

    @property
    def out_shapes(self) -> Any:
        return self.out_tree.unflatten([shape_of(slot.aval) for slot in self.graph.outputs])

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        expected, got = [slot.aval.shape for slot in self.arguments], [np.shape(leaf) for leaf in leaves]
        if expected != got:
            raise ValueError(f"this function of the game takes arrays of shapes {expected}, got {got}")
        leaves = [jnp.asarray(leaf, slot.aval.dtype) for leaf, slot in zip(leaves, self.arguments, strict=True)]
        return self.out_tree.unflatten(self.graph([*self.captured, *leaves]))


def shape_of(value: Any) -> jax.ShapeDtypeStruct:
    value = value if hasattr(value, "dtype") else np.asarray(value)
    return _shape(value.shape, value.dtype, jax.enable_x64.value)


@functools.lru_cache(8 * CACHE_SIZE)
def _shape(shape: tuple[int, ...], dtype: Any, x64: bool) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))


def is_traced(*trees: Any) -> bool:
    # Checks ask this of every number in every cell of a sweep, so the usual case skips the flattening.
    for tree in trees:
        if not isinstance(tree, (np.ndarray, np.generic, int, float)):
            for leaf in jax.tree.leaves(tree):
                if isinstance(leaf, jax.core.Tracer):
                    return True
    return False


def is_float(value: Any) -> bool:
    return _is_float_dtype(value.dtype) if hasattr(value, "dtype") else isinstance(value, float)


@functools.cache
def _is_float_dtype(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def full_precision() -> Any:
    """GPUs multiply matrices in TF32 unless asked. CPUs never do, and there asking picks a kernel ten times slower."""
    return jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest")


def trace(function: Callable[..., Any], *arguments: Any, capture_floats: bool = True) -> Traced:
    """Trace `function` afresh, so that it reads today's globals.

    With `capture_floats`, literal floats become leaves too, and a new number gives an equal program.
    """
    with full_precision():
        fresh = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)
        closed_jaxpr, shapes = fresh(*jax.tree.map(shape_of, arguments))
    graph = Graph.of(closed_jaxpr)
    # XLA turns a constant power such as 2.0 or 0.5 into far cheaper arithmetic.
    exponents = {op.inputs[1] for op in graph.ops if op.name == "pow"}

    def is_captured(slot: Slot) -> bool:
        value = slot.constant
        if value is None or isinstance(value, jax.Array) or slot.aval.shape:
            return value is not None
        return capture_floats and is_float(slot.aval) and not (slot in exponents and value in (-1, -0.5, 0.5, 2, 3))

    slots = [slot for slot in graph.reads() if is_captured(slot)]
    captured = [
        s.constant if isinstance(s.constant, jax.Array) else np.asarray(s.constant, s.aval.dtype) for s in slots
    ]
    for slot in slots:
        slot.constant = None
    return Traced(Graph((*slots, *graph.inputs), graph.ops, graph.outputs), captured, jax.tree.structure(shapes))


def trace_uncached(function: Callable[..., Any], *arguments: Any) -> Traced:
    """`trace`, past JAX's own caches: it remembers the functions given to its `jit`, `cond` and loops by identity."""
    traced = trace(function, *arguments)
    if not any(op.name in _CACHING and not op.is_from_library for op in traced.graph.ops):
        return traced
    with _cache_key(next(_serial)):
        return trace(function, *arguments)


def retraced(graph: Graph, evaluate: Callable[..., list[Any]]) -> Graph:
    """The graph of `evaluate(*inputs)`, which takes the inputs of this one, without what is unused."""
    shapes = (shape_of(slot.aval) for slot in graph.inputs)
    traced = Graph.of(jax.make_jaxpr(evaluate)(*shapes))
    return traced.between(traced.inputs, traced.outputs, effects=True)


@functools.lru_cache(CACHE_SIZE)
def _jitted(function: Callable[..., Any], structure: Any, options: tuple[tuple[str, Any], ...]) -> Any:
    def flat(*leaves: Any) -> Any:
        with full_precision():
            return function(*structure.unflatten(leaves), **dict(options))

    flat.__name__ = function.__name__
    return jax.jit(flat)


def compiled(function: Function) -> Function:
    """`jax.jit` with a bounded cache: positional arguments are pytrees and keywords are static."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        return _jitted(function, structure, tuple(options.items()))(*leaves)

    return cast(Function, call)

"""Call one traced function many times, with as little as possible to dispatch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.tracing.graph import Graph
from jaxgames.tracing.traced import CACHE_SIZE, is_traced, shape_of, trace


@functools.lru_cache(CACHE_SIZE)
def _jitted(graph: Graph) -> Any:
    return jax.jit(lambda packs, *arguments: graph([*(number for pack in packs for number in pack), *arguments]))


class FastCall:
    """Takes and gives flat lists of arrays. Each argument costs a microsecond, so captured numbers travel in packs."""

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        traced = trace(function, *example)
        graph = traced.graph.between(traced.graph.inputs, traced.graph.outputs, effects=True)
        used = graph.reads()
        captured = {slot: value for slot, value in zip(graph.inputs, traced.captured, strict=False) if slot in used}
        numbers = [slot for slot, value in captured.items() if isinstance(value, np.ndarray) and value.ndim == 0]
        packs = [[slot for slot in numbers if slot.aval.dtype == dtype] for dtype in (np.float32, np.float64)]
        arrays = [slot for slot in captured if not any(slot in pack for pack in packs)]
        self._call = _jitted(Graph((*packs[0], *packs[1], *arrays, *traced.arguments), graph.ops, graph.outputs))
        self._packs = jax.device_put([np.stack([captured[slot] for slot in pack]) for pack in packs if pack])
        self._arrays, self.out_tree = jax.device_put([captured[slot] for slot in arrays]), traced.out_tree

    def __call__(self, *leaves: Any) -> list[Any]:
        results: list[Any] = self._call(self._packs, *self._arrays, *leaves)
        return results


class Packing:
    """A pytree as few arrays: its floats of one dtype end to end, then its other leaves. Each result costs too."""

    def __init__(self, like: Any, dtype: np.dtype) -> None:
        self._shapes, self._structure = jax.tree.flatten(jax.tree.map(shape_of, like))
        self._packed = [shape.dtype == dtype for shape in self._shapes]
        self._empty = np.zeros(0, dtype)

    def pack(self, tree: Any) -> list[Any]:
        leaves = list(zip(jax.tree.leaves(tree), self._packed, strict=True))
        floats = jnp.concatenate([self._empty, *(leaf.ravel() for leaf, packed in leaves if packed)])
        return [floats, *(leaf for leaf, packed in leaves if not packed)]

    def unpack(self, arrays: list[Any]) -> Any:
        floats, others, leaves = arrays[0] if is_traced(arrays[0]) else np.asarray(arrays[0]), iter(arrays[1:]), []
        for shape, packed in zip(self._shapes, self._packed, strict=True):
            leaves.append(floats[: shape.size].reshape(shape.shape) if packed else next(others))
            floats = floats[shape.size :] if packed else floats
        return self._structure.unflatten(leaves)

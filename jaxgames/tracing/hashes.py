"""Use all four words of a Philox hash. JAX mixes them into one, and hashing is most of what a draw costs.

Four steps in a row draw their data with one key, and each takes its own word of every hash.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.tracing.arrays import is_key
from jaxgames.tracing.caches import cached
from jaxgames.tracing.graph import Graph, Op, Slot, Value
from jaxgames.tracing.primitives import HASH, HASH_WORDS
from jaxgames.types import Key, PyTree

# (a `random_bits` operation, its keys) -> its result.
_Bits = Callable[[Op, jax.Array], jax.Array]


class SharedKey(NamedTuple):
    """The key of the first of four steps, and which of them this is."""

    key: jax.Array
    word: jax.Array


def first_of_four(step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The step whose key this one draws with, and its word. `compiler/lanes/draws.py` looks for this very mask."""
    return step & np.int32(-HASH_WORDS), step & np.int32(HASH_WORDS - 1)


def _derived_keys(graph: Graph) -> set[Slot]:
    """The last input, and the keys that are made from it."""
    found = {graph.inputs[-1]}
    for op in graph.ops:
        if not found.isdisjoint(op.inputs):
            found.update(filter(lambda slot: is_key(slot.aval), op.outputs))
    return found


@cached
def only_draws_bits(graph: Graph) -> bool:
    """Whether the key, which is the last input, is split, moved and drawn from in the open, and put to no other use."""
    graph = graph.inlined()
    derived = _derived_keys(graph)

    def is_open(op: Op) -> bool:
        has_other_keys = any(is_key(slot.aval) and slot not in derived for slot in op.inputs)
        return op.name == "random_bits" or (derived.issuperset(op.outputs) and not (op.bodies or has_other_keys))

    uses = [op for op in graph.ops if not derived.isdisjoint(op.inputs)]
    return derived.isdisjoint(graph.outputs) and all(map(is_open, uses))


def _with_bits(function: Callable[[Key], PyTree], key: jax.Array, bits: _Bits) -> PyTree:
    traced, shapes = jax.make_jaxpr(lambda own: function(own), return_shape=True)(key)
    graph = Graph.of(traced).inlined()
    derived = _derived_keys(graph)

    def apply(op: Op, *operands: Value) -> list[Value]:
        return [bits(op, *operands)] if op.name == "random_bits" and op.inputs[0] in derived else op.bind(*operands)

    return jax.tree.structure(shapes).unflatten(graph([key], apply))


@cached
def _hash_of(shape: tuple[int, ...]) -> Graph:
    """From a key's data to the four words that JAX mixes for bits of this shape."""
    data = jax.ShapeDtypeStruct((2,), np.uint32)
    (wrap,) = jax.make_jaxpr(lambda own: jax.random.wrap_key_data(own, impl=HASH))(data).eqns
    graph = Graph.of(jax.make_jaxpr(lambda own: wrap.params["impl"].random_bits(own, 32, shape))(data)).inlined()
    return graph.between(graph.inputs, next(op.outputs for op in graph.ops if op.name == HASH))


def _words(keys: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """Each of shape (*that of the keys, *shape)."""

    def of_data(data: jax.Array) -> list[jax.Array]:
        return _hash_of(shape)([data]) if data.ndim == 1 else jax.vmap(of_data)(data)

    return of_data(jax.random.key_data(keys))


def drawn(function: Callable[[Key], PyTree], key: Key | SharedKey) -> PyTree:
    """`function(key)`. With a shared key, the function must be one that `only_draws_bits`."""
    if not isinstance(key, SharedKey):
        return function(key)

    def bits(op: Op, keys: jax.Array) -> jax.Array:
        out = op.outputs[0].aval
        if out.dtype.itemsize <= 4 and out.size:
            return lax.select_n(key.word, *_words(keys, op.params["shape"])).astype(out.dtype)
        # One word is too short, so each step gets a key of its own.
        first, second = jnp.unstack(jax.random.key_data(keys), axis=-1)
        return op.bind(
            jax.random.wrap_key_data(jnp.stack([first, second + key.word.astype(np.uint32)], -1), impl=HASH)
        )[0]

    return _with_bits(function, key.key, bits)


def normal_vector(key: jax.Array, size: int, dtype: np.dtype) -> jax.Array:
    """Standard normal draws from a Philox key. Each quarter of the vector takes its own word."""

    def bits(op: Op, key: jax.Array) -> jax.Array:
        out = op.outputs[0].aval
        if out.dtype.itemsize > 4:
            return op.bind(key)[0]
        words = jnp.concatenate(_words(key, (math.ceil(out.size / HASH_WORDS),)))
        return words[: out.size].reshape(out.shape).astype(out.dtype)

    return _with_bits(lambda own: jax.random.normal(own, (size,), dtype), key, bits)

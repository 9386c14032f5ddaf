"""The key of each seed, and games and algorithms whose numbers differ from seed to seed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import keys
from jaxgames.problem.prepare import cast
from jaxgames.tracing.traced import Traced, compiled, is_traced, shape_of, trace

_AT_ONCE = 16


def arrays_for(leaf: Any) -> Any:
    """NumPy, except for random keys, which it cannot hold."""
    return jnp if keys.is_key(leaf) else np


def on_host(leaf: Any) -> Any:
    return leaf if keys.is_key(leaf) or is_traced(leaf) else np.asarray(leaf)


class Flat(NamedTuple):
    """A pytree as NumPy leaves, of which those marked `by_seed` have the seeds on an extra first axis."""

    structure: Any
    leaves: list[Any]
    by_seed: tuple[bool, ...]
    shapes: tuple[Any, ...]

    @staticmethod
    def of(tree: Any, dtype: np.dtype | None = None) -> "Flat":
        leaves, structure = jax.tree.flatten(tree)
        leaves = leaves if dtype is None else cast(leaves, dtype)
        layout = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return Flat(structure, list(map(on_host, leaves)), (False,) * len(leaves), layout)

    def at(self, seed: int) -> Any:
        leaves = zip(self.leaves, self.by_seed, strict=True)
        return self.structure.unflatten([leaf[seed] if varies else leaf for leaf, varies in leaves])


@compiled
def _of_seeds(function: Traced, key: jax.Array, first: Any, *, by_seed: tuple[bool, ...]) -> list[Any]:
    def of_seed(seed: jax.Array) -> list[Any]:
        leaves = jax.tree.leaves(function(jax.random.fold_in(key, seed)))
        return [leaf if varies else None for leaf, varies in zip(leaves, by_seed, strict=True)]

    # One seed after another: batched LAPACK calls that run side by side can deadlock on a CPU.
    return jax.lax.map(of_seed, first + jnp.arange(_AT_ONCE, dtype=jnp.uint32))


@compiled
def _fixed_part(function: Traced, key: jax.Array, *, by_seed: tuple[bool, ...]) -> list[Any]:
    return [None if varies else leaf for leaf, varies in zip(jax.tree.leaves(function(key)), by_seed, strict=True)]


def over_seeds(function: Callable[[jax.Array], Any], key: jax.Array, seeds: int) -> Flat:
    """`function(fold_in(key, s))` for every seed s. What does not depend on the key is stored once."""
    traced = trace(function, key)
    graph = traced.graph.inlined()
    random = graph.dependents(graph.inputs[-1:])
    by_seed = tuple(slot in random for slot in graph.outputs)
    chunks = [_of_seeds(traced, key, np.uint32(s), by_seed=by_seed) for s in range(0, seeds, _AT_ONCE)]
    leaves = [
        arrays_for(chunks[0][k]).concatenate([chunk[k] for chunk in chunks])[:seeds]
        if fixed is None
        else on_host(fixed)
        for k, fixed in enumerate(_fixed_part(traced, key, by_seed=by_seed))
    ]
    layout = tuple((shape.shape, shape.dtype) for shape in (shape_of(slot.aval) for slot in graph.outputs))
    return Flat(traced.out_tree, leaves, by_seed, layout)


@compiled
def _words(key: jax.Array, first: Any, *, count: int) -> jax.Array:
    seeds = first + jnp.arange(count, dtype=jnp.uint32)
    return jax.vmap(lambda seed: keys.run_words(jax.random.fold_in(key, seed)))(seeds)


def key_words(key: jax.Array, seeds: int) -> np.ndarray:
    """The run key of every seed, as `solve` would derive it from `fold_in(key, seed)`."""
    return np.concatenate([_words(key, np.uint32(s), count=4096) for s in range(0, seeds, 4096)])[:seeds]

"""Remember what a function gave for a pytree, by the contents of its arrays."""

import functools
from typing import Any, cast

import jax

from jaxgames.tracing.fingerprint import array_digest
from jaxgames.tracing.traced import CACHE_SIZE, Function, Traced, shape_of


class _Contents:
    """Holds its tree only until that has served, so that the cache keeps no large arrays alive."""

    def __init__(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree)
        settings = jax.enable_x64.value, jax.default_device.value
        self.tree, self.key = tree, (structure, settings, *map(shape_of, leaves), *map(array_digest, leaves))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and self.key == other.key


def _calls_python(tree: Any) -> bool:
    """A callback may read anything."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Traced))
    return any("callback" in name for part in parts if isinstance(part, Traced) for name in part.graph.primitives)


def memoized(function: Function) -> Function:
    """For `function(concrete pytree, *hashable options)`, whose result is small and is never changed."""

    @functools.lru_cache(CACHE_SIZE)
    def known(contents: _Contents, *options: Any) -> Any:
        return function(vars(contents).pop("tree"), *options)

    @functools.wraps(function)
    def call(tree: Any, *options: Any) -> Any:
        return function(tree, *options) if _calls_python(tree) else known(_Contents(tree), *options)

    return cast(Function, call)

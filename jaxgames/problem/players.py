"""Joint values: a plain tuple with an entry per player, or arrays that hold the players on their first axis."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks
from jaxgames.tracing.node import Node
from jaxgames.tracing.traced import is_traced


def is_tuple(value: Any) -> bool:
    """Named tuples are pytrees of one player; only a plain tuple lists players."""
    return type(value) is tuple


def entries(value: Any) -> tuple[Any, ...]:
    """Each player's entry, or the one that all share."""
    return value if is_tuple(value) else (value,)


def count_players(x: Any) -> int:
    return len(x) if is_tuple(x) else len(jax.tree.leaves(x)[0])


def row(tree: Any, i: Any) -> Any:
    return jax.tree.map(lambda leaf: (jnp.asarray(leaf) if is_traced(i) else leaf)[i], tree)


def player(x: Any, i: Any) -> Any:
    """Player `i`'s entry of a joint action, whether `x` is a tuple, an array or a pytree of arrays."""
    if isinstance(i, (int, np.integer)) and not -count_players(x) <= i < count_players(x):
        raise IndexError(f"i must name one of the {count_players(x)} players, got {i}")
    return x[i] if is_tuple(x) else row(x, i)


def with_player(x: Any, i: Any, action: Any) -> Any:
    if is_tuple(x):
        return (*x[:i], action, *x[i + 1 :])
    chosen = jnp.arange(count_players(x), dtype=jnp.int32) == i
    return jax.tree.map(
        lambda leaf, own: jnp.where(chosen.reshape(-1, *[1] * np.ndim(own)), jnp.asarray(own)[None], leaf), x, action
    )


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def size(tree: Any) -> int:
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def vector(tree: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def unvector(flat: jax.Array, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([size(leaf) for leaf in leaves])
    parts = [flat[end - size(leaf) : end].reshape(np.shape(leaf)) for leaf, end in zip(leaves, ends, strict=True)]
    return structure.unflatten(parts)


def vectors(x: Any) -> Any:
    """Each player's action as a vector: a tuple of them, or a (players, dimension) array."""
    return tuple(map(vector, x)) if is_tuple(x) else jax.vmap(vector)(x)


def squared_norm(tree: Any) -> jax.Array:
    first, *others = [jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(tree)]
    return sum(others, first)


def subtract(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.subtract, a, b)


def add_scaled(a: Any, scale: Any, b: Any) -> Any:
    return jax.tree.map(lambda left, right: left + scale * right, a, b)


class PerPlayer(Node):
    value: Any


def per_player(value: Any) -> PerPlayer:
    """Mark a set, a step size or a schedule whose arrays have a leading player axis. Scalars in it are shared."""
    return PerPlayer(
        value if isinstance(value, Node) or callable(value) else checks.floats(value, "per_player's value")
    )


def setting(value: Any, i: Any) -> Any:
    """Player `i`'s version of a setting that is shared, a tuple, or marked by `per_player`."""
    if isinstance(value, PerPlayer):
        return jax.tree.map(lambda leaf: row(leaf, i) if np.ndim(leaf) else leaf, value.value)
    return value[i] if is_tuple(value) else value


def check_player_count(value: Any, name: str, players: int) -> None:
    if is_tuple(value) and len(value) != players:
        raise ValueError(f"{name} is a tuple, so it needs one entry for each of {players} players, got {len(value)}")
    if isinstance(value, PerPlayer):
        for leaf in jax.tree.leaves(value):
            if np.shape(leaf)[:1] not in ((), (players,)):
                raise ValueError(f"{name} is per_player, so its arrays need {players} rows, got shape {leaf.shape}")

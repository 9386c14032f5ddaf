"""A variational inequality on a flat vector: find x = proj(x − F(x))."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem.players import is_tuple, size, unvector, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.degree import degree
from jaxgames.tracing.node import Node
from jaxgames.tracing.traced import Traced, trace
from jaxgames.types import ByPlayer, Numbers, PyTree


def flattened(function: Callable[[Any], Any], like: PyTree) -> Traced:
    """A function of a pytree, traced as a function of its vector."""
    flat = jax.eval_shape(vector, like)
    return trace(lambda values: vector(function(unvector(values, like))), flat, capture_floats=False)


def joint_blocks(game: PreparedGame) -> np.ndarray:
    """A label for each coordinate of the joint action; those that a projection ties together share one."""
    labels, start = [], 0
    for i in range(game.players) if is_tuple(game.x0) else [None]:
        for leaf in jax.tree.leaves(game.x0 if i is None else game.x0[i]):
            owners = np.repeat(np.arange(game.players), size(leaf) // game.players) if i is None else [i] * size(leaf)
            tied = np.array([not game.set_of(j).separable for j in game.distinct_players])
            labels.append(
                np.where(tied[np.mod(owners, len(tied))], -1 - np.array(owners), start + np.arange(size(leaf)))
            )
            start += size(leaf)
    return np.unique(np.concatenate(labels), return_inverse=True)[1]


def is_negligible(residual: jax.Array, scale: jax.Array, roundings: float, slack: Numbers = 0) -> jax.Array:
    """Whether so many rounding errors explain a residual whose terms are of this size."""
    eps = float(jnp.finfo(residual.dtype).eps)
    return jnp.all(jnp.abs(residual) <= roundings * eps * (scale + eps / 4) + slack)


class Inequality(Node):
    """The field F and the projection.

    Attributes:
        blocks: the `joint_blocks` of the coordinates, or None if the projection treats each alone.
        slack: for a field that jumps, the size of its jumps.
    """

    field: Traced
    project: Traced
    blocks: ByPlayer
    slack: Traced | None

    @staticmethod
    def of(field: Any, project: Any, like: PyTree, blocks: np.ndarray, slack: Numbers = None) -> "Inequality":
        tied = None if len(set(blocks.tolist())) == len(blocks) else blocks.astype(np.int32)
        return Inequality(flattened(field, like), flattened(project, like), tied, slack and flattened(slack, like))

    @staticmethod
    def of_game(game: PreparedGame, field: Callable[[Any], Any], slack: Numbers = None) -> "Inequality":
        return Inequality.of(field, game.project, game.x0, joint_blocks(game), slack)

    @property
    def is_affine(self) -> bool:
        return degree(self.field) <= 1

    def pooled(self, values: jax.Array) -> jax.Array:
        """Each coordinate gets the largest value of its block."""
        return values if self.blocks is None else jax.ops.segment_max(values, self.blocks, len(values))[self.blocks]

    def residual(self, x: jax.Array, move: jax.Array) -> jax.Array:
        """x − proj(x − move), without losing a small move to rounding beside a large x."""
        projected = self.project(x - move)
        return jnp.where(projected == x - move, move, x - projected)

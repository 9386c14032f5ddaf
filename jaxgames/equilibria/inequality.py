"""A variational inequality on a flat vector: find x = proj(x − F(x)). F, the players' gradients, is the *field*."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem.players import is_tuple, size, unvector, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.degree import degree
from jaxgames.tracing.node import Node
from jaxgames.tracing.traced import Traced, trace
from jaxgames.types import Array, JointAction, Numbers, PyTree

Function = Callable[[jax.Array], jax.Array]


def traced_at(function: Callable[[jax.Array], PyTree], like: PyTree) -> Traced:
    """A function of a vector as long as the pytree `like`."""
    return trace(function, jax.eval_shape(vector, like), capture_floats=False)


def flattened(function: Callable[[PyTree], PyTree], like: PyTree) -> Traced:
    """A function of a pytree, traced as a function of its vector."""
    return traced_at(lambda values: vector(function(unvector(values, like))), like)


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


def tied_or_none(blocks: np.ndarray) -> np.ndarray | None:
    return None if len(np.unique(blocks)) == len(blocks) else blocks.astype(np.int32)


def epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def finite_or_zero(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def first_positive(*candidates: jax.Array) -> jax.Array:
    """For each entry, the first candidate that is positive there, or else 1."""
    chosen = jnp.ones_like(candidates[0])
    for candidate in reversed(candidates):
        chosen = jnp.where(candidate > 0, candidate, chosen)
    return chosen


def norm(values: jax.Array) -> jax.Array:
    """The Euclidean norm, without overflow or underflow."""
    largest = jnp.abs(values).max()
    return largest * jnp.linalg.norm(values / first_positive(largest))


def is_negligible(residual: jax.Array, scale: jax.Array, roundings: float, slack: Numbers = 0) -> jax.Array:
    """Whether so many rounding errors explain a residual whose terms are of this size."""
    eps = epsilon(residual)
    return jnp.all(jnp.abs(residual) <= roundings * eps * (scale + eps / 4) + slack)


def scrambled(rows: int, like: jax.Array) -> jax.Array:
    """Fixed rows of numbers between 0.5 and 1 in size, with signs that follow no pattern."""
    index = jnp.arange(1, rows * like.size + 1, dtype=jnp.uint32).reshape(rows, like.size)
    for _ in range(2):
        index = (index ^ (index >> 15)) * np.uint32(0x9E3779B1)
    share = (index >> 8).astype(like.dtype) / 2**24
    return jnp.where(share < 0.5, share - 1, share)


class Inequality(Node):
    """The field and the projection.

    Attributes:
        estimate: gives F(x) and its *slack*. Sampling can make F a staircase, which need come no nearer to zero than
            that. The slack of any other field is zero.
        blocks: the `joint_blocks` of the coordinates, or None if the projection treats each alone.
        slopes: gives the Jacobian of F, where autodiff would not.
    """

    estimate: Traced
    project: Traced
    blocks: Array | None
    slopes: Traced | None = None

    @staticmethod
    def of_game(game: PreparedGame, field: Callable[[JointAction], JointAction]) -> "Inequality":
        estimate = traced_at(lambda x: (vector(field(unvector(x, game.x0))), jnp.zeros_like(x)), game.x0)
        return Inequality(estimate, flattened(game.project, game.x0), tied_or_none(joint_blocks(game)))

    def field(self, x: jax.Array) -> jax.Array:
        return self.estimate(x)[0]

    @property
    def is_affine(self) -> bool:
        return degree(self.estimate) <= 1

    def pooled(self, values: jax.Array) -> jax.Array:
        """Each coordinate gets the largest value of its block."""
        return values if self.blocks is None else jax.ops.segment_max(values, self.blocks, len(values))[self.blocks]

    def summed(self, values: jax.Array) -> jax.Array:
        """Each coordinate, along the first axis, gets the sum over its block."""
        return values if self.blocks is None else jax.ops.segment_sum(values, self.blocks, len(values))[self.blocks]

    def residual(self, x: jax.Array, move: jax.Array) -> jax.Array:
        """x − proj(x − move), without losing a small move to rounding beside a large x."""
        projected = self.project(x - move)
        return jnp.where(projected == x - move, move, x - projected)

    def lengths(self, x: jax.Array, start: jax.Array) -> jax.Array:
        """What the precision of each coordinate is relative to: its size, with floors for a solution at zero."""
        own, eps = jnp.abs(x) + 1e-3 * jnp.abs(start), epsilon(x)
        return self.pooled(own + eps * own.max() + float(jnp.finfo(x.dtype).tiny) / eps**2)

    def sizes(self, x: jax.Array, start: jax.Array) -> jax.Array:
        """A first guess at how far each coordinate has to go. One that is about zero borrows from the others."""
        own = self.pooled(jnp.abs(x) + 1e-2 * jnp.abs(start))
        own = jnp.where(own > 1e-6 * own.max() + 1e-20, own, 0)
        return first_positive(own, own.max())

    def spread(self, values: jax.Array, center: jax.Array) -> jax.Array:
        """How far each coordinate of the field strays from `center`, over the rows of `values`."""
        return self.pooled(finite_or_zero(jnp.abs(values - center[None])).max(0))

    def around(self, x: jax.Array, radius: jax.Array) -> jax.Array:
        """A few feasible points within the radius, in opposite pairs."""
        offsets = jnp.concatenate([jnp.ones_like(x)[None], scrambled(3 if x.size > 1 else 0, x)]) * radius[None]
        return jax.vmap(self.project)(x[None] + jnp.concatenate([offsets, -offsets]))

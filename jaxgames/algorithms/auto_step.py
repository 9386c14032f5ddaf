"""The default step size, which each coordinate finds for itself, whatever its units and those of the loss.

η_t = reach / sqrt(power · t). The *power* is the recent mean square of the gradient, and the *reach* a multiple of the
farthest that the coordinate has lately been from its own trailing mean. While it travels, the reach grows by a factor
in every step. Once only noise moves it, the reach shrinks with its jitter, which leaves η_t near C / (curvature · t).
"""

import jax
import jax.numpy as jnp

from jaxgames.problem.players import vector
from jaxgames.problem.sets import Set
from jaxgames.tracing.node import Node
from jaxgames.types import Action, Numbers, PyTree, Step

# The age at the first step, so that the first steps are a fraction of the reach.
_HEAD_START = 16
# At step t, what was known at step s keeps a weight of (s / t) to these powers.
_POWER_FADING, _ANCHOR_FADING, _REACH_FADING = 6, 4, 2
# A gradient counts for at most this many times the root of all recent squares together.
_CLIP = 2
# The agreement is a mean over at least so many steps. So many standard errors below zero, the steps are too long.
_FEWEST_TURNS, _ZIGZAG = 10, 3.5


def _pooled(feasible: Set, function: PyTree, *trees: Action) -> PyTree:
    """`function` of each coordinate. A projection that ties them needs one step size, and so gets the sum."""
    each = jax.tree.map(function, *trees)
    return (
        each
        if feasible.separable
        else jax.tree.map(lambda leaf: jnp.broadcast_to(vector(each).sum(), leaf.shape), each)
    )


def _root(squares: jax.Array) -> jax.Array:
    """With a derivative at zero that is not NaN."""
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), squares)


class AutoStep(Node):
    """One player's memory. Each field is shaped like its action.

    Attributes:
        anchor: the trailing mean of the action.
        last: the last gradient.
        agreement: near 1 while the gradient keeps its direction, and near −1 while steps overshoot.
    """

    reach: Action
    power: Action
    anchor: Action
    last: Action
    agreement: Action

    @staticmethod
    def start(action: Action, feasible: Set, length: Numbers) -> "AutoStep":
        """`length` is a distance in the action's units that the method knows, or None."""
        low, high = (feasible.project(jax.tree.map(lambda leaf, far=far: leaf + far, action)) for far in (-1e18, 1e18))
        sizes = jax.tree.map(_root, _pooled(feasible, jnp.square, action))

        def reach(size: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
            is_bounded = (high > low) & (high - low < 1e17)
            width = jnp.where(is_bounded, high - low, jnp.inf)
            # With nothing to go by, too short a reach costs a few steps, and too long a one may cost the run.
            unknown = jnp.where(is_bounded, 1e-3 * width, 1e-6)
            own = jnp.where(size > 0, 0.1 * jnp.minimum(size, width), unknown)
            return own if length is None else jnp.maximum(own, jnp.minimum(length, width)).astype(size.dtype)

        zeros = jax.tree.map(jnp.zeros_like, action)
        return AutoStep(jax.tree.map(reach, sizes, low, high), zeros, action, zeros, zeros)

    def move(
        self, action: Action, gradient: Action, direction: Action, feasible: Set, age: Step, stretch: float
    ) -> tuple[Action, Action, "AutoStep"]:
        """The move against `direction`, the step size that it stands for, and the memory after this `gradient`.

        Args:
            age: the number of steps that the method remembers.
            stretch: the reach, as a multiple of the distance from the anchor.
        """
        gradient, direction = feasible.along(gradient), feasible.along(direction)
        squares = _pooled(feasible, jnp.square, gradient)
        distances = _pooled(feasible, lambda x, anchor: (x - anchor) ** 2, action, self.anchor)
        turns = _pooled(feasible, jnp.multiply, gradient, self.last)
        power_rate, turn_rate = _POWER_FADING / (age + _POWER_FADING), 1 / (_FEWEST_TURNS + age / 16)
        anchor_rate, reach_rate = (fading / (age + _HEAD_START) for fading in (_ANCHOR_FADING, _REACH_FADING))
        zigzag, limits = -_ZIGZAG * jnp.sqrt(turn_rate / 2), jnp.finfo(age.dtype)

        def of_leaf(x: jax.Array, slope: jax.Array, square: jax.Array, *parts: jax.Array) -> list[jax.Array]:
            distance, turn, reach, power, anchor, agreement = parts
            agreement += turn_rate * (jnp.sign(turn) - agreement)
            kept = jnp.where(agreement < zigzag, 0.6, 1).astype(x.dtype)
            reach = kept * jnp.maximum(reach * (1 - reach_rate), stretch * _root(distance))
            # A coordinate that has come to rest must be able to start again.
            reach = jnp.maximum(
                reach, float(100 * limits.eps * feasible.separable) * jnp.abs(x) + float(limits.tiny) ** 0.5
            )
            # The step size rests on earlier gradients alone, so that a large draw counts in full, up to the clip.
            power = jnp.where(power > 0, power, square)
            most = _CLIP**2 * power / power_rate
            share = jnp.where(square > most, _root(most / jnp.where(square > most, square, 1)), 1)
            # An overflowed square must show as divergence, not as a step of zero.
            size = reach * jax.lax.rsqrt(jnp.where(power > 0, power, 1) * (age + _HEAD_START)) + 0 * square
            power += power_rate * (jnp.minimum(square, most) - power)
            anchor = x + kept * (1 - anchor_rate) * (anchor - x)
            return [-size * share * slope, size, reach, power, anchor, jnp.where(kept < 1, 0.85 * zigzag, agreement)]

        parts = action, direction, squares, distances, turns, self.reach, self.power, self.anchor, self.agreement
        structures = jax.tree.structure(action), jax.tree.structure([0] * 6)
        move, size, reach, power, anchor, agreement = jax.tree.transpose(*structures, jax.tree.map(of_leaf, *parts))
        return move, size, AutoStep(reach, power, anchor, gradient, agreement)

    @staticmethod
    def continuing(action: Action, step_size: Numbers, power: Numbers, age: Numbers) -> "AutoStep":
        """The memory that goes on with this step size, after gradients of this mean square."""
        reach, zeros = step_size * jnp.sqrt(power * (age + _HEAD_START)), jax.tree.map(jnp.zeros_like, action)
        return AutoStep(
            *(jax.tree.map(lambda leaf, v=v: leaf + v, zeros) for v in (reach, power)), action, zeros, zeros
        )

    def shortened(self, action: Action, should: jax.Array) -> "AutoStep":
        """With half the reach, and an anchor that does not restore it."""
        kept = jnp.where(should, 0.5, 1).astype(vector(action).dtype)
        anchor = jax.tree.map(lambda x, anchor: x + kept * (anchor - x), action, self.anchor)
        return self.replace(reach=jax.tree.map(lambda reach: kept * reach, self.reach), anchor=anchor)

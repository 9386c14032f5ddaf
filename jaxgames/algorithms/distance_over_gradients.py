"""The step size "distance_over_gradients", after Ivgi, Hinder and Carmon, "DoG is SGD's Best Friend"."""

import jax
import jax.numpy as jnp

from jaxgames.problem.players import add_scaled, squared_norm, subtract
from jaxgames.tracing.node import Node
from jaxgames.types import Action, JointAction, Numbers, PyTree

NAME = "distance_over_gradients"
# Shares of 1 + ‖x‖: the length of the first step, and the least reach of a player that forgets.
FIRST_REACH, LEAST_REACH = 0.1, 1e-4


def _norm(action: Action) -> Numbers:
    """With a derivative at zero that is not NaN."""
    squared = squared_norm(action)
    return jnp.where(squared > 0, jnp.sqrt(jnp.where(squared > 0, squared, 1)), squared)


class DistanceOverGradients(Node):
    """One player's η_t = reach / sqrt(energy), which does not change when its loss is rescaled.

    Attributes:
        reach: the farthest that the player has been from its start.
        energy: the sum of its squared gradients.
        anchor: for a method that forgets, a trailing mean of its actions, which takes the place of the start. Reach and
            energy then fade too, so the step size settles at one that follows a drift.
    """

    reach: Numbers
    energy: Numbers
    anchor: Action

    @staticmethod
    def start(action: Action, discount: Numbers) -> "DistanceOverGradients":
        reach = FIRST_REACH * (1 + _norm(action))
        return DistanceOverGradients(reach, jnp.zeros_like(reach), None if discount is None else action)

    def after(self, action: Action, start: JointAction, gradient: PyTree, discount: Numbers) -> "DistanceOverGradients":
        reach, energy, anchor = self.reach, self.energy, self.anchor
        if discount is not None:
            reach, energy = jnp.maximum(discount * reach, LEAST_REACH * (1 + _norm(action))), discount * energy
            start = anchor = add_scaled(anchor, 1 - discount, subtract(action, anchor))
        return DistanceOverGradients(
            jnp.maximum(reach, _norm(subtract(action, start))), energy + squared_norm(gradient), anchor
        )

    @property
    def step_size(self) -> Numbers:
        # An overflowed sum must show as divergence, not as a step of zero.
        return self.reach * jax.lax.rsqrt(jnp.where(self.energy > 0, self.energy, 1)) + 0 * self.energy

"""Find where a drawn loss switches from one formula to another, which autodiff does not see."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgames.equilibria.linearization import finite_or_zero
from jaxgames.problem import keys
from jaxgames.problem.players import unvector, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing import switches
from jaxgames.tracing.traced import trace
from jaxgames.types import JointAction, Player, PyTree

# The half-width of a secant, as a share of 1 + |x|.
SECANT = 0.03


def has_switch(game: PreparedGame, *, in_gradient: bool) -> bool:
    """Whether the noise and the actions together decide a case of some loss (a possible jump), or of its gradient."""

    def drawn(x: JointAction, elsewhere: JointAction, key: jax.Array) -> PyTree:
        def of_player(i: Player) -> PyTree:
            distribution = game.distribution_of(i)

            def loss(y: JointAction) -> jax.Array:
                return game.loss_of(i)(
                    y, distribution.sample(game.params, i, y if distribution.smooth else elsewhere, key)
                )

            return game.own_gradient(loss, x, i) if in_gradient else loss(x)

        return game.map(of_player)

    traced = trace(drawn, game.x0, game.x0, keys.key_shape(), capture_floats=False)
    return switches.has_switch(traced, slice(len(jax.tree.leaves(game.x0))), slice(-1, None))


def with_secant_slopes(field: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same values, with the slope of the trend: a sampled field with kinks in the loss is a staircase."""

    def smoothed(x: JointAction) -> JointAction:
        fixed = jax.lax.stop_gradient(vector(x))
        widths = SECANT * (1 + jnp.abs(fixed))
        moves = jnp.concatenate([0 * widths[None], jnp.diag(widths), -jnp.diag(widths)])
        values = jax.lax.map(lambda move: vector(field(unvector(fixed + move, x))), moves)
        above, below = jnp.split(values[1:], 2)
        return unvector(values[0] + (vector(x) - fixed) @ finite_or_zero((above - below) / (2 * widths[:, None])), x)

    return smoothed

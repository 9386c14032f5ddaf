"""Whether a game can give a method what that uses."""

import warnings

import jax.numpy as jnp
import numpy as np

from jaxgames.algorithms.protocol import Algorithm
from jaxgames.equilibria.jumps import checked_for_jumps
from jaxgames.equilibria.points import takes_data_as_given
from jaxgames.problem.held_game import held_game
from jaxgames.problem.holding import Hold
from jaxgames.problem.prepare import prepare
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.arrays import is_traced
from jaxgames.tracing.switches import has_switch

# A jump on the way through the state shows after a few steps as well as in the long run.
_HELD_STEPS = 16
_WITHOUT_W = (
    "derivative_free, adaptive_gradient, certainty_equivalent, repeated_gradient and repeated_retraining do not"
)


def looks_ahead(algorithm: Algorithm) -> bool:
    """Whether some player's w is to include the effect through the state."""
    return algorithm.uses == "gradient" and not np.all(algorithm.myopic)


def _switches(game: PreparedGame, *names: str) -> bool:
    """Whether the actions, the params or the data choose between cases in these functions."""
    return any(
        has_switch(own.traced, slice(1, -1 if name == "sample" else None))
        for i in game.distinct_players
        for name, own in game.traces_of(i)
        if name in names
    )


def _checked_through_state(game: PreparedGame) -> PreparedGame:
    world = game.world
    if not (_switches(game, "sample", "loss") or has_switch(world.moves, slice(-2))):
        return game
    live = jnp.pad(game.dynamics.fades, (0, len(world.start.flat) - len(game.dynamics.fades)), constant_values=True)
    try:
        held = prepare(held_game(game, Hold(world.unchecked(arrays=[]), live, _HELD_STEPS)))
        held.require_gradient("a method that uses w")
        checked = checked_for_jumps(held)
    except ValueError as error:
        error.add_note("Here w includes the effect through the state of the dynamics; myopic=True leaves that out.")
        raise
    return game.unchecked(x0=checked.x0) if is_traced(checked.x0) else game


def checked_for(game: PreparedGame, algorithm: Algorithm) -> PreparedGame:
    """The game, if it can give the algorithm what that uses."""
    if algorithm.uses == "loss":
        return game
    if algorithm.uses == "data":
        # Such a method never differentiates the sampler, though it may differentiate the loss in the data.
        frozen = takes_data_as_given(algorithm.target or "nash") or _switches(game, "sample")
        return checked_for_jumps(game, frozen=frozen)
    game.require_gradient(type(algorithm).__name__, _WITHOUT_W)
    game = checked_for_jumps(game)
    if game.dynamics is None or not looks_ahead(algorithm):
        return game
    if not game.dynamics.layout.has_slope:
        warnings.warn(
            "w leaves out the effect through the state, because JAX cannot differentiate these dynamics (they have a "
            "callback, for instance); pass myopic=True to accept that",
            stacklevel=2,
        )
    return _checked_through_state(game) if game.remembers else game

"""What a joint action costs the players, and what each would gain by leaving it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.expectation import SAMPLES, Expectation, Group, standing
from jaxgames.equilibria.points import (
    Equilibrium,
    EquilibriumError,
    checked,
    minimize,
    nash,
    player_batch,
    ready,
    social_optimum,
)
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import player, size, vector, with_player
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.arrays import is_traced
from jaxgames.tracing.compiling import compiled
from jaxgames.types import Action, JointAction, Key, Player


def _arguments(
    game: Game, purpose: str, x: JointAction, key: Key | None, derivative: bool = True
) -> tuple[PreparedGame, Any, jax.Array]:
    game = ready(game, purpose) if derivative else standing(game, purpose, derivative=False)
    return game, game.as_action(x.x if isinstance(x, Equilibrium) else x, "x"), keys.fixed_or(key)


@compiled
def _expected_loss(game: PreparedGame, x: JointAction, key: jax.Array, *, samples: int) -> jax.Array:
    expectation = Expectation(game.unconstrained(), key, samples)
    return expectation.game.map_numbers(lambda i: expectation.loss(i, game.players_only(x)))


def expected_loss(game: Game, x: JointAction, *, key: Key | None = None, samples: int = SAMPLES) -> jax.Array:
    """L_i(x) for each player. `key` and `samples` are as in `nash`."""
    arguments = _arguments(game, "expected_loss", x, key, derivative=False)
    return _expected_loss(*arguments, samples=checks.count(samples, "samples"))


def _respond(game: PreparedGame, expectation: Expectation, i: Player, x: JointAction) -> Equilibrium:
    feasible, own = expectation.game.set_of(i), player(x, i)

    def constraint(action: Action) -> jax.Array:
        def g(y: JointAction) -> jax.Array:
            return game.origin.constraint(game.params, y)

        # A constraint that the others break only by rounding must not leave this player without any choice.
        rounding = 1000 * jnp.finfo(game.dtype).eps * (1 + jnp.abs(jax.jvp(g, [x], [x])[1]))
        return g(with_player(x, i, action)) - jax.lax.stop_gradient(jnp.where((g(x) > 0) & (g(x) <= rounding), g(x), 0))

    def gradient(action: Action, group: Group) -> Action:
        return expectation.gradient(i, with_player(x, i, action), group=group)

    blocks = np.arange(size(own)) * feasible.separable
    found = minimize(expectation, gradient, feasible.project, own, blocks, game.origin and constraint)
    return found.replace(x=found.x[0], stderr=found.stderr[0])


@compiled
def _best_response(
    game: PreparedGame, x: JointAction, key: jax.Array, *index: Player, i: int | None, samples: int
) -> Equilibrium:
    expectation = Expectation(game.unconstrained(), key, samples)
    return _respond(game, expectation, index[0] if i is None else i, game.players_only(x))


def best_response(game: Game, i: int, x: JointAction, *, key: Key | None = None, samples: int = SAMPLES) -> Action:
    """Player i's action with the least expected loss when the others keep theirs in `x`."""
    i = i if is_traced(i) else checks.count(i, "i", 0)
    game, x, key = _arguments(game, "best_response", x, key)
    original, samples = game.unconstrained(), checks.count(samples, "samples")
    if not is_traced(i):
        checks.require(i < original.players, "i", f"below the number of players, {original.players}", i)
    if original.shares_trace:
        found = _best_response(game, x, key, jnp.int32(i), i=None, samples=samples)
    else:
        found = _best_response(game, x, key, i=checks.count(i, "i", 0), samples=samples)
    return checked(found, "best response", True).x


@compiled
def _exploitability(game: PreparedGame, x: JointAction, key: jax.Array, *, samples: int) -> jax.Array:
    original, x = game.unconstrained(), game.players_only(x)
    expectation = Expectation(original, key, samples)

    def gain(i: Player) -> jax.Array:
        found = _respond(game, expectation, i, x)
        difference = expectation.loss(i, x) - expectation.loss(i, with_player(x, i, found.x))
        unbounded = (jnp.abs(vector(found.x)).max() > 1e15) & (difference > 0)
        return jnp.where(found.converged, difference, jnp.where(unbounded, jnp.inf, jnp.nan))

    return original.map_numbers(gain, batch_size=player_batch(original))


def exploitability(game: Game, x: JointAction, *, key: Key | None = None, samples: int = SAMPLES) -> jax.Array:
    """How much each player lowers its expected loss by a best response to `x`; infinite if there is no limit.

    At an infeasible `x` it can be negative.
    """
    gains = _exploitability(*_arguments(game, "exploitability", x, key), samples=checks.count(samples, "samples"))
    if not is_traced(gains) and np.isnan(gains).any():
        raise EquilibriumError(
            f"found no best response for player {np.argmax(np.isnan(gains))}: its loss may have no minimum, or x may "
            "be at a maximum or a saddle of it"
        )
    return gains


def price_of_anarchy(game: Game, *, key: Key | None = None, samples: int = SAMPLES) -> jax.Array:
    """Nash's total loss over the optimum's if both are positive, and the inverse if both are negative: at least 1."""
    game = ready(game, "price_of_anarchy")
    options: dict[str, Any] = {"key": key, "samples": samples}
    selfish, best = (expected_loss(game, find(game, **options), **options).sum() for find in (nash, social_optimum))
    comparable = jnp.sign(selfish) * jnp.sign(best) > 0
    if not is_traced(comparable) and not comparable:
        raise ValueError(
            "the price of anarchy needs total losses of one sign, got "
            f"{float(selfish):.6g} at Nash and {float(best):.6g} at the social optimum"
        )
    ratio = jnp.where(best > 0, selfish / best, best / selfish)
    if not is_traced(ratio) and ratio < 0.999:
        raise EquilibriumError(f"the social optimum found is only local: its total {best} is above Nash's {selfish}")
    return jnp.where(comparable & (ratio >= 0.999), jnp.maximum(ratio, 1), jnp.nan)

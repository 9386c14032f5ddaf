"""What a joint action costs the players, and what each would gain by leaving it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.expectation import SAMPLES, Expectation, standing
from jaxgames.equilibria.inequality import epsilon
from jaxgames.equilibria.linearization import in_batches
from jaxgames.equilibria.minima import Response
from jaxgames.equilibria.points import (
    Equilibrium,
    EquilibriumError,
    checked,
    nash,
    ready,
    searched,
    social_optimum,
    solved,
)
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.modules import restored
from jaxgames.problem.players import add_scaled, player, subtract, vector, with_player
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.arrays import is_traced
from jaxgames.tracing.compiling import compiled
from jaxgames.types import Action, JointAction, Key, Player

_QUADRATURE_POINTS = 16


def _arguments(
    game: Game, purpose: str, x: JointAction, key: Key | None, derivative: bool = True
) -> tuple[PreparedGame, Any, jax.Array]:
    game = ready(game, purpose, is_verified=True) if derivative else standing(game, purpose, derivative=False)
    return game, game.as_action(x.x if isinstance(x, Equilibrium) else x, "x"), keys.fixed_or(key)


@compiled
def _expected_loss(game: PreparedGame, x: JointAction, key: jax.Array, *, samples: int) -> jax.Array:
    expectation = Expectation(game.unconstrained(), key, samples)
    return expectation.game.map_numbers(lambda i: expectation.cost(i, game.players_only(x)))


def expected_loss(game: Game, x: JointAction, *, key: Key | None = None, samples: int = SAMPLES) -> jax.Array:
    """L_i(x) for each player, with its penalty. `key` and `samples` are as in `nash`.

    Example:
        >>> print(jg.expected_loss(jg.games.cournot(2), [20.0, 10.0]).round())
        [-1000.  -550.]
    """
    arguments = _arguments(game, "expected_loss", x, key, derivative=False)
    return _expected_loss(*arguments, samples=checks.count(samples, "samples"))


def _respond(
    game: PreparedGame, x: JointAction, key: Key, i: Player, *, samples: int, local: bool, thorough: bool
) -> tuple[Equilibrium, jax.Array]:
    pose = functools.partial(Response, key=key, i=i, samples=samples)
    return solved(pose, [game, x], local=local, thorough=thorough)


def _best_response(
    game: PreparedGame, x: JointAction, key: Key, *index: Player, i: int | None, **options: Any
) -> Equilibrium:
    return _respond(game, game.players_only(x), key, index[0] if i is None else i, **options)[0]


def best_response(
    game: Game, i: int, x: JointAction, *, key: Key | None = None, samples: int = SAMPLES, local: bool = False
) -> Action:
    """Player i's action with the least expected loss when the others keep theirs in `x`. Options as in `nash`.

    Example:
        >>> print(jg.best_response(jg.games.cournot(2), 0, [0.0, 30.0]).round(2))
        20.0
    """
    i = i if is_traced(i) else checks.count(i, "i", 0)
    arguments = _arguments(game, "best_response", x, key)
    original, samples = arguments[0].unconstrained(), checks.count(samples, "samples")
    if not is_traced(i):
        checks.require(i < original.players, "i", f"below the number of players, {original.players}", i)
    index, fixed = (
        ([i if is_traced(i) else np.int32(i)], None) if original.shares_trace else ([], checks.count(i, "i", 0))
    )
    options: dict[str, Any] = {"i": fixed, "samples": samples, "local": local}
    found = searched(_best_response, (*arguments, *index), lambda found: found.converged, **options)
    return restored(checked(found, "best response", True).x)


def _gain(expectation: Expectation, i: Player, x: JointAction, action: Action) -> jax.Array:
    """What player i saves by moving to this action."""
    before, after = (expectation.loss(i, y) for y in (x, with_player(x, i, action)))
    own, (places, weights) = player(x, i), np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    move = subtract(action, own)

    def slope(share: jax.Array) -> jax.Array:
        return vector(expectation.gradient(i, with_player(x, i, add_scaled(own, share, move)))) @ vector(move)

    slopes = in_batches(slope, jnp.asarray((places + 1) / 2, before.dtype), 1)
    integral = jax.lax.stop_gradient(-slopes @ jnp.asarray(weights / 2, before.dtype))
    # The integral of the gradient is blind to any constant in the loss. It is the finer measure where both agree.
    correction = integral - jax.lax.stop_gradient(before - after)
    agree = jnp.abs(correction) <= 8 * epsilon(before) * (jnp.abs(before) + jnp.abs(after))
    penalty_saved = expectation.game.penalty_value(i, own) - expectation.game.penalty_value(i, action)
    return before - after + jnp.where(agree, correction, 0) + penalty_saved


def _exploitability(game: PreparedGame, x: JointAction, key: Key, *, samples: int, **options: bool) -> jax.Array:
    original, x = game.unconstrained(), game.players_only(x)
    expectation = Expectation(original.without_offsets(), key, samples)

    def gain(i: Player) -> jax.Array:
        found, ran_off = _respond(game, x, key, i, samples=samples, **options)
        failure = jnp.where(ran_off & options["thorough"], jnp.inf, jnp.nan)
        return jnp.where(found.converged, _gain(expectation, i, x, found.x), failure)

    # Side by side, every player would wait for the hardest search, and hold its own copies of the joint action.
    return original.map_numbers(gain, batch_size=1)


def exploitability(
    game: Game, x: JointAction, *, key: Key | None = None, samples: int = SAMPLES, local: bool = False
) -> jax.Array:
    """How much each player lowers its expected loss by a best response to `x`; infinite if there is no limit.

    At an infeasible `x` it can be negative. The options are those of `nash`.

    Example:
        >>> print(jg.exploitability(jg.games.cournot(2), [0.0, 30.0]).round())
        [600.   0.]
    """
    arguments, samples = _arguments(game, "exploitability", x, key), checks.count(samples, "samples")

    def failed(gains: jax.Array) -> np.ndarray:
        return np.isnan(np.asarray(gains))

    gains = searched(_exploitability, arguments, lambda gains: not failed(gains).any(), samples=samples, local=local)
    if not is_traced(gains) and failed(gains).any():
        raise EquilibriumError(
            f"found no best response for player {np.argmax(failed(gains))}: its loss may have no minimum, or may not "
            "be finite at x"
        )
    return gains


def price_of_anarchy(game: Game, *, key: Key | None = None, samples: int = SAMPLES) -> jax.Array:
    """Nash's total loss over the optimum's if both are positive, and the inverse if both are negative: at least 1.

    Example:
        >>> round(float(jg.price_of_anarchy(jg.games.cournot(2))), 2)
        1.07
    """
    game = ready(game, "price_of_anarchy", is_verified=True)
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

"""Compare the stochastic gradient w with differences of the expected loss."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.expectation import SAMPLES, standing
from jaxgames.equilibria.moments import drawn_gradient, trial_points
from jaxgames.equilibria.switches import has_switch
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import add_scaled, subtract, vector, with_player
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.arrays import is_traced, shape_of, signature
from jaxgames.tracing.caches import Cache
from jaxgames.tracing.compiling import compiled, memoized
from jaxgames.tracing.node import Node
from jaxgames.types import Action, JointAction, Key, Numbers, Player

_SEGMENTS, _GROUPS, _STANDARD_ERRORS = 8, 64, 6
# A traced game is checked in every call of the user's compiled function.
_TRACED_PER_GROUP = 16


class GradientCheck(Node):
    """Each array is (segments, players): a short move of one player, measured in two ways.

    Attributes:
        difference: the change in the player's expected loss.
        predicted: the integral of w along the move, which has the same expectation if w is right.
        tolerance: how far sampling and rounding can part them.
    """

    difference: Numbers
    predicted: Numbers
    tolerance: Numbers

    @property
    def failed(self) -> jax.Array:
        """Whether the two certainly differ, which a move with a loss of NaN does not show."""
        return (abs(self.difference - self.predicted) > self.tolerance).any()

    @property
    def passed(self) -> bool:
        return bool(np.all(np.abs(self.difference - self.predicted) <= self.tolerance))


@compiled
def _compare(game: PreparedGame, key: jax.Array, *, per_group: int) -> GradientCheck:
    place_key, draw_key = jax.random.split(keys.convert(key))
    points = trial_points(game, place_key, _SEGMENTS + 1)
    center = jax.tree.map(lambda leaf: leaf.mean(0), points)

    def along(i: Player, x: JointAction, own: Action, goal: JointAction) -> jax.Array:
        move = jax.tree.map(lambda leaf: leaf / 4, subtract(goal, own))

        def at(share: Numbers) -> JointAction:
            return with_player(x, i, add_scaled(own, share, move))

        def loss(share: float, key: jax.Array) -> jax.Array:
            return game.loss_of(i)(at(share), game.distribution_of(i).sample(game.params, i, at(share), key))

        def group(group_key: jax.Array) -> jax.Array:
            draws = jax.random.split(group_key, per_group + 1)
            # Evenly spaced places with a random offset integrate any gradient without bias.
            offset = jax.random.uniform(draws[-1], (), game.dtype)
            shares = (jnp.arange(per_group, dtype=game.dtype) + offset) / per_group
            before, after = (jax.vmap(loss, (None, 0))(share, draws[:-1]) for share in (0.0, 1.0))
            baseline = (before.sum() - before) / (per_group - 1)
            slopes = jax.vmap(lambda s, k, b: vector(drawn_gradient(game, i, at(s), k, b)))(
                shares, draws[:-1], baseline
            )
            return jnp.stack([(after - before).mean(), slopes.mean(0) @ vector(move), jnp.abs(before).mean()])

        difference, predicted, size = jax.lax.map(group, jax.random.split(jax.random.fold_in(draw_key, i), _GROUPS)).T
        rounding = 100 * jnp.finfo(game.dtype).eps * size.mean() + 1e-3 * jnp.abs(predicted.mean())
        sampling = _STANDARD_ERRORS * (difference - predicted).std() / _GROUPS**0.5
        return jnp.stack([difference.mean(), predicted.mean(), sampling + rounding])

    def segment(ends: JointAction) -> jax.Array:
        # Slightly inside, because a loss may be singular on the boundary.
        x = add_scaled(ends[0], 0.1, subtract(center, ends[0]))
        return game.map_numbers(lambda i, own, goal: along(i, x, own, goal), x, ends[1], batch_size=8)

    ends = jax.tree.map(lambda leaf: leaf[:-1], points), jax.tree.map(lambda leaf: leaf[1:], points)
    return GradientCheck(*jnp.moveaxis(jax.lax.map(segment, ends), -1, 0))


def check_gradients(game: Game, key: Key | None = None, *, samples: int = SAMPLES, check: bool = True) -> GradientCheck:
    """Test that w is an unbiased gradient of the expected loss, and raise ValueError if it is not.

    Catches a `Reparameterized` sampler that is only partly differentiable, such as x * bernoulli(p(x)), and a
    `log_prob` that does not match its `sample`. More `samples` find smaller errors. `check=False` only reports.
    """
    per_group = max(2, checks.count(samples, "samples") // _GROUPS)
    found = _compare(standing(game, "check_gradients"), keys.fixed_or(key), per_group=per_group)
    if check and not found.passed:
        raise ValueError(_mismatch(found))
    return found


def _mismatch(found: GradientCheck) -> str:
    excess = np.nan_to_num(np.abs(found.difference - found.predicted) - found.tolerance, nan=0)
    worst = np.unravel_index(np.argmax(excess), excess.shape)
    return (
        f"w is not the gradient of player {worst[1]}'s expected loss: over a short move the loss changes by "
        f"{found.difference[worst]:.4g}, but w predicts {found.predicted[worst]:.4g} ± {found.tolerance[worst]:.2g}. "
        "Autodiff misses a jump in the loss or the sampler: make the outcome part of z and use jg.ScoreFunction, with "
        "a log_prob that matches the sampler, or use derivative_free."
    )


_may_jump = Cache[bool]()


def _has_switch(game: PreparedGame) -> bool:
    found = list[bool]()
    jax.eval_shape(lambda game: found.append(has_switch(game, in_gradient=False)), jax.tree.map(shape_of, game))
    return found[0]


@memoized
def _default_check(game: PreparedGame) -> GradientCheck:
    with jax.core.eval_context():
        found: GradientCheck = jax.device_get(_compare(game, keys.fixed_or(None), per_group=SAMPLES // _GROUPS))
    return found


def checked_for_jumps(game: PreparedGame) -> PreparedGame:
    """Run `check_gradients` unasked where the program of a prepared game shows that w might be biased.

    A game with traced numbers cannot raise. If it fails, it comes back with a start of NaN, which makes it invalid.
    """
    if not game.has_data or not game.has_gradient:
        return game
    leaves, structure = jax.tree.flatten(game)
    if not _may_jump.get((structure, signature(leaves)), lambda: _has_switch(game)):
        return game
    if is_traced(leaves):
        failed = _compare(jax.lax.stop_gradient(game), keys.fixed_or(None), per_group=_TRACED_PER_GROUP).failed
        return game.unchecked(x0=jax.tree.map(lambda leaf: jnp.where(failed, jnp.nan, leaf), game.x0))
    if (found := _default_check(game)).failed:
        raise ValueError(_mismatch(found))
    return game

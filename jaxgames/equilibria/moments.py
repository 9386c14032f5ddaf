"""The spread of the stochastic gradient w, and places at which to look at it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgames.equilibria.expectation import Expectation
from jaxgames.problem.distributions import Draw
from jaxgames.problem.game import Game
from jaxgames.problem.players import add_scaled, size, squared_norm, subtract, unvector, vector
from jaxgames.problem.sets import Ball, Box


def trial_points(game: Game, key: jax.Array, count: int) -> Any:
    """Feasible joint actions on a first axis: `x0`, then points across a bounded set, or else around `x0`."""

    def scatter(i: Any, own: Any, point_key: jax.Array) -> Any:
        feasible, start = game.set_of(i), vector(own)
        spread = jax.random.uniform(jax.random.fold_in(point_key, i), (size(own),), game.dtype, -1, 1)
        point = start + (1 + jnp.abs(start)) * spread
        if isinstance(feasible, Box):
            lower, upper = (vector(feasible.nearest(unvector(start + end, own))) for end in (-jnp.inf, jnp.inf))
            across = (lower + upper) / 2 + (upper - lower) / 2 * spread
            point = jnp.where(jnp.isfinite(across), across, point)
        elif isinstance(feasible, Ball):
            center = feasible.shrunk(jnp.where(jnp.isfinite(feasible.radius), feasible.radius, 0)).nearest(own)
            across = vector(add_scaled(center, feasible.radius, unvector(spread, own)))
            point = jnp.where(jnp.isfinite(across), across, point)
        return feasible.project(unvector(point, own))

    start = game.project(game.x0)
    points = jax.vmap(lambda k: game.map_actions(lambda i, own: scatter(i, own, k), start))(
        jax.random.split(key, count)
    )
    return jax.tree.map(lambda many, first: many.at[0].set(first), points, start)


def drawn_gradient(game: Game, i: Any, x: Any, key: jax.Array, baseline: Any) -> Any:
    """w_i on one draw."""
    distribution = game.distribution_of(i)
    draw = Draw(game.params, i, x, distribution.sample(game.params, i, x, key), key, baseline)
    return game.own_gradient(distribution.objective(game.loss_of(i), draw), x, i)


def mean_over_gradients(expectation: Expectation, i: Any, x: Any, function: Callable[[Any], jax.Array]) -> jax.Array:
    """E function(w_i − E w_i) at x."""
    game, mean = expectation.game, expectation.gradient(i, x)
    loss = game.loss_of(i)
    if not game.distribution_of(i).smooth:
        baseline = expectation.loss(i, x)

        def of_data(z: Any) -> jax.Array:
            objective = game.distribution_of(i).objective(loss, Draw(game.params, i, x, z, None, baseline))
            return function(subtract(game.own_gradient(objective, x, i), mean))

        return expectation.mean(i, lambda average: average(of_data, x))

    def of_path(draw: Callable[[Any], Any]) -> jax.Array:
        return function(subtract(game.own_gradient(lambda y: loss(y, draw(y)), x, i), mean))

    return expectation.mean(i, lambda average: average(of_path, None))


def gradient_variance(expectation: Expectation, x: Any) -> jax.Array:
    """E‖w − E w‖² at x."""
    return expectation.game.map_numbers(lambda i: mean_over_gradients(expectation, i, x, squared_norm)).sum()

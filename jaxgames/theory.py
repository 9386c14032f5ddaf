"""What the theorems promise: step sizes, schedules and bounds, from a game's `Certificate`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.algorithms import schedules
from jaxgames.equilibria.certificate import Certificate, certify
from jaxgames.equilibria.expectation import SAMPLES, Expectation
from jaxgames.equilibria.inequality import Inequality
from jaxgames.equilibria.linearization import Linearization
from jaxgames.equilibria.moments import drawn_gradient, mean_over_gradients
from jaxgames.equilibria.points import nash, ready
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import squared_norm, vector, with_player
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.compiling import compiled
from jaxgames.types import JointAction, Key, Numbers, PyTree, Rate

__all__ = [
    "adaptive_schedules",
    "bound",
    "derivative_free_schedules",
    "halving_schedule",
    "inverse_time_schedule",
    "statistical_limit",
    "step_size_limit",
]


def _constants(game: Game | Certificate) -> tuple[Any, Any, Any]:
    """α (the modulus), L and σ²."""
    found = game if isinstance(game, Certificate) else certify(game)
    alpha, lipschitz, variance = (
        checks.floats(v, "constant") for v in (found.modulus, found.lipschitz, found.variance)
    )
    checks.require(alpha > 0, "the game's modulus", "positive for the theorems to apply", alpha)
    return alpha, lipschitz, variance


def step_size_limit(game: Game | Certificate) -> Numbers:
    """α / (2L²): the largest constant step size that Theorem 2 covers. Like all below, it takes a certificate too.

    Example:
        >>> certificate = jg.certify(jg.games.cournot())
        >>> bool(0 < jg.theory.step_size_limit(certificate) < 0.1)
        True
    """
    alpha, lipschitz, _ = _constants(game)
    return alpha / (2 * lipschitz**2)


def bound(
    game: Game | Certificate, step_size: Numbers, steps: Numbers, initial: Numbers, *, batch_size: int = 1
) -> Numbers:
    """Theorem 2's bound on E‖x_t − x*‖² for `stochastic_gradient` at each t in `steps`.

    It is qᵗ·initial + (1 − qᵗ)·2ησ²/α with q = 1 / (1 + αη), where `initial` is the squared distance at the start.

    Example:
        >>> certificate = jg.certify(jg.games.cournot())
        >>> early, late = jg.theory.bound(certificate, 0.001, np.array([0, 1000]), initial=800.0)
        >>> round(float(early)), bool(late < early)
        (800, True)
    """
    certificate = game if isinstance(game, Certificate) else certify(game)
    alpha, _, variance = _constants(certificate)
    step_size, steps, initial = (checks.floats(v, "step_size, steps and initial") for v in (step_size, steps, initial))
    limit = step_size_limit(certificate)
    expected = f"positive and at most Theorem 2's limit, {checks.describe(limit)}"
    checks.require((step_size > 0) & (step_size <= limit * (1 + 1e-5)), "step_size", expected, step_size)
    xp = checks.numpy_for(alpha, step_size, steps, initial)
    decay = -steps * xp.log1p(alpha * step_size)
    return xp.exp(decay) * initial - xp.expm1(decay) * 2 * step_size * variance / (alpha * batch_size)


def inverse_time_schedule(game: Game | Certificate) -> schedules.InverseTime:
    """η_t = 2 / (α (t + 8L²/α²)), for an error of O(1/t).

    Example:
        >>> certificate = jg.certify(jg.games.cournot())
        >>> method = jg.stochastic_gradient(jg.theory.inverse_time_schedule(certificate))
    """
    alpha, lipschitz, _ = _constants(game)
    return schedules.inverse_time(2 / alpha, 8 * (lipschitz / alpha) ** 2)


def halving_schedule(game: Game | Certificate) -> schedules.Halving:
    """Start at α / (2L²) and halve η every 2 log 4 / (αη) steps, for an error of O(1/t).

    Example:
        >>> certificate = jg.certify(jg.games.cournot())
        >>> method = jg.stochastic_gradient(jg.theory.halving_schedule(certificate))
    """
    alpha, lipschitz, _ = _constants(game)
    initial = alpha / (2 * lipschitz**2)
    return schedules.halving(initial, 2 * float(np.log(4)) / (alpha * initial))


def derivative_free_schedules(game: Game | Certificate, radius: Numbers) -> dict[str, Any]:
    """Keywords for `derivative_free`: η_t ~ 1/t and δ_t ~ t^(−1/4) from `radius`, for an error of O(d/√t).

    Example:
        >>> certificate = jg.certify(jg.games.cournot())
        >>> method = jg.derivative_free(**jg.theory.derivative_free_schedules(certificate, radius=1.0))
    """
    step_size = inverse_time_schedule(game)
    first = checks.floats(radius, "radius") * step_size.offset**0.25
    return {"step_size": step_size, "radius": schedules.power(first, 0.25, step_size.offset)}


def adaptive_schedules(game: Game | Certificate, probe_scale: Rate = 1.0) -> dict[str, Any]:
    """Keywords for `adaptive_gradient`, for an error of O(d/t): η_t ~ 1/t, with the estimator's default ν_t ~ 1/t.

    Example:
        >>> certificate = jg.certify(jg.games.cournot())
        >>> method = jg.adaptive_gradient(**jg.theory.adaptive_schedules(certificate))
    """
    return {"step_size": inverse_time_schedule(game), "probe_scale": probe_scale}


@compiled
def _statistical_limit(game: PreparedGame, x: JointAction, key: jax.Array, *, samples: int) -> jax.Array:
    expectation = Expectation(game, key, samples)
    problem = Inequality.of_game(game, lambda at: game.map_actions(lambda i: expectation.gradient(i, at)))
    response = jax.vmap(Linearization(problem, vector(x)).response)(jnp.eye(len(vector(x)), dtype=game.dtype))

    def error(noise: PyTree) -> jax.Array:
        return squared_norm(vector(noise) @ response)

    if any(game.distribution_of(i).shared for i in game.distinct_players):
        losses = game.map_numbers(lambda i: expectation.loss(i, x))

        key_data = keys.run_key_data(key)

        def joint(draw: jax.Array) -> jax.Array:
            return vector(
                game.map_actions(lambda i, b: drawn_gradient(game, i, x, game.key_of(i, key_data, 0, draw), b), losses)
            )

        drawn = jax.lax.map(joint, jnp.arange(samples), batch_size=256)
        return jax.vmap(error)(drawn - drawn.mean(0, keepdims=True)).mean()
    zero = jax.tree.map(jnp.zeros_like, x)
    return game.map_numbers(
        lambda i: mean_over_gradients(expectation, i, x, lambda own: error(with_player(zero, i, own)))
    ).sum()


def statistical_limit(game: Game, *, key: Key | None = None, samples: int = SAMPLES) -> jax.Array:
    """The c for which no method that uses w beats E‖x − x*‖² = c / t after many observations t.

    It is the trace of W⁻¹ Σ W⁻ᵀ at Nash (W the Jacobian, Σ the covariance of w), within the active constraints.

    Example:
        >>> round(float(jg.theory.statistical_limit(jg.games.cournot())))
        10
    """
    game, key = ready(game, "statistical_limit"), keys.fixed_or(key)
    x = nash(game, key=key, samples=samples).x
    return _statistical_limit(game, x, key, samples=checks.count(samples, "samples"))

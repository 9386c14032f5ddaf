"""The constants of the monotonicity theorem, for a user's own game."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.expectation import Expectation
from jaxgames.equilibria.inequality import flattened
from jaxgames.equilibria.linearization import LARGEST_DENSE, matrix_of
from jaxgames.equilibria.moments import drawn_gradient, gradient_variance, trial_points
from jaxgames.equilibria.points import ready
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.location import data_vector, shift_data
from jaxgames.problem.players import size, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.arrays import is_float, is_traced
from jaxgames.tracing.compiling import compiled
from jaxgames.tracing.degree import degree
from jaxgames.tracing.node import Node
from jaxgames.tracing.traced import trace
from jaxgames.types import JointAction, Key, Numbers, Observation, Player, PyTree

_DRAWS = 8


class Certificate(Node):
    """Print it for a report.

    Attributes:
        alpha: the strong monotonicity of every static game.
        beta: for each player, the Lipschitz constant in z of its loss's gradient in the joint action.
        gamma: for each player, the Lipschitz constant in x of its distribution, in the Wasserstein-1 distance.
        rho: sqrt(Σ (β_i γ_i / α)²).
        h_modulus: the monotonicity of x ↦ H_x(y), which the theorem needs to be at least zero.
        modulus: the strong monotonicity of the game itself.
        lipschitz: L, the Lipschitz constant of the expected gradient.
        variance: σ², the variance of w.
        exact: whether these are the true constants, or the worst values seen at sampled points.
    """

    alpha: Numbers
    beta: Numbers
    gamma: Numbers
    rho: Numbers
    h_modulus: Numbers
    modulus: Numbers
    lipschitz: Numbers
    variance: Numbers
    exact: bool

    @property
    def holds(self) -> Numbers:
        """Whether the conditions of Theorem 1 are met."""
        return (self.alpha > 0) & (self.rho < 0.5) & self._h_is_monotone

    @property
    def _h_is_monotone(self) -> Numbers:
        return self.h_modulus >= -100 * np.finfo(self.modulus.dtype).eps * self.lipschitz

    @property
    def promised_modulus(self) -> Numbers:
        """(1 − 2ρ)α where the theorem applies, and NaN elsewhere."""
        return jnp.where(self.holds, (1 - 2 * self.rho) * self.alpha, jnp.nan)

    def __str__(self) -> str:
        if is_traced(self) or np.ndim(self.alpha):
            return repr(self)

        def numbers(values: Any) -> str:
            values = np.atleast_1d(values)
            return (
                ", ".join(f"{v:.6g}" for v in values) if len(values) <= 6 else f"{min(values):.6g} to {max(values):.6g}"
            )

        conditions = {"α > 0": self.alpha > 0, "ρ < 1/2": self.rho < 0.5, "H monotone": self._h_is_monotone}
        failed = [name for name, met in conditions.items() if not met]
        verdict = f"does not apply (fails: {', '.join(failed)}); its conditions are only sufficient"
        if not failed:
            verdict = f"{'applies' if self.exact else 'appears to apply'}: modulus ≥ {numbers(self.promised_modulus)}"
        kind = "strongly monotone" if self.modulus > 0 else "not strongly monotone"
        rows = {
            "α, static monotonicity": self.alpha,
            "β, sensitivity of the gradient to z": self.beta,
            "γ, sensitivity of the data to x": self.gamma,
            "ρ": self.rho,
            "modulus": self.modulus,
            "L, Lipschitz constant": self.lipschitz,
            "σ², variance of w": self.variance,
        }
        return "\n".join(
            [
                "Exact constants of an affine game" if self.exact else "Estimates from sampled points, not a proof",
                *(f"  {name:37}{numbers(value)}" for name, value in rows.items()),
                f"Theorem 1 {verdict}.",
                f"The game {'is' if self.exact else 'appears'} {kind}.",
            ]
        )


def _jacobian(function: Any, at: JointAction) -> jax.Array:
    return matrix_of(jax.linearize(flattened(function, at), vector(at))[1], vector(at))


def _least_eigenvalue(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.eigvalsh(matrix)[0]


def _draw_matrices(game: PreparedGame, i: Player, x: JointAction, key: jax.Array) -> list[jax.Array]:
    """At one draw, the Jacobians of the loss's gradient in z, and of z in x."""

    def draw(at: JointAction) -> Observation:
        return game.distribution_of(i).sample(game.params, i, at, key)

    z = draw(x)
    if not any(map(is_float, jax.tree.leaves(z))):
        return [jnp.zeros((1, 1), game.dtype)] * 2
    by_data = _jacobian(
        lambda shift: jax.grad(game.loss_of(i))(x, shift_data(z, shift)), jnp.zeros_like(data_vector(z))
    )
    return [
        by_data,
        _jacobian(lambda at: data_vector(draw(at)), x) if game.distribution_of(i).smooth else 0 * by_data.T,
    ]


def _is_affine(game: PreparedGame) -> bool:
    """Whether those Jacobians, the Hessian of each loss and the Jacobian of w are the same at every action and draw."""

    def matrices(x: JointAction, key: jax.Array) -> PyTree:
        def of_player(i: Player) -> PyTree:
            z = game.distribution_of(i).sample(game.params, i, x, key)
            curvature = _jacobian(lambda y: game.own_gradient(lambda at: game.loss_of(i)(at, z), y, i), x)
            pathwise = _jacobian(lambda y: drawn_gradient(game, i, y, key, 0.0), x)
            return [curvature, pathwise, _draw_matrices(game, i, x, key)]

        return game.map(of_player)

    if not all(game.distribution_of(i).smooth for i in game.distinct_players):
        return False
    if not all(map(is_float, jax.tree.leaves(game.observation_shapes))):
        return False
    traced = trace(matrices, game.x0, keys.key_shape())
    return degree(traced) == 0


def _sensitivities(expectation: Expectation, i: Player, x: JointAction, key: jax.Array, draws: int) -> jax.Array:
    """β_i and γ_i near x."""
    game, distribution = expectation.game, expectation.game.distribution_of(i)
    each = jax.random.split(jax.random.fold_in(key, i), draws)
    by_data, by_action = jax.lax.map(lambda k: [jnp.linalg.norm(m, 2) for m in _draw_matrices(game, i, x, k)], each)
    beta, gamma = by_data.max(), by_action.mean()

    def numbers(z: Observation) -> jax.Array:
        return vector(jax.tree.map(lambda leaf: leaf.astype(game.dtype), z))

    if not all(map(is_float, jax.tree.leaves(game.observation_shape(i)))):
        data = jax.vmap(lambda k: distribution.sample(game.params, i, x, k))(each)
        slopes, places = jax.vmap(lambda z: (vector(jax.grad(game.loss_of(i))(x, z)), numbers(z)))(data)
        rise, run = (jnp.linalg.norm(jnp.diff(values, axis=0), axis=1) for values in (slopes, places))
        beta = jnp.maximum(beta, jnp.where(run > 0, rise / run, 0).max())
    if not distribution.smooth:
        # The shift of the mean: all of the Wasserstein distance for a Bernoulli or Poisson draw, else a lower bound.
        gamma = jnp.linalg.norm(_jacobian(lambda at: expectation.mean(i, lambda average: average(numbers, at)), x), 2)
    return jnp.stack([beta, gamma])


@compiled
def _certify(game: PreparedGame, key: jax.Array, *, points: int, samples: int) -> Certificate:
    expectation, affine = Expectation(game, key, samples), _is_affine(game)

    def measure(arguments: Any) -> dict[str, jax.Array]:
        x, y, point_key = arguments
        whole = _jacobian(lambda at: game.map_actions(lambda i: expectation.gradient(i, at)), x)
        static = _jacobian(lambda at: game.map_actions(lambda i: expectation.gradient(i, at, y)), x)
        shift = _jacobian(lambda at: game.map_actions(lambda i: expectation.distribution_gradient(i, at, y)), x)
        # One player at a time: batched LAPACK calls that run side by side can deadlock on a CPU.
        beta, gamma = game.map_numbers(
            lambda i: _sensitivities(expectation, i, x, point_key, 1 if affine else _DRAWS),
            batch_size=1,
        ).T
        least = {"alpha": static, "h_modulus": shift, "modulus": whole}
        most = {"beta": beta, "gamma": gamma, "lipschitz": jnp.linalg.norm(whole, 2)}
        most["variance"] = gradient_variance(expectation, x)
        return {"least": jax.tree.map(_least_eigenvalue, least), "most": most}  # type: ignore[dict-item]

    count = 1 if affine else points
    where = trial_points(game, expectation.key, count)
    others = jax.tree.map(lambda leaf: jnp.roll(leaf, 1, axis=0), where)
    seen = jax.lax.map(measure, (where, others, jax.random.split(expectation.key, count)))
    worst = jax.tree.map(lambda v: jnp.nanmin(v, 0), seen["least"]) | jax.tree.map(
        lambda v: jnp.nanmax(v, 0), seen["most"]
    )
    feedback = jnp.linalg.norm(worst["beta"] * worst["gamma"])
    rho = jnp.where(feedback == 0, 0, feedback / jnp.maximum(worst["alpha"], 0))
    return Certificate(**worst, rho=rho, exact=affine and expectation.exact)


def certify(game: Game, *, key: Key | None = None, points: int = 32, samples: int = 2048) -> Certificate:
    """The constants of Theorem 1, whether its conditions hold, the modulus that it promises and the true one.

    They are exact for an affine game. Otherwise they are the worst values at `points` actions spread over the feasible
    set (around `x0` where it is unbounded), with `samples` draws at each: an estimate, never a proof.
    """
    game = ready(game, "certify")
    checks.require(size(game.x0) <= LARGEST_DENSE, "the joint action's size", f"at most {LARGEST_DENSE}", size(game.x0))
    options = {"points": checks.count(points, "points"), "samples": checks.count(samples, "samples")}
    return _certify(game, keys.fixed_or(key), **options)

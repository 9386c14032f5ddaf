"""The poster's adaptive gradient method."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgames.algorithms import rates
from jaxgames.algorithms.averaging import Averaging
from jaxgames.algorithms.observed import mean_data
from jaxgames.algorithms.probing import Probing, ProbingState
from jaxgames.algorithms.protocol import Algorithm, BatchSize, Feedback, Turn
from jaxgames.problem.players import size, subtract
from jaxgames.problem.prepared import PreparedGame
from jaxgames.types import Action, JointAction, Numbers, Optimizer, Player, PyTree, Rate, Validity


class AdaptiveState(ProbingState):
    """For the default ν_t, `probe_squares` has the mean squares of the probes: after the projection, and before."""

    probe_squares: list[JointAction] | None


class AdaptiveGradient(Probing):
    estimator_step_size: Rate
    rate_fields = (*Probing.rate_fields, "estimator_step_size")

    def check(self, game: PreparedGame, step: Numbers) -> Validity:
        own = rates.check(self.estimator_step_size, "estimator_step_size", game, step, or_zero=True)
        return super().check(game, step) & own

    def init(self, game: PreparedGame, key: jax.Array) -> AdaptiveState:
        zeros = jax.tree.map(jnp.zeros_like, game.x0)
        squares = [zeros, zeros] if self.estimator_step_size is None else None
        return self.first_state(AdaptiveState, game, probe_squares=squares, **self.first_model(game))

    def ask(self, game: PreparedGame, state: AdaptiveState, turn: Turn) -> Sequence[JointAction]:
        return [state.x, self.probed(game, state.x, turn)]

    def tell(self, game: PreparedGame, state: AdaptiveState, turn: Turn, feedback: Sequence[Feedback]) -> AdaptiveState:
        plain, probed = feedback
        gradient = self.fitted_gradient(game, state.slopes, plain.deployed, plain.data)
        displacement = subtract(probed.deployed, plain.deployed)
        responses = subtract(mean_data(game, probed.data), mean_data(game, plain.data))
        squares, gain = self._gain(game, state.probe_squares, turn, displacement)
        estimate = self.refit(
            game, state.slopes, self.regressors(game, displacement), responses, self.regressors(game, gain)
        )
        return self.descend(game, state.replace(slopes=estimate, probe_squares=squares), turn, gradient, plain)

    def _gain(self, game: PreparedGame, squares: PyTree, turn: Turn, displacement: JointAction) -> tuple[Any, Any]:
        """ν_t u, and the running means that say how much of each probe the feasible set lets through."""
        if self.estimator_step_size is not None:
            rate = rates.at(self.estimator_step_size, turn.step, 0)
            return None, jax.tree.map(lambda u: rate * u, displacement)

        def in_probes(i: Player, own: Action) -> Action:
            return jax.tree.map(lambda leaf: leaf * (1 / rates.at(self.probe_scale, turn.step, i)), own)

        def running(mean: PyTree, value: PyTree) -> Numbers:
            return mean + (value * value - mean) * (1 / (turn.step + 1))

        relative = game.map_actions(in_probes, displacement)
        passed = jax.tree.map(running, squares[0], relative)
        drawn = jax.tree.map(running, squares[1], self.raw_probe(game, turn))
        rate = 2 / (turn.step + 2 * (size(game.x0) + 2))
        gain = jax.tree.map(lambda u, a, b: rate * b * u / jnp.where(a > 0, a, 1), relative, passed, drawn)
        return [passed, drawn], game.map_actions(in_probes, gain)


def adaptive_gradient(
    step_size: Rate | None = None,
    probe_scale: Rate = 1.0,
    estimator_step_size: Rate | None = None,
    *,
    probe: str = "sign",
    structure: str = "dense",
    batch_size: BatchSize = 1,
    optimizer: Optimizer = None,
    average: Averaging = None,
    geometry: str = "euclidean",
) -> Algorithm:
    """Learn the effects of a location family while playing. Aims at Nash, at two observations a step.

    With a probe u of the joint action, draw z_i ~ D_i(x) and q_i ~ D_i(x + u), then

        x_i ← proj(x_i − η_t (∇_{x_i} ℓ_i(x, z_i) + Â_i,ownᵀ ∇_z ℓ_i(x, z_i)))
        Â_i ← Â_i + ν_t (q_i − z_i − Â_i u) uᵀ

    x + u is projected onto the feasible set, and u is the displacement that results. Â is `state.estimate`.

    From the poster "Learning in Stochastic Monotone Games with Decision-Dependent Data", by Narang and others.

    Args:
        step_size: η_t. It, `batch_size`, `optimizer`, `average` and `geometry` are as in `stochastic_gradient`.
        probe_scale: the standard deviation of each entry of u: a number or a schedule.
        estimator_step_size: ν_t. By default 2 / (s² (t + 2(d + 2))), where d is the size of the joint action and s² is
            `probe_scale`², times the share of each coordinate's squared probes that the projection has let through.
        probe: "sign" (±probe_scale) or "normal".
        structure: "dense", or "diagonal" where each entry of the data answers only the same entry of the actions.

    Example:
        >>> game = jg.games.cournot(2, slope=0.25, noise=1.0)
        >>> run = jg.solve(game, jg.adaptive_gradient(), jax.random.key(0), steps=5000)
        >>> bool(abs(run.x - jg.nash(game).x).max() < 3)
        True
    """
    if estimator_step_size is not None:
        estimator_step_size = rates.shared(estimator_step_size, "estimator_step_size")
    return AdaptiveGradient(
        probe_scale,
        probe,
        structure,
        None,
        estimator_step_size,
        step_size=step_size,
        batch_size=batch_size,
        optimizer=optimizer,
        average=average,
        geometry=geometry,
    )

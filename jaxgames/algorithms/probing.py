"""What the adaptive methods share: random probes, and a linear model of how the data responds."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxgames.algorithms import rates
from jaxgames.algorithms.descent import Descent, DescentState
from jaxgames.algorithms.observed import check_has_floats, data_size, perturbed
from jaxgames.algorithms.protocol import Turn
from jaxgames.problem import checks
from jaxgames.problem.distributions import Objective, batch_mean
from jaxgames.problem.location import respond, through_block, through_own_block
from jaxgames.problem.players import add_scaled, is_tuple, size, unvector, vector, vectors
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.guard import call_guarded
from jaxgames.types import Action, ByPlayer, JointAction, Numbers, Observation, Player, PyTree, Rate, Step, Validity


class ProbingState(DescentState):
    """What both adaptive methods remember.

    Attributes:
        slopes: the estimate of the effects; read it as `estimate`.
        side_by_side: whether `slopes` is (N, m, N·d), in which layout a step needs no transposes and its rows are long.
    """

    slopes: ByPlayer
    side_by_side: bool

    @property
    def estimate(self) -> ByPlayer:
        """Â, in the layout of `LocationFamily.effects`."""
        if not self.side_by_side:
            return self.slopes
        *others, players, rows, columns = self.slopes.shape
        return self.slopes.reshape(*others, players, rows, players, columns // players).swapaxes(-3, -2)


class Probing(Descent):
    """A method that models z_i as a constant plus Â_i φ(x). φ is the joint action unless `features` is given.

    With `features`, the estimate is one (m, features) matrix per player.
    """

    probe_scale: Rate
    probe: str
    structure: str
    features: Callable[[Any], Any] | None
    uses = "data"
    # Early iterates rest on a worse model.
    stretches, least_forgetting = (1, 3), 1.5
    rate_fields: ClassVar[tuple[str, ...]] = ("step_size", "probe_scale")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(probe_scale=rates.clean(self.probe_scale, "probe_scale"))
        checks.one_of(self.probe, "probe", ("sign", "normal"))
        checks.one_of(self.structure, "structure", ("dense", "diagonal"))

    def check(self, game: PreparedGame, step: Numbers) -> Validity:
        return super().check(game, step) & rates.check(self.probe_scale, "probe_scale", game, step)

    def exploration(self, i: Player, step: Step) -> Numbers:
        return rates.at(self.probe_scale, step, i)

    def regressors(self, game: PreparedGame, x: JointAction) -> PyTree:
        """φ(x): a vector for each player, or the one vector of features."""
        if (features := self.features) is not None:
            return call_guarded(lambda: vector(features(x)), "features").astype(game.dtype)
        return vectors(x) if game.alike else tuple(vectors(x))

    def _outer(self, residual: jax.Array, regressors: PyTree) -> PyTree:
        def outer(part: jax.Array) -> jax.Array:
            if self.structure == "diagonal":
                return jnp.broadcast_to(residual, part.shape) * part
            return jnp.outer(residual, part)

        return jax.tree.map(outer, regressors)

    def first_model(self, game: PreparedGame) -> dict[str, PyTree]:
        """The fields of a `ProbingState` at the start."""
        check_has_floats(game)
        sizes = [data_size(game, i) for i in game.distinct_players]
        dimensions = [size(game.action_shape(i)) for i in game.distinct_players]
        if self.structure == "diagonal" and len({*sizes, *dimensions}) > 1:
            raise ValueError(
                f"structure='diagonal' needs all actions and observations to have one size, got actions of size "
                f"{dimensions} and observations of size {sizes}"
            )
        regressors = self.regressors(game, game.x0)
        estimate = game.map(lambda i: self._outer(jnp.zeros(data_size(game, i), game.dtype), regressors))
        zeros = jax.tree.map(jnp.zeros_like, estimate)
        return {"slopes": zeros, "side_by_side": self._side_by_side(game)}

    def _side_by_side(self, game: PreparedGame) -> bool:
        return game.alike and self.structure == "dense" and self.features is None

    def raw_probe(self, game: PreparedGame, turn: Turn) -> JointAction:
        """Independent entries with mean 0 and variance 1, shaped like the joint action."""
        if self.probe == "normal":
            return game.normal_like_action(turn.key)
        # One random word holds 32 signs.
        drawn = jax.random.bits(turn.key, (-(-size(game.x0) // 32), 1), jnp.uint32)
        bits = (drawn >> jnp.arange(32, dtype=jnp.uint32)[None]).ravel()[: size(game.x0)] & 1
        return unvector(jnp.where(bits == 1, 1, -1).astype(game.dtype), game.x0)

    def probed(self, game: PreparedGame, x: JointAction, turn: Turn) -> JointAction:
        """The feasible joint action nearest to x + u."""
        return perturbed(game, x, self.raw_probe(game, turn), self.probe_scale, turn.step)

    def predict(self, blocks: ByPlayer, regressors: PyTree) -> Numbers:
        """Â_i φ."""
        if is_tuple(blocks) or self.structure == "diagonal":
            return respond(blocks, regressors)
        return blocks @ regressors.ravel()

    def refit(
        self, game: PreparedGame, estimate: ByPlayer, change: PyTree, responses: ByPlayer, gain: PyTree
    ) -> PyTree:
        """Â_i ← Â_i + (response_i − Â_i change) gainᵀ."""

        def refit_one(i: Player, blocks: ByPlayer, response: jax.Array) -> PyTree:
            return add_scaled(blocks, 1, self._outer(response - self.predict(blocks, change), gain))

        return game.map(refit_one, estimate, responses)

    def fitted_gradient(self, game: PreparedGame, estimate: ByPlayer, x: JointAction, data: ByPlayer) -> JointAction:
        """∇_{x_i} ℓ_i + Â_i,ownᵀ ∇_z ℓ_i, averaged over the batch."""

        def gradient(i: Player, blocks: ByPlayer, batch: PyTree) -> Action:
            def objective(z: Observation) -> Objective:
                if not data_size(game, i):
                    return lambda y: game.loss_of(i)(y, z)
                if self._side_by_side(game):
                    return through_own_block(game.loss_of(i), x, z, blocks.reshape(len(blocks), game.players, -1), i, 1)
                if self.features is None:
                    return through_own_block(game.loss_of(i), x, z, blocks, i)
                return through_block(game.loss_of(i), x, z, blocks, lambda y: self.regressors(game, y))

            return game.own_gradient(lambda y: batch_mean(lambda z: objective(z)(y), batch), x, i)

        return game.map_actions(gradient, estimate, data)

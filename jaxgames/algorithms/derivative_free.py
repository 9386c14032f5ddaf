"""The poster's derivative-free method, and two estimators with less variance."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxgames.algorithms import rates
from jaxgames.algorithms.averaging import Averaging
from jaxgames.algorithms.descent import Descent, DescentState
from jaxgames.algorithms.protocol import Algorithm, BatchSize, Feedback, Turn
from jaxgames.problem import checks
from jaxgames.problem.distributions import updated_baseline
from jaxgames.problem.players import PerPlayer, add_scaled, size, squared_norm, subtract
from jaxgames.problem.prepared import PreparedGame
from jaxgames.problem.sets import Set
from jaxgames.tracing.arrays import is_traced
from jaxgames.types import Action, JointAction, Numbers, Optimizer, Player, PyTree, Rate, Step, Validity


class DerivativeFreeState(DescentState):
    """`mean_loss` is each player's running mean of its losses, for the feedback "baseline"."""

    mean_loss: Numbers


class DerivativeFree(Descent):
    radius: Rate
    feedback: str
    uses = "loss"
    # The noise of the estimate grows with the jitter that it causes.
    stretches = 1, 3
    rate_fields = ("step_size", "radius")

    def check(self, game: PreparedGame, step: Numbers) -> Validity:
        valid = super().check(game, step) & rates.check(self.radius, "radius", game, step)
        if isinstance(game.feasible, PerPlayer):
            room: Numbers = game.map_numbers(lambda i: game.set_of(i).inradius())
        else:
            room = [game.set_of(i).inradius() for i in game.distinct_players]
        radius = rates.values(self.radius, "radius", game, step)
        room = checks.numpy_for(room).asarray(room, game.dtype)
        fits = radius < room
        if not is_traced(fits) and fits.all():
            return valid
        expected = f"less than that of the largest ball in the feasible set, {checks.describe(room.squeeze())}"
        return valid & checks.require(fits, "radius", expected, radius)

    def exploration(self, i: Player, step: Step) -> Numbers:
        return rates.at(self.radius, step, i)

    def room(self, game: PreparedGame, i: Player, step: Step) -> Set:
        return game.set_of(i).shrunk(rates.at(self.radius, step, i))

    def init(self, game: PreparedGame, key: jax.Array) -> DerivativeFreeState:
        baseline = jnp.zeros(game.players, game.dtype) if self.feedback == "baseline" else None
        return self.first_state(DerivativeFreeState, game, mean_loss=baseline)

    def ask(self, game: PreparedGame, state: DerivativeFreeState, turn: Turn) -> Sequence[JointAction]:
        normal = game.normal_like_action(turn.key)

        def explore(sign: int) -> JointAction:
            def move(i: Player, own: Action, direction: Action) -> Action:
                length = sign * rates.at(self.radius, turn.step, i) * jax.lax.rsqrt(squared_norm(direction))
                # The iterate is in the shrunk set, so this projection only removes rounding.
                return game.set_of(i).nearest(add_scaled(own, length, direction))

            return game.map_actions(move, state.x, normal)

        return [explore(1), explore(-1)] if self.feedback == "two_point" else [explore(1)]

    def tell(
        self, game: PreparedGame, state: DerivativeFreeState, turn: Turn, feedback: Sequence[Feedback]
    ) -> DerivativeFreeState:
        signal, offset = feedback[0].loss, subtract(feedback[0].deployed, state.x)
        if self.feedback == "two_point":
            signal, offset = (signal - feedback[1].loss) / 4, subtract(feedback[0].deployed, feedback[1].deployed)
        elif self.feedback == "baseline":
            signal = signal - jnp.where(turn.step == 0, signal, state.mean_loss)
            state = state.replace(mean_loss=updated_baseline(state.mean_loss, feedback[0].loss, turn.step))

        def estimate(i: Player, value: PyTree, own_offset: Action) -> Action:
            scale = size(own_offset) / rates.at(self.radius, turn.step, i) ** 2 * value
            return jax.tree.map(lambda leaf: scale * leaf, own_offset)

        return self.descend(game, state, turn, game.map_actions(estimate, signal, offset), feedback[0])


def derivative_free(
    step_size: Rate | None = None,
    radius: Rate | None = None,
    *,
    feedback: str = "one_point",
    batch_size: BatchSize = 1,
    optimizer: Optimizer = None,
    average: Averaging = None,
) -> Algorithm:
    """Deploy x + δv, see only the loss, then x_i ← proj(x_i − η_t (d_i / δ) ℓ_i v_i). Aims at Nash.

    v_i is uniform on the unit sphere of player i's d_i dimensions. The projection is onto the points at least δ inside
    the feasible set, so every deployed action is feasible. A fixed δ cannot reach an equilibrium nearer to the boundary
    than that, and is biased unless the game is quadratic; a shrinking one can.

    From the poster "Learning in Stochastic Monotone Games with Decision-Dependent Data", by Narang and others.

    Args:
        step_size: η_t. It, `batch_size`, `optimizer` and `average` are as in `stochastic_gradient`.
        radius: δ: a number or a schedule. Required.
        feedback: "one_point" as above; "baseline" subtracts a running mean of the player's earlier losses from ℓ_i;
            "two_point" uses half the difference of the losses at x + δv and x − δv, at two observations a step.

    Example:
        >>> game = jg.games.cournot(2, slope=0.25, noise=1.0)
        >>> run = jg.solve(game, jg.derivative_free(radius=2.0, feedback="baseline"), jax.random.key(0), steps=5000)
        >>> bool(abs(run.x - jg.nash(game).x).max() < 1)
        True
    """
    if radius is None:
        raise TypeError("radius must be given: how far each player explores, in the units of its action; got None")
    checks.one_of(feedback, "feedback", ("one_point", "baseline", "two_point"))
    return DerivativeFree(
        rates.clean(radius, "radius"),
        feedback,
        step_size=step_size,
        batch_size=batch_size,
        optimizer=optimizer,
        average=average,
    )

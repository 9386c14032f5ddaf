"""The update rule of all gradient methods: step, project, average."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.algorithms import mirror, optimizers, rates, step_rules
from jaxgames.algorithms.averaging import Average, Averaging
from jaxgames.algorithms.mixing import Weights
from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn, clean_batch
from jaxgames.algorithms.proximal import held_back
from jaxgames.algorithms.selecting import where, where_players
from jaxgames.algorithms.shared_step import Shared
from jaxgames.algorithms.step_rules import Automatic, Footing, Move, StepRule
from jaxgames.problem import checks
from jaxgames.problem.players import add_scaled, is_tuple, row, squared_norm, subtract
from jaxgames.problem.prepared import PreparedGame
from jaxgames.problem.sets import Set
from jaxgames.tracing.node import Node
from jaxgames.tracing.snapshot import is_library_code
from jaxgames.types import (
    Action,
    AlgorithmState,
    ByPlayer,
    JointAction,
    Numbers,
    Optimizer,
    Player,
    PyTree,
    Rate,
    Step,
    Validity,
)


class DescentState(Node):
    """What every gradient method remembers. Each adds its own in a subclass.

    Attributes:
        x: the current iterate.
        stepper: the memory of each player's `StepRule`, such as an optimiser's state.
        average: the average of the iterates, if the method reports that.
    """

    _: dataclasses.KW_ONLY
    x: JointAction
    stepper: ByPlayer = None
    average: Average | None = None


class Descent(Algorithm):
    """x_i ← prox(x_i − η_t g_i) for all players at once; subclasses say what to deploy and estimate g.

    Attributes:
        moves, peers: set by `moving_only` and `sharing_steps`.
    """

    _: dataclasses.KW_ONLY
    step_size: Rate
    optimizer: Optimizer = None
    average: Averaging = None
    geometry: str = "euclidean"
    batch_size: Numbers = 1
    is_exact: bool = False
    myopic: bool = False
    moves: jax.Array | None = dataclasses.field(default=None, repr=False)
    peers: Weights | None = dataclasses.field(default=None, repr=False)
    # Whether the gradient's errors are independent with mean zero, as confidence intervals need.
    is_unbiased: ClassVar[bool] = False
    # For the default step size: the range of `AutoStep`'s stretch, and the least `forgetting` of the `Window`.
    stretches: ClassVar[tuple[float, float]] = 1, 4
    least_forgetting: ClassVar[float] = 0
    # The fields that may hold a schedule.
    rate_fields: ClassVar[tuple[str, ...]] = ("step_size",)

    def __post_init__(self) -> None:
        batch_size, is_exact = clean_batch(self.batch_size)
        self._set(batch_size=batch_size, is_exact=is_exact or self.is_exact)
        self._set(step_size=step_rules.clean_step_size(self.step_size, self.optimizer))
        if not (isinstance(self.average, str) and self.average == "uniform"):
            checks.instance(self.average, "average", (bool, type(None)), "True, False, 'uniform' or None")
        checks.one_of(self.geometry, "geometry", ("euclidean", "entropy"))
        checks.instance(self.myopic, "myopic", bool, "True or False")

    def check(self, game: PreparedGame, step: Numbers) -> Validity:
        if self.peers and game.controlled and not self.rule(game).is_tuned:
            raise ValueError(
                "gossip for some of the players needs a step_size that all have agreed on, got one that each finds for "
                "itself, which would weigh their gradients unequally"
            )
        return self.rule(game).check(game, step) & (mirror.check_fits(game) if self._is_mirrored else True)

    @property
    def _is_mirrored(self) -> bool:
        return self.geometry == "entropy"

    @property
    def has_schedule(self) -> bool:
        return any(rates.is_schedule(getattr(self, name)) for name in self.rate_fields)

    def with_traced_schedules(self, dtype: np.dtype) -> Self:
        given = {name: getattr(self, name) for name in self.rate_fields}
        changes = {name: rates.traced(rate, name, dtype) for name, rate in given.items() if not is_library_code(rate)}
        return self.unchecked(**changes) if changes else self

    @property
    def discount(self) -> Numbers:
        """The weight per step that the past keeps, for a method that tracks a moving equilibrium; else None."""
        return None

    def exploration(self, i: Player, step: Step) -> Numbers:
        """How far player i strays from its iterate on purpose, if it does."""
        return None

    def room(self, game: PreparedGame, i: Player, step: Step) -> Set:
        """The set that player i's iterate must lie in at this step."""
        return game.set_of(i)

    def rule(self, game: PreparedGame) -> StepRule:
        if self.optimizer is not None:
            return step_rules.Optimised(self.step_size, self.optimizer, self._is_mirrored)
        if isinstance(self.step_size, str):
            return step_rules.ByDistance(self.discount)
        if self.step_size is not None:
            return step_rules.Given(self.step_size)
        if self._is_mirrored:
            return mirror.Adaptive(self.discount)
        if self.peers:
            return Shared()
        # Without an average, the jitter of a long step would be the error.
        may_jitter = self._averages(game, is_tuned=False) or not self._is_noisy(game)
        return Automatic(self.discount, self.stretches if may_jitter else (1, 1.5))

    def _is_noisy(self, game: PreparedGame) -> bool:
        return game.has_data and not self.is_exact

    def _averages(self, game: PreparedGame, *, is_tuned: bool) -> bool:
        if self.average is not None:
            return bool(self.average)
        return not is_tuned and game.dynamics is None and self.discount is None and self._is_noisy(game)

    def _start(self, game: PreparedGame) -> JointAction:
        def start(i: Player, own: Action) -> Action:
            room = self.room(game, i, jnp.zeros((), game.dtype))
            return mirror.start(own, room.simplex_total) if self._mirrors_in(room) else room.project(own)

        return game.map_actions(start, game.x0)

    def _mirrors_in(self, room: Set) -> bool:
        """Players that the method does not move may have other sets."""
        return self._is_mirrored and room.simplex_total is not None

    def init(self, game: PreparedGame, key: jax.Array) -> DescentState:
        return self.first_state(DescentState, game)

    def first_state[State: DescentState](self, kind: type[State], game: PreparedGame, **own: PyTree) -> State:
        """The state at the start, with the method's `own` fields."""
        x, rule, zero, average = self._start(game), self.rule(game), jnp.zeros((), game.dtype), None
        stepper = game.map(lambda i, action: rule.first_memory(game, i, action, self.exploration(i, zero)), x)
        if self._averages(game, is_tuned=rule.is_tuned):
            is_uniform = self.average == "uniform"
            average = Average.start(
                x,
                is_uniform=is_uniform,
                has_window=isinstance(rule, Automatic) and not is_uniform,
                has_evidence=self.is_unbiased,
                has_pull=game.has_penalty and not (rule.is_tuned or is_uniform or self._is_mirrored),
            )
        return kind(x=x, stepper=stepper if rule.has_memory else None, average=average, **own)

    def ask(self, game: PreparedGame, state: AlgorithmState, turn: Turn) -> Sequence[JointAction]:
        return [state.x]

    def point(self, game: PreparedGame, state: DescentState) -> JointAction:
        if (average := state.average) is None:
            return self._evaluated(game, state)
        return average.mean if average.pull is None else average.pull.answer(game, average.mean)

    def _evaluated(self, game: PreparedGame, state: DescentState) -> JointAction:
        """The iterate, or the point that a schedule-free optimiser answers with."""
        if self.optimizer is None:
            return state.x
        return game.map_actions(lambda i, own, memory: optimizers.evaluation_point(memory, own), state.x, state.stepper)

    def iterate(self, game: PreparedGame, state: DescentState) -> JointAction:
        return state.x

    def with_iterate[State: DescentState](self, game: PreparedGame, state: State, x: JointAction) -> State:
        return state.replace(x=x)

    def sharing_steps(self, weights: Weights) -> Self:
        return self.unchecked(peers=weights)

    def moving_only(self, moves: jax.Array) -> Self:
        return self.unchecked(moves=moves if self.moves is None else moves & self.moves)

    def _land(
        self, game: PreparedGame, i: Player, room: Set, action: Action, change: Action, step_size: PyTree
    ) -> Action:
        """The iterate after a step of `change` = −η g from `action`."""
        if not self._mirrors_in(room):
            return game.prox(i, add_scaled(action, 1, change), step_size, room)
        return mirror.step(action, change, room.simplex_total)

    def felt(self, game: PreparedGame, state: DescentState, turn: Turn, gradient: JointAction) -> JointAction:
        """A gradient as the default step size feels it."""
        if not isinstance(rule := self.rule(game), Automatic):
            return gradient
        return game.map_actions(lambda i, *own: rule.felt(game, i, turn.step, *own), state.x, gradient, state.stepper)

    def descend[State: DescentState](
        self,
        game: PreparedGame,
        state: State,
        turn: Turn,
        gradient: JointAction,
        seen: Feedback,
        judged_by: JointAction = None,
    ) -> State:
        """One step along `gradient`. Players that the method does not move stay where they were deployed.

        The default step size adapts to `judged_by`, or else to the gradient that was seen, as it is `felt`.
        """
        rule, start, memories = self.rule(game), self._start(game), state.stepper
        if self._is_mirrored and game.has_penalty:
            # Mirror steps stay inside the simplex, where they can follow the penalty's slope.
            gradient = add_scaled(gradient, 1, game.map_actions(jax.grad(game.penalty_value, 1), state.x))
        observed = seen.gradient if self.uses == "gradient" else gradient
        judged_by = self.felt(game, state, turn, observed) if judged_by is None else judged_by
        if self.peers and rule.has_memory and game.controlled is None:
            memories = rule.confer(game, self.peers, turn.step, subtract(state.x, start), gradient, memories)

        def move(
            i: Player, own: Action, start: Action, loss: jax.Array, judged: Action, slope: Action, memory: PyTree
        ) -> list[PyTree]:
            room = self.room(game, i, turn.step + 1)
            at = Footing(
                i, turn.step, own, start, loss, judged, room, functools.partial(self._land, game, i, room, own)
            )
            return list(rule.move(game, at, slope, memory))

        taken = Move(*game.unzip(game.map(move, state.x, start, seen.loss, judged_by, gradient, memories)))
        x, stepper = game.joint(taken.action), taken.memory if rule.has_memory else None
        if self.moves is not None:
            x = where_players(self.moves, x, state.x, is_stacked=not is_tuple(x))
            if rule.rests_with_player:
                stepper = where_players(self.moves, stepper, state.stepper, is_stacked=game.alike)
        moved = state.replace(x=game.where_controlled(x, seen.deployed), stepper=stepper)
        if isinstance(rule, Automatic):
            moved = self._kept_defined(game, state, moved, turn, seen)
        if state.average is None:
            return moved
        average = self._reweighed(game, state.average, turn, state.x, taken, subtract(observed, gradient))
        along = _own_part(game, game.map_actions(lambda i, slope: game.set_of(i).along(slope), gradient))
        return moved.replace(
            average=average.add(self._evaluated(game, moved), self._evaluated(game, state), along, turn.step)
        )

    def _reweighed(
        self, game: PreparedGame, average: Average, turn: Turn, x: JointAction, taken: Move, unused: JointAction
    ) -> Average:
        """The average with its next window and pull. `unused` is the observed gradient less the one followed."""

        def effective(i: Player, own: Action, landed: Action, sizes: Action, unused: Action) -> Action:
            """What is left of the observed gradient after the clip and the projection."""
            unused = game.set_of(i).along(unused)
            return jax.tree.map(lambda a, b, size, rest: (a - b) / size + rest, own, landed, sizes, unused)

        if average.window:
            left = _own_part(game, game.map_actions(effective, x, taken.action, taken.step_size, unused))
            power = game.map_actions(lambda i, memory: memory.power, taken.memory)
            average = average.replace(window=average.window.after(left, power, self.least_forgetting))
        if average.pull:
            subgradient = game.map_actions(
                lambda i, *own: held_back(*own), x, taken.change, taken.action, taken.step_size
            )
            pull = average.pull.add(subgradient, game.joint(taken.step_size), average.rate(turn.step))
            average = average.replace(pull=pull)
        return average

    def _kept_defined[State: DescentState](
        self, game: PreparedGame, before: State, moved: State, turn: Turn, seen: Feedback
    ) -> State:
        """Nobody moves to where a loss is NaN, as far as the method can tell beforehand, and all try shorter steps."""
        can_draw = self.uses == "gradient" and game.is_cheap_to_draw
        if self.uses == "loss" or not (game.loss_may_be_nan or (can_draw and game.data_may_be_nan(by_noise=False))):
            return moved
        data = game.draw(moved.x, turn.key) if can_draw else game.map(lambda i, batch: row(batch, 0), seen.data)
        # An x that is not finite has diverged, which must show.
        is_safe = game.is_defined(moved.x, data) | ~jnp.isfinite(squared_norm(moved.x))
        x = where(is_safe, moved.x, game.where_controlled(before.x, moved.x))
        return moved.replace(
            x=x, stepper=game.map(lambda i, own, memory: memory.shortened(own, ~is_safe), x, moved.stepper)
        )


def _own_part(game: PreparedGame, slopes: JointAction) -> JointAction:
    return game.where_controlled(slopes, jax.tree.map(jnp.zeros_like, slopes))

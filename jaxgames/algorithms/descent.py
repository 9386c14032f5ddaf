"""The update rule of all gradient methods: step, project, average."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.algorithms import optimizers, rates
from jaxgames.algorithms.auto_step import AutoStep
from jaxgames.algorithms.averaging import Average
from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.problem import checks
from jaxgames.problem.players import add_scaled
from jaxgames.problem.prepared import PreparedGame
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
        stepper: each player's optimiser state, or the memory of the default step size.
        average: the average of the iterates, if the method reports that.
        unbiased: whether the gradient's errors are independent with mean zero, as confidence intervals need.
    """

    _: dataclasses.KW_ONLY
    x: JointAction
    stepper: ByPlayer = None
    average: Average | None = None
    unbiased: bool = False


State = TypeVar("State", bound=DescentState)


class Descent(Algorithm):
    """x_i ← proj(x_i − η_t g_i) for all players at once; subclasses say what to deploy and estimate g."""

    _: dataclasses.KW_ONLY
    step_size: Rate
    optimizer: Optimizer = None
    average: bool | None = None
    batch_size: int = 1
    # The fields that may hold a schedule.
    rate_fields: ClassVar[tuple[str, ...]] = ("step_size",)

    def __post_init__(self) -> None:
        self._set(batch_size=checks.count(self.batch_size, "batch_size"))
        checks.instance(self.average, "average", (bool, type(None)), "True, False or None")
        if hasattr(self.step_size, "update") and hasattr(self.step_size, "init"):
            raise TypeError("step_size must be a number or a schedule, got an optimiser; pass it as optimizer=")
        if self.step_size is not None:
            self._set(step_size=rates.clean(self.step_size, "step_size", or_zero=True))
        if hasattr(self.optimizer, "update"):
            if self.step_size is not None:
                raise ValueError(
                    "optimizer is already built with its own learning rate, so step_size must be None, got "
                    f"{checks.describe(self.step_size)}; to set it here pass the factory, as in optimizer=optax.adam"
                )
        elif self.optimizer is not None:
            checks.function(self.optimizer, "optimizer", "such as optax.adam, or a built optimiser")
            if self.step_size is None:
                raise ValueError("step_size must be given for an optimizer factory to receive, got None")

    def check(self, game: PreparedGame, step: Numbers) -> Validity:
        return rates.check(self.step_size, "step_size", game, step, or_zero=True)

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

    def project(self, game: PreparedGame, i: Player, action: Action, step: Step) -> JointAction:
        """Make an action fit to be the iterate at this step."""
        return game.set_of(i).project(action)

    def _optimizer(self, i: Player, step: Step) -> Any:
        return self.optimizer if self.step_size is None else self.optimizer(rates.at(self.step_size, step, i))

    def _start(self, game: PreparedGame) -> JointAction:
        return game.map_actions(lambda i, own: self.project(game, i, own, jnp.zeros((), game.dtype)), game.x0)

    def init(self, game: PreparedGame, key: jax.Array) -> DescentState:
        return self.first_state(DescentState, game)

    def first_state(self, kind: type[State], game: PreparedGame, **own: PyTree) -> State:
        """The state at the start, with the method's `own` fields."""
        x, zero = self._start(game), jnp.zeros((), game.dtype)
        stepper = None
        if self.optimizer is not None:
            stepper = game.map(lambda i, own: self._optimizer(i, zero).init(own), x)
            if rates.is_schedule(self.step_size):
                optimizers.check_follows_schedule(self.optimizer, zero, game.action_shape(0))
        elif self.step_size is None:
            stepper = game.map(lambda i, own: AutoStep.start(own, self.discount), x)
        stationary = game.dynamics is None and self.discount is None
        untuned = self.step_size is None and self.optimizer is None
        averaged = (untuned and stationary and game.has_data) if self.average is None else self.average
        return kind(x=x, stepper=stepper, average=Average.start(x) if averaged else None, **own)

    def ask(self, game: PreparedGame, state: AlgorithmState, turn: Turn) -> Sequence[JointAction]:
        return [state.x]

    def point(self, game: PreparedGame, state: DescentState) -> JointAction:
        return self._iterate(game, state.x, state.stepper) if state.average is None else state.average.mean

    def _iterate(self, game: PreparedGame, x: JointAction, stepper: ByPlayer) -> JointAction:
        if self.optimizer is None:
            return x
        return game.map_actions(lambda i, own, state: optimizers.evaluation_point(state, own), x, stepper)

    def descend(self, game: PreparedGame, state: State, turn: Turn, gradient: JointAction, seen: Feedback) -> State:
        """One step along `gradient`. Players that the method does not move stay where they were deployed."""

        def move(
            i: Player, own: Action, slope: Action, loss: jax.Array, start: Action, stepper: PyTree
        ) -> list[PyTree]:
            def project(action: Action) -> Action:
                return self.project(game, i, action, turn.step + 1)

            if self.optimizer is not None:
                optimizer = self._optimizer(i, turn.step)
                if rates.is_schedule(self.step_size):
                    stepper = optimizers.with_current_rate(optimizer, stepper, own)
                moved, stepper = optimizers.update(optimizer, stepper, own, slope, loss)
                return list(optimizers.projected(stepper, moved, project))
            if self.step_size is None:
                stepper = stepper.after(own, start, slope, self.discount)
            step_size = stepper.step_size if self.step_size is None else rates.at(self.step_size, turn.step, i)
            return [project(add_scaled(own, -step_size, slope)), stepper]

        actions, stepper = game.unzip(game.map(move, state.x, gradient, seen.loss, self._start(game), state.stepper))
        x = game.where_controlled(game.joint(actions), seen.deployed)
        average = state.average and state.average.add(self._iterate(game, x, stepper), turn.step)
        return state.replace(x=x, stepper=None if state.stepper is None else stepper, average=average)

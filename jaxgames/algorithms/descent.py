"""The update rule of all gradient methods: step, project, average."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgames.algorithms import rates
from jaxgames.algorithms.auto_step import AutoStep
from jaxgames.algorithms.averaging import Average
from jaxgames.algorithms.protocol import Algorithm, Turn
from jaxgames.problem import checks
from jaxgames.problem.checks import Validity
from jaxgames.problem.game import Game
from jaxgames.problem.players import add_scaled
from jaxgames.tracing.node import Node


class State(Node):
    """The state of a built-in method.

    Attributes:
        x: the current iterate.
        stepper: each player's optimiser state, or the memory of the default step size.
        average: the average of the iterates, if the method reports that.
        slopes: the adaptive methods' estimate of the effects; read it as `estimate`.
        memory: whatever else the method remembers.
        unbiased: whether the gradient's errors are independent with mean zero, as confidence intervals need.
    """

    x: Any
    stepper: Any = None
    average: Average | None = None
    slopes: Any = None
    memory: Any = None
    unbiased: bool = False
    # Whether `slopes` is (N, m, N·d), in which layout a step needs no transposes and its rows are long.
    side_by_side: bool = False

    @property
    def estimate(self) -> Any:
        """Â, in the layout of `LocationFamily.effects`."""
        if not self.side_by_side:
            return self.slopes
        *others, players, rows, columns = self.slopes.shape
        return self.slopes.reshape(*others, players, rows, players, columns // players).swapaxes(-3, -2)


class Descent(Algorithm):
    """x_i ← proj(x_i − η_t g_i) for all players at once; subclasses say what to deploy and estimate g."""

    _: dataclasses.KW_ONLY
    step_size: Any
    optimizer: Any = None
    average: bool | None = None
    batch_size: int = 1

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

    def check(self, game: Game, step: Any) -> Validity:
        return rates.check(self.step_size, "step_size", game, step, or_zero=True)

    @property
    def discount(self) -> Any:
        """The weight per step that the past keeps, for a method that tracks a moving equilibrium; else None."""
        return None

    def project(self, game: Game, i: Any, action: Any, step: Any) -> Any:
        """Make an action fit to be the iterate at this step."""
        return game.set_of(i).project(action)

    def _optimizer(self, i: Any, step: Any) -> Any:
        return self.optimizer if self.step_size is None else self.optimizer(rates.at(self.step_size, step, i))

    def _start(self, game: Game) -> Any:
        return game.map_actions(lambda i, own: self.project(game, i, own, jnp.zeros((), game.dtype)), game.x0)

    def init(self, game: Game, key: jax.Array) -> State:
        x, zero = self._start(game), jnp.zeros((), game.dtype)
        stepper = None
        if self.optimizer is not None:
            stepper = game.map(lambda i, own: self._optimizer(i, zero).init(own), x)
        elif self.step_size is None:
            stepper = game.map(lambda i, own: AutoStep.start(own, self.discount), x)
        stationary = game.dynamics is None and self.discount is None
        untuned = self.step_size is None and self.optimizer is None
        averaged = (untuned and stationary and game.has_data) if self.average is None else self.average
        return State(x, stepper, Average.start(x) if averaged else None)

    def ask(self, game: Game, state: State, turn: Turn) -> Sequence[Any]:
        return [state.x]

    def point(self, game: Game, state: State) -> Any:
        return state.x if state.average is None else state.average.mean

    def descend(self, game: Game, state: State, turn: Turn, gradient: Any, deployed: Any) -> State:
        """One step along `gradient`. Players that the method does not move stay where they were `deployed`."""

        def move(i: Any, own: Any, slope: Any, start: Any, stepper: Any) -> list[Any]:
            if self.optimizer is not None:
                # optax mixes its step count with floats.
                with jax.numpy_dtype_promotion("standard"):
                    change, stepper = self._optimizer(i, turn.step).update(slope, stepper, own)
                # An optimiser that clips or takes signs must not hide a non-finite gradient.
                moved = add_scaled(add_scaled(own, 1, change), 0, slope)
            elif self.step_size is None:
                stepper = stepper.after(own, start, slope, self.discount)
                moved = add_scaled(own, -stepper.step_size, slope)
            else:
                moved = add_scaled(own, -rates.at(self.step_size, turn.step, i), slope)
            return [self.project(game, i, moved, turn.step + 1), stepper]

        actions, stepper = game.unzip(game.map(move, state.x, gradient, self._start(game), state.stepper))
        x = game.where_controlled(game.joint(actions), deployed)
        average = state.average and state.average.add(x, turn.step)
        return state.replace(x=x, stepper=None if state.stepper is None else stepper, average=average)

"""Optimistic gradient play."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgames.algorithms.descent import Descent, State
from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.problem.game import Game


class OptimisticGradient(Descent):
    def init(self, game: Game, key: jax.Array) -> State:
        return super().init(game, key).replace(memory=jax.tree.map(jnp.zeros_like, game.x0))

    def tell(self, game: Game, state: State, turn: Turn, feedback: Sequence[Feedback]) -> State:
        (seen,) = feedback
        guess = jax.tree.map(lambda w, last: jnp.where(turn.step == 0, w, 2 * w - last), seen.gradient, state.memory)
        return self.descend(game, state.replace(memory=seen.gradient), turn, guess, seen.deployed)


def optimistic_gradient(
    step_size: Any = None, *, batch_size: int = 1, optimizer: Any = None, average: bool | None = None
) -> Algorithm:
    """x ← proj(x − η_t (2 w_t − w_{t−1})), with w_{−1} = w_0. Aims at Nash, at one observation a step.

    Like `extragradient`, it converges in merely monotone games. The arguments are those of `stochastic_gradient`.
    """
    return OptimisticGradient(step_size=step_size, batch_size=batch_size, optimizer=optimizer, average=average)

"""Gradient play that takes the data as given."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxgames.algorithms.descent import Descent, State
from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.problem.game import Game


class RepeatedGradient(Descent):
    uses = "data"
    target = "stable_point"

    def init(self, game: Game, key: jax.Array) -> State:
        return super().init(game, key).replace(unbiased=True)

    def tell(self, game: Game, state: State, turn: Turn, feedback: Sequence[Feedback]) -> State:
        (seen,) = feedback
        return self.descend(game, state, turn, game.static_gradient(seen.deployed, seen.data), seen.deployed)


def repeated_gradient(
    step_size: Any = None, *, batch_size: int = 1, optimizer: Any = None, average: bool | None = None
) -> Algorithm:
    """Draw z_i ~ D_i(x), then x_i ← proj(x_i − η_t ∇_{x_i} ℓ_i(x, z_i)). Aims at the stable point.

    The players ignore that their actions move the data. The arguments are those of `stochastic_gradient`.
    """
    return RepeatedGradient(step_size=step_size, batch_size=batch_size, optimizer=optimizer, average=average)

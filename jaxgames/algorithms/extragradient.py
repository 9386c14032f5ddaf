"""The extragradient method."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxgames.algorithms.descent import Descent, State
from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.problem.game import Game


class Extragradient(Descent):
    stages = 2

    def init(self, game: Game, key: jax.Array) -> State:
        state = super().init(game, key)
        return state.replace(memory=state.x)

    def ask(self, game: Game, state: State, turn: Turn) -> Sequence[Any]:
        return [state.x if turn.stage == 0 else state.memory]

    def tell(self, game: Game, state: State, turn: Turn, feedback: Sequence[Feedback]) -> State:
        moved = self.descend(game, state, turn, feedback[0].gradient, feedback[0].deployed)
        return state.replace(memory=moved.x) if turn.stage == 0 else moved


def extragradient(
    step_size: Any = None, *, batch_size: int = 1, optimizer: Any = None, average: bool | None = None
) -> Algorithm:
    """y = proj(x − η_t w(x)), then x ← proj(x − η_t w(y)). Aims at Nash, at two observations a step.

    Converges in games that are monotone but not strongly, where gradient play cycles. The arguments are those of
    `stochastic_gradient`.
    """
    return Extragradient(step_size=step_size, batch_size=batch_size, optimizer=optimizer, average=average)

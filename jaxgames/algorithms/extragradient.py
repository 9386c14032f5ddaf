"""The extragradient method."""

from collections.abc import Sequence

import jax

from jaxgames.algorithms.descent import Descent, DescentState
from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.problem.prepared import PreparedGame
from jaxgames.types import JointAction, Optimizer, Rate


class ExtragradientState(DescentState):
    """`lookahead` is y, the point of the second stage."""

    lookahead: JointAction


class Extragradient(Descent):
    stages = 2

    def init(self, game: PreparedGame, key: jax.Array) -> ExtragradientState:
        return self.first_state(ExtragradientState, game, lookahead=self._start(game))

    def ask(self, game: PreparedGame, state: ExtragradientState, turn: Turn) -> Sequence[JointAction]:
        return [state.x if turn.stage == 0 else state.lookahead]

    def tell(
        self, game: PreparedGame, state: ExtragradientState, turn: Turn, feedback: Sequence[Feedback]
    ) -> ExtragradientState:
        moved = self.descend(game, state, turn, feedback[0].gradient, feedback[0])
        if turn.stage == 1:
            return moved
        if self.step_size is None and self.optimizer is None:
            # Too long a step shows in w(y) pointing against w(x), and not against the w(y) before.
            remembered = game.map(lambda i, old, new: old.replace(last=new.last), state.stepper, moved.stepper)
            state = state.replace(stepper=remembered)
        return state.replace(lookahead=moved.x)


def extragradient(
    step_size: Rate | None = None, *, batch_size: int = 1, optimizer: Optimizer = None, average: bool | None = None
) -> Algorithm:
    """y = proj(x − η_t w(x)), then x ← proj(x − η_t w(y)). Aims at Nash, at two observations a step.

    Converges in games that are monotone but not strongly, where gradient play cycles. The arguments are those of
    `stochastic_gradient`.

    Example:
        >>> game = jg.games.cournot(2, slope=0.25, noise=1.0)
        >>> run = jg.solve(game, jg.extragradient(), jax.random.key(0), steps=5000)
        >>> bool(abs(run.x - jg.nash(game).x).max() < 1)
        True
    """
    return Extragradient(step_size=step_size, batch_size=batch_size, optimizer=optimizer, average=average)

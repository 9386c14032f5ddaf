"""Deploy, collect a batch, solve the static game on it, repeat."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.equilibria.implicit import as_solution
from jaxgames.equilibria.inequality import Inequality
from jaxgames.equilibria.search.guess import guess
from jaxgames.equilibria.search.newton import MOST_STEPS, newton
from jaxgames.problem import checks
from jaxgames.problem.players import subtract, unvector, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.tracing.node import Node
from jaxgames.types import JointAction, PyTree


class RetrainingState(Node):
    x: JointAction


class RepeatedRetraining(Algorithm):
    batch_size: int
    uses = "data"
    target = "stable_point"

    def init(self, game: PreparedGame, key: jax.Array) -> RetrainingState:
        return RetrainingState(game.project(game.x0))

    def point(self, game: PreparedGame, state: RetrainingState) -> JointAction:
        return state.x

    def tell(
        self, game: PreparedGame, state: RetrainingState, turn: Turn, feedback: Sequence[Feedback]
    ) -> RetrainingState:
        (seen,) = feedback

        def field(x: JointAction) -> PyTree:
            gradient = game.static_gradient(game.where_controlled(x, seen.deployed), seen.data)
            return game.where_controlled(gradient, subtract(x, seen.deployed))

        problem = Inequality.of_game(game, field)
        fixed, start = jax.lax.stop_gradient((problem, vector(seen.deployed)))
        guessed, is_solved = guess(fixed, start)
        root = newton(fixed, fixed.project(guessed), start, jnp.where(is_solved, 0, MOST_STEPS))
        is_solved |= root.converged
        return RetrainingState(
            unvector(jnp.where(is_solved, as_solution(problem, root.x, is_solved), jnp.nan), state.x)
        )


def repeated_retraining(batch_size: int = 100) -> Algorithm:
    """Deploy x, collect a batch, and move to the Nash equilibrium of the static game on that batch.

    Aims at the stable point. It contracts by ρ per round when ρ < 1 and may cycle otherwise; its error levels off at
    that of one batch. A batch whose static game has no solution ends the run as diverged.

    Example:
        >>> game = jg.games.cournot(2, slope=0.25, noise=1.0)
        >>> run = jg.solve(game, jg.repeated_retraining(), jax.random.key(0), steps=200)
        >>> bool(abs(run.x - jg.stable_point(game).x).max() < 1)
        True
    """
    return RepeatedRetraining(checks.count(batch_size, "batch_size"))

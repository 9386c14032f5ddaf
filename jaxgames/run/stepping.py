"""What one step of a run does, written for a single run: ask, draw, tell."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.equilibria.gradient_check import without_jumps
from jaxgames.problem import checks, keys
from jaxgames.problem.distributions import BlackBox, Draw, ScoreFunction, batch_mean, updated_baseline
from jaxgames.problem.game import Game
from jaxgames.problem.players import row, squared_norm, stack
from jaxgames.results.run import RunState
from jaxgames.tracing.traced import shape_of

# Streams of the run's key. Each stage has its own for the algorithm and for every deployed action.
_INIT, METRICS_STREAM, _DYNAMICS, _FIRST_STAGE, _PER_STAGE = 0, 1, 2, 3, 128


def playable(game: Game, algorithm: Algorithm) -> Game:
    """The game, if it can give the algorithm what that uses."""
    if algorithm.uses == "gradient" and game.has_distribution(BlackBox):
        raise ValueError(
            f"{type(algorithm).__name__} needs the derivative of the distribution, got a BlackBox; derivative_free, "
            "adaptive_gradient, certainty_equivalent, repeated_gradient and repeated_retraining do not"
        )
    return game if algorithm.uses == "loss" else without_jumps(game)


def check_values(game: Game, algorithm: Algorithm, first: Any, steps: int) -> checks.Validity:
    """Check the algorithm's numbers at the first and last step, where a schedule is at its extremes."""
    first = checks.numpy_for(first).asarray(first, game.dtype)
    return algorithm.check(game, first) & algorithm.check(game, first + (steps - 1))


def turn_of(game: Game, words: jax.Array, step: jax.Array, stage: int) -> Turn:
    return Turn(step.astype(game.dtype), stage, keys.stream(words, _stream(stage), step))


def _stream(stage: int, deployment: int = -1) -> int:
    if deployment + 1 >= _PER_STAGE or _FIRST_STAGE + (stage + 1) * _PER_STAGE > keys.STREAMS:
        raise ValueError(f"an algorithm may have at most 7 stages of {_PER_STAGE - 1} deployed actions each, got more")
    return _FIRST_STAGE + stage * _PER_STAGE + deployment + 1


def ask(game: Game, algorithm: Algorithm, state: Any, turn: Turn) -> list[Any]:
    actions = algorithm.ask(game, state, turn)
    if not isinstance(actions, list) or not actions or not all(checks.same_shapes(x, game.x0) for x in actions):
        raise ValueError(
            f"{type(algorithm).__name__}.ask must return a list of joint actions, each of shape "
            f"{checks.shapes(game.x0)}, got {checks.shapes(actions)}"
        )
    return actions


def feedback_from(game: Game, uses: str, deployed: Any, data: Any, draw_keys: Any, baseline: Any) -> Feedback:
    """What an algorithm is told of these observations. `draw_keys` is None for data from outside."""

    def loss(i: Any, batch: Any) -> jax.Array:
        return batch_mean(lambda z: game.loss_of(i)(deployed, z), batch)

    def gradient(i: Any, batch: Any, batch_keys: Any, own_baseline: Any) -> Any:
        def objective(z: Any, key: Any) -> Any:
            draw = Draw(game.params, i, deployed, z, key, own_baseline)
            return game.distribution_of(i).objective(game.loss_of(i), draw)

        return game.own_gradient(
            lambda y: batch_mean(lambda z, key: objective(z, key)(y), batch, batch_keys), deployed, i
        )

    return Feedback(
        deployed,
        game.map_numbers(loss, data),
        None if uses == "loss" else data,
        game.map_actions(gradient, data, draw_keys, baseline) if uses == "gradient" else None,
    )


def tell(game: Game, algorithm: Algorithm, state: RunState, turn: Turn, feedback: Sequence[Feedback]) -> RunState:
    moved = algorithm.tell(game, state.algorithm, turn, feedback)
    if not checks.same_shapes(moved, state.algorithm):
        raise ValueError(
            f"{type(algorithm).__name__}.tell must return a state like that of init, of shape "
            f"{checks.shapes(state.algorithm)}, got {checks.shapes(moved)}"
        )
    moved = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), moved, state.algorithm)
    baseline = None if state.baseline is None else updated_baseline(state.baseline, feedback[0].loss, turn.step)
    return state.replace(algorithm=moved, baseline=baseline)


def _observe(
    game: Game, algorithm: Algorithm, deployed: Any, words: jax.Array, stream: int, step: Any, baseline: Any
) -> Feedback:
    def draw(i: Any) -> list[Any]:
        key = game.key_of(i, words, stream, step)
        batch = key[None] if algorithm.batch_size == 1 else keys.several(key, algorithm.batch_size)

        def sample(key: jax.Array) -> Any:
            return game.distribution_of(i).sample(game.params, i, deployed, key)

        data = jax.tree.map(lambda leaf: leaf[None], sample(key)) if len(batch) == 1 else jax.vmap(sample)(batch)
        return [data, batch]

    data, draw_keys = game.unzip(game.map(draw))
    return feedback_from(game, algorithm.uses, deployed, data, draw_keys, baseline)


def current(game: Game, state: RunState) -> Game:
    """The game as its dynamics have left it."""
    return game if game.dynamics is None else game.unchecked(params=state.params)


def start(game: Game, algorithm: Algorithm, words: jax.Array) -> RunState:
    key = keys.stream(words, _INIT)
    first = jax.tree.map(jnp.asarray, algorithm.init(game, key))

    def count_actions(state: Any, key: jax.Array) -> Any:
        turns = [Turn(jnp.zeros((), game.dtype), stage, key) for stage in range(algorithm.stages)]
        return [0 for turn in turns for _ in ask(game, algorithm, state, turn)]

    x = algorithm.point(game, first)
    if not checks.same_shapes(x, game.x0):
        expected, got = checks.shapes(game.x0), checks.shapes(x)
        raise ValueError(f"{type(algorithm).__name__}.point must return a joint action of shape {expected}, got {got}")
    actions = len(jax.eval_shape(count_actions, jax.tree.map(shape_of, first), key))
    return RunState(
        algorithm=first,
        deployed=stack([x] * actions),
        params=None if game.dynamics is None else game.params,
        baseline=jnp.zeros(game.players, game.dtype) if game.has_distribution(ScoreFunction) else None,
    )


def advance(game: Game, algorithm: Algorithm, words: jax.Array, state: RunState, step: jax.Array) -> RunState:
    game, deployed = current(game, state), list[Any]()
    for stage in range(algorithm.stages):
        turn = turn_of(game, words, step, stage)
        actions = ask(game, algorithm, state.algorithm, turn)
        feedback = [
            _observe(game, algorithm, x, words, _stream(stage, k), step, state.baseline) for k, x in enumerate(actions)
        ]
        state, deployed = tell(game, algorithm, state, turn, feedback), deployed + actions
    state = state.replace(deployed=jax.tree.map(lambda leaf: leaf.astype(game.dtype), stack(deployed)))
    if game.dynamics is None:
        return state
    typical = row(state.deployed, 0) if len(deployed) == 1 else jax.tree.map(lambda leaf: leaf.mean(0), state.deployed)
    dynamics_key = keys.stream(words, _DYNAMICS, step)
    return state.replace(params=game.dynamics(game.params, typical, step.astype(game.dtype), dynamics_key))


def answer(game: Game, algorithm: Algorithm, state: RunState) -> tuple[Any, jax.Array]:
    """The current x, and whether it is sound. An x too large to square has diverged as well."""
    x = algorithm.point(current(game, state), state.algorithm)
    return x, jnp.isfinite(squared_norm(x))

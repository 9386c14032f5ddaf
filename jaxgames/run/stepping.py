"""What one step of a run does, written for a single run: ask, draw, tell."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.equilibria.expectation import SAMPLES, Expectation
from jaxgames.equilibria.nodes import expected_data
from jaxgames.problem import checks, keys
from jaxgames.problem.distributions import Draw, batch_mean, updated_baseline
from jaxgames.problem.players import row, squared_norm, stack
from jaxgames.problem.prepared import PreparedGame
from jaxgames.results.run import RunState
from jaxgames.run.sensitivity import first_sensitivity, next_sensitivity, with_effect_of_state
from jaxgames.run.suitability import checked_for as checked_for
from jaxgames.run.suitability import looks_ahead
from jaxgames.tracing import hashes
from jaxgames.tracing.arrays import is_float, shape_of
from jaxgames.tracing.guard import call_guarded
from jaxgames.types import Action, AlgorithmState, ByPlayer, JointAction, Key, Numbers, Observation, Player, PyTree

# Streams of the run's key. Each stage has its own for the algorithm and for every deployed action.
_INIT, METRICS_STREAM, _DYNAMICS, _FIRST_STAGE, _PER_STAGE = 0, 1, 2, 3, 128


def check_values(game: PreparedGame, algorithm: Algorithm, first: Numbers, steps: int) -> checks.Validity:
    """Check the algorithm's numbers at the first and last step, where a schedule is at its extremes."""
    first = checks.numpy_for(first).asarray(first, game.dtype)
    if not algorithm.has_schedule:
        return algorithm.check(game, first)
    return algorithm.check(game, first) & algorithm.check(game, first + (steps - 1))


def turn_of(game: PreparedGame, key_data: jax.Array, step: jax.Array, stage: int) -> Turn:
    return Turn(step.astype(game.dtype), stage, keys.stream(key_data, _stream(stage), step))


def _stream(stage: int, deployment: int = -1) -> int:
    if deployment + 1 >= _PER_STAGE or _FIRST_STAGE + (stage + 1) * _PER_STAGE > keys.STREAMS:
        raise ValueError(f"an algorithm may have at most 7 stages of {_PER_STAGE - 1} deployed actions each, got more")
    return _FIRST_STAGE + stage * _PER_STAGE + deployment + 1


def _call(algorithm: Algorithm, method: str, *arguments: PyTree) -> PyTree:
    """A method of the algorithm, with its indices checked if the user wrote it."""
    call = functools.partial(getattr(algorithm, method), *arguments)
    return call_guarded(call, f"{type(algorithm).__name__}.{method}") if algorithm.is_users_own else call()


def ask(game: PreparedGame, algorithm: Algorithm, state: AlgorithmState, turn: Turn) -> list[Any]:
    actions = _call(algorithm, "ask", game, state, turn)
    if not isinstance(actions, list) or not actions or not all(checks.same_shapes(x, game.x0) for x in actions):
        raise ValueError(
            f"{type(algorithm).__name__}.ask must return a list of joint actions, each of shape "
            f"{checks.shapes(game.x0)}, got {checks.shapes(actions)}"
        )
    return actions


def _has_nan(batch: PyTree) -> jax.Array:
    found = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(batch) if is_float(leaf)]
    return functools.reduce(operator.or_, found) if found else jnp.bool_(False)


def feedback_from(
    game: PreparedGame, uses: str, deployed: JointAction, data: ByPlayer, draw_keys: Any, baseline: Numbers
) -> Feedback:
    """What an algorithm is told of these observations. `draw_keys` is None for data from outside."""

    def loss(i: Player, batch: PyTree) -> jax.Array:
        mean = batch_mean(lambda z: game.loss_of(i)(deployed, z), batch)
        # A loss can hide NaN in its data, behind a comparison for instance.
        return jnp.where(_has_nan(batch), jnp.nan, mean) if data_may_be_nan else mean

    def gradient(i: Player, batch: PyTree, batch_keys: Any, own_baseline: Numbers) -> Action:
        def objective(z: Observation, key: Key | None) -> Any:
            draw = Draw(game.params, i, deployed, z, key, own_baseline)
            return game.distribution_of(i).objective(game.loss_of(i), draw)

        return game.own_gradient(
            lambda y: batch_mean(lambda z, key: objective(z, key)(y), batch, batch_keys), deployed, i
        )

    data_may_be_nan = game.data_may_be_nan(by_noise=True)
    return Feedback(
        deployed,
        game.map_numbers(loss, data),
        None if uses == "loss" else data,
        game.map_actions(gradient, data, draw_keys, baseline) if uses == "gradient" else None,
    )


def _nan_where_losses_are(game: PreparedGame, state: AlgorithmState, feedback: Sequence[Feedback]) -> AlgorithmState:
    """A gradient can be finite where its loss is NaN, and the run would go on as if nothing had happened."""

    def is_nan(seen: Feedback) -> jax.Array:
        # Where only the data can be the cause, the loss need not be computed.
        by_data = seen.data is not None and not game.loss_may_be_nan
        return game.map_numbers(lambda i, batch: _has_nan(batch), seen.data) if by_data else jnp.isnan(seen.loss)

    met_nan = functools.reduce(operator.or_, (game.of_controlled(is_nan(seen)) for seen in feedback))

    def poisoned(leaf: jax.Array) -> jax.Array:
        # Row by row where that fits, which saves a reduction over the players.
        by_row = game.controlled is None and leaf.shape[:1] == (game.players,)
        return jnp.where(met_nan.reshape(-1, *[1] * (leaf.ndim - 1)) if by_row else met_nan.any(), jnp.nan, leaf)

    return jax.tree.map(lambda leaf: poisoned(leaf) if is_float(leaf) else leaf, state)


def tell(
    game: PreparedGame, algorithm: Algorithm, state: RunState, turn: Turn, feedback: Sequence[Feedback]
) -> RunState:
    moved = _call(algorithm, "tell", game, state.algorithm, turn, feedback)
    if not checks.same_shapes(moved, state.algorithm):
        raise ValueError(
            f"{type(algorithm).__name__}.tell must return a state like that of init, of shape "
            f"{checks.shapes(state.algorithm)}, got {checks.shapes(moved)}"
        )
    moved = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), moved, state.algorithm)
    if game.loss_may_be_nan or game.data_may_be_nan(by_noise=True):
        moved = _nan_where_losses_are(game, moved, feedback)
    baseline = None if state.baseline is None else updated_baseline(state.baseline, feedback[0].loss, turn.step)
    return state.replace(algorithm=moved, baseline=baseline)


def _observe(
    game: PreparedGame,
    algorithm: Algorithm,
    deployed: JointAction,
    key_data: jax.Array,
    stream: int,
    step: Numbers,
    state: RunState,
) -> Feedback:
    count = algorithm.batch_size
    first, word = hashes.first_of_four(step) if game.shares_hashes else (step, None)

    def draw(i: Player) -> list[Any]:
        key: Any = game.key_of(i, key_data, stream, first)
        batch: Any = key[None] if count == 1 else keys.several(key, count)
        if word is not None:
            key, batch = hashes.SharedKey(key, word), hashes.SharedKey(batch, jnp.broadcast_to(word, (count,)))
        sample = functools.partial(
            hashes.drawn, functools.partial(game.distribution_of(i).sample, game.params, i, deployed)
        )
        return [jax.tree.map(lambda leaf: leaf[None], sample(key)) if count == 1 else jax.vmap(sample)(batch), batch]

    data, draw_keys = game.unzip(game.map(draw))
    seen = feedback_from(game, algorithm.uses, deployed, data, draw_keys, state.baseline)
    if state.sensitivity is None:
        return seen

    def objective(moved: PreparedGame, i: Player, batch: PyTree, batch_keys: Key, baseline: Numbers) -> jax.Array:
        def on_draw(z: Observation, key: Key) -> jax.Array:
            draw = Draw(game.params, i, deployed, z, key, baseline)
            return game.distribution_of(i).objective_in(moved.params, game.loss_of(i), moved.loss_of(i), draw)

        return batch_mean(on_draw, batch, batch_keys)

    arguments = state.sensitivity, algorithm.myopic, objective, data, draw_keys, state.baseline
    return seen._replace(gradient=with_effect_of_state(game, seen.gradient, *arguments))


def _expect(game: PreparedGame, algorithm: Algorithm, deployed: JointAction, state: RunState) -> Feedback:
    """Feedback without noise."""

    def expectation(game: PreparedGame) -> Expectation:
        return Expectation(game, keys.fixed_or(None), SAMPLES)

    mean, gradient = expectation(game), None
    if algorithm.uses == "gradient":
        gradient = game.map_actions(lambda i: mean.gradient(i, deployed))
    if state.sensitivity is not None:
        gradient = with_effect_of_state(
            game, gradient, state.sensitivity, algorithm.myopic, lambda moved, i: expectation(moved).loss(i, deployed)
        )
    data = None if algorithm.uses == "loss" else expected_data(game, deployed)
    return Feedback(deployed, game.map_numbers(lambda i: mean.loss(i, deployed)), data, gradient)


def current(game: PreparedGame, state: RunState) -> PreparedGame:
    """The game as its dynamics have left it."""
    return game if game.dynamics is None else game.unchecked(params=state.params)


def start(game: PreparedGame, algorithm: Algorithm, key_data: jax.Array) -> RunState:
    key = keys.stream(key_data, _INIT)
    first = jax.tree.map(jnp.asarray, _call(algorithm, "init", game, key))

    def count_actions(state: AlgorithmState, key: jax.Array) -> PyTree:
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
        baseline=jnp.zeros(game.players, game.dtype) if game.uses_scores else None,
        sensitivity=first_sensitivity(game) if game.remembers and looks_ahead(algorithm) else None,
    )


def advance(
    game: PreparedGame, algorithm: Algorithm, key_data: jax.Array, state: RunState, step: jax.Array
) -> RunState:
    game, deployed = current(game, state), list[Any]()
    for stage in range(algorithm.stages):
        turn = turn_of(game, key_data, step, stage)
        actions = ask(game, algorithm, state.algorithm, turn)
        feedback = [
            _expect(game, algorithm, x, state)
            if algorithm.is_exact
            else _observe(game, algorithm, x, key_data, _stream(stage, k), step, state)
            for k, x in enumerate(actions)
        ]
        state, deployed = tell(game, algorithm, state, turn, feedback), deployed + actions
    state = state.replace(deployed=jax.tree.map(lambda leaf: leaf.astype(game.dtype), stack(deployed)))
    if game.dynamics is None:
        return state
    typical = row(state.deployed, 0) if len(deployed) == 1 else jax.tree.map(lambda leaf: leaf.mean(0), state.deployed)
    arguments = typical, step.astype(game.dtype), keys.stream(key_data, _DYNAMICS, step)
    sensitivity = None if state.sensitivity is None else next_sensitivity(game, state.sensitivity, *arguments)
    return state.replace(params=game.dynamics(game.params, *arguments), sensitivity=sensitivity)


def answer(game: PreparedGame, algorithm: Algorithm, state: RunState) -> tuple[Any, jax.Array]:
    """The current x, and whether it is finite. An x too large to square has diverged as well."""
    x = _call(algorithm, "point", current(game, state), state.algorithm)
    return x, jnp.isfinite(squared_norm(x))

"""What one step of a run does, written for a single run: ask, draw, tell."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.equilibria.gradient_check import refuse_jumps
from jaxgames.problem import checks, keys
from jaxgames.problem.distributions import BlackBox, Draw, ScoreFunction, batch_mean, updated_baseline
from jaxgames.problem.game import Game
from jaxgames.problem.players import row, squared_norm, stack, subtract, vector
from jaxgames.results.run import RunState
from jaxgames.tracing.traced import shape_of

DISTANCE = "squared_distance"
Metrics = Mapping[str, Callable[..., Any]]
# Streams of the run's key. Each stage has its own for the algorithm and for every deployed action.
_INIT, _METRICS, _DYNAMICS, _FIRST_STAGE, _PER_STAGE = 0, 1, 2, 3, 128


class At(NamedTuple):
    """What a metric `f(game, at)` can look at.

    Attributes:
        x: the algorithm's answer.
        state: its state; the adaptive methods have `state.estimate`.
        deployed: the joint actions of the last step, stacked on a first axis; at step 0, copies of the start.
        step: the number of steps taken.
        reference: the reference point, or None.
        key: a key for the metric's own draws.
    """

    x: Any
    state: Any
    deployed: Any
    step: jax.Array
    reference: Any
    key: jax.Array


def check_compatible(game: Game, algorithm: Algorithm) -> None:
    if algorithm.uses == "gradient" and game.has_distribution(BlackBox):
        raise ValueError(
            f"{type(algorithm).__name__} needs the derivative of the distribution, got a BlackBox; derivative_free, "
            "adaptive_gradient, certainty_equivalent, repeated_gradient and repeated_retraining do not"
        )
    if algorithm.uses != "loss":
        refuse_jumps(game)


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


def _current(game: Game, state: RunState) -> Game:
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
    game, deployed = _current(game, state), list[Any]()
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
    x = algorithm.point(_current(game, state), state.algorithm)
    return x, jnp.isfinite(squared_norm(x))


def measure(
    game: Game,
    algorithm: Algorithm,
    reference: Any,
    metrics: Metrics,
    words: jax.Array,
    state: RunState,
    step: jax.Array,
) -> dict[str, jax.Array]:
    x, sound = answer(game, algorithm, state)
    values = {}
    if reference is not None:
        distance = squared_norm(subtract(x, reference))
        values[DISTANCE] = jnp.where(distance < jnp.inf, distance, jnp.nan)
    # A metric sees the market as it is at this step, so that it can ask for its equilibrium.
    now = _current(game, state).unchecked(dynamics=None)
    own_key = keys.convert(keys.stream(words, _METRICS, step), keys.DEFAULT)
    for name, metric in metrics.items():
        try:
            value = metric(now, At(x, state.algorithm, state.deployed, step, reference, own_key))
        except Exception as error:
            error.add_note(f"Raised by the metric {name!r}, called as f(game, at).")
            raise
        leaves = jax.tree.leaves(value)
        if not leaves or not all(isinstance(leaf, (int, float)) or hasattr(leaf, "shape") for leaf in leaves):
            raise TypeError(f"metric {name!r} must return an array or a pytree of them, got {checks.describe(value)}")
        value = value if leaves[0] is value else vector([jnp.asarray(leaf, game.dtype) for leaf in leaves])
        values[name] = jnp.where(sound, jnp.asarray(value, game.dtype), jnp.nan)
    return values


def clean_metrics(metrics: Any, has_reference: bool) -> Metrics:
    checks.instance(metrics, "metrics", (Mapping, type(None)), "a dict from names to functions (game, at) -> array")
    for name, metric in (metrics or {}).items():
        checks.instance(name, "a name in metrics", str, "a string")
        checks.function(metric, f"metrics[{name!r}]", "(game, at) -> array")
        if name == DISTANCE and has_reference:
            raise ValueError(
                f"metrics may not use the name {DISTANCE!r} while there is a reference; pass reference=None"
            )
    return dict(metrics or {})

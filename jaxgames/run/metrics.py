"""What is recorded of a run: the distance to a reference, and the user's metrics."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgames.algorithms.protocol import Algorithm
from jaxgames.equilibria.points import Equilibrium
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.modules import is_function
from jaxgames.problem.players import squared_norm, subtract, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.results.run import RunState
from jaxgames.run.stepping import METRICS_STREAM, advance, answer, current
from jaxgames.run.sums import Scene, Sum, Tally
from jaxgames.tracing.guard import call_guarded
from jaxgames.types import AlgorithmState, JointAction, PyTree, Step

DISTANCE, DEPLOYMENTS = "squared_distance", "deployments"
Metric = Callable[[PreparedGame, "At"], PyTree]
Metrics = Mapping[str, Metric]
# A point, a function of the game that gives one, or None.
type Reference = Any


class At(NamedTuple):
    """What a metric `f(game, at)` can look at.

    Attributes:
        x: the algorithm's answer.
        state: its state; the adaptive methods have `state.estimate`.
        deployed: the joint actions of the last step, stacked on a first axis; at step 0, copies of the start.
        step: the number of steps taken.
        reference: the reference point, or None.
        key: a key for the metric's own draws.

    Example:
        >>> game, method = jg.games.cournot(), jg.stochastic_gradient(0.01)
        >>> metrics = {"total": lambda game, at: at.x.sum()}
        >>> jg.solve(game, method, jax.random.key(0), steps=100, metrics=metrics).trace["total"][0].item()
        0.0
    """

    x: JointAction
    state: AlgorithmState
    deployed: JointAction
    step: jax.Array
    reference: JointAction | None
    key: jax.Array


def as_point(game: PreparedGame, reference: JointAction | Equilibrium) -> JointAction:
    if isinstance(reference, Equilibrium):
        checks.require(reference.converged, "reference", "an equilibrium that converged", "one that did not")
        reference = reference.x
    return game.as_action(reference, "reference")


def moves(game: Game, reference: object) -> bool:
    """Whether the reference is a function to call at each record, because the game changes during a run."""
    return is_function(reference) and game.dynamics is not None


def _metric_value(name: str, metric: Metric, game: PreparedGame, at: At, tally: Tally) -> tuple[jax.Array, list[Sum]]:
    value = tally.during(lambda: metric(game, at))
    leaves = jax.tree.leaves(value)
    if not leaves or not all(isinstance(leaf, (int, float)) or hasattr(leaf, "shape") for leaf in leaves):
        raise TypeError(f"metric {name!r} must return an array or a pytree of them, got {checks.describe(value)}")
    leaves = [jnp.asarray(leaf, game.dtype) for leaf in leaves]
    return leaves[0] if jax.tree.leaves(value)[0] is value else vector(leaves), tally.after


def _call(name: str, metric: Metric, game: PreparedGame, at: At, tally: Tally) -> tuple[jax.Array, list[Sum]]:
    try:
        return call_guarded(functools.partial(_metric_value, name, metric, game, at, tally), "a metric")
    except Exception as error:
        error.add_note(f"Raised by the metric {name!r}, called as f(game, at).")
        raise


def _scene(game: PreparedGame, reference: Reference, state: RunState) -> Scene:
    """Metrics see the market as it is at this step, so that they can ask for its equilibrium."""
    now = current(game, state).unchecked(dynamics=None)
    if not is_function(reference):
        return now, reference
    try:
        return now, call_guarded(lambda: as_point(now, reference(now)), "reference")
    except Exception as error:
        error.add_note(
            "Raised by the reference. Under dynamics it gets the game as it stands at each record, so it must be "
            "written with JAX; for a fixed point, pass reference(game) instead."
        )
        raise


def _at(x: JointAction, reference: JointAction | None, key_data: jax.Array, state: RunState, step: Step) -> At:
    own_key = keys.convert(keys.stream(key_data, METRICS_STREAM, step), keys.DEFAULT)
    return At(x, state.algorithm, state.deployed, step, reference, own_key)


def measure(
    game: PreparedGame,
    algorithm: Algorithm,
    reference: Reference,
    metrics: Metrics,
    key_data: jax.Array,
    state: RunState,
    step: Step,
) -> tuple[dict[str, jax.Array], dict[str, list[Sum]]]:
    """The values to record; and if the state has no sums, the zeros that any sums of the metrics start from."""
    (x, is_finite), (now, point) = answer(game, algorithm, state), _scene(game, reference, state)
    at, values, first_sums = _at(x, point, key_data, state, step), {}, {}
    if point is not None and metrics:
        # One sum of squares gives both the distance and whether x is finite, also where the reference is NaN.
        distance = squared_norm(subtract(x, jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), point)))
        is_finite = distance < jnp.inf
        values[DISTANCE] = jnp.where(is_finite & jnp.isfinite(squared_norm(point)), distance, jnp.nan)
    elif point is not None:
        distance = squared_norm(subtract(x, point))
        values[DISTANCE] = jnp.where(distance < jnp.inf, distance, jnp.nan)
    for name, metric in metrics.items():
        value, sums = _call(name, metric, now, at, Tally(state.sums and state.sums.get(name)))
        values[name] = jnp.where(is_finite, value, jnp.nan)
        if sums and state.sums is None:
            first_sums[name] = sums
    count = algorithm.deployments(current(game, state), state.algorithm)
    if count is not None and metrics.get(DEPLOYMENTS, _one_in_each_step) is _one_in_each_step:
        values[DEPLOYMENTS] = count.astype(game.dtype)
    return values, first_sums


def advance_and_add(
    game: PreparedGame,
    algorithm: Algorithm,
    reference: Reference,
    metrics: Metrics,
    key_data: jax.Array,
    state: RunState,
    step: Step,
) -> RunState:
    """One step of the run, after which each sum of the metrics gains a term."""
    moved = advance(game, algorithm, key_data, state, step)
    now, point = _scene(game, reference, moved)
    at = _at(answer(game, algorithm, moved)[0], point, key_data, moved, step + 1)
    played = functools.partial(_scene, game, reference, state)
    sums = {name: _call(name, metrics[name], now, at, Tally(own, played))[1] for name, own in state.sums.items()}
    return moved.replace(sums=sums)


def _one_in_each_step(game: PreparedGame, at: At) -> Step:
    return at.step


def with_deployments(metrics: Metrics | None) -> Metrics:
    """The metrics, with the count of deployments also for the methods that do not keep one."""
    return {DEPLOYMENTS: _one_in_each_step, **(metrics or {})}


def clean_metrics(metrics: Metrics | None, has_reference: bool) -> Metrics:
    checks.instance(metrics, "metrics", (Mapping, type(None)), "a dict from names to functions (game, at) -> array")
    for name, metric in (metrics or {}).items():
        checks.instance(name, "a name in metrics", str, "a string")
        checks.function(metric, f"metrics[{name!r}]", "(game, at) -> array")
        if name == DISTANCE and has_reference:
            raise ValueError(
                f"metrics may not use the name {DISTANCE!r} while there is a reference; pass reference=None"
            )
    return dict(metrics or {})

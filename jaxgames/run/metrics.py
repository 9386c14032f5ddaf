"""What is recorded of a run: the distance to a reference, and the user's metrics."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxgames.algorithms.protocol import Algorithm
from jaxgames.equilibria.points import Equilibrium
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import squared_norm, subtract, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.results.run import RunState
from jaxgames.run.stepping import METRICS_STREAM, answer, current
from jaxgames.tracing.guard import call_guarded
from jaxgames.types import AlgorithmState, JointAction, PyTree, Step

DISTANCE = "squared_distance"
Metric = Callable[[PreparedGame, "At"], PyTree]
Metrics = Mapping[str, Metric]
# A point, a function of the game that gives one, or None.
Reference: TypeAlias = Any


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
    return callable(reference) and game.dynamics is not None


def _metric_value(name: str, metric: Metric, game: PreparedGame, at: At) -> jax.Array:
    value = metric(game, at)
    leaves = jax.tree.leaves(value)
    if not leaves or not all(isinstance(leaf, (int, float)) or hasattr(leaf, "shape") for leaf in leaves):
        raise TypeError(f"metric {name!r} must return an array or a pytree of them, got {checks.describe(value)}")
    return (
        jnp.asarray(value, game.dtype)
        if leaves[0] is value
        else vector([jnp.asarray(leaf, game.dtype) for leaf in leaves])
    )


def measure(
    game: PreparedGame,
    algorithm: Algorithm,
    reference: Reference,
    metrics: Metrics,
    key_data: jax.Array,
    state: RunState,
    step: Step,
) -> dict[str, jax.Array]:
    x, is_finite = answer(game, algorithm, state)
    # Metrics see the market as it is at this step, so that they can ask for its equilibrium.
    now, values = current(game, state).unchecked(dynamics=None), {}
    if callable(find := reference):
        try:
            reference = call_guarded(lambda: as_point(now, find(now)), "reference")
        except Exception as error:
            error.add_note(
                "Raised by the reference. Under dynamics it gets the game as it stands at each record, so it must be "
                "written with JAX; for a fixed point, pass reference(game) instead."
            )
            raise
    if reference is not None:
        distance = squared_norm(subtract(x, reference))
        values[DISTANCE] = jnp.where(distance < jnp.inf, distance, jnp.nan)
    own_key = keys.convert(keys.stream(key_data, METRICS_STREAM, step), keys.DEFAULT)
    at = At(x, state.algorithm, state.deployed, step, reference, own_key)
    for name, metric in metrics.items():
        try:
            value = call_guarded(functools.partial(_metric_value, name, metric, now, at), "a metric")
        except Exception as error:
            error.add_note(f"Raised by the metric {name!r}, called as f(game, at).")
            raise
        values[name] = jnp.where(is_finite, value, jnp.nan)
    return values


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

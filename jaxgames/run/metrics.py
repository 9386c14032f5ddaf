"""What is recorded of a run: the distance to a reference, and the user's metrics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgames.algorithms.protocol import Algorithm
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import squared_norm, subtract, vector
from jaxgames.results.run import RunState
from jaxgames.run.stepping import METRICS_STREAM, answer, current

DISTANCE = "squared_distance"
Metrics = Mapping[str, Callable[..., Any]]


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
    now = current(game, state).unchecked(dynamics=None)
    own_key = keys.convert(keys.stream(words, METRICS_STREAM, step), keys.DEFAULT)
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

"""Find where a drawn loss switches from one formula to another, which autodiff does not see."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.linearization import finite_or_zero
from jaxgames.problem import keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import unvector, vector
from jaxgames.tracing.graph import Op
from jaxgames.tracing.traced import is_float, trace

_SWITCHES = frozenset(
    ["lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "argmax", "argmin", "while"]
)
# The half-width of a secant, as a share of 1 + |x|.
SECANT = 0.03


def _is_switch(op: Op) -> bool:
    if op.name == "convert_element_type":
        return is_float(op.inputs[0].aval) and not is_float(op.outputs[0].aval)
    # A comparison with infinity is a guard, not a case of the model.
    return op.name in _SWITCHES and not any(
        slot.constant is not None and np.isinf(slot.constant).all() for slot in op.inputs
    )


def has_switch(game: Game, *, in_gradient: bool) -> bool:
    """Whether the noise and the actions together decide a case of some loss (a possible jump), or of its gradient."""

    def drawn(x: Any, elsewhere: Any, key: jax.Array) -> Any:
        def of_player(i: Any) -> Any:
            distribution = game.distribution_of(i)

            def loss(y: Any) -> jax.Array:
                return game.loss_of(i)(
                    y, distribution.sample(game.params, i, y if distribution.smooth else elsewhere, key)
                )

            return game.own_gradient(loss, x, i) if in_gradient else loss(x)

        return game.map(of_player)

    traced = trace(drawn, game.x0, game.x0, keys.key_shape(), capture_floats=False)
    graph = traced.graph.inlined()
    graph = graph.between(graph.inputs, graph.outputs)
    both = graph.dependents(traced.arguments[: len(jax.tree.leaves(game.x0))]) & graph.dependents(graph.inputs[-1:])
    return any(_is_switch(op) and op.outputs[0] in both for op in graph.ops)


def with_secant_slopes(field: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same values, with the slope of the trend: a sampled field with kinks in the loss is a staircase."""

    def smoothed(x: Any) -> Any:
        fixed = jax.lax.stop_gradient(vector(x))
        widths = SECANT * (1 + jnp.abs(fixed))
        moves = jnp.concatenate([0 * widths[None], jnp.diag(widths), -jnp.diag(widths)])
        values = jax.lax.map(lambda move: vector(field(unvector(fixed + move, x))), moves)
        above, below = jnp.split(values[1:], 2)
        return unvector(values[0] + (vector(x) - fixed) @ finite_or_zero((above - below) / (2 * widths[:, None])), x)

    return smoothed

"""Trace and check a game's functions. Every entry point does this on every call, so none sees a stale global."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks, inspection, keys
from jaxgames.problem.distributions import Reparameterized, Sampler, ScoreFunction
from jaxgames.problem.game import Game, Origin
from jaxgames.problem.location import LocationFamily
from jaxgames.problem.players import PerPlayer, is_tuple, setting
from jaxgames.problem.sets import Projection
from jaxgames.tracing.node import Node, dynamic_leaves, with_dynamic_leaves
from jaxgames.tracing.snapshot import remembered
from jaxgames.tracing.traced import Traced, is_float, shape_of, trace_uncached

# Beyond this, tracing each of the alike players on its own would take too long to do unasked.
MOST_UNROLLED = 64
_INDEX = jax.ShapeDtypeStruct((), jnp.int32)
_NEEDS_CONCRETE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    TypeError,
    # From a name made of `i`, as in params[f"cost{i}"].
    KeyError,
    AttributeError,
)


class PlayerFunction(Node):
    """A traced `function(params, i, x, last)`: one trace for alike players, or one for each."""

    traces: tuple[Traced, ...]
    # Positions among (params, x, last) on which a draw depends only through a step.
    steps: tuple[tuple[int, ...], ...]

    def __call__(self, params: Any, i: Any, x: Any, last: Any) -> Any:
        which = i if len(self.traces) > 1 else 0
        traced = self.traces[which]
        last = keys.convert(last) if keys.is_key(last) else last
        inputs = [*traced.captured, *jax.tree.leaves((i, dynamic_leaves(params), x, last))]
        for position in self.steps[which]:
            inputs[position] = inspection.refuse_derivative(inputs[position])
        captured = len(traced.captured)
        return traced.replace(captured=inputs[:captured])(*inputs[captured:])


class Dynamics(Node):
    traced: Traced

    def __call__(self, params: Any, deployed: Any, step: Any, key: jax.Array) -> Any:
        return with_dynamic_leaves(params, self.traced(dynamic_leaves(params), deployed, step, key))


class Constraint(Node):
    traced: Traced

    def __call__(self, params: Any, x: Any) -> Any:
        return self.traced(dynamic_leaves(params), x)


def cast(tree: Any, dtype: np.dtype) -> Any:
    """Floats in the precision of the game. Python floats become arrays, so that both compile alike."""

    def convert(leaf: Any) -> Any:
        if not is_float(leaf):
            return leaf
        if isinstance(leaf, jax.Array):
            return leaf if leaf.dtype == dtype and not leaf.weak_type else leaf.astype(dtype)
        return np.asarray(leaf, dtype)

    return jax.tree.map(convert, tree)


def _trace_drawing(function: Callable[..., Any], *arguments: Any) -> Traced:
    """Trace a function whose last argument is a key, with the fast generator if all its draws accept that."""
    try:
        return trace_uncached(function, *arguments)
    except NotImplementedError:
        return trace_uncached(lambda *given: function(*given[:-1], keys.convert(given[-1], keys.DEFAULT)), *arguments)


class Preparer:
    """Prepares games, and traces a function only once for games that differ just in their numbers."""

    def __init__(self) -> None:
        self._seen: dict[Any, tuple[Any, Any]] = {}

    def __call__(self, game: Game, observation_shapes: tuple[Any, ...] | None = None) -> Game:
        checks.instance(game, "game", Game, "a jg.Game")
        if game.observation_shapes is not None:
            return game
        if game.loss is None:
            raise TypeError("the game's loss must be a function (params, i, x, z) -> scalar, got None")
        game = cast(game, game.dtype)
        game.check()
        if game.origin is not None:
            game = game.unchecked(origin=self._origin(game))
        try:
            return self._traced(game, observation_shapes)
        except _NEEDS_CONCRETE as error:
            if not game.alike:
                raise
            if game.players > MOST_UNROLLED:
                error.add_note(
                    f"With more than {MOST_UNROLLED} alike players `i` is traced. Write jnp.where(i == 0, a, b) for "
                    "`if i == 0` and jnp.asarray(table)[i] for a list or NumPy array, or make x0 a tuple."
                )
                raise
        return self._traced(game.unchecked(unrolled=True), observation_shapes)

    def _origin(self, game: Game) -> Origin:
        original = self(game.unconstrained())

        def constraint(leaves: Any, x: Any) -> Any:
            return game.origin.constraint(with_dynamic_leaves(game.params, leaves), x).astype(game.dtype)

        traced = trace_uncached(constraint, dynamic_leaves(game.params), original.x0)
        return Origin(original.unchecked(params=None), Constraint(traced))

    def _traced(self, game: Game, observation_shapes: tuple[Any, ...] | None) -> Game:
        def each(value: Any, prepare_one: Callable[[Any, range], Any]) -> Any:
            if is_tuple(value):
                return tuple(prepare_one(entry, range(i, i + 1)) for i, entry in enumerate(value))
            return prepare_one(value, game.distinct_players)

        game = game.unchecked(distribution=each(game.distribution, lambda one, who: self._sampler(game, one, who)))
        seen = observation_shapes or tuple(_observation_shape(game, i) for i in game.distinct_players)

        def scalar_function(function: Any, name: str, players: range) -> PlayerFunction:
            traces = [self._trace(game, function, name, i, seen[i % len(seen)], scalar=True) for i in players]
            return PlayerFunction(tuple(traces), ((),) * len(traces))

        def with_density(distribution: Any, players: range) -> Any:
            if not isinstance(distribution, ScoreFunction):
                return distribution
            return distribution.unchecked(log_prob=scalar_function(distribution.log_prob, "log_prob", players))

        feasible = game.feasible
        if isinstance(feasible, Projection) and not game.alike:
            feasible = (feasible,) * game.players
        return game.unchecked(
            loss=each(game.loss, lambda loss, players: scalar_function(loss, "loss", players)),
            distribution=each(game.distribution, with_density),
            feasible=each(feasible, lambda one, players: _traced_set(game, one, players[0])),
            dynamics=game.dynamics and _traced_dynamics(game),
            observation_shapes=seen,
        )

    def _sampler(self, game: Game, distribution: Any, players: range) -> Any:
        if not isinstance(distribution, Sampler):
            return distribution
        traces = [self._trace(game, distribution.sample, "sample", i, keys.key_shape()) for i in players]
        smooth = isinstance(distribution, Reparameterized)
        steps = [inspection.step_inputs(traced, len(jax.tree.leaves(game.x0)), smooth) for traced in traces]
        return distribution.unchecked(sample=PlayerFunction(tuple(traces), tuple(steps)))

    def _trace(self, game: Game, function: Any, name: str, i: int, last: Any, scalar: bool = False) -> Traced:
        shared = game.alike and not game.unrolled
        arguments = _INDEX, dynamic_leaves(game.params), game.x0, last

        def call(index: Any, params: Any, x: Any, last: Any) -> Any:
            result = function(with_dynamic_leaves(game.params, params), index if shared else i, x, last)
            return _as_scalar(result, name, game.dtype) if scalar else _as_arrays(result, game.dtype)

        def checked_trace() -> Traced:
            try:
                traced = (trace_uncached if scalar else _trace_drawing)(call, *arguments)
            except Exception as error:
                error.add_note(f"Raised by the game's {name}(params, i, x, {'z' if scalar else 'key'}) for player {i}.")
                raise
            inspection.check_captured(traced, name)
            if not scalar:
                inspection.check_uses_key(traced, lambda: _trace_drawing(call, *arguments))
            return traced

        leaves, structure = jax.tree.flatten((game.params, game.x0, last))
        layout = ((leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else id(leaf) for leaf in leaves)
        identity = id(function), shared, i, structure, *layout
        if identity not in self._seen:
            given = structure.unflatten([shape_of(leaf) if hasattr(leaf, "dtype") else leaf for leaf in leaves])
            traced = remembered(function, (name, shared, i), given, checked_trace)
            # The function and params are kept so that their ids stay theirs.
            self._seen[identity] = traced, (function, game.params)
        traced = self._seen[identity][0]
        inspection.check_indices(traced, name, arguments[1], range(game.players) if shared else range(i, i + 1))
        return traced


def prepare(game: Game, observation_shapes: tuple[Any, ...] | None = None) -> Game:
    """The game with its functions traced: a pytree of arrays whose structure says what it computes."""
    return Preparer()(game, observation_shapes)


def _as_scalar(value: Any, name: str, dtype: np.dtype) -> jax.Array:
    if not isinstance(value, (jax.Array, np.ndarray, np.number, int, float)) or np.ndim(value):
        raise ValueError(f"{name} must return a scalar, got {checks.describe(value)}")
    return jnp.asarray(value, dtype)


def _as_arrays(tree: Any, dtype: np.dtype) -> Any:
    return cast(jax.tree.map(jnp.asarray, tree), dtype)


def _observation_shape(game: Game, i: int) -> Any:
    distribution = setting(game.distribution, i)
    if isinstance(distribution, LocationFamily):
        return jax.ShapeDtypeStruct(distribution.shape_of(i), game.dtype)
    if distribution is None:
        return None
    traces = distribution.sample.traces
    return traces[i if len(traces) > 1 else 0].out_shapes


def _traced_set(game: Game, feasible: Any, i: int) -> Any:
    if isinstance(feasible, PerPlayer) and isinstance(feasible.value, Projection):
        raise TypeError("feasible must be a tuple to give each player its own Projection, got per_player(Projection)")
    if not isinstance(feasible, Projection):
        return feasible
    action = game.action_shape(i)
    traced = trace_uncached(lambda own: _as_arrays(feasible.function(own), game.dtype), action)
    if traced.out_shapes != action:
        expected, got = checks.shapes(action), checks.shapes(traced.out_shapes)
        raise ValueError(f"Projection's function must return one player's action, of shape {expected}, got {got}")
    return feasible.unchecked(function=traced)


def _traced_dynamics(game: Game) -> Dynamics:
    def call(leaves: Any, deployed: Any, step: Any, key: jax.Array) -> Any:
        params = with_dynamic_leaves(game.params, leaves)
        changed = game.dynamics(params, deployed, step, key)
        if not checks.same_shapes(changed, params):
            expected, got = checks.shapes(params), checks.shapes(changed)
            raise ValueError(f"dynamics must return params of the same structure and shapes, {expected}, got {got}")
        result = []
        for (path, old), new in zip(jax.tree.leaves_with_path(params), jax.tree.leaves(changed), strict=True):
            if isinstance(old, jax.Array) and (is_float(old) or not is_float(new)):
                result.append(jnp.asarray(new, old.dtype))
            elif new is not old:
                name = jax.tree_util.keystr(path)
                raise TypeError(f"dynamics changes params{name}, so it must be a float, got {checks.describe(old)}")
        return result

    step = shape_of(np.zeros((), game.dtype))
    traced = _trace_drawing(call, dynamic_leaves(game.params), game.x0, step, keys.key_shape())
    inspection.check_constant_indices(traced, "dynamics")
    return Dynamics(traced)

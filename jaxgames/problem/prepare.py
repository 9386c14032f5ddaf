"""Trace a game's functions as they stand now. Every entry point does this on every call, so none is ever stale."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks, inspection, keys
from jaxgames.problem.cleaning import cast, without_wrapping
from jaxgames.problem.distributions import Distribution, PlayerFunction, Stepwise
from jaxgames.problem.game import Game, Origin
from jaxgames.problem.modules import on_modules
from jaxgames.problem.penalties import Penalty
from jaxgames.problem.players import PerPlayer, is_tuple, setting
from jaxgames.problem.prepared import (
    PreparedGame,
    TracedConstraint,
    TracedDynamics,
    TracedForPlayer,
    TracedFunction,
    TracedPenalty,
    TracedSet,
    entry,
)
from jaxgames.problem.sets import Set
from jaxgames.problem.survey import fading_memory
from jaxgames.problem.world import Layout
from jaxgames.tracing.arrays import is_float, is_traced, shape_of
from jaxgames.tracing.forward_rules import with_forward_rules
from jaxgames.tracing.guard import guarded
from jaxgames.tracing.node import dynamic_leaves, is_dynamic, with_dynamic_leaves
from jaxgames.tracing.ranges import Range
from jaxgames.tracing.snapshot import is_library_code
from jaxgames.tracing.traced import Traced, trace
from jaxgames.tracing.user_code import NeedsIndex, trace_users
from jaxgames.types import Action, Array, JointAction, Key, Numbers, Player, PyTree, Shapes, Step

# Beyond this, tracing each of the alike players on its own would take too long to do unasked.
MOST_UNROLLED = 64
_INDEX = jax.ShapeDtypeStruct((), jnp.int32)


def prepare(game: Game, outside_data: tuple[Shapes, ...] | None = None) -> PreparedGame:
    """The game with its functions traced and checked, and with its own copies of its arrays.

    Args:
        outside_data: for a `Learner`, the shapes of each distinct player's observations, or () if the game knows them.
    """
    checks.instance(game, "game", Game, "a jg.Game")
    if isinstance(game, PreparedGame):
        return game
    if game.loss is None:
        raise TypeError("the game's loss must be a function (params, i, x, z) -> scalar, got None")
    given = cast(PreparedGame.of(game).unchecked(params=without_wrapping(game.params)), game.dtype)
    given.check()
    try:
        prepared = _Tracer(given, outside_data).game()
    except NeedsIndex as error:
        if given.players > MOST_UNROLLED:
            error.add_note(
                f"With more than {MOST_UNROLLED} alike players `i` is traced. Write jnp.where(i == 0, a, b) for "
                "`if i == 0` and jnp.asarray(table)[i] for a list or NumPy array, or make x0 a tuple."
            )
            raise
        prepared = None
    prepared = prepared or _Tracer(given.unchecked(unrolled=True), outside_data).game()
    inspection.check_indices(prepared)
    return prepared if prepared.dynamics is None else _with_fading(prepared)


def _with_fading(game: PreparedGame) -> PreparedGame:
    if not (game.dynamics.layout.memory and game.dynamics.layout.has_slope):
        return game
    # Without its losses and data, so that games which differ only in those share the answer.
    fades = fading_memory(game.unchecked(loss=None, distribution=None, penalty=None, origin=None))
    return game.unchecked(dynamics=game.dynamics.unchecked(fades=fades)) if is_traced(fades) or fades.any() else game


def _drawing(function: Callable[[Key], PyTree], key: Key) -> PyTree:
    """`function` of the fast kind of key, if all its draws accept that."""
    try:
        return function(key)
    except NotImplementedError:
        return function(keys.convert(key, keys.DEFAULT))


def _as_scalar(value: object, name: str, dtype: np.dtype) -> jax.Array:
    if not isinstance(value, (jax.Array, np.ndarray, np.number, int, float)) or np.ndim(value):
        raise ValueError(f"{name} must return a scalar, got {checks.describe(value)}")
    return jnp.asarray(value, dtype)


def _as_action(found: object, action: Action, name: str) -> Action:
    if not checks.same_shapes(found, action):
        expected, got = checks.shapes(action), checks.shapes(found)
        raise ValueError(f"{name} must return one player's action, of shape {expected}, got {got}")
    return found


def _as_arrays(tree: PyTree, dtype: np.dtype) -> PyTree:
    return cast(jax.tree.map(jnp.asarray, tree), dtype)


class _Tracer:
    """Traces the functions of one game, whose arrays are already cast."""

    def __init__(self, given: PreparedGame, outside_data: tuple[Shapes, ...] | None) -> None:
        self.given, self.outside_data, self.dtype, self.shares_trace = (
            given,
            outside_data,
            given.dtype,
            given.shares_trace,
        )
        self.x = jax.tree.map(shape_of, given.x0)
        self.params = jax.tree.map(lambda leaf: shape_of(leaf) if is_dynamic(leaf) else leaf, given.params)
        self.numbers = dynamic_leaves(given.params)
        # What is known of the arguments (params, x) for the whole of a run.
        self.known: list[Array | Range | None] = [
            *(self.numbers if given.dynamics is None else [None] * len(self.numbers))
        ]
        self.known += [None] * len(jax.tree.leaves(self.x))
        # For each distinct player, the shapes of its observations, and the ranges of their leaves if they are known.
        self.observations: dict[int, tuple[Shapes, list[Range] | None]] = {}

    def game(self) -> PreparedGame:
        given, distribution = self.given, self.given.distribution
        if getattr(distribution, "lists_players", False) and not is_library_code(distribution):
            distribution = (distribution,) * given.players
        distribution = self._each(distribution, self._distribution)
        game = given.unchecked(
            distribution=distribution,
            loss=self._each(given.loss, lambda loss, players: self._function_of_data(loss, "loss", players)),
            feasible=self._each(given.feasible, self._set),
            penalty=self._each(given.penalty, self._penalty),
            origin=given.origin and self._origin(),
            observation_shapes=tuple(self._observation(i)[0] for i in given.distinct_players),
        )
        if given.dynamics is None:
            return game
        return game.unchecked(dynamics=self._dynamics(game.arrays_read("sample", "log_prob", "loss")))

    def _each(self, value: PyTree, trace_one: Callable[[PyTree, range], PyTree]) -> PyTree:
        if is_tuple(value):
            return tuple(trace_one(own, range(i, i + 1)) for i, own in enumerate(value))
        return trace_one(value, self.given.distinct_players)

    def _served_by(self, i: int) -> range:
        """The players that the trace for player i serves."""
        return range(self.given.players) if self.shares_trace else range(i, i + 1)

    def _observation(self, i: int) -> tuple[Shapes, list[Range] | None]:
        shapes, ranges = self.observations.get(i, (None, None))
        if self.outside_data is None:
            return shapes, ranges
        return entry(self.outside_data, i) if self.outside_data else shapes, None

    def _distribution(self, distribution: Distribution | None, players: range) -> Distribution | None:
        if distribution is None:
            return None
        if distribution.observation_shape(players[0], self.dtype) is not None:
            self.observations |= {i: (distribution.observation_shape(i, self.dtype), None) for i in players}
            return distribution

        samplers, paths = zip(*(self._sampler(distribution, i) for i in players), strict=True)
        for path in paths:
            if path is not None:
                return Stepwise(TracedFunction(samplers), path, shared=distribution.shared)
        return distribution.with_functions(
            lambda function, name: (
                TracedFunction(samplers) if name == "sample" else self._function_of_data(function, name, players)
            )
        )

    def _trace(self, function: PlayerFunction, name: str, i: int, last: Shapes) -> Traced:
        def call(index: Player, numbers: list[Array], x: JointAction, last: PyTree) -> PyTree:
            arguments = with_dynamic_leaves(self.given.params, numbers), index if self.shares_trace else i, x
            if name == "sample":
                return _as_arrays(_drawing(lambda key: on_modules(function)(*arguments, key), last), self.dtype)
            found = on_modules(function)(*arguments, last)
            return found if name == "moved" else _as_scalar(found, name, self.dtype)

        def check(traced: Traced) -> None:
            inspection.check_captured(traced, name)
            if name == "sample":
                inspection.check_uses_key(traced, lambda: trace(call, *shapes))

        shapes, reads = (
            (_INDEX, self.numbers, self.x, last),
            (function, self.shares_trace, i, self.params, self.x, last),
        )
        try:
            return trace_users(call, *shapes, name=name, reads=reads, check=check, has_traced_index=self.shares_trace)
        except Exception as error:
            error.add_note(
                f"Raised by the game's {name}(params, i, x, {'key' if name == 'sample' else 'z'}) for player {i}."
            )
            raise

    def _sampler(self, distribution: Distribution, i: int) -> tuple[TracedForPlayer, str | None]:
        """Its trace; and if it claims to be smooth, the path of any result that follows x only in steps."""
        traced, actions = self._trace(distribution.sample, "sample", i, keys.key_shape()), len(jax.tree.leaves(self.x))
        stepwise = inspection.stepwise_inputs(traced, distribution.smooth) if distribution.is_checked else ()
        path = inspection.stepwise_result(traced, actions) if stepwise and distribution.smooth else None
        traced, guard, ranges = guarded(traced, "sample", [None, *self.known, None], self._served_by(i), actions + 1)
        self.observations[i] = traced.out_shapes, ranges
        return TracedForPlayer(traced, guard, stepwise), path

    def _function_of_data(self, function: PlayerFunction, name: str, players: range) -> TracedFunction:
        def of_player(i: int) -> TracedForPlayer:
            shapes, ranges = self._observation(i)
            unknown: list[Range | None] = [None] * len(jax.tree.leaves(shapes))
            known = [None, *self.known, *(unknown if ranges is None else ranges)]
            moving = len(jax.tree.leaves((self.x, shapes)))
            return TracedForPlayer(
                *guarded(self._trace(function, name, i, shapes), name, known, self._served_by(i), moving)[:2]
            )

        return TracedFunction(tuple(map(of_player, players)))

    def _set(self, feasible: Set | PerPlayer | None, players: range) -> Set | PerPlayer | None:
        if is_library_code(feasible):
            return feasible
        example = feasible.value if isinstance(feasible, PerPlayer) else feasible
        assert example is not None
        kind = type(example).__name__

        def traces(name: str, function: Callable[..., PyTree], shapes: Callable[[int], Shapes]) -> tuple[Traced, ...]:
            return tuple(self._own_function(feasible, i, f"{kind}'s {name}", function, shapes(i)) for i in players)

        def nearest(own: Set, action: Action) -> Action:
            found = own.project(action) if type(own).nearest is Set.nearest else own.nearest(action)
            return _as_action(found, action, kind)

        projections, margin = (
            traces("nearest", nearest, lambda i: [self.given.action_shape(i)]),
            jax.ShapeDtypeStruct((), self.dtype),
        )
        if not example.has_interior:
            return TracedSet(kind, example.separable, projections, (), ())
        inner = traces(
            "shrunk",
            lambda own, action, margin: nearest(own.shrunk(margin), action),
            lambda i: [self.given.action_shape(i), margin],
        )
        radii = traces("inradius", lambda own: jnp.asarray(own.inradius(), self.dtype), lambda i: [])
        return TracedSet(kind, example.separable, projections, inner, radii)

    def _penalty(self, penalty: Penalty | PerPlayer | None, players: range) -> Penalty | PerPlayer | None:
        if is_library_code(penalty):
            return penalty
        example = penalty.value if isinstance(penalty, PerPlayer) else penalty
        assert example is not None
        value_name, prox_name = (f"{type(example).__name__}'s {name}" for name in ("value", "prox"))

        def value(own: Penalty, action: Action) -> jax.Array:
            return _as_scalar(own.value(action), value_name, self.dtype)

        def prox(own: Penalty, action: Action, step_size: PyTree) -> Action:
            return _as_action(own.prox(action, step_size), action, prox_name)

        values, maps = [], []
        for i in players:
            action = self.given.action_shape(i)
            step_size = action if example.separable else jax.ShapeDtypeStruct((), self.dtype)
            values.append(self._own_function(penalty, i, value_name, value, [action]))
            maps.append(self._own_function(penalty, i, prox_name, prox, [action, step_size]))
        return TracedPenalty(example.separable, tuple(values), tuple(maps))

    def _own_function(
        self, part: PyTree, i: int, name: str, function: Callable[..., PyTree], shapes: list[Shapes]
    ) -> Traced:
        """The trace of `function(a player's own set or penalty, *arguments)`, which takes the index first."""

        def call(index: Player, *arguments: PyTree) -> PyTree:
            index = index if self.shares_trace else i
            return _as_arrays(function(setting(part, index).of_player(index), *arguments), self.dtype)

        reads = part, self.shares_trace, i, shapes, self.dtype
        traced = trace_users(call, _INDEX, *shapes, name=name, reads=reads, has_traced_index=self.shares_trace)
        count = len(traced.arguments)
        return guarded(traced, name, [None] * count, self._served_by(i), count - 1)[0]

    def _origin(self) -> Origin:
        given = self.given
        original = prepare(given.unconstrained().as_written())

        def constraint(numbers: list[Array], x: JointAction) -> jax.Array:
            return given.origin.constraint(with_dynamic_leaves(given.params, numbers), x).astype(self.dtype)

        x = jax.tree.map(shape_of, original.x0)
        reads = given.origin.constraint, self.params, x
        traced = trace_users(constraint, self.numbers, x, name="the shared constraint", reads=reads)
        actions = len(jax.tree.leaves(x))
        known = [*self.known[: len(self.numbers)], *[None] * actions]
        return Origin(original.unchecked(params=None), TracedConstraint(guarded(traced, "g", known, None, actions)[0]))

    def _dynamics(self, read: set[int]) -> TracedDynamics:
        given = self.given

        def call(numbers: list[Array], deployed: JointAction, step: Step, key: Key) -> list[Numbers]:
            params = with_dynamic_leaves(given.params, numbers)
            changed = _drawing(lambda key: on_modules(given.dynamics)(params, deployed, step, key), key)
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

        shapes = self.numbers, self.x, jax.ShapeDtypeStruct((), self.dtype), keys.key_shape()
        traced = trace_users(call, *shapes, name="dynamics", reads=(given.dynamics, self.params, self.x))
        # The state's slope is carried forward.
        traced = with_forward_rules(traced)
        return TracedDynamics(*guarded(traced, "dynamics", [*self.known, None, None])[:2], Layout.of(traced, read))

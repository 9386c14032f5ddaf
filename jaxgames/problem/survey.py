"""Hold some actions in a game with dynamics, to see whether it has a long run and how long that takes to come."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgames.problem import keys
from jaxgames.problem.fading import chain_keys, fading_at_each
from jaxgames.problem.fixed_points import iterate
from jaxgames.problem.places import trial_points
from jaxgames.problem.players import row
from jaxgames.problem.prepared import PreparedGame
from jaxgames.problem.stationary import CHAINS, stationary
from jaxgames.problem.world import World
from jaxgames.tracing.arrays import is_traced
from jaxgames.tracing.compiling import compiled, memoized
from jaxgames.tracing.dependence import marked_results
from jaxgames.tracing.work import work
from jaxgames.types import Array, JointAction, Key, Player, PyTree

# Whether a world settles may depend on the action: s′ = (1 − x)s + 1 does for x in (0, 2), but not at a start of 0.
_ACTIONS = 6
# A state is given so many operations to settle in, within these bounds on the steps.
_WORK, _LEAST_STEPS, _MOST_STEPS, _MOST_RANDOM_STEPS = 2**30, 2**13, 2**20, 2**17
# The draws on which it is tried whether the game reads an entry.
_DRAWS = 32


class Survey(NamedTuple):
    """What holding the actions showed.

    Attributes:
        settled: for each entry of the state, whether it settles.
        is_harmless: whether the game reads none of the others.
        steps: how long the settling takes, at the action where it is slowest.
    """

    settled: jax.Array
    is_harmless: jax.Array
    steps: jax.Array


def _without_derivative(leaf: Array) -> Array:
    """Under `grad` alone, this leaves concrete numbers."""
    return jnp.asarray(jax.lax.stop_gradient(leaf)) if is_traced(leaf) else leaf


def _remembered[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """`function(game, **options)`, compiled. For a concrete game the result is concrete, even inside a trace."""

    @memoized
    def known(game: PreparedGame, *options: tuple[str, object]) -> Result:
        with jax.core.eval_context():
            return jax.device_get(compiled(function, lightly=True)(game, **dict(options)))

    def call(game: PreparedGame, **options: object) -> Result:
        game = jax.tree.map(_without_derivative, game) if is_traced(game) else game
        return compiled(function)(game, **options) if is_traced(game) else known(game, *options.items())

    return call


def _actions(game: PreparedGame) -> JointAction:
    return trial_points(game, keys.fixed_or(None), _ACTIONS)


@_remembered
def fading_memory(game: PreparedGame) -> jax.Array:
    """For each entry of the memory, whether it forgets an action."""
    return fading_at_each(game.world, _actions(game)).at_some_action()


def _marks(world: World, flags: jax.Array) -> dict[int, jax.Array]:
    state = world.start
    return {k: leaf != 0 for k, leaf in world.leaves_of(state.with_flat(flags.astype(state.memory.dtype))).items()}


def _on_trials(function: Callable[[JointAction, Key], jax.Array], actions: JointAction) -> jax.Array:
    """Where `function` is true at any of the actions, on any of some draws."""
    return jax.vmap(lambda x: jax.vmap(lambda key: function(x, key))(chain_keys(0, _DRAWS)).any(0))(actions).any(0)


def _with_all_that_follow(world: World, flags: jax.Array, actions: JointAction) -> jax.Array:
    """These entries of the state, and all that are computed from them or from the step."""

    def spread(flags: jax.Array) -> jax.Array:
        marks = _marks(world, flags) | {len(world.dynamics.arguments) - 2: jnp.array(True)}

        def following(x: JointAction, key: Key) -> jax.Array:
            return jnp.concatenate([*map(jnp.ravel, marked_results(world.moves, (world.arrays, x, 0, key), marks))])

        return flags | _on_trials(following, actions)

    def grew(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (pair[0] != pair[1]).any()

    return jax.lax.while_loop(grew, lambda pair: (pair[1], spread(pair[1])), (~flags, flags))[1]


def _is_read(game: PreparedGame, flags: jax.Array, actions: JointAction) -> jax.Array:
    """Whether any player's data or loss is computed from these entries of the state."""
    world = game.world
    # The player's index comes before the arrays.
    marks = {k + 1: mark for k, mark in _marks(world, flags).items()}

    def of_player(i: Player) -> jax.Array:
        def on_draw(x: JointAction, key: Key) -> jax.Array:
            z, found = game.distribution_of(i).sample(game.params, i, x, key), [jnp.array(False)]
            for name, own in game.traces_of(i):
                last: PyTree = key if name == "sample" else z
                found += marked_results(own.traced, (i, world.arrays, x, last), marks)
            return jnp.stack([part.any() for part in found]).any()

        return _on_trials(on_draw, actions)

    return game.map_numbers(of_player, batch_size=8).any()


def _affordable_steps(world: World) -> int:
    chains, most = (CHAINS, _MOST_RANDOM_STEPS) if world.layout.is_random else (1, _MOST_STEPS)
    return min(max(_WORK // (chains * max(1, work(world.moves.graph))), _LEAST_STEPS), most)


def _comes_to_rest(world: World, x: JointAction, most: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which entries of a state without noise settle, and if all do, after how many steps."""
    start, key = world.start, keys.fixed_or(None)
    found = iterate(lambda flat: world.after(start.with_flat(flat), x, 0, key).flat, start.flat, most)
    return found.settled, jnp.where(found.settled.all(), found.turns, 0)


@_remembered
def survey(game: PreparedGame, *, least_steps: int) -> Survey:
    """The state is given at least `least_steps` steps to settle."""
    world, actions = game.world, _actions(game)
    faded = fading_at_each(world, actions)
    most = jnp.maximum(max(_affordable_steps(world), least_steps), 8 * faded.steps)
    # An entry that keeps the mark of an action does not settle, though it may stand still at some, as a sum does at 0.
    lingers = (faded.reached & ~faded.fades) | (faded.reached.any(0) & ~faded.at_some_action())[None]
    lingers = jnp.pad(lingers, ((0, 0), (0, len(world.start.flat) - lingers.shape[1])))
    if world.layout.is_random:
        best = jnp.argmin(lingers.sum(1))
        settled, steps = stationary(world, row(actions, best), most[best])
    else:
        settled, steps = jax.lax.map(lambda case: _comes_to_rest(world, *case), (actions, most))
    unsettled = lingers | ~jnp.atleast_2d(settled)
    counts = unsettled.sum(1)
    flags = _with_all_that_follow(world, unsettled[jnp.argmin(counts)], actions)
    slowest = jnp.where(counts == counts.min(), jnp.maximum(faded.steps, steps), 0).max()
    return Survey(~flags, ~_is_read(game, flags, actions), slowest)

"""The game that a world with a state becomes when each action is held until the state has settled."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks
from jaxgames.problem.game import Game, Origin
from jaxgames.problem.held_game import held_game
from jaxgames.problem.holding import Hold
from jaxgames.problem.players import player
from jaxgames.problem.prepare import prepare
from jaxgames.problem.prepared import PreparedGame
from jaxgames.problem.survey import Survey, survey
from jaxgames.tracing.arrays import is_key, is_traced
from jaxgames.tracing.dependence import sources
from jaxgames.tracing.node import is_dynamic
from jaxgames.types import JointAction, Params

# The length of a random chain where the game's numbers are traced, so that it cannot be fitted to them.
_TRACED_STEPS = 1024
# A state without noise is waited for this much longer than it took at any action that was tried.
_SLOWER, _LEAST_TURNS = 16, 2**14
# A state stands still once a step moves it by less than rounding. It is then short by about 1/40 of steps × ε.
_ROUNDING = 0.05


def _unsettled(game: PreparedGame, found: Survey) -> ValueError:
    world, paths = game.world, [path for path, leaf in jax.tree.leaves_with_path(game.params) if is_dynamic(leaf)]
    flags = world.leaves_of(world.start.with_flat(jnp.asarray(~found.settled, game.dtype)))
    names = " and ".join(f"params{jax.tree_util.keystr(paths[k])}" for k, leaf in flags.items() if leaf.any())
    return ValueError(
        f"long_run needs a state that settles while an action is held, got {names}, which never settles: it drifts, "
        "cycles, grows or follows the step. If it is only slow, pass more `steps`. Otherwise play the world as it "
        "stands, where game.replace(dynamics=None) is the game at its start"
    )


def _constraint_reads_state(game: PreparedGame) -> bool:
    read = sources(game.origin.constraint.traced) if game.origin else []
    return not all(positions.isdisjoint(game.world.layout.positions) for positions in read)


def _obstacle(game: PreparedGame) -> str | None:
    """What the program lacks for its long run to be computed, if anything."""
    if not game.world.layout.has_slope:
        return "dynamics that JAX can differentiate, got ones that it cannot, such as a callback"
    if any(is_key(game.world.arrays[k]) for k in game.world.layout.rest):
        return "dynamics that draw from their `key` argument, got ones that keep a key in params"
    if game.world.layout.is_random and _constraint_reads_state(game):
        return "shared constraints that read no random state, got ones that do; put their expectation in its place"
    return None


def has_long_run(game: PreparedGame) -> bool:
    """Whether the state answers to the actions and settles. For traced numbers, whether it might."""
    if not game.remembers or _obstacle(game):
        return False
    return is_traced(game) or bool(survey(game, least_steps=0).is_harmless)


def _hold(game: PreparedGame, steps: int | None) -> Hold:
    found, world = survey(game, least_steps=8 * (steps or 0)), game.world.unchecked(arrays=[])
    if not is_traced(found) and not found.is_harmless:
        raise _unsettled(game, found)
    if not is_traced(found) and found.steps * jnp.finfo(game.dtype).eps > _ROUNDING:
        warnings.warn(
            f"the state takes over {found.steps // 4:,} steps to settle, and in {game.dtype.name} rounding stops it "
            "short by 0.1% or more; use a float64 x0, after jax.config.update('jax_enable_x64', True)",
            stacklevel=3,
        )
    if not world.layout.is_random:
        arrays = checks.numpy_for(found)
        most_turns = arrays.asarray(arrays.maximum(_SLOWER * found.steps, max(_LEAST_TURNS, steps or 0)), np.int32)
        return Hold(world, found.settled, 0, most_turns, found.is_harmless)
    # Twice what was needed, for the actions that were not tried; and a power of two, so that few lengths compile.
    steps = steps or (_TRACED_STEPS if is_traced(found) else 2 << int(found.steps - 1).bit_length())
    is_enough = checks.require(found.steps <= steps, "steps", f"at least {found.steps}, for the state to settle", steps)
    return Hold(world, found.settled, steps, None, found.is_harmless & is_enough)


def _origin(game: PreparedGame, hold: Hold, steps: int | None) -> Origin:
    constraint, players = game.origin.constraint, range(game.players - 1)
    no_prices = np.zeros(game.x0[-1].shape, game.dtype)

    def settled(params: Params, x: JointAction) -> jax.Array:
        state = hold(params, (*(player(x, i) for i in players), no_prices), None)
        return constraint(hold.world.params_at(params, state), x)

    original = long_run(game.unconstrained(), steps=steps).unchecked(params=None)
    return Origin(original, settled if _constraint_reads_state(game) else constraint)


def long_run(game: Game, *, steps: int | None = None) -> Game:
    """The game without dynamics whose data at x is what the world settles to when x is held.

    Without noise, the state is the s = T(s, x) that the dynamics T lead to from `params`. With noise, each observation
    ends a chain that is long enough to have forgotten its start. The result is an ordinary game, and is differentiable
    in the numbers of `game`. Its data is NaN at an action where the state does not settle.

    Args:
        steps: the length of that chain; without noise, the least time that the state is given. By default it is fitted
            to the game. Under `jit` or `vmap` a chain has 1,024 steps, and gives NaN if those are too few.

    Raises:
        ValueError: if the game reads a state that never settles, such as a drift or a clock.

    Example:
        >>> def remember(state, deployed, step, key):
        ...     return 0.9 * state + 0.1 * deployed[0]
        >>> demand = jg.Reparameterized(lambda state, i, x, key: 12 - x[i] - 2 * state + jax.random.normal(key))
        >>> game = jg.Game(lambda state, i, x, z: -z * x[i], demand, x0=[0], params=0.0, dynamics=remember)
        >>> print(jg.nash(jg.long_run(game)).x.round(2))
        [2.]
    """
    steps, prepared = None if steps is None else checks.count(steps, "steps"), prepare(game)
    if game.dynamics is None or not prepared.world.layout.positions:
        return game.as_written().unchecked(dynamics=None)
    if obstacle := _obstacle(prepared):
        raise ValueError(f"long_run needs {obstacle}")
    hold = _hold(prepared, steps)
    return held_game(prepared, hold).unchecked(origin=prepared.origin and _origin(prepared, hold, steps))

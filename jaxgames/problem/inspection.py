"""Mistakes in a game's functions that JAX would turn into a wrong number without a word."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks, keys
from jaxgames.problem.prepared import PreparedGame, TracedForPlayer
from jaxgames.tracing import samplers
from jaxgames.tracing.arrays import is_float, is_traced
from jaxgames.tracing.compiling import compiled
from jaxgames.tracing.node import dynamic_leaves
from jaxgames.tracing.traced import Traced
from jaxgames.types import Key, Player

# The draws, over all players, on which a doubtful index is tried before a run.
_TRIALS = 1024


def check_captured(traced: Traced, name: str) -> None:
    for array in traced.captured:
        if is_float(array) and array.ndim and not is_traced(array):
            checks.require(~np.isnan(np.asarray(array)), f"an array that {name} reads", "free of NaN", array)


def check_uses_key(sampler: Traced, trace_again: Callable[[], Traced]) -> None:
    """A draw that does not come from the key is made once, while tracing, and is then the same in every step."""
    if not samplers.ignores_key(sampler) or is_traced(sampler):
        return
    pairs = zip(sampler.captured, trace_again().captured, strict=False)
    if samplers.draws(sampler) or not all(np.array_equal(a, b) for a, b in pairs if is_float(a)):
        raise ValueError("sample must draw from its `key` argument with jax.random, got one that draws without it")


def stepwise_inputs(sampler: Traced, is_smooth: bool) -> tuple[int, ...]:
    """The inputs of a sampler in which autodiff must be refused."""
    if not is_smooth:
        return tuple(position for position, slot in enumerate(sampler.graph.inputs) if is_float(slot.aval))
    return tuple(sorted(set().union(*samplers.step_dependence(sampler))))


def stepwise_result(sampler: Traced, action_leaves: int) -> str | None:
    """The path of a result of the sampler that depends on some leaf of the actions only through a step, if any does."""
    count = len(sampler.graph.inputs)
    for leaf, positions in enumerate(samplers.step_dependence(sampler)):
        if not positions.isdisjoint(range(count - 1 - action_leaves, count - 1)):
            return jax.tree_util.keystr(jax.tree.leaves_with_path(sampler.out_shapes)[leaf][0])
    return None


def _guarded_functions(game: PreparedGame, i: Player) -> Iterator[tuple[str, TracedForPlayer]]:
    return ((name, own) for name, own in game.traces_of(i) if own.guard)


@compiled
def _faults(game: PreparedGame) -> tuple[jax.Array, jax.Array]:
    """Whether the dynamics go wrong at the start, and for each player the position of a function that does, or −1."""
    x, trials = game.project(game.x0), jax.random.split(keys.fixed_or(None), max(1, _TRIALS // game.players))

    def of_player(i: Player) -> jax.Array:
        def on_draw(key: Key) -> jax.Array:
            z, found = game.distribution_of(i).sample(game.params, i, x, key), jnp.int32(-1)
            for position, (name, own) in reversed(list(enumerate(_guarded_functions(game, i)))):
                assert own.guard
                (fault,) = own.guard.fault(own.inputs(game.params, i, x, key if name == "sample" else z))
                found = jnp.where(fault, position, found)
            return found

        can_draw = game.distributions or not game.has_data
        return jax.vmap(on_draw)(trials).max() if can_draw else jnp.int32(-1)

    def of_dynamics(key: Key) -> jax.Array:
        return game.dynamics.guard.fault(game.dynamics.traced.inputs(dynamic_leaves(game.params), x, 0, key))[0]

    has_doubt = game.dynamics and game.dynamics.guard
    return jax.vmap(of_dynamics)(trials).any() if has_doubt else jnp.array(False), game.map_numbers(of_player)


def check_indices(game: PreparedGame) -> None:
    """Try the indices that could not be proved right, at the start and on some draws, to raise before any run."""
    has_doubt = any(True for i in game.distinct_players for _ in _guarded_functions(game, i))
    if not (has_doubt or (game.dynamics and game.dynamics.guard)) or is_traced(game):
        return
    with jax.core.eval_context():
        of_dynamics, of_players = jax.device_get(_faults(game))
    if of_dynamics:
        raise game.dynamics.guard.error("dynamics")
    for i in np.flatnonzero(of_players >= 0)[:1].tolist():
        name, own = list(_guarded_functions(game, i))[of_players[i]]
        assert own.guard
        raise own.guard.error(name, i)

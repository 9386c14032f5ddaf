"""Read a sampler's program to see whether all its randomness is standard normal or a choice among integers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import keys
from jaxgames.problem.game import Game
from jaxgames.tracing.graph import Graph, Op, is_jit
from jaxgames.tracing.traced import trace

# The jitted functions behind jax.random.normal and randint. If JAX renames them, expectations are sampled instead.
_NORMAL, _INTEGER = ("_normal",), ("_randint", "row_index")
MOST_COMBINATIONS = 2**16


class Noise(NamedTuple):
    """A sampler as `sample(i, x, normal, choice)`: of `normals` standard normals and an integer below `choices`."""

    sample: Callable[..., Any]
    normals: int
    choices: int


def _is_source(op: Op) -> bool:
    return op.is_from_library and op.params["name"] in _NORMAL + _INTEGER


def _evaluate_now(graph: Graph, *arguments: Any) -> list[Any] | None:
    """The outputs, if they follow from the graph's inputs and concrete constants alone."""
    computed = {*graph.inputs, *(slot for op in graph.ops for slot in op.outputs)}
    return graph(arguments) if all(slot in computed or slot.constant is not None for slot in graph.reads()) else None


def _keys_differ(graph: Graph, sources: list[Op], players: range) -> bool:
    """Whether the draws are independent: a key that is used twice ties two of them together."""
    used = [op.inputs[0] for op in sources]
    if sum(slot.aval.size for slot in used) <= 1:
        return True
    derivation = graph.between(graph.inputs[-2:], used)

    def words(i: jax.Array) -> Any:
        found = _evaluate_now(derivation, i, jax.random.key(0, impl=keys.FAST))
        return found and jnp.concatenate([jax.random.key_data(key)[..., :2].reshape(-1, 2) for key in found])

    with jax.core.eval_context():
        found = jax.jit(jax.vmap(words))(np.array(players, np.int32))
    return found is not None and all(len(np.unique(each, axis=0)) == len(each) for each in np.asarray(found))


def explicit_noise(game: Game, i: int) -> Noise | None:
    """Player i's sampler with its noise as arguments, or None if it draws in any other way."""
    shared = len(game.distinct_players) == 1 and game.alike and not game.unrolled

    def sample(x: Any, index: Any, key: jax.Array) -> Any:
        return game.distribution_of(i).sample(game.params, index if shared else i, x, key)

    traced = trace(sample, game.x0, np.int32(0), keys.key_shape(), capture_floats=False)
    graph = traced.graph.inlined(lambda op: is_jit(op) and not _is_source(op))
    graph = graph.between(graph.inputs, graph.outputs)
    *given, key = graph.inputs
    random = graph.dependents([key])
    sources = [op for op in graph.ops if _is_source(op) and op.inputs[0] in random]
    normal = [op.outputs[0] for op in sources if op.params["name"] in _NORMAL]
    integer = [op for op in sources if op.params["name"] in _INTEGER]
    rest = graph.between([*given, *normal, *(op.outputs[0] for op in integer)], graph.outputs)
    with jax.core.eval_context():
        bounds = [_evaluate_now(graph.between([], op.inputs[1:])) for op in integer]
    ranges = [(int(low), int(high)) for low, high in filter(None, bounds) if np.ndim(low) == np.ndim(high) == 0]
    if key in rest.reads() or len(ranges) < len(integer):
        return None
    sizes = [op.outputs[0].aval.size for op in integer]
    choices = math.prod(max(high - low, 1) ** count for (low, high), count in zip(ranges, sizes, strict=True))
    # One table of rows is as large as the user's data, but a product of ranges can be astronomical.
    if (sum(sizes) > 1 and choices > MOST_COMBINATIONS) or choices > MOST_COMBINATIONS**1.5:
        return None
    if not _keys_differ(graph, sources, range(game.players) if shared else range(i, i + 1)):
        return None

    def explicit(index: Any, x: Any, noise: jax.Array, choice: jax.Array) -> Any:
        draws, start = [], 0
        for slot in normal:
            draws.append(noise[start : start + slot.aval.size].reshape(slot.aval.shape).astype(slot.aval.dtype))
            start += slot.aval.size
        for op, (low, high) in zip(integer, ranges, strict=True):
            aval, base = op.outputs[0].aval, max(high - low, 1)
            digits = choice // base ** np.arange(aval.size, dtype=np.int32) % base
            draws.append((low + digits).reshape(aval.shape).astype(aval.dtype))
            choice //= base**aval.size
        arguments = [*traced.captured, *jax.tree.leaves(x), jnp.asarray(index, jnp.int32), *draws]
        return traced.out_tree.unflatten(rest(arguments))

    return Noise(explicit, sum(slot.aval.size for slot in normal), choices)

"""One run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.algorithms.mixed import as_algorithm
from jaxgames.equilibria.points import Equilibrium
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.prepare import cast, prepare
from jaxgames.results.run import Run, RunState, Status
from jaxgames.run import stepping
from jaxgames.run.budget import make_budget
from jaxgames.run.loop import Loop, Pace
from jaxgames.run.metrics import Metrics, clean_metrics
from jaxgames.run.program import Code, program_of
from jaxgames.tracing.traced import compiled, is_traced, shape_of


def as_reference(game: Game, reference: Any) -> Any:
    if isinstance(reference, Equilibrium):
        checks.require(reference.converged, "reference", "an equilibrium that converged", "one that did not")
        reference = reference.x
    return game.as_action(reference, "reference")


@compiled
def _run(
    code: Code, numbers: Any, key: Any, state: Any, counts: Any, records: Any, valid: Any, *, steps: int | None
) -> tuple[Any, ...]:
    first, observed, length = counts
    distinct, repeats = records
    loop = Loop(code, [*numbers, keys.run_words(key)], rank=0)
    state, trace = loop.run(loop.start() if state is None else state, first, steps or length, distinct, Pace())
    *x, sound = loop.answer(state)
    status = jnp.where(valid, jnp.where(sound, Status.OK, Status.DIVERGED), Status.INVALID).astype(jnp.int32)
    x, trace = jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), (x, [values[repeats] for values in trace]))
    reached = jnp.append(distinct[repeats], length)
    step, observations = first + reached, observed + reached * code.observations_per_step
    state = code.state_tree.unflatten(state).replace(step=step[-1], observations=observations[-1])
    return x, state, status, step[:-1], observations[:-1], dict(zip(code.metrics, trace, strict=True))


def _resumed(state: Any, code: Code) -> tuple[list[Any], Any, Any]:
    checks.instance(state, "state", RunState, "the `state` of an earlier Run")
    leaves, structure = jax.tree.flatten(state.replace(step=None, observations=None))
    expected = [shape_of(slot.aval) for slot in code.advance.outputs]
    if structure != code.state_tree or list(map(shape_of, leaves)) != expected:
        raise ValueError(
            "state must come from a run of the same kind of game and algorithm, with arrays of shapes "
            f"{[shape.shape for shape in expected]}, got {[np.shape(leaf) for leaf in leaves]}"
        )
    return leaves, state.step, state.observations


def solve(
    game: Game,
    algorithm: Any,
    key: jax.Array,
    *,
    steps: int | None = None,
    observations: int | None = None,
    record: Any = None,
    reference: Any = None,
    metrics: Metrics | None = None,
    state: RunState | None = None,
) -> Run:
    """Run an algorithm on a game. It compiles itself, and also works inside `jit`, `vmap` and `grad`.

    Args:
        algorithm: an algorithm, or a tuple with one for each player.
        key: a JAX key of either kind. The draws of a step depend on it and on the step number alone.
        steps: how many steps to take.
        observations: instead, how many observations each player may use.
        record: k records after 0, k, 2k, … and the last step or observation of this call; a sequence names the
            points. The default is about 200, spaced for a log axis.
        reference: a joint action, an `Equilibrium` or a function of the game; records "squared_distance" to it.
        metrics: `{"name": f}` records the array `f(game, at)`; see `At`.
        state: `run.state` of an earlier run. With the same key, the result is that of one longer run.
    """
    reference = reference(game) if callable(reference) else reference
    game, key = prepare(game), keys.as_key(key)
    algorithm = cast(as_algorithm(algorithm), game.dtype)
    game, budget = stepping.playable(game, algorithm), make_budget(steps, observations, record)
    reference = None if reference is None else as_reference(game, reference)
    first = np.int32(0) if state is None else getattr(state, "step", 0)
    stepping.check_values(game, algorithm, first, 1)
    code, captured = program_of(game, algorithm, reference, clean_metrics(metrics, reference is not None))
    leaves, first, observed = (None, first, np.int32(0)) if state is None else _resumed(state, code)
    length, recorded, repeats = budget.steps(code.observations_per_step, 0 if is_traced(observed) else int(observed))
    valid = stepping.check_values(game, algorithm, first, length) & (game.check() if is_traced(game) else True)

    records = np.pad(recorded, (0, len(repeats) - len(recorded)), constant_values=-1), repeats
    numbers = [*captured, *jax.tree.leaves((game, algorithm, reference))]
    # Reverse mode needs a fixed length; a direct call is better served by one compilation for all lengths.
    fixed_length = length if is_traced(numbers, leaves) else None
    counts = first, observed, np.int32(length)
    x, *rest = _run(code, numbers, key, leaves, counts, records, valid, steps=fixed_length)
    return Run(jax.tree.structure(game.x0).unflatten(x), *rest)

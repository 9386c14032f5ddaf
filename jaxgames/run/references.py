"""The point that each cell of a sweep is measured against."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgames.equilibria.expectation import SAMPLES
from jaxgames.equilibria.gradient_check import without_jumps
from jaxgames.equilibria.points import Equilibrium, EquilibriumError, checked, equilibrium
from jaxgames.problem import checks, keys
from jaxgames.problem.distributions import BlackBox
from jaxgames.problem.game import Game
from jaxgames.problem.players import size
from jaxgames.run.seeds import on_host
from jaxgames.run.solve import as_reference
from jaxgames.tracing.memo import memoized
from jaxgames.tracing.traced import CACHE_SIZE, full_precision, is_traced, shape_of

MOST_SAMPLES, _SMALL_GAME = 2**18, 1000
_QUICK_COMPILATION: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILATION["xla_cpu_use_fusion_emitters"] = False


def is_auto(reference: Any) -> bool:
    if isinstance(reference, str):
        checks.one_of(reference, "reference, as a string,", ("auto",))
    return isinstance(reference, str)


def has_computable_target(game: Game, target: Any) -> bool:
    return target is not None and game.dynamics is None and not game.has_distribution(BlackBox)


def samples_for(budget: int) -> int:
    """Enough draws, within reason, that the reference's error is well below that of a run of this length."""
    return int(np.clip(2 ** np.ceil(np.log2(16 * budget)), SAMPLES, MOST_SAMPLES))


@functools.lru_cache(CACHE_SIZE)
def _solver(structure: Any, shapes: tuple[Any, ...], target: Any, samples: int, settings: Any) -> Any:
    def solve(*leaves: Any) -> Equilibrium:
        return equilibrium(structure.unflatten(leaves), keys.fixed_or(None), target=target, samples=samples)

    with full_precision():
        lowered = jax.jit(solve).lower(*shapes)
    # A small exact problem is solved in microseconds however it is compiled, and optimising it takes half a second.
    is_small = lowered.out_info.exact and size(shapes) <= _SMALL_GAME and jax.default_backend() == "cpu"
    return lowered.compile(_QUICK_COMPILATION if is_small else {})


@memoized
def _known_target(game: Game, target: Any, samples: int) -> Equilibrium:
    """Remembered, since users sweep one game again and again."""
    leaves, structure = jax.tree.flatten(game)
    settings = jax.enable_x64.value, jax.default_device.value
    solver = _solver(structure, tuple(map(shape_of, leaves)), target, samples, settings)
    found: Equilibrium = jax.device_get(solver(*leaves))
    return found


def find_reference(reference: Any, make_game: Callable[[], Game], game: Game, target: Any, samples: int) -> list[Any]:
    """The point, and its own expected squared error. Under a trace, a failure gives NaN."""
    if is_auto(reference):
        try:
            game = without_jumps(game)
        except ValueError as error:
            error.add_note("A sweep's automatic reference needs w too; pass your own point, or reference=None.")
            raise
        if is_traced(game):
            found = equilibrium(game, keys.fixed_or(None), target=target, samples=samples)
        else:
            found = _known_target(game, target, samples)
        try:
            reference = checked(found, "reference point for the sweep", check=True)
        except EquilibriumError as error:
            error.add_note("Pass reference=None to sweep without one, or give your own point.")
            raise
    elif callable(reference):
        reference = reference(make_game())
    if not isinstance(reference, Equilibrium):
        return [as_reference(game, reference), np.zeros((), game.dtype)]
    point = checked(reference, "reference point for the sweep", check=True).x
    variance = sum((on_host(leaf) ** 2).sum() for leaf in jax.tree.leaves(reference.stderr))
    return [as_reference(game, point), variance]


def describe_reference(reference: Any, targets: set[Any]) -> str | None:
    if is_auto(reference):
        return " and ".join(sorted({target if isinstance(target, str) else "/".join(target) for target in targets}))
    return None if reference is None else "function" if callable(reference) else "given"

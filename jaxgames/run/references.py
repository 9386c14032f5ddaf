"""The point that each cell of a sweep is measured against."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgames.equilibria.expectation import SAMPLES
from jaxgames.equilibria.gradient_check import refuse_jumps
from jaxgames.equilibria.points import Equilibrium, EquilibriumError, checked, equilibrium
from jaxgames.problem import checks, keys
from jaxgames.problem.distributions import BlackBox
from jaxgames.problem.game import Game
from jaxgames.run.solve import as_reference
from jaxgames.tracing.traced import compiled

MOST_SAMPLES = 2**18


def is_auto(reference: Any) -> bool:
    if isinstance(reference, str):
        checks.one_of(reference, "reference, as a string,", ("auto",))
    return isinstance(reference, str)


def has_computable_target(game: Game, target: Any) -> bool:
    return target is not None and game.dynamics is None and not game.has_distribution(BlackBox)


def samples_for(budget: int) -> int:
    """Enough draws, within reason, that the reference's error is well below that of a run of this length."""
    return int(np.clip(2 ** np.ceil(np.log2(16 * budget)), SAMPLES, MOST_SAMPLES))


def find_reference(reference: Any, make_game: Callable[[], Game], game: Game, target: Any, samples: int) -> list[Any]:
    """The point, and its own expected squared error. Under a trace, a failure gives NaN."""
    if is_auto(reference):
        try:
            refuse_jumps(game)
        except ValueError as error:
            error.add_note("A sweep's automatic reference needs w too; pass your own point, or reference=None.")
            raise
        found = jax.tree.map(_on_host, compiled(equilibrium)(game, keys.fixed_or(None), target=target, samples=samples))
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
    variance = sum((_on_host(leaf) ** 2).sum() for leaf in jax.tree.leaves(reference.stderr))
    return [as_reference(game, point), variance]


def _on_host(leaf: Any) -> Any:
    return checks.numpy_for(leaf).asarray(leaf)


def describe_reference(reference: Any, targets: set[Any]) -> str | None:
    if is_auto(reference):
        return " and ".join(sorted({target if isinstance(target, str) else "/".join(target) for target in targets}))
    return None if reference is None else "function" if callable(reference) else "given"

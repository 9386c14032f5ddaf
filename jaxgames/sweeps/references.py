"""The point that each cell of a sweep is measured against."""

import jax
import numpy as np

from jaxgames.algorithms.protocol import Target
from jaxgames.compiler import compile_quickly
from jaxgames.equilibria.expectation import SAMPLES
from jaxgames.equilibria.gradient_check import checked_for_jumps
from jaxgames.equilibria.points import Equilibrium, EquilibriumError, checked, equilibrium
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import size
from jaxgames.problem.prepared import PreparedGame
from jaxgames.run.metrics import Reference, as_point
from jaxgames.sweeps.seeds import on_host
from jaxgames.tracing.arrays import is_on_cpu, is_traced
from jaxgames.tracing.compiling import compiled, memoized
from jaxgames.types import PyTree

MOST_SAMPLES, _SMALL_GAME = 2**18, 1000


def is_auto(reference: Reference) -> bool:
    if isinstance(reference, str):
        checks.one_of(reference, "reference, as a string,", ("auto",))
    return isinstance(reference, str)


def has_computable_target(game: Game, target: Target) -> bool:
    return target is not None and game.dynamics is None and game.has_gradient


def samples_for(budget: int) -> int:
    """Enough draws, within reason, that the reference's error is well below that of a run of this length."""
    return min(max(2 ** (16 * budget - 1).bit_length(), SAMPLES), MOST_SAMPLES)


def _compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    is_small = lowered.out_info.exact and size(lowered.in_avals) <= _SMALL_GAME and is_on_cpu()
    return compile_quickly(lowered) if is_small else lowered.compile()


def _target(game: PreparedGame, *, target: Target, samples: int) -> Equilibrium:
    return equilibrium(game, keys.fixed_or(None), target=target, samples=samples)


@memoized
def _known_target(game: PreparedGame, target: Target, samples: int) -> Equilibrium:
    """Remembered, since users sweep one game again and again."""
    return jax.device_get(compiled(_target, _compile)(game, target=target, samples=samples))


def check_has_w(game: PreparedGame) -> None:
    """For a method that itself needs no gradient."""
    try:
        checked_for_jumps(game)
    except ValueError as error:
        error.add_note("A sweep's automatic reference needs w too; pass your own point, or reference=None.")
        raise


def find_reference(
    reference: Reference, written: Game, game: PreparedGame, target: Target, budget: int
) -> list[PyTree]:
    """The point, and its own expected squared error. Under a trace, a failure gives NaN."""
    if is_auto(reference):
        samples = samples_for(budget)
        found = (
            _target(checked_for_jumps(game), target=target, samples=samples)
            if is_traced(game)
            else _known_target(game, target, samples)
        )
        try:
            reference = checked(found, "reference point for the sweep", check=True)
        except EquilibriumError as error:
            error.add_note("Pass reference=None to sweep without one, or give your own point.")
            raise
    elif callable(reference):
        reference = reference(written)
    if not isinstance(reference, Equilibrium):
        return [as_point(game, reference), np.zeros((), game.dtype)]
    point = checked(reference, "reference point for the sweep", check=True).x
    variance = sum((on_host(leaf) ** 2).sum() for leaf in jax.tree.leaves(reference.stderr))
    return [as_point(game, point), variance]


def describe_reference(reference: Reference, targets: set[Target]) -> str | None:
    if is_auto(reference):
        return " and ".join(
            sorted({target if isinstance(target, str) else "/".join(target or ()) for target in targets})
        )
    return None if reference is None else "function" if callable(reference) else "given"

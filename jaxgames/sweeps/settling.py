"""Find the cells whose runs settled at another equilibrium than the automatic reference.

Runs can stay away from the reference for many reasons: a tiny step, noise, or the bias of a method. So the curves only
say where to look. The verdict comes from the equilibrium solver, started where the runs ended: in a game with one
equilibrium it returns to the reference, and nothing is reported.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgames.run.budget import Budget
from jaxgames.sweeps import references
from jaxgames.sweeps.cells import Cell
from jaxgames.types import JointAction

# Runs are at a point if their squared distance to it is this many times below that to the reference.
_CLOSER = 25
_MOST_SEEDS = 128
# After so many searches in one game have led nowhere, its other cells are taken to be slow or biased too.
_MOST_MISSES = 3


class _Suspect(NamedTuple):
    """A cell, the run that is typical of its distance from the reference, and how far that is."""

    number: int
    seed: int
    x: JointAction
    distance: float


def _vectors(tree: JointAction, count: int = 1) -> np.ndarray:
    return np.concatenate([np.asarray(leaf).astype(float).reshape(count, -1) for leaf in jax.tree.leaves(tree)], 1)


def _has_levelled_off(curves: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each cell, whether the second half of its curve is flat beside the whole."""
    half = min(np.searchsorted(points, points[-1] / 2), len(points) - 1)
    with np.errstate(invalid="ignore"):
        change, whole = curves[:, -1] - curves[:, half], np.ptp(curves, axis=1)
        return abs(change) <= 0.25 * whole


def _suspect(number: int, cell: Cell, x: JointAction, curve: np.ndarray) -> _Suspect | None:
    """The cell, if runs that end together make up much of its distance, and that is more than rounding."""
    seeds = len(jax.tree.leaves(x)[0])
    ends = _vectors(x, seeds)
    by_seed = any(cell.reference.by_seed)
    targets = np.concatenate([_vectors(cell.reference.at(seed)) for seed in range(seeds if by_seed else 1)])
    distances = ((ends - targets) ** 2).sum(1)
    order = np.argsort(distances)
    seed = int(order[np.searchsorted(np.cumsum(distances[order]), distances.sum() / 2).clip(max=seeds - 1)])
    rounding = (100 * float(jax.numpy.finfo(cell.prepared.dtype).eps)) ** 2 * (targets**2).sum(1).max()
    if not distances[seed] > _CLOSER * max(9 * cell.reference_error, rounding, 1e-6 * curve.max()):
        return None
    # Where each seed has a game of its own, runs cannot be expected to end together.
    together = ((ends - ends[seed]) ** 2).sum(1) * _CLOSER < 4 * distances[seed]
    if not any(cell.game.by_seed) and distances[together].sum() < distances.sum() / 4:
        return None
    return _Suspect(number, seed, jax.tree.map(lambda leaf: leaf[seed], x), distances[seed])


def _is_at_an_equilibrium(cell: Cell, suspect: _Suspect, budget: Budget) -> bool:
    game = cell.game.at(suspect.seed).unchecked(x0=suspect.x)
    try:
        found, _ = references.find_reference("auto", game, game, cell.target, budget.amount)
    except Exception:
        # Mostly there is no equilibrium nearby. Whatever else the game raises there must not stop a save.
        return False
    return bool(((_vectors(found) - _vectors(suspect.x)) ** 2).sum() * _CLOSER < suspect.distance)


def settled_elsewhere(
    cells: Sequence[Cell], curves: np.ndarray, actions: Callable[[int], JointAction], budget: Budget
) -> np.ndarray:
    """For each cell, given its mean squared distances and a function that gives its final actions by seed."""
    by_game: dict[tuple[int, object], list[_Suspect]] = collections.defaultdict(list)
    for number in np.flatnonzero(_has_levelled_off(curves, budget.points)).tolist():
        cell, x = cells[number], jax.tree.map(lambda leaf: np.array(leaf[:_MOST_SEEDS]), actions(number))
        if suspect := _suspect(number, cell, x, curves[number]):
            by_game[id(cell.game), cell.target].append(suspect)
    found = np.zeros(len(cells), bool)
    for suspects in by_game.values():
        misses = 0
        # The cells whose last records differ least are the likeliest to have settled.
        for suspect in sorted(suspects, key=lambda s: np.ptp(curves[s.number, -2:]) / s.distance):
            if misses < _MOST_MISSES:
                found[suspect.number] = _is_at_an_equilibrium(cells[suspect.number], suspect, budget)
                misses += not found[[each.number for each in suspects]].any()
    return found

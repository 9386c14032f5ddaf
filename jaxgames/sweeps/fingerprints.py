"""Digests of what each cell computes, by which `jg.merge` knows two sweeps for the same work.

Unlike a checkpoint's identity, they do not depend on the seeds or on the other cells of the grid.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxgames.sweeps.cells import Cell
from jaxgames.sweeps.seeds import Flat
from jaxgames.tracing.fingerprint import array_digest, portable_digest
from jaxgames.types import Array


class _Digests:
    """Whole numbers that stand for code and arrays. Most cells share these, so each object is read once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, int]] = {}

    def of(self, thing: object, describe: Callable[[], object]) -> int:
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, int(portable_digest(str(describe()))[:15], 16)
        return self._known[id(thing)][1]

    def arrays(self, arrays: Sequence[Array]) -> list[int]:
        return [self.of(array, lambda array=array: array_digest(array)) for array in arrays]  # type: ignore[misc]

    def flat(self, flat: Flat, structure: Callable[[], object]) -> list[int]:
        """What differs from seed to seed is known by the function that made it."""
        made_by = flat.made_by
        code = self.of(flat, lambda: (structure(), made_by and made_by.graph))
        fixed = [leaf for leaf, varies in zip(flat.leaves, flat.by_seed, strict=True) if not varies]
        return [code, *self.arrays([*(made_by.captured if made_by else []), *fixed])]


def _summary(reference: Flat) -> list[float]:
    """A few sums that tell points apart. They are no digest, so that they can be compared within rounding."""
    fixed = [np.ravel(leaf) for leaf, varies in zip(reference.leaves, reference.by_seed, strict=True) if not varies]
    point = np.concatenate([np.zeros(0), *fixed], dtype=float, casting="unsafe")
    place = np.arange(1, len(point) + 1)
    return [float(np.linalg.norm(point)), float(point @ np.sin(place)), float(point @ np.cos(place**2))]


def _of_cell(cell: Cell, digests: _Digests, has_own_reference: bool) -> dict[str, Sequence[float]]:
    program, usual = cell.run.program, {"whole_gradients": False, "hashes_every_draw": False}
    start, advance, measure, answer = program.captured_by_graph(digests.arrays(cell.captured))
    step_code = digests.of(program, lambda: (program.start, program.advance, program.answer))
    metrics = [digests.of(program.measure, program.describe_measure), *measure]
    if has_own_reference and cell.reference.made_by:
        metrics += digests.flat(cell.reference, tuple)
    return {
        "game": digests.flat(cell.game, lambda: jax.tree.structure(cell.prepared.unchecked(**usual))),
        "algorithm": digests.flat(cell.algorithm, lambda: cell.algorithm.structure),
        "step": [step_code, *start, *advance, *answer],
        "metrics": metrics,
        # An automatic reference follows from the game and the method.
        "reference": _summary(cell.reference) if has_own_reference else [0.0],
    }


def fingerprints(cells: Sequence[Cell], has_own_reference: bool) -> dict[str, np.ndarray]:
    """For each thing that makes up a cell, an array (cells, parts), padded with zeros."""
    digests = _Digests()
    rows = [_of_cell(cell, digests, has_own_reference) for cell in cells]
    return {
        name: np.array(list(itertools.zip_longest(*(row[name] for row in rows), fillvalue=0))).T for name in rows[0]
    }

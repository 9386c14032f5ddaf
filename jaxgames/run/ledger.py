"""The results of a group's finished tiles: moments over seeds, final actions and, if kept, every curve."""

from typing import Any

import numpy as np

from jaxgames.run.cells import Group
from jaxgames.run.jobs import Progress
from jaxgames.run.tiling import Tile


class Ledger:
    """Arrays over the cells of one group.

    Attributes:
        count: how many seeds of each cell are done.
        mean: for each metric, (distinct records, *its shape, cells).
        squares: the sum of squared deviations from that mean.
        runs: for each metric, (cells, seeds, distinct records, *its shape), if runs are kept.
        answer: the leaves of x and whether it is sound, each (cells, seeds, *its shape).
    """

    def __init__(self, group: Group, seeds: int, keep_runs: bool) -> None:
        cells, records = len(group.cells), len(group.recorded)
        metrics = [slot.aval for slot in group.code.measure.outputs]
        self.count = np.zeros(cells, np.int64)
        self.mean, self.squares = ([np.zeros((records, *m.shape, cells)) for m in metrics] for _ in range(2))
        self.runs = [np.zeros((cells, seeds, records, *m.shape), m.dtype) for m in metrics if keep_runs]
        self.answer = [
            np.zeros((cells, seeds, *slot.aval.shape), slot.aval.dtype) for slot in group.code.answer.outputs
        ]

    def arrays(self) -> list[np.ndarray]:
        return [self.count, *self.mean, *self.squares, *self.runs, *self.answer]

    def add_moments(self, cells: slice, count: Any, means: list[np.ndarray], squares: list[np.ndarray]) -> None:
        """Pool moments over further seeds with those so far."""
        before = self.count[cells]
        share = count / np.maximum(before + count, 1)
        with np.errstate(invalid="ignore", over="ignore"):
            for mean, total, new_mean, new_squares in zip(self.mean, self.squares, means, squares, strict=True):
                # Written in place: this runs once per tile, on the cores that the tiles need.
                mean, total = mean[..., cells], total[..., cells]
                gap = np.subtract(new_mean, mean, where=~np.isinf(mean), out=new_mean.astype(float))
                gap *= share
                mean += gap
                gap *= gap
                gap *= before / np.maximum(share, 1e-300)
                gap += new_squares
                total += gap
        self.count[cells] += count

    def add(self, tile: Tile, done: Progress) -> None:
        means, spreads, runs = (
            [legs[0] if len(legs) == 1 else np.concatenate(legs) for legs in zip(*parts, strict=True)]
            for parts in zip(*done.records, strict=True)
        )
        (cells, seeds), (width, depth) = (slice(span.start, span.stop) for span in tile), map(len, tile)
        squares = [np.square(spread[..., :width], dtype=np.float64) for spread in spreads]
        self.add_moments(cells, depth, [mean[..., :width] for mean in means], squares)
        for kept, values in zip(self.runs, runs, strict=True):
            kept[cells, seeds] = np.moveaxis(values[..., :width, :depth], (-2, -1), (0, 1))
        for kept, values in zip(self.answer, done.answer, strict=True):
            kept[cells, seeds] = values[:width, :depth]

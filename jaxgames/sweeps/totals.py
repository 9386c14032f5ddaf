"""The results of a group's finished tiles: moments over seeds, final actions and, if kept, every curve."""

import jax
import numpy as np

from jaxgames.sweeps.groups import Group
from jaxgames.sweeps.jobs import Progress
from jaxgames.sweeps.tiling import Tile
from jaxgames.types import Numbers


class Totals:
    """Arrays over the cells of one group.

    Attributes:
        count: how many seeds of each cell are done.
        mean: for each metric, (distinct records, *its shape, cells).
        squares: the sum of squared deviations from that mean.
        runs: for each metric, (cells, seeds, distinct records, *its shape), if runs are kept.
        answer: the leaves of x and whether it is finite, each (cells, seeds, *its shape).
    """

    def __init__(self, group: Group, seeds: int, keep_runs: bool) -> None:
        cells, records, program = len(group.cells), len(group.recorded), group.run.program
        metrics = [slot.aval for slot in program.measure.outputs]
        self.count = np.zeros(cells, np.int64)
        self.mean, self.squares = ([np.zeros((records, *m.shape, cells)) for m in metrics] for _ in range(2))
        self.runs = [np.zeros((cells, seeds, records, *m.shape), m.dtype) for m in metrics if keep_runs]
        self.answer = [np.zeros((cells, seeds, *slot.aval.shape), slot.aval.dtype) for slot in program.answer.outputs]

    def arrays(self) -> list[np.ndarray]:
        return [self.count, *self.mean, *self.squares, *self.runs, *self.answer]

    def add_moments(self, cells: slice, count: Numbers, means: list[np.ndarray], squares: list[np.ndarray]) -> None:
        """Pool moments over further seeds with those so far."""
        before = self.count[cells]
        share = count / np.maximum(before + count, 1)
        with np.errstate(invalid="ignore", over="ignore"):
            for mean, total, new_mean, new_squares in zip(self.mean, self.squares, means, squares, strict=True):
                # Written in place: this runs once per tile, on the cores that the tiles need.
                mean, total = mean[..., cells], total[..., cells]
                if not before.any():
                    mean[...], total[...] = new_mean, new_squares
                    continue
                gap = np.subtract(new_mean, mean, where=~np.isinf(mean), out=new_mean.astype(float))
                gap *= share
                mean += gap
                gap *= gap
                gap *= before / np.maximum(share, 1e-300)
                gap += new_squares
                total += gap
        self.count[cells] += count

    def add(self, tile: Tile, done: Progress) -> None:
        rows = [calls[0] if len(calls) == 1 else np.concatenate(calls) for calls in zip(*done.records, strict=True)]
        (cells, seeds), (width, depth), metrics = (
            (slice(span.start, span.stop) for span in tile),
            map(len, tile),
            len(self.mean),
        )
        squares = [np.square(deviation[..., :width], dtype=np.float64) for deviation in rows[metrics : 2 * metrics]]
        self.add_moments(cells, depth, [mean[..., :width] for mean in rows[:metrics]], squares)
        for kept, values in zip(self.runs, rows[2 * metrics :], strict=True):
            kept[cells, seeds] = np.moveaxis(values[..., :width, :depth], (-2, -1), (0, 1))
        for k, values in enumerate(done.answer or ()):
            if values.shape == self.answer[k].shape == (width, depth, *values.shape[2:]) and jax.process_count() == 1:
                # One tile is the whole group, as on an accelerator. Fetching a million actions would take longer than
                # computing them, so they stay on the device until they are read.
                self.answer[k] = values  # type: ignore[assignment]
            else:
                self.answer[k][cells, seeds] = np.asarray(values)[:width, :depth]

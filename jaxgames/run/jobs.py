"""One job: a tile for each device, advanced leg by leg to the end of its runs."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgames.run.cells import Group
from jaxgames.run.kernel import Kernel, compile_kernel
from jaxgames.run.tiling import Tile, TileShape, essential, tiles

# A leg should be short enough for Ctrl-C and checkpoints to wait for it.
LEG_SECONDS = 0.5
_FIRST_LEG_BYTES = 2**28


class Progress(NamedTuple):
    """How far a job is. `records` has a (mean, spread, runs) of `Leg` for each leg, cut to the records that it made."""

    step: int
    state: Any
    records: tuple[Any, ...]
    answer: Any


class Worker:
    """Runs the jobs of one group."""

    def __init__(self, group: Group, words: np.ndarray, shape: TileShape, keep_runs: bool, devices: Sequence[Any]) -> None:
        self.group, self.shape, self.devices = group, shape, tuple(devices)
        self.seeds, self.x64 = len(words), jax.config.jax_enable_x64
        self.recorded = np.unique(group.recorded)
        self._inputs = [*group.numbers, words.T[:, None]]
        self._differs = [values.shape[-2:] != (1, 1) for values in self._inputs]
        first = self._own([Tile(range(1), range(1))])
        inputs = tuple(
            (jax.ShapeDtypeStruct(values.shape if own is None else own.shape[1:], values.dtype), own is not None)
            for values, own in zip(self._inputs, first, strict=True)
        )
        structure = jax.tree.structure(group.code)
        self.kernel: Kernel = compile_kernel(structure, inputs, shape, keep_runs, self.devices, self.x64)
        self._shared = self.kernel.share([None if d else v for v, d in zip(self._inputs, self._differs, strict=True)])
        code, working, _ = essential(structure)
        # A loop inside a step may cost any amount, so there the first leg measures it.
        has_loop = any(op.name in ("while", "scan", "pure_callback") for op in code.advance.ops + code.measure.ops)
        self._leg_steps = 1 if has_loop else max(1, _FIRST_LEG_BYTES // (working * shape.cells * shape.seeds))

    def jobs(self) -> Iterator[tuple[Tile, ...]]:
        every = list(tiles(len(self.group.cells), self.seeds, self.shape))
        for start in range(0, len(every), len(self.devices)):
            yield tuple(every[start : start + len(self.devices)])

    def _own(self, job: Sequence[Tile]) -> list[Any]:
        def part(values: np.ndarray, tile: Tile) -> np.ndarray:
            for axis, span, width in ((-2, tile.cells, self.shape.cells), (-1, tile.seeds, self.shape.seeds)):
                if values.shape[axis] > 1:
                    # Padding repeats the last run.
                    values = values[(..., slice(span.start, span.stop), *[slice(None)] * (-1 - axis))]
                    values = values if len(span) == width else values.take(range(width), axis, mode="clip")
            return values

        pairs = zip(self._inputs, self._differs, strict=True)
        return [np.stack([part(values, tile) for tile in job]) if differs else None for values, differs in pairs]

    def run(self, job: tuple[Tile, ...], progress: Progress | None, report: Callable[[Progress], None], stop: threading.Event) -> None:
        """Advance a job until it is done or `stop` is set, and `report` after every leg."""
        padded = job + job[-1:] * (len(self.devices) - len(job))
        own, counts = self._own(padded), np.array([len(tile.seeds) for tile in padded], np.int32)
        progress = progress or Progress(0, self.kernel.blank_state, (), None)
        while progress.step < self.group.steps and not stop.is_set():
            first = progress.step
            pending = self.recorded[np.searchsorted(self.recorded, first, "right") if first else 0 :]
            last = min(self.group.steps, first + self._leg_steps)
            if len(pending) > self.shape.records:
                last = min(last, int(pending[self.shape.records]) - 1)
            due = pending[: np.searchsorted(pending, last, "right")] - first
            records = np.full(self.shape.records, -1, np.int32)
            records[: len(due)] = due
            began = time.perf_counter()
            # The precision setting belongs to the thread.
            with jax.enable_x64(self.x64):
                leg = self.kernel.call(self._shared, own, counts, progress.state, (np.int32(first), np.int32(last - first), records))
            jax.block_until_ready(leg.state)
            seconds = time.perf_counter() - began
            if seconds > LEG_SECONDS / 8 or last - first == self._leg_steps:
                self._leg_steps = max(1, int((last - first) * min(64, LEG_SECONDS / seconds)))
            made = [[np.asarray(values)[:, : len(due)] for values in part] for part in (leg.mean, leg.spread, leg.runs)]
            answer = list(map(np.asarray, leg.answer)) if last == self.group.steps else None
            progress = Progress(last, leg.state, (*progress.records, made) if len(due) else progress.records, answer)
            report(progress)

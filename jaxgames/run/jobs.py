"""Advance one tile of runs, leg by leg, to its last step."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgames.run.cells import Group
from jaxgames.run.kernel import compile_kernel
from jaxgames.run.loop import Pace
from jaxgames.run.tiling import Tile, TileShape, essential
from jaxgames.tracing.traced import shape_of

# A leg should be short enough for Ctrl-C and checkpoints to wait for it.
LEG_SECONDS = 0.5
_FIRST_LEG_BYTES = 2**28


class Progress(NamedTuple):
    """How far a tile is. `records` has the (mean, spread, runs) that each `Leg` made."""

    step: int
    state: Any
    records: tuple[Any, ...]
    answer: Any


class Worker:
    """Runs the tiles of one group on one device."""

    def __init__(self, group: Group, words: np.ndarray, shape: TileShape, keep_runs: bool, device: Any) -> None:
        self.group, self.shape, self.x64 = group, shape, jax.enable_x64.value
        self._inputs = [*group.numbers, words.T[:, None]]
        # What all tiles share goes to the device once, unless it is so small that sending it costs less.
        self._shared = [
            jax.device_put(values, device) if values.shape[-2:] == (1, 1) and values.size > 2**12 else None
            for values in self._inputs
        ]
        inputs = tuple(map(shape_of, self._inputs_of(Tile(range(1), range(1)))))
        structure = jax.tree.structure(group.code)
        pace = Pace.of(group.steps, group.recorded)
        self.kernel = compile_kernel(structure, inputs, shape, keep_runs, pace, device, self.x64)
        # A loop inside a step may cost any amount, so there the first leg measures it.
        has_loop = {"while", "scan", "pure_callback"} & (group.code.advance.primitives | group.code.measure.primitives)
        step_bytes = essential(structure)[1].working * shape.runs
        self._leg_steps = 1 if has_loop else max(1, _FIRST_LEG_BYTES // step_bytes)

    def _inputs_of(self, tile: Tile) -> list[Any]:
        def part(values: np.ndarray) -> np.ndarray:
            for axis, span, width in ((-2, tile.cells, self.shape.cells), (-1, tile.seeds, self.shape.seeds)):
                if values.shape[axis] > 1:
                    # Padding repeats the last run.
                    chosen = np.minimum(np.arange(span.start, span.start + width), span.stop - 1)
                    values = values[..., chosen, :] if axis == -2 else values[..., chosen]
            return values

        return [
            part(values) if shared is None else shared
            for values, shared in zip(self._inputs, self._shared, strict=True)
        ]

    def _next_leg(self, first: int) -> tuple[int, np.ndarray]:
        """Its last step, and the records that fall within it."""
        recorded = self.group.recorded
        pending = recorded[np.searchsorted(recorded, first, "right") if first else 0 :]
        last = min(self.group.steps, first + self._leg_steps)
        if len(pending) > self.shape.records:
            last = min(last, int(pending[self.shape.records]) - 1)
        return last, pending[: np.searchsorted(pending, last, "right")]

    def run(
        self, tile: Tile, progress: Progress | None, report: Callable[[Progress], None], stop: threading.Event
    ) -> None:
        """Advance a tile until it is done or `stop` is set, and `report` after every leg."""
        inputs, count = self._inputs_of(tile), np.int32(len(tile.seeds))
        progress = progress or Progress(0, self.kernel.blank_state, (), None)
        while (first := progress.step) < self.group.steps and not stop.is_set():
            last, due = self._next_leg(first)
            records = np.full(self.shape.records, -1, np.int32)
            records[: len(due)] = due - first
            began = time.perf_counter()
            # The precision setting belongs to the thread.
            with jax.enable_x64(self.x64):
                leg = self.kernel.call(inputs, count, progress.state, np.int32(first), np.int32(last - first), records)
            leg.answer[-1].block_until_ready()
            seconds = time.perf_counter() - began
            if seconds > LEG_SECONDS / 8 or last - first == self._leg_steps:
                self._leg_steps = max(1, int((last - first) * min(64, LEG_SECONDS / seconds)))
            made = [
                [np.asarray(values)[: len(due)].copy() for values in part] for part in (leg.mean, leg.spread, leg.runs)
            ]
            answer = list(map(np.asarray, leg.answer)) if last == self.group.steps else None
            progress = Progress(last, leg.state, (*progress.records, made) if len(due) else progress.records, answer)
            report(progress)

"""Advance one tile of runs to its last step, in calls that are short enough for Ctrl-C and checkpoints to wait for."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxgames.sweeps.plans import Plan, tile_inputs
from jaxgames.sweeps.tiling import Tile
from jaxgames.types import Array

CALL_SECONDS = 0.5
# The bytes that a first call may work through, before any has been timed.
_FIRST_CPU_BYTES, _FIRST_ACCELERATOR_BYTES = 2**28, 2**38
# Likewise its operations, which far outnumber the bytes of the results in a product with a large matrix.
_FIRST_CPU_WORK, _FIRST_ACCELERATOR_WORK = 2**29, 2**42
# On an accelerator, a step takes microseconds however small it is.
_FIRST_ACCELERATOR_STEPS = 2**14


class Progress(NamedTuple):
    """How far a tile is.

    Attributes:
        records: for each call that recorded something, the rows of each summary; see `Advanced.records`.
        answer: present once the tile is done.
    """

    step: int
    state: list[Array]
    records: tuple[list[np.ndarray], ...]
    answer: list[Array] | None


def _paced(steps: int, seconds_per_step: float) -> int:
    """The length of the call after one of so many steps."""
    return max(1, int(min(64 * steps, CALL_SECONDS / seconds_per_step)))


class Worker:
    """Runs the tiles of one group on one device. Unless it `keeps_states`, a call uses up the last that it reported."""

    def __init__(self, plan: Plan, device: jax.Device, keeps_states: bool = False) -> None:
        self.keeps_states = keeps_states
        self.plan, self.device, self.kernel, self.x64 = plan, device, plan.kernels[device], jax.enable_x64.value
        self.on_cpu, program = device.platform == "cpu", plan.backend.for_tiles(plan.group.run.program)
        # What all tiles share, and is too large to be packed, goes to the device once.
        self._columns = [
            column
            if column.by_cell or column.by_seed or self.kernel.packing.packs(k)
            else column._replace(values=jax.device_put(column.values, device))
            for k, column in enumerate(plan.columns)
        ]
        budget = _FIRST_CPU_BYTES if self.on_cpu else _FIRST_ACCELERATOR_BYTES
        work = (_FIRST_CPU_WORK if self.on_cpu else _FIRST_ACCELERATOR_WORK) // plan.shape.runs
        (of_step, of_record), by_bytes = program.costs, budget // (program.footprint.working * plan.shape.runs)
        self._steps_per_call = 1 if program.has_loop else max(1, min(by_bytes, work // of_step))
        if self.kernel.pace and not program.has_loop:
            self._steps_per_call = _paced(self._steps_per_call, self.kernel.pace[0])
        # Records need not be spread evenly, so timing the steps says little of a costly metric.
        self._records_per_call = min(plan.shape.records, max(2, work // of_record))
        if not self.on_cpu:
            self._steps_per_call = min(self._steps_per_call, _FIRST_ACCELERATOR_STEPS)

    def _next_call(self, first: int) -> tuple[int, np.ndarray]:
        """Its last step, and the records that fall within it."""
        group, room = self.plan.group, self._records_per_call
        pending = group.recorded[np.searchsorted(group.recorded, first, "right") if first else 0 :]
        last = min(group.steps, first + self._steps_per_call)
        if len(pending) > room:
            last = min(last, int(pending[room]) - 1)
        return last, pending[: np.searchsorted(pending, last, "right")]

    def run(
        self, tile: Tile, progress: Progress | None, report: Callable[[Progress], None], stop: threading.Event
    ) -> None:
        """Advance a tile until it is done or `stop` is set, and `report` after every call."""
        if stop.is_set():
            return
        # The precision setting belongs to the thread.
        with jax.enable_x64(self.x64):
            inputs = self.kernel.packing.pack(tile_inputs(self._columns, self.plan.shape, tile))
            inputs = inputs if self.on_cpu else jax.device_put(inputs, self.device)
            progress = progress or Progress(0, self.kernel.start(inputs), (), None)
            while progress.step < self.plan.group.steps and not stop.is_set():
                progress = self._advance(inputs, len(tile.seeds), progress)
                report(progress)

    def _advance(self, inputs: list[Array], seeds: int, progress: Progress) -> Progress:
        first, began = progress.step, time.perf_counter()
        last, due = self._next_call(first)
        schedule = np.full(3 + self.plan.shape.records, -1, np.int32)
        schedule[:3], schedule[3 : 3 + len(due)] = (seeds, first, last - first), due - first
        state = jax.device_put(progress.state, self.device, may_alias=False) if self.keeps_states else progress.state
        advanced = self.kernel.advance(inputs, state, schedule)
        is_done = last == self.plan.group.steps
        if is_done:
            advanced.answer[-1].copy_to_host_async()
        records = (*progress.records, advanced.first_records(len(due))) if len(due) else progress.records
        advanced.answer[-1].block_until_ready()
        seconds = time.perf_counter() - began
        if seconds > CALL_SECONDS / 8 or last - first == self._steps_per_call:
            self._steps_per_call = _paced(last - first, seconds / (last - first))
            self.kernel.pace[:] = [seconds / (last - first)]
        return Progress(last, advanced.state, records, advanced.answer if is_done else None)

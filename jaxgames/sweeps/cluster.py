"""The devices and processes that a sweep may use, and pooling results across processes."""

import os
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxgames.sweeps import memory
from jaxgames.sweeps.totals import Totals
from jaxgames.tracing.arrays import local_devices

_MESSAGE_BYTES = 2**24


class Hardware(NamedTuple):
    """The devices of this process. `device_bytes` is the memory of an accelerator, if it says."""

    devices: tuple[jax.Device, ...]
    device_bytes: int | None

    @staticmethod
    def here() -> "Hardware":
        devices = tuple(local_devices())
        return Hardware(devices, None if devices[0].platform == "cpu" else memory.device_bytes(devices))

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def planned_bytes(self) -> int | None:
        return None if self.is_cpu else self.device_bytes or memory.ASSUMED_DEVICE_BYTES

    def workers(self, can_share_cores: bool) -> int:
        """How many tiles can run at once. XLA runs a small loop on one core, so on a CPU each core is a worker."""
        if not self.is_cpu:
            return len(self.devices)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(cores, len(self.devices)) if can_share_cores else 1


def from_every_process(array: np.ndarray) -> np.ndarray:
    """The array of each process, stacked. It travels as bytes, since JAX would narrow float64."""
    gathered = multihost_utils.process_allgather(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return np.asarray(gathered).view(array.dtype).reshape(-1, *array.shape)


def pool(totals: Totals) -> None:
    """Give every process the results of all."""
    counts = from_every_process(totals.count)
    means, squares = (list(map(from_every_process, arrays)) for arrays in (totals.mean, totals.squares))
    for array in (totals.count, *totals.mean, *totals.squares):
        array[...] = 0
    for process, count in enumerate(counts):
        totals.add_moments(slice(None), count, [m[process] for m in means], [s[process] for s in squares])
    # Each run belongs to one process, and is all zero bits in the others.
    for array in (*totals.runs, *totals.answer):
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _MESSAGE_BYTES):
            part = flat[start : start + _MESSAGE_BYTES]
            part[...] = np.bitwise_or.reduce(from_every_process(part))

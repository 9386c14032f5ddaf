"""The devices and processes that a sweep may use, and pooling results across processes."""

import concurrent.futures
import json
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxgames.sweeps import cgroups, memory
from jaxgames.sweeps.totals import Totals
from jaxgames.tracing.arrays import local_devices
from jaxgames.tracing.caches import cached
from jaxgames.types import PyTree

_MESSAGE_BYTES = 2**24
# Reading the files for every sweep would slow a small one.
_quota = cached(cgroups.cores)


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
        return max(int(min(cores, _quota())), len(self.devices)) if can_share_cores else 1


def _wait_for_all() -> None:
    """Wait for every process, however long that takes. JAX's collectives give up, and abort all processes.

    Their first one allows 30 seconds, and each later one 30 minutes.
    """
    arrived = concurrent.futures.Future[None]()

    def wait() -> None:
        try:
            with multihost_utils.live_devices(jax.devices()):
                pass
            arrived.set_result(None)
        except Exception as error:
            arrived.set_exception(error)

    # On another thread, so that this one still answers Ctrl-C.
    threading.Thread(target=wait, daemon=True).start()
    arrived.result()


def exchange(message: PyTree) -> list[PyTree]:
    """The message of each process, which may be anything that JSON holds."""
    _wait_for_all()
    text = np.frombuffer(json.dumps(message).encode(), np.uint8)
    padding = _from_every_process(np.array([len(text)])).max() - len(text)
    return [json.loads(row.tobytes()) for row in _from_every_process(np.pad(text, (0, padding), constant_values=32))]


def together[Result](function: Callable[[], Result]) -> Result:
    """`function()`. If it raises in any process it does in all, so that none goes on and waits for the others."""
    if jax.process_count() == 1:
        return function()
    try:
        result = function()
    except Exception as error:
        exchange(str(error))
        raise
    for process, message in enumerate(exchange(None)):
        if message is not None:
            raise ValueError(f"process {process} cannot run this sweep: {message}")
    return result


def check_same_sweep(identity: dict[str, str]) -> None:
    """Raise unless every process was called with this sweep, whose runs they are about to pool."""
    first, *others = exchange(identity)
    for process, own in enumerate(others, 1):
        if different := [name for name in first if own[name] != first[name]]:
            raise ValueError(
                f"every process must call sweep with the same arguments, got another {different[0]} in process "
                f"{process} than in process 0; build them from the same numbers and keys"
            )


def _from_every_process(array: np.ndarray) -> np.ndarray:
    """The array of each process, stacked. It travels as bytes, since JAX would narrow float64."""
    gathered = multihost_utils.process_allgather(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return np.asarray(gathered).view(array.dtype).reshape(-1, *array.shape)


def pool(totals: Totals) -> None:
    """Give every process the results of all."""
    _wait_for_all()
    counts = _from_every_process(totals.count)
    means, squares = (list(map(_from_every_process, arrays)) for arrays in (totals.mean, totals.squares))
    for array in (totals.count, *totals.mean, *totals.squares):
        array[...] = 0
    for process, count in enumerate(counts):
        totals.add_moments(slice(None), count, [m[process] for m in means], [s[process] for s in squares])
    # Each run belongs to one process, and is all zero bits in the others.
    for array in (*totals.runs, *totals.answer):
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _MESSAGE_BYTES):
            part = flat[start : start + _MESSAGE_BYTES]
            part[...] = np.bitwise_or.reduce(_from_every_process(part))

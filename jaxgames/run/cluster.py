"""The devices and processes that a sweep may use, and pooling results across processes."""

from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from jaxgames.run import lapack
from jaxgames.run.cells import Group
from jaxgames.run.ledger import Ledger

_MESSAGE_BYTES = 2**24


class Hardware(NamedTuple):
    """`workers` tiles can run at once. More `threads` keep them busy while Python takes in a finished one."""

    devices: tuple[Any, ...]
    workers: int
    threads: int


def _local_devices() -> list[Any]:
    """All local devices of the default backend, or just the one that `jax.default_device` names."""
    chosen = jax.default_device.value
    if chosen is None:
        return jax.local_devices()
    return jax.local_devices(backend=chosen) if isinstance(chosen, str) else [chosen]


def hardware_for(groups: list[Group]) -> Hardware:
    """XLA runs a small loop on one core, so on a CPU each core is a worker."""
    devices = tuple(_local_devices())
    if devices[0].platform != "cpu":
        return Hardware(devices, len(devices), 2 * len(devices))
    if any(lapack.needs_the_pool(graph) for g in groups for graph in g.code.graphs):
        return Hardware(devices[:1], 1, 1)
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    workers = max(cores, len(devices))
    return Hardware(devices, workers, workers + 2)


def device_bytes(devices: tuple[Any, ...]) -> int | None:
    return None if devices[0].platform == "cpu" else min(device.memory_stats()["bytes_limit"] for device in devices)


def host_bytes() -> int:
    return int(psutil.virtual_memory().available)


def from_every_process(array: np.ndarray) -> np.ndarray:
    """The array of each process, stacked. It travels as bytes, since JAX would narrow float64."""
    gathered = multihost_utils.process_allgather(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return np.asarray(gathered).view(array.dtype).reshape(-1, *array.shape)


def pool(ledger: Ledger) -> None:
    """Give every process the results of all."""
    counts = from_every_process(ledger.count)
    means, squares = (list(map(from_every_process, arrays)) for arrays in (ledger.mean, ledger.squares))
    for array in (ledger.count, *ledger.mean, *ledger.squares):
        array[...] = 0
    for process, count in enumerate(counts):
        ledger.add_moments(slice(None), count, [m[process] for m in means], [s[process] for s in squares])
    # Each run belongs to one process, and is all zero bits in the others.
    for array in (*ledger.runs, *ledger.answer):
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _MESSAGE_BYTES):
            part = flat[start : start + _MESSAGE_BYTES]
            part[...] = np.bitwise_or.reduce(from_every_process(part))

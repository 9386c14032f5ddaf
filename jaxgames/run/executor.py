"""Spread a sweep's tiles over threads, devices and processes, and collect them in a fixed order."""

import collections
import concurrent.futures
import contextlib
import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgames.run import cluster, tiling
from jaxgames.run.cells import Group
from jaxgames.run.checkpoint import Checkpoint
from jaxgames.run.cluster import Hardware
from jaxgames.run.jobs import Progress, Worker
from jaxgames.run.ledger import Ledger
from jaxgames.run.tiling import TileShape

SAVE_SECONDS = 1.0


def plan(groups: list[Group], seeds: int, keep_runs: bool, hardware: Hardware, host_bytes: int) -> list[TileShape]:
    """The tile shape of each group, unless the sweep cannot fit."""
    memory = cluster.device_bytes(hardware.devices)
    workers = jax.process_count() * hardware.workers
    sizes = [tiling.essential(jax.tree.structure(group.code))[1] for group in groups]
    one_run = {"one run's working memory: use a smaller batch_size or game": max(size.peak for size in sizes)}
    tiling.refuse_if_too_large(tiling.result_bytes(groups, seeds, keep_runs) | one_run, host_bytes, "host")
    if memory is not None:
        tiling.refuse_if_too_large(one_run, memory, "device")
    return [tiling.choose_shape(group, seeds, size, workers, memory) for group, size in zip(groups, sizes, strict=True)]


@contextlib.contextmanager
def _progress_bar(total: int, progress: bool | None) -> Iterator[Callable[[int], Any]]:
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    if jax.process_index() or not (interactive if progress is None else progress):
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit="step", unit_scale=True, desc="sweep", delay=0 if progress else 1, leave=False) as bar:
        yield lambda done: bar.update(done - bar.n)


@contextlib.contextmanager
def _deferred_interrupt(stop: threading.Event) -> Iterator[None]:
    """Turn Ctrl-C into `stop` and raise it afterwards, so that it cannot fall in the middle of a ledger entry."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    received = []

    def receive(number: int, frame: Any) -> None:
        received.append(number)
        stop.set()

    signal.signal(signal.SIGINT, receive)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


def execute(
    groups: list[Group],
    words: np.ndarray,
    shapes: list[TileShape],
    hardware: Hardware,
    keep_runs: bool,
    progress: bool | None,
    checkpoint: Checkpoint | None,
) -> list[Ledger]:
    (devices, _, threads), saved = hardware, checkpoint and checkpoint.load()
    ledgers = [Ledger(group, len(words), keep_runs) for group in groups]
    done, under_way = 0, dict[int, Progress]()
    if saved:
        shapes, done, under_way = saved.shapes, saved.done, saved.under_way
        for ledger, arrays in zip(ledgers, saved.arrays, strict=True):
            for array, values in zip(ledger.arrays(), arrays, strict=True):
                array[...] = values
    if jax.process_count() > 1:
        shapes = [TileShape(*map(int, shape)) for shape in cluster.from_every_process(np.array(shapes))[0]]
    every = [
        (k, tile) for k, group in enumerate(groups) for tile in tiling.tiles(len(group.cells), len(words), shapes[k])
    ]
    jobs = every[jax.process_index() :: jax.process_count()]
    runs = [len(tile.cells) * len(tile.seeds) for _, tile in jobs]
    finished = np.cumsum([0, *(count * groups[k].steps for count, (k, _) in zip(runs, jobs, strict=True))])

    @functools.cache
    def worker(k: int, device: Any) -> Worker:
        return Worker(groups[k], words, shapes[k], keep_runs, device)

    def save() -> float:
        began = time.monotonic()
        if checkpoint:
            checkpoint.save(shapes, done, ledgers, dict(under_way))
        # Saving never takes more than a tenth of the time.
        return time.monotonic() + max(SAVE_SECONDS, 10 * (time.monotonic() - began))

    stop, next_save = threading.Event(), save()
    queue: collections.deque[concurrent.futures.Future[None]] = collections.deque()
    with _deferred_interrupt(stop), _progress_bar(int(finished[-1]), progress) as show:
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            try:
                while done < len(jobs) and not stop.is_set():
                    for number in range(done + len(queue), min(done + 2 * threads, len(jobs))):
                        (k, tile), device = jobs[number], devices[number % len(devices)]
                        report = functools.partial(under_way.__setitem__, number)
                        queue.append(pool.submit(worker(k, device).run, tile, under_way.get(number), report, stop))
                    if concurrent.futures.wait([queue[0]], timeout=0.1).done and not stop.is_set():
                        queue.popleft().result()
                        ledgers[jobs[done][0]].add(jobs[done][1], under_way.pop(done))
                        done += 1
                    show(int(finished[done]) + sum(runs[number] * p.step for number, p in dict(under_way).items()))
                    if time.monotonic() > next_save:
                        next_save = save()
            finally:
                stop.set()
        save()
    if jax.process_count() > 1:
        for ledger in ledgers:
            cluster.pool(ledger)
    return ledgers

"""Spread a sweep's tiles over threads, devices and processes, and collect them in a fixed order."""

import collections
import concurrent.futures
import contextlib
import itertools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxgames.compiler import Backend, TileShape
from jaxgames.sweeps import cluster, tiling
from jaxgames.sweeps.checkpoint import Checkpoint, Saved
from jaxgames.sweeps.cluster import Hardware
from jaxgames.sweeps.groups import Group
from jaxgames.sweeps.jobs import Progress, Worker
from jaxgames.sweeps.plans import Plan, plan_group, side_by_side
from jaxgames.sweeps.replay import runs_agree
from jaxgames.sweeps.tiling import Tile
from jaxgames.sweeps.totals import Totals
from jaxgames.tracing.caches import cached

SAVE_SECONDS = 1.0
# A tile, after the number of its group.
Job = tuple[int, Tile]


# Kept between sweeps, because starting threads would be a tenth of a small one's time.
_pool = cached(concurrent.futures.ThreadPoolExecutor)


@contextlib.contextmanager
def _progress_bar(total: int, progress: bool | None) -> Iterator[Callable[[int], object]]:
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    if jax.process_index() or not (interactive if progress is None else progress):
        yield lambda done: None
        return
    from tqdm import tqdm

    # With miniters=0 the clock on the bar runs even while the count stands still.
    delay = 0 if progress else 1
    with tqdm(total=total, unit="step", unit_scale=True, desc="sweep", delay=delay, miniters=0, leave=False) as bar:
        yield lambda done: bar.update(done - bar.n)


@contextlib.contextmanager
def _deferred_interrupt(stop: threading.Event) -> Iterator[None]:
    """Turn Ctrl-C into `stop` and raise it afterwards, so that it cannot fall while a tile is being added up."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    received = []

    def receive(number: int, frame: object) -> None:
        received.append(number)
        stop.set()

    signal.signal(signal.SIGINT, receive)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


def _shapes(
    groups: list[Group], backend: Backend, seeds: int, hardware: Hardware, saved: Saved | None
) -> list[TileShape]:
    """The tiling of each group. Processes deal out one list of tiles, so all take that of the one that got furthest."""

    def workers(group: Group) -> int:
        return jax.process_count() * hardware.workers(backend.can_share_cores(group.run.program))

    shapes = saved.shapes if saved else [tiling.choose_shape(group, backend, seeds, workers(group)) for group in groups]
    if jax.process_count() > 1:
        reached = [saved.done, sum(each.step for each in saved.under_way.values())] if saved else [-1, 0]
        _, chosen = max(cluster.exchange([reached, shapes]), key=lambda offer: offer[0])
        shapes = [TileShape(*shape) for shape in chosen]
    return shapes


def _load(checkpoint: Checkpoint, groups: list[Group]) -> Saved | None:
    saved = checkpoint.load()
    if saved and len(saved.shapes) != len(groups):
        raise checkpoint.refusal("game, algorithm, reference or metric")
    return saved


def _state(plans: list[Plan], totals: list[Totals], done: int, under_way: dict[int, Progress]) -> Saved:
    shapes, names = [plan.shape for plan in plans], [plan.backend.name for plan in plans]
    return Saved(shapes, names, done, [each.arrays() for each in totals], dict(under_way))


def _resume(checkpoint: Checkpoint, saved: Saved, plans: list[Plan], jobs: list[Job], totals: list[Totals]) -> Saved:
    """Fill in the finished work, and keep the tiles under way whose state is that of today's back end."""

    def is_usable(number: int) -> bool:
        return saved.backends[jobs[number][0]] == plans[jobs[number][0]].backend.name

    fits = [[x.shape for x in each.arrays()] for each in totals] == [[x.shape for x in each] for each in saved.arrays]
    if fits:
        saved = saved._replace(under_way={number: p for number, p in saved.under_way.items() if is_usable(number)})
    if not fits or not (saved.is_verified or runs_agree(plans, jobs, saved)):
        raise checkpoint.refusal("game, algorithm, reference or metric")
    for each, arrays in zip(totals, saved.arrays, strict=True):
        for array, values in zip(each.arrays(), arrays, strict=True):
            array[...] = values
    return saved


def execute(
    groups: list[Group],
    key_data: np.ndarray,
    backends: list[Backend],
    hardware: Hardware,
    keep_runs: bool,
    progress: bool | None,
    checkpoint: Checkpoint | None,
) -> tuple[list[Plan], list[Totals]]:
    """Compile and run every group, on the seeds whose keys have this data."""
    seeds, devices = key_data.shape[1], hardware.devices
    saved = cluster.together(lambda: _load(checkpoint, groups)) if checkpoint else None
    shapes = _shapes(groups, backends[0], seeds, hardware, saved)
    if saved and saved.shapes != shapes:
        # Its jobs were other tiles than this process has now.
        saved = None
    every = [(k, tile) for k, group in enumerate(groups) for tile in tiling.tiles(len(group.cells), seeds, shapes[k])]
    jobs = every[jax.process_index() :: jax.process_count()]

    def plan(k: int) -> Plan:
        used = {devices[number % len(devices)]: None for number, job in enumerate(jobs) if job[0] == k}
        return plan_group(groups[k], key_data, shapes[k], backends, keep_runs, list(used or devices[:1]))

    plans, totals = side_by_side(plan, range(len(groups))), [Totals(group, seeds, keep_runs) for group in groups]

    def begin(checkpoint: Checkpoint) -> Saved:
        first = _resume(checkpoint, saved, plans, jobs, totals) if saved else _state(plans, totals, 0, {})
        checkpoint.begin(_state(plans, totals, first.done, first.under_way))
        return first

    if checkpoint:
        saved = cluster.together(lambda: begin(checkpoint))
    _run_jobs(plans, jobs, totals, hardware, progress, checkpoint, saved)
    if jax.process_count() > 1:
        for each in totals:
            cluster.pool(each)
    return plans, totals


def _run_jobs(
    plans: list[Plan],
    jobs: list[Job],
    totals: list[Totals],
    hardware: Hardware,
    progress: bool | None,
    checkpoint: Checkpoint | None,
    saved: Saved | None,
) -> None:
    done, under_way = (saved.done, saved.under_way) if saved else (0, dict[int, Progress]())
    runs = [len(tile.cells) * len(tile.seeds) for _, tile in jobs]
    finished = [
        0,
        *itertools.accumulate(count * plans[k].group.steps for count, (k, _) in zip(runs, jobs, strict=True)),
    ]
    at_once = hardware.workers(all(plan.backend.can_share_cores(plan.group.run.program) for plan in plans))
    # Spare threads keep the workers busy while Python takes in a finished tile.
    threads = 2 * at_once if not hardware.is_cpu else at_once + 2 if at_once > 1 else 1
    workers = {
        (k, device): Worker(plan, device, bool(checkpoint)) for k, plan in enumerate(plans) for device in plan.kernels
    }

    def save() -> float:
        began = time.monotonic()
        if checkpoint:
            checkpoint.save(_state(plans, totals, done, under_way))
        # Saving never takes more than a tenth of the time.
        return time.monotonic() + max(SAVE_SECONDS, 10 * (time.monotonic() - began))

    stop, next_save = threading.Event(), time.monotonic() + SAVE_SECONDS

    def run_job(number: int, then: Callable[[], None] = lambda: None) -> None:
        def report(progress: Progress) -> None:
            under_way[number] = progress
            then()

        (k, tile), device = jobs[number], hardware.devices[number % len(hardware.devices)]
        workers[k, device].run(tile, under_way.get(number), report, stop)

    def take_in() -> None:
        nonlocal done
        if not stop.is_set():
            totals[jobs[done][0]].add(jobs[done][1], under_way.pop(done))
            done += 1

    def keep_up() -> None:
        nonlocal next_save
        show(finished[done] + sum(runs[number] * each.step for number, each in dict(under_way).items()))
        if time.monotonic() > next_save:
            next_save = save()

    with _deferred_interrupt(stop), _progress_bar(finished[-1], progress) as show:
        if len(jobs) - done == 1:
            # The usual case on an accelerator, where starting a thread would cost a tenth of a small sweep.
            run_job(done, keep_up)
            take_in()
        elif done < len(jobs):
            queue: collections.deque[concurrent.futures.Future[None]] = collections.deque()
            pool = _pool(threads)
            try:
                while done < len(jobs) and not stop.is_set():
                    waiting = range(done + len(queue), min(done + 2 * threads, len(jobs)))
                    queue.extend(pool.submit(run_job, number) for number in waiting)
                    if concurrent.futures.wait([queue[0]], timeout=0.1).done:
                        queue.popleft().result()
                        take_in()
                    keep_up()
            finally:
                stop.set()
                concurrent.futures.wait(queue)
        save()

"""Check a checkpoint whose digests cannot be recomputed, by running one seed of each cell again.

Version 1 identified a game and a method by how release 0.1.0 traced them. If the same runs come out, they are the same.
"""

import threading
from collections.abc import Iterator

import jax
import numpy as np

from jaxgames.compiler import TileShape
from jaxgames.sweeps.checkpoint import Saved
from jaxgames.sweeps.jobs import Progress, Worker
from jaxgames.sweeps.plans import Plan, plan_group
from jaxgames.sweeps.tiling import Tile
from jaxgames.types import Array

_TOLERANCE = 1e-3


def _run_again(plan: Plan, tile: Tile, steps: int) -> Progress:
    """The first seed of a tile, with all its cells, up to a step."""
    group = plan.group._replace(steps=steps, recorded=plan.group.recorded[plan.group.recorded <= steps])
    device, shape = next(iter(plan.kernels)), TileShape(len(tile.cells), 1, plan.shape.records)
    again = plan_group(group, np.asarray(plan.columns[-1].values[:, 0]), shape, [plan.backend], False, [device])
    reports: list[Progress] = []
    Worker(again, device).run(Tile(tile.cells, tile.seeds[:1]), None, reports.append, threading.Event())
    return reports[-1]


def _close(a: Array, b: Array, slack: Array | float = 0) -> np.ndarray:
    """For each cell on the first axis, whether the two agree, or have both diverged."""
    a, b = (np.asarray(x, float).reshape(len(x), -1) for x in (a, b))
    with np.errstate(invalid="ignore", over="ignore"):
        limit = _TOLERANCE * np.abs(b).max(1, keepdims=True, initial=0) + np.reshape(
            slack, a.shape if np.ndim(slack) else ()
        )
        return (~(np.abs(a - b) > limit) & (np.isfinite(a) >= np.isfinite(b))).all(1)


def _first_seed(state: Array, plan: Plan, shape: TileShape, cells: int) -> np.ndarray:
    """One part of a tile's state, as (cells, *its shape)."""
    values = np.asarray(jax.random.key_data(state)[..., 0] if not isinstance(state.dtype, np.dtype) else state)
    values = values[..., None, None] if shape.runs == 1 else values
    values = values[..., 0, :] if plan.backend.cells_last(shape.cells, shape.seeds) else values[..., 0]
    return np.moveaxis(np.broadcast_to(values[..., :cells], (*values.shape[:-1], cells)), -1, 0)


def _agreement(plan: Plan, tile: Tile, arrays: list[np.ndarray], progress: Progress | None) -> Iterator[np.ndarray]:
    """For each thing that was saved of the tile, which cells give it again. Without `progress` it is in `arrays`."""
    again, cells = _run_again(plan, tile, progress.step if progress else plan.group.steps), len(tile.cells)
    metrics, own = len(plan.group.run.metrics), slice(tile.cells.start, tile.cells.stop)
    assert again.answer is not None
    if progress is None:
        for saved, found in zip(arrays[-len(again.answer) :], again.answer, strict=True):
            yield _close(np.asarray(found)[:, 0], saved[own, tile.seeds.start])
        moments = [
            x[..., own] for x in (*arrays[1 : 1 + metrics], *map(np.sqrt, arrays[1 + metrics : 1 + 2 * metrics]))
        ]
    else:
        shapes = [
            [_first_seed(x, plan, shape, cells) for x in state]
            for state, shape in ((again.state, TileShape(cells, 1, 0)), (progress.state, plan.shape))
        ]
        is_alike = [x.shape for x in shapes[0]] == [x.shape for x in shapes[1]]
        yield from map(_close, *shapes) if is_alike else [np.zeros(cells, bool)]
        moments = [np.concatenate(calls)[..., :cells] for calls in zip(*progress.records, strict=True)]
    # No run is farther from the mean than the root of the sum of all squared deviations.
    for calls, mean, deviation in zip(
        zip(*again.records, strict=True), moments[:metrics], moments[metrics:], strict=False
    ):
        value, mean, deviation = (np.moveaxis(x, -1, 0) for x in (np.concatenate(calls), mean, deviation))
        yield _close(value, mean, deviation) if value.shape == mean.shape else np.zeros(cells, bool)


def runs_agree(plans: list[Plan], jobs: list[tuple[int, Tile]], saved: Saved) -> bool:
    """Whether most cells of each group give what was saved. A few may not, where rounding errors grow."""
    started = dict[int, Progress | None].fromkeys(range(saved.done)) | saved.under_way
    chosen: dict[tuple[int, range], int] = {}
    for number in started:
        chosen.setdefault((jobs[number][0], jobs[number][1].cells), number)
    agree: dict[int, list[bool]] = {}
    for (k, _), number in chosen.items():
        checks = list(_agreement(plans[k], jobs[number][1], saved.arrays[k], started[number]))
        agree.setdefault(k, []).extend(np.all(checks, 0))
    return all(2 * sum(cells) > len(cells) for cells in agree.values())

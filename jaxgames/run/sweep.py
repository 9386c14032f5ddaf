"""Many runs: a grid of games and algorithms, times seeds."""

import concurrent.futures
import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jaxlib
import numpy as np

from jaxgames.problem import checks, keys
from jaxgames.run import cluster, executor, tiling
from jaxgames.run.budget import make_budget
from jaxgames.run.cells import Cells, Group, make_groups
from jaxgames.run.checkpoint import Checkpoint, identify
from jaxgames.run.grid import RESERVED, Grid
from jaxgames.run.metrics import Metrics, clean_metrics
from jaxgames.run.seeds import key_words
from jaxgames.tracing.traced import is_traced
from jaxgames.version import __version__

if TYPE_CHECKING:
    from jaxgames.results.sweep import Sweep

_ASSEMBLY = "jaxgames.run.assembly"


def _check_metrics(groups: list[Group], grid: Grid) -> None:
    for k, name in enumerate(groups[0].code.metrics):
        if name in (*grid.axes, *RESERVED):
            raise ValueError(f"a name in metrics must differ from the result's dimensions, got {name!r}")
        if len(shapes := {group.code.measure.outputs[k].aval.shape for group in groups}) > 1:
            raise ValueError(f"metric {name!r} must have one shape in all cells, got {sorted(shapes)}")


def _in_background(key: jax.Array, seeds: int) -> Callable[[], np.ndarray]:
    """The seeds' key words. While a first sweep compiles its reference on one core, the other gets these and xarray."""
    if _ASSEMBLY in sys.modules:
        return functools.partial(key_words, key, seeds)
    helper = concurrent.futures.ThreadPoolExecutor(1)
    words = helper.submit(key_words, key, seeds)
    helper.submit(importlib.import_module, _ASSEMBLY)
    helper.shutdown(wait=False)
    return words.result


def sweep(
    game: Any,
    algorithm: Any,
    key: jax.Array,
    *,
    seeds: int,
    steps: int | None = None,
    observations: int | None = None,
    grid: Mapping[str, Any] | None = None,
    record: Any = None,
    reference: Any = "auto",
    metrics: Metrics | None = None,
    keep_runs: bool = False,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> "Sweep":
    """Run every cell of a grid on `seeds` seeds, on all cores, local devices and processes.

    Seed s of a cell is `solve(game, algorithm, jax.random.fold_in(key, s), ...)`, up to rounding. `steps`,
    `observations`, `record` and `metrics` are as in `solve`.

    Args:
        game: a game, or a function that returns one. If it has a parameter `key`, it gets each seed's key.
        algorithm: an algorithm, or a function that returns one. If it has a parameter `game`, it gets the game.
        grid: names to sequences, or to `{label: value}`. Each name goes to the functions that have that parameter.
        reference: a point, a function of the game, None, or "auto" for the algorithm's target where it can be computed.
        keep_runs: whether to keep the curve of every seed.
        progress: whether to show a bar; by default, for long work at a terminal or in a notebook.
        checkpoint: a file that records progress. The same call goes on from it after a crash or Ctrl-C.
    """
    key, seeds = keys.as_key(key), checks.count(seeds, "seeds")
    if is_traced(key, game, algorithm):
        raise TypeError("sweep must be called from ordinary Python, got traced arguments; under jit or vmap use solve")
    memory = cluster.host_bytes()
    tiling.refuse_if_too_large({"the seeds' keys and statuses: use fewer seeds": 24 * seeds}, memory, "host")
    budget, axes = make_budget(steps, observations, record), Grid(grid, game, algorithm)
    words = _in_background(key, seeds)
    made = Cells(game, algorithm, axes, key, seeds)
    points, reference_error, reference_kind = made.references(reference, budget)
    metrics, cells = clean_metrics(metrics, reference_kind is not None), made.with_references(points)
    groups = make_groups(cells, metrics, budget)
    made.check({cell: group.steps for group in groups for cell in group.cells}.__getitem__)
    _check_metrics(groups, axes)
    hardware = cluster.hardware_for(groups)
    devices, shapes = hardware.devices, executor.plan(groups, seeds, keep_runs, hardware, memory)

    saver = None
    if checkpoint is not None:
        options = {"keep_runs": keep_runs, "number of processes": jax.process_count()}
        identity = identify(
            cells, groups, axes, key, seeds, budget, reference=reference_kind, metrics=list(metrics), **options
        )
        saver = Checkpoint(checkpoint, identity)
    ledgers = executor.execute(groups, words(), shapes, hardware, keep_runs, progress, saver)

    info = {
        "jaxgames": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "key": {"generator": str(jax.random.key_impl(key)), "data": np.asarray(jax.random.key_data(key)).tolist()},
        "grid": {name: axis.labels.tolist() for name, axis in axes.axes.items()},
        "game_axes": axes.game_axes,
        "algorithm": sorted({type(first).__name__ for _, first in made.algorithms}),
        "seeds": seeds,
        budget.unit: budget.amount,
        "reference": reference_kind,
        "keep_runs": bool(keep_runs),
        "precision": made.games[0][1].dtype.name,
        "device": f"{len(devices) * jax.process_count()} x {devices[0].device_kind}",
    }
    return importlib.import_module(_ASSEMBLY).assemble(groups, ledgers, axes, budget, reference_error, info)

"""The paired difference of two sweeps."""

import numpy as np
import xarray as xr

from jaxgames.problem import checks
from jaxgames.results import actions, selection, storage
from jaxgames.results.deferred import Deferred
from jaxgames.results.sweep import Sweep


def _aligned(a: Sweep, b: Sweep) -> Sweep:
    """`b` with the order of `a` on all that they share, if the two can be paired."""
    if a.info["key"] != b.info["key"]:
        raise ValueError("compare pairs runs that had the same draws, so the sweeps need one key, got two")
    if a.along != b.along or not np.array_equal(a.mean[a.along], b.mean[b.along]):
        got = " and ".join(f"{s.mean.sizes[s.along]} up to {s.along} {s.mean[s.along].values[-1]}" for s in (a, b))
        raise ValueError(f"compare needs the same records in both sweeps, got {got}; give both one budget and record")
    shared = [name for name in (*a.axes, "seed") if name in (*b.axes, "seed")]
    order = {}
    for name in shared:
        mine, theirs = a.status[name].values, b.status[name].values
        places = {seed: k for k, seed in enumerate(theirs.tolist())} if name == "seed" else None
        order[name] = [places.get(label) if places else selection.find(theirs, label) for label in mine.tolist()]
        if len(mine) != len(theirs) or None in order[name]:
            got = " and ".join(checks.describe(labels.tolist()) for labels in (mine, theirs))
            remedy = "run both on the same seeds" if name == "seed" else "select the same ones with sel"
            raise ValueError(f"compare needs the same values of {name} in both sweeps, got {got}; {remedy}")
    labels = {name: a.status[name].values for name in shared}
    return b._changed(
        lambda each: each.isel(order, missing_dims="ignore").assign_coords(
            {n: labels[n] for n in shared if n in each.dims}
        )
    )


def _without_other_axes(result: Sweep, other: Sweep) -> Sweep:
    """Drop a value that was selected where the other sweep still has the whole axis."""
    clashing = [name for name in other.axes if name not in result.axes]
    return result._changed(lambda each: each.drop_vars(clashing, errors="ignore"))


def compare(a: Sweep, b: Sweep) -> Sweep:
    """The differences a − b, seed by seed, as a `Sweep`.

    Runs of one seed share their draws, so `stderr` is that of a paired test, and is often far below either sweep's own.
    Both sweeps need `keep_runs=True`, and the same key, seeds and records. The result has the metrics that they share
    and the axes of both, so a grid can be compared with one baseline. Its `x` is the difference of the final actions.

    Example:
        >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
        >>> result = jg.sweep(
        ...     game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid, keep_runs=True
        ... )
        >>> gap = jg.compare(result.sel(step_size=0.01), result.sel(step_size=0.001))
        >>> bool(gap.mean["squared_distance"][-1] + 2 * gap.stderr["squared_distance"][-1] < 0)
        True
    """
    for each in (a, b):
        checks.instance(each, "each argument of compare", Sweep, "a Sweep")
    metrics = [name for name in a.runs.data_vars if name in b.runs.data_vars]
    checks.require(bool(metrics), "the metrics of the two sweeps", "partly the same", [*a.runs, *b.runs])
    order = b.status["seed"].to_index().get_indexer(a.status["seed"].values)
    a, b = _without_other_axes(a, b), _without_other_axes(_aligned(a, b), a)
    axes = [*a.axes, *(name for name in b.axes if name not in a.axes)]
    for name in metrics:
        own = [{d: n for d, n in s.mean[name].sizes.items() if d not in axes} for s in (a, b)]
        checks.require(own[0] == own[1], f"the metric {name!r}", "of one shape in both sweeps", own)

    left, right = (each.runs[metrics].map(storage.widened) for each in (a, b))
    with np.errstate(invalid="ignore", over="ignore"):
        runs = (left - right).transpose(*axes, "seed", a.along, ...)
        seeds, exact = runs.sizes["seed"], runs.astype(float)
        mean = exact.mean("seed", skipna=False)
        stderr = (((exact - mean) ** 2).sum("seed", skipna=False) / (seeds * (seeds - 1) or np.nan)) ** 0.5

    ours, theirs = (each.transpose(*axes, ...) for each in xr.broadcast(a._cells, b._cells, exclude=["seed"]))
    places = [actions.Actions(s._blocks, c["x block"].values, c["x row"].values) for s, c in ((a, ours), (b, theirs))]
    moved = actions.combined(places, lambda x, y: x - y[:, order])
    cells = xr.Dataset(
        {
            "run status": np.maximum(ours["run status"], theirs["run status"]),
            "reference error": ours["reference error"] + theirs["reference error"],
            "observations per step": np.maximum(a.observations_per_step, b.observations_per_step),
            "x block": (axes, moved.block),
            "x row": (axes, moved.row),
        }
    ).transpose(*axes, ...)
    settled = xr.Dataset({"settled elsewhere": a.settled_elsewhere | b.settled_elsewhere}).transpose(*axes)
    targets = {target for each in (a, b) for target in (each.reference or "").split(" and ") if target}
    info = a.info | {
        "difference": True,
        "grid": {name: runs[name].values.tolist() for name in axes},
        "game_axes": list(dict.fromkeys(a.info["game_axes"] + b.info["game_axes"])),
        "algorithm": sorted({*a.info["algorithm"], *b.info["algorithm"]}),
        "reference": " and ".join(sorted(targets)) or None,
    }
    return Sweep(mean, stderr, runs, {"cells": Deferred(cells), "settled": Deferred(settled)}, moved.blocks, info)

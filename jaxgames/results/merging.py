"""One sweep from several that differ in their seeds, or in the values of one axis."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxgames.problem import checks
from jaxgames.results import actions, sameness, selection
from jaxgames.results.deferred import Deferred
from jaxgames.results.sweep import Sweep
from jaxgames.types import JointAction


def _lined_up(part: Sweep, first: Sweep) -> tuple[Sweep, list[str]]:
    """The part with its axes and their values in the order of `first`, and the axes whose values are not the same."""
    order, labels, differing = {}, {}, []
    for name in first.axes:
        wanted, own = first.status[name].values, part.status[name].values
        found = [selection.find(own, label) for label in wanted.tolist()]
        if len(own) == len(wanted) and None not in found:
            order[name], labels[name] = found, wanted
        else:
            differing.append(name)
    return part._changed(lambda each: each.isel(order).assign_coords(labels).transpose(*first.axes, ...)), differing


def _info(parts: Sequence[Sweep]) -> dict[str, Any]:
    def joined(name: str) -> str | None:
        return (
            " and ".join(sorted({word for p in parts for word in (p.info.get(name) or "").split(" and ")} - {""}))
            or None
        )

    return parts[0].info | {
        **{name: joined(name) for name in ("jaxgames", "jax", "jaxlib", "device", "backend", "reference")},
        "algorithm": sorted({name for part in parts for name in part.info["algorithm"]}),
        "keep_runs": all(part._runs is not None for part in parts),
    }


def _concat(datasets: Sequence[xr.Dataset], dim: str) -> xr.Dataset:
    """Variables that some of them lack, as files of release 0.1.0 do, are dropped."""
    common = set.intersection(*(set(each.variables) for each in datasets))
    trimmed = [each.drop_vars(set(each.variables) - common) for each in datasets]
    return xr.concat(trimmed, dim, data_vars="minimal", coords="minimal", compat="override", join="override")


def _pooled(parts: Sequence[Sweep]) -> tuple[xr.Dataset, xr.Dataset]:
    """The mean and its standard error over all seeds, from those of the parts."""
    counts = [part.status.sizes["seed"] for part in parts]
    total, first, means, errors = sum(counts), parts[0].mean, {}, {}
    for name, like in first.data_vars.items():
        own = [
            (n, p.mean[name].values.astype(float), p.stderr[name].values.astype(float))
            for n, p in zip(counts, parts, strict=True)
        ]
        with np.errstate(invalid="ignore", over="ignore"):
            mean = sum(n / total * values for n, values, _ in own)
            squares = sum(
                n * (values - mean) ** 2 + (n * (n - 1) * error**2 if n > 1 else 0) for n, values, error in own
            )
            means[name] = np.asarray(mean).astype(like.dtype)
            errors[name] = np.sqrt(squares / (total * (total - 1))).astype(like.dtype)
    return first.copy(data=means), first.copy(data=errors)


def _over_seeds(parts: Sequence[Sweep], check: bool) -> Sweep:
    if len(parts) == 1:
        return parts[0]
    seeds = np.concatenate([part.status["seed"].values for part in parts])
    distinct, counts = np.unique(seeds, return_counts=True)
    if len(distinct) < len(seeds):
        raise ValueError(
            f"merge needs seeds that do not overlap, got seed {distinct[counts > 1][0]} of one cell twice; run new "
            f"ones, as with seeds=range({distinct[-1] + 1}, {2 * distinct[-1] + 2})"
        )
    if check:
        sameness.check_work(parts, None)
    order, info = np.argsort(seeds), _info(parts) | {"seeds": len(seeds)}
    joined = actions.combined([part._actions for part in parts], lambda *each: np.concatenate(each, 1)[:, order])
    errors = sum(part.reference_error.values * part.status.sizes["seed"] for part in parts) / len(seeds)
    cells = _concat([part._cells for part in parts], "seed").isel(seed=order)
    if not all(part.reference_error.equals(parts[0].reference_error) for part in parts):
        cells["reference error"] = parts[0].axes, errors
    cells = cells.assign({"x block": (parts[0].axes, joined.block), "x row": (parts[0].axes, joined.row)})
    elsewhere = parts[0].settled_elsewhere.copy(data=np.any([part.settled_elsewhere for part in parts], 0))
    notes = {
        **parts[0]._notes,
        "cells": Deferred(cells),
        "settled": Deferred(xr.Dataset({"settled elsewhere": elsewhere})),
    }
    runs = _concat([part.runs for part in parts], "seed").isel(seed=order) if info["keep_runs"] else None
    return Sweep(*_pooled(parts), runs, notes, joined.blocks, info)


def _order(axis: str, labels: np.ndarray) -> np.ndarray:
    """Numbers are sorted, unless they already descend. Names keep their order."""
    for k, label in enumerate(labels.tolist()[1:], 1):
        if selection.find(labels[:k], label) is not None:
            raise ValueError(
                f"merge needs values of {axis} that do not overlap, got {label!r} twice; leave it out of one with sel"
            )
    return np.argsort(labels) if labels.dtype.kind in "iuf" and (np.diff(labels) > 0).any() else np.arange(len(labels))


def _with_observations(result: Sweep) -> Sweep:
    """Under a budget of steps, the observations are a coordinate: of the records alone if all cells use as many."""
    if result.along != "step":
        return result
    per_step, steps = result.observations_per_step.variable, result.mean["step"].variable.to_base_variable()
    used = steps * per_step.values.flat[0] if len(np.unique(per_step)) == 1 else per_step * steps
    changed = result._changed(lambda each: each.assign_coords(observations=used))
    return dataclasses.replace(changed, _notes=result._notes)


def _along(parts: Sequence[Sweep], axis: str, check: bool) -> Sweep:
    seeds = [np.sort(part.status["seed"].values) for part in parts]
    if not all(np.array_equal(seeds[0], own) for own in seeds):
        raise ValueError(
            f"merge needs the same seeds for every value of {axis}, got {' and '.join(map(checks.describe, seeds))}; "
            "run the missing ones, and merge all parts in one call"
        )
    if len({part.status[axis].dtype.kind in "biuf" for part in parts}) > 1:
        raise ValueError(f"the values of {axis} must be all numbers or all names, got both")
    order = _order(axis, np.concatenate([part.status[axis].values for part in parts]))
    if check:
        sameness.check_work(parts, axis)
    cells, blocks = [], list[JointAction]()
    for part in parts:
        by_seed = part.status["seed"].to_index().get_indexer(parts[0].status["seed"].values)
        own = actions.combined([part._actions], lambda x, by_seed=by_seed: x[:, by_seed])
        places = {"x block": (part.axes, own.block + len(blocks)), "x row": (part.axes, own.row)}
        cells.append(
            part._cells.isel(seed=by_seed).assign(places | {"observations per step": part.observations_per_step})
        )
        blocks += own.blocks

    def joined(datasets: Sequence[xr.Dataset]) -> xr.Dataset:
        return _concat(datasets, axis).isel({axis: order})

    def curves(of: Callable[[Sweep], xr.Dataset]) -> xr.Dataset:
        return joined([of(part).drop_vars("observations" if part.along == "step" else []) for part in parts])

    settled = joined([xr.Dataset({"settled elsewhere": part.settled_elsewhere}) for part in parts])
    notes = {"cells": Deferred(joined(cells)), "settled": Deferred(settled)}
    if all("work" in part._notes for part in parts):
        notes["work"] = Deferred(joined(sameness.padded([part._notes["work"].get() for part in parts])))
    info = _info(parts)
    info["grid"] = info["grid"] | {axis: settled[axis].values.tolist()}
    runs = curves(lambda part: part.runs.sel(seed=parts[0].status["seed"].values)) if info["keep_runs"] else None
    return _with_observations(Sweep(curves(lambda p: p.mean), curves(lambda p: p.stderr), runs, notes, blocks, info))


def merge(*sweeps: Sweep, check: bool = True) -> Sweep:
    """One `Sweep` from sweeps of the same work that differ in their seeds, or in the values of one axis.

    The result equals that of one larger sweep, up to rounding. Parts may differ in both ways at once, if together they
    give every value the same seeds. Seeds and numbers come out in order, and `runs` is kept if all parts have it.

    Args:
        sweeps: fresh or loaded results with one key, budget, record and set of metrics.
        check: whether to refuse parts whose games, methods, references or metrics are not the same in code and numbers.
            Turn it off only for parts that you know to be the same, such as one script run on two versions of JAX.

    Example:
        >>> game, method, key = jg.games.cournot(), jg.stochastic_gradient(0.01), jax.random.key(0)
        >>> first = jg.sweep(game, method, key, seeds=8, steps=100)
        >>> more = jg.sweep(game, method, key, seeds=range(8, 16), steps=100)
        >>> jg.merge(first, more).info["seeds"]
        16
    """
    checks.require(len(sweeps) > 0, "the sweeps to merge", "at least one", sweeps)
    for part in sweeps:
        checks.instance(part, "each argument of merge", Sweep, "a Sweep (write merge(*parts) for a list)")
        if part.info.get("difference"):
            raise ValueError("merge takes sweeps as they were run, got a difference; merge first, and then compare")
    sameness.check_settings(sweeps)
    axes = sorted({name for part in sweeps for name in _lined_up(part, sweeps[0])[1]})
    if len(axes) > 1:
        raise ValueError(
            f"merge takes sweeps that differ in the values of one axis, got ones that differ in {' and '.join(axes)}; "
            "merge along one axis at a time"
        )
    # Parts with the same cells are pooled over their seeds first.
    groups: list[list[Sweep]] = []
    for part in sweeps:
        lined_up = [_lined_up(part, group[0]) for group in groups]
        if (k := next((k for k, (_, differing) in enumerate(lined_up) if not differing), None)) is None:
            groups.append([lined_up[0][0] if groups else part])
        else:
            groups[k].append(lined_up[k][0])
    pooled = [_over_seeds(group, check) for group in groups]
    return _along(pooled, axes[0], check) if axes else pooled[0]

"""Pick the best cells of a sweep by their last record, where that is a fair comparison."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from jaxgames.results.sweep import Sweep

DISTANCE = "squared_distance"


def _check_distances(result: "Sweep", axes: Sequence[str]) -> None:
    """Distances can be ranked only if they are to one point, and the runs were heading for it."""
    remedy = "pass one point as sweep(..., reference=...), or rank by a metric of your own"
    varying = [name for name in axes if result.status.sizes[name] > 1]
    if games := [name for name in varying if name in result.info["game_axes"]]:
        raise ValueError(
            f"distances can be ranked only within one game, got a choice of {games[0]}, which changes the game and so "
            "its reference; select it with sel, or rank by a metric of your own"
        )
    if "reference kind" in result._cells:
        targets = result._cells["reference kind"]
        is_mixed = bool((targets != targets.isel(dict.fromkeys(axes, 0), drop=True)).any())
    else:
        # Files of release 0.1.0 say only that there are several targets. Methods are told apart by names.
        is_mixed = " and " in str(result.reference) and any(result.status[n].dtype.kind in "OUT" for n in varying)
    if is_mixed:
        raise ValueError(
            f"distances can be ranked only if they are to one target, got distances to {result.reference}; select "
            f"methods of one target with sel, {remedy}"
        )
    if (elsewhere := result.settled_elsewhere).any():
        raise ValueError(
            f"distances to the automatic reference cannot rank these runs: in {int(elsewhere.sum())} of "
            f"{elsewhere.size} cells they settled at another equilibrium (see settled_elsewhere); {remedy}"
        )


def winners(
    result: "Sweep", axes: Sequence[str], metric: str, maximize: bool
) -> tuple[dict[str, xr.DataArray], xr.DataArray]:
    """For each cell of the other axes: the best position on each of `axes`, and whether any had a finite record."""
    last = result.curves(metric).isel({result.along: -1}).astype(float).where(result.diverged == 0)
    last = last.reset_coords(drop=True)
    if metric == DISTANCE and result.reference is not None:
        _check_distances(result, axes)
    if last.isnull().all():
        if result.diverged.all():
            raise ValueError(f"no cell is best: all {last.size} have a diverged run; try smaller step sizes")
        cause = "no equilibrium was found to measure it to" if metric == DISTANCE else "check the metric"
        raise ValueError(f"no cell is best: {metric!r} is NaN in every cell without a diverged run; {cause}")
    is_found = last.notnull().any(axes)
    scores = (-last if maximize else last).clip(max=np.finfo(float).max).fillna(np.inf)
    best = scores.argmin(list(axes)) if axes else {}
    found = {name: best[name] for name in axes}
    for name, position in found.items():
        labels = last[name].values
        if labels.dtype.kind in "iuf" and len(labels) > 1:
            chosen = labels[position.values[is_found.values]]
            for edge in np.intersect1d(chosen, [labels.min(), labels.max()]):
                where = f" in {np.sum(chosen == edge)} of {position.size} cells" * (position.size > 1)
                warnings.warn(f"the best {name}{where}, {edge:g}, is on the edge of the grid; widen it", stacklevel=3)
    return found, is_found

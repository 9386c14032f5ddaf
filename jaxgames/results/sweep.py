"""The result of a sweep."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from jaxgames.problem import checks
from jaxgames.results import storage
from jaxgames.results.run import Status
from jaxgames.types import Array, JointAction, Numbers


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` returns.

    Attributes:
        mean: each metric's mean over seeds, with dims (grid names…, "step" or "observations"). A cell reads NaN from
            the record at which any of its runs diverged.
        stderr: the standard error of that mean; NaN for one seed.
        info: what made it: versions, key, grid, budget, precision and device.
    """

    mean: xr.Dataset
    stderr: xr.Dataset
    _runs: xr.Dataset | None
    # Per cell: the status of each seed, the reference's error, and the block and row of `_actions` that hold its x.
    _cell_variables: Mapping[Any, Any]
    _actions: list[Any]
    info: dict[str, Any]

    @functools.cached_property
    def _cells(self) -> xr.Dataset:
        given = self._cell_variables
        return given if isinstance(given, xr.Dataset) else xr.Dataset(given)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the grid that have not been selected away."""
        return tuple(map(str, self._cells["x row"].dims))

    @property
    def along(self) -> str:
        """The name of the dimension of the records."""
        return "step" if "steps" in self.info else "observations"

    @property
    def status(self) -> xr.DataArray:
        """The `Status` of each run, with dims (grid names…, "seed")."""
        return self._cells["run status"].rename("status")

    @property
    def diverged(self) -> xr.DataArray:
        """How many runs of each cell diverged."""
        return (self.status != Status.OK).sum("seed").rename("diverged")

    @property
    def reference(self) -> str | None:
        """What "squared_distance" is measured to: "nash", "stable_point", "given", "function", or None."""
        return self.info["reference"]

    @property
    def reference_error(self) -> xr.DataArray:
        """The expected squared sampling error of each cell's reference: the floor of its curve. Zero if exact."""
        return self._cells["reference error"]

    @property
    def runs(self) -> xr.Dataset:
        """Every seed's curve, with dims (grid names…, "seed", "step" or "observations")."""
        if self._runs is None:
            raise ValueError("runs, quantile and time_to need sweep(..., keep_runs=True), got a sweep without it")
        return self._runs

    @functools.cached_property
    def x(self) -> JointAction:
        """The final joint actions, with the structure of `x0` and (grid…, seed) as the first axes."""
        blocks, rows = self._cells["x block"].values, self._cells["x row"].values
        used = [jax.tree.map(_writable, self._actions[block]) for block in np.unique(blocks)]
        if len({str(jax.tree.map(lambda leaf: leaf.shape[2:], actions)) for actions in used}) > 1:
            raise ValueError(f"x has different shapes in different cells; first select among {self.axes} with sel")

        def gather(*leaves: np.ndarray) -> np.ndarray:
            if len(leaves) == 1 and np.array_equal(rows.ravel(), np.arange(len(leaves[0]))):
                return leaves[0].reshape(*rows.shape, *leaves[0].shape[1:])
            whole = np.empty((*rows.shape, *leaves[0].shape[1:]), leaves[0].dtype)
            for block, leaf in zip(np.unique(blocks), leaves, strict=True):
                whole[blocks == block] = leaf[rows[blocks == block]]
            return whole

        return jax.tree.map(gather, *used)

    def sel(self, **labels: Any) -> "Sweep":
        """The cells with these grid values. Floats match within rounding; a list keeps the axis."""
        positions: dict[str, Any] = {}
        for name, wanted in labels.items():
            if name not in self.axes:
                raise ValueError(f"sel takes names of the grid ({', '.join(self.axes) or 'none left'}), got {name!r}")
            found = [_position(name, self._cells[name].values, label) for label in np.atleast_1d(wanted).tolist()]
            positions[name] = found if np.ndim(wanted) else found[0]
        runs, cells = None if self._runs is None else self._runs.isel(positions), self._cells.isel(positions)
        return Sweep(self.mean.isel(positions), self.stderr.isel(positions), runs, cells, self._actions, self.info)

    def curves(self, metric: str, values: xr.Dataset | None = None) -> xr.DataArray:
        """The mean of a metric that is one number per record."""
        values = self.mean if values is None else values
        if metric not in values.data_vars:
            hint = "; this sweep has no reference point" if self.reference is None else ""
            raise ValueError(f"metric must be one of {list(values.data_vars)}, got {metric!r}{hint}")
        if set(values[metric].dims) - {*self.axes, "seed", self.along}:
            raise ValueError(f"metric must be one number per record, got {metric!r} with dims {values[metric].dims}")
        return values[metric]

    def best(self, metric: str = "squared_distance") -> dict[str, Any]:
        """The algorithm's grid values with the least last record. Cells with a diverged run are passed over."""
        if games := [name for name in self.axes if name in self.info["game_axes"] and self._cells.sizes[name] > 1]:
            example = ", ".join(f"{name}={self._cells[name].values.tolist()[0]!r}" for name in games)
            raise ValueError(f"best compares algorithms on one game; select it first, as in sel({example}).best()")
        last = self.curves(metric).isel({self.along: -1}).where(self.diverged == 0).values
        if np.isnan(last).all():
            raise ValueError(f"no cell is best: all {last.size} have a diverged run; try smaller step sizes")
        best = {}
        for name, position in zip(self.axes, np.unravel_index(np.nanargmin(last), last.shape), strict=True):
            labels = self._cells[name].values
            if name not in self.info["game_axes"]:
                best[name] = labels[position].item() if labels.dtype != object else labels[position]
                if labels.dtype.kind in "iuf" and len(labels) > 1 and best[name] in (labels.min(), labels.max()):
                    warnings.warn(
                        f"the best {name}, {best[name]:g}, is on the edge of the grid; widen it", stacklevel=2
                    )
        return best

    def quantile(self, q: Numbers) -> xr.Dataset:
        """Quantiles over seeds; NaN where a run has diverged."""
        checks.require((np.asarray(q) >= 0) & (np.asarray(q) <= 1), "q", "between 0 and 1", q)
        return self.runs.quantile(q, "seed", skipna=False)

    def time_to(self, error: float, metric: str = "squared_distance") -> xr.DataArray:
        """For each run, the first recorded step (or observation) at which the metric is at most `error`, else inf."""
        curves = self.curves(metric, self.runs)
        times = xr.where(curves <= error, curves[self.along].astype(float), np.inf)
        return times.min(self.along).transpose(*self.axes, "seed").rename(self.along)

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each cell and record. Each metric has a column and a `_stderr` one; array metrics have many."""
        index = [*self.axes, self.along]
        frame = self.mean.drop_vars(list(self.mean.data_vars))
        for name, mean in self.mean.data_vars.items():
            own = [dim for dim in mean.dims if dim not in index]
            for entry in np.ndindex(*(mean.sizes[dim] for dim in own)):
                label, where = f"{name}{list(entry) if own else ''}", dict(zip(own, entry, strict=True))
                frame[label], frame[f"{label}_stderr"] = mean.isel(where), self.stderr[name].isel(where)
        return frame.assign(diverged_runs=self.diverged).to_dataframe(dim_order=index).reset_index()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF-4 file, atomically. `jg.load` reads it."""
        datasets = {"mean": self.mean, "stderr": self.stderr, "runs": self._runs, "cells": self._cells}
        storage.write(path, datasets, self._actions, self.info)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sweep) or self.info != other.info:
            return False
        pairs = [(self.mean, other.mean), (self.stderr, other.stderr), (self._cells, other._cells)]
        mine, theirs = jax.tree.leaves(self._actions), jax.tree.leaves(other._actions)
        return (
            all(a.equals(b) for a, b in pairs + ([] if self._runs is None else [(self.runs, other.runs)]))
            and len(mine) == len(theirs)
            and all(np.array_equal(a, b, equal_nan=True) for a, b in zip(mine, theirs, strict=True))
        )

    def __repr__(self) -> str:
        grid = " x ".join(f"{self._cells.sizes[name]} {name}" for name in self.axes) or "1 cell"
        unit = "steps" if self.along == "step" else "observations"
        records, diverged = self.mean.sizes[self.along], self.diverged.values
        lines = [
            f"Sweep of {grid} x {self.info['seeds']} seeds, {self.info[unit]:,} {unit}, {records} records",
            f"  metrics: {', '.join(map(str, self.mean.data_vars)) or 'none'}",
            f"  reference: {self.reference or 'none'}",
            f"  diverged: {diverged.sum()} of {self.status.size} runs, in {np.count_nonzero(diverged)} cells",
        ]
        if floor := float(self.reference_error.max()):
            lines[2] += f", sampled: squared distances below {floor:.2g} are within its error"
        return "\n".join(lines)


def _writable(array: Array) -> np.ndarray:
    """Actions may still be on their device."""
    return np.require(array, requirements="W")


def _position(name: str, labels: np.ndarray, label: Any) -> int:
    if labels.dtype.kind in "iuf" and isinstance(label, (int, float)):
        position = int(np.argmin(np.where(labels == label, 0, np.abs(labels - label))))
        if labels[position] == label or (labels.dtype.kind == "f" and np.isclose(labels[position], label, 1e-5, 0)):
            return position
    elif label in labels.tolist():
        return int(labels.tolist().index(label))
    shown = ", ".join(f"{value:.6g}" if isinstance(value, float) else repr(value) for value in labels.tolist())
    raise ValueError(f"{name} must be one of the grid's values ({shown}), got {label!r}")


def load(path: str | os.PathLike[str]) -> Sweep:
    """Read what `Sweep.save` wrote."""
    datasets, actions, info = storage.read(path)
    return Sweep(datasets["mean"], datasets["stderr"], datasets.get("runs"), datasets["cells"], actions, info)

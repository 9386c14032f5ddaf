"""The result of a sweep."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxgames.problem import checks
from jaxgames.results import actions, ranking, rates, selection, storage
from jaxgames.results.deferred import Deferred
from jaxgames.results.run import Status
from jaxgames.results.selection import Positions
from jaxgames.types import JointAction, Numbers


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` returns: curves and final actions for each cell, which is one point of the grid.

    Attributes:
        mean: each metric's mean over seeds, with dims (grid names…, "step" or "observations"). A metric whose first
            axis has an entry for each player also has "player". A cell reads NaN from the record at which any of its
            runs diverged.
        stderr: the standard error of that mean; NaN for one seed.
        info: what made it: versions, key, grid, budget, precision and device.

    Example:
        >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
        >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
        >>> result.mean["squared_distance"].sizes["step"], result.sel(step_size=0.01).x.shape[0]
        (101, 8)
    """

    mean: xr.Dataset
    stderr: xr.Dataset
    _runs: xr.Dataset | None
    # What else is known of each cell; `sweeps/assembly.py` lists it. Files of release 0.1.0 have only "cells".
    _notes: Mapping[str, Deferred]
    _blocks: list[JointAction]
    info: dict[str, Any]

    @property
    def _cells(self) -> xr.Dataset:
        return self._notes["cells"].get()

    @property
    def _actions(self) -> actions.Actions:
        return actions.Actions(self._blocks, self._cells["x block"].values, self._cells["x row"].values)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the grid that have not been selected away."""
        return tuple(map(str, self._cells["x row"].dims))

    @property
    def along(self) -> str:
        """The name of the dimension of the records: "step" or "observations"."""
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
        """What "squared_distance" is measured to: "nash", "stable_point", "given", "function", or None.

        If the cells' methods have different targets, it names them all, as in "nash and stable_point".
        """
        if "reference kind" not in self._cells:
            return self.info["reference"]
        return " and ".join(sorted(set(self._cells["reference kind"].values.ravel().tolist()))) or None

    @property
    def reference_error(self) -> xr.DataArray:
        """The expected squared sampling error of each cell's reference: the floor of its curve.

        It is zero if the reference is exact, and NaN if the cell's game has no equilibrium.
        """
        return self._cells["reference error"]

    @property
    def settled_elsewhere(self) -> xr.DataArray:
        """For each cell, whether its runs settled at another equilibrium than the automatic reference.

        Their distance to the reference then says nothing of the method, so `best` and `tuned` do not rank by it.
        """
        found = self._notes["settled"].get()["settled elsewhere"] if "settled" in self._notes else self.diverged < 0
        return found.rename("settled_elsewhere")

    @property
    def steps_taken(self) -> xr.DataArray:
        """The steps that each cell had taken at each record. Under a budget of observations, records can share one."""
        per_step = self.observations_per_step if self.along == "observations" else xr.ones_like(self.diverged)
        return (self.mean[self.along].reset_coords(drop=True) // per_step).transpose(*self.axes, ...).rename("steps")

    @property
    def observations_per_step(self) -> xr.DataArray:
        """How many observations each player uses in one step of each cell's method."""
        if "observations per step" in self._cells:
            return self._cells["observations per step"]
        # Files of release 0.1.0 hold this only under a budget of steps.
        last = self.mean.isel({self.along: -1})
        return xr.ones_like(self.diverged) * (last["observations"] // np.maximum(last[self.along], 1)).variable

    @property
    def runs(self) -> xr.Dataset:
        """Every seed's curve, with dims (grid names…, "seed", "step" or "observations"). Needs `keep_runs=True`."""
        if self._runs is None:
            raise ValueError(
                "runs, quantile, time_to and compare need sweep(..., keep_runs=True), got a sweep without it"
            )
        return self._runs

    @functools.cached_property
    def x(self) -> JointAction:
        """The final joint actions, with the structure of `x0` and (grid…, seed) as the first axes."""
        if (gathered := self._actions.gathered()) is None:
            raise ValueError(f"x has different shapes in different cells; first select among {self.axes} with sel")
        return gathered

    def _changed(self, change: Callable[[xr.Dataset], xr.Dataset]) -> "Sweep":
        """The sweep with a change made to each of its datasets."""
        runs = None if self._runs is None else change(self._runs)
        notes = {name: note.then(change) for name, note in self._notes.items()}
        return Sweep(change(self.mean), change(self.stderr), runs, notes, self._blocks, self.info)

    def _at(self, positions: Mapping[str, Positions]) -> "Sweep":
        left = self._cells["x row"].isel(positions, missing_dims="ignore").dims
        order = [*(name for name in self.axes if name in left), *(name for name in left if name not in self.axes)]
        order += ["seed", self.along]
        picked = self._changed(
            lambda each: each.isel(positions, missing_dims="ignore").transpose(*order, ..., missing_dims="ignore")
        )
        # An axis along which the game's values were picked now changes the game.
        games = self.info["game_axes"]
        more = [dim for name in games for dim in getattr(positions.get(name), "dims", ()) if dim not in games]
        return dataclasses.replace(picked, info=self.info | {"game_axes": games + more}) if more else picked

    def sel(self, **labels: Numbers) -> "Sweep":
        """The cells with these grid values. Floats match within rounding.

        One value drops the axis, and a list keeps it. A DataArray picks pointwise, as in xarray: one value for each of
        its own entries. `player=` selects from the per-player metrics.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
            >>> result.sel(step_size=0.01).axes, result.sel(step_size=[0.01, 0.1]).axes
            ((), ('step_size',))
        """
        positions: dict[str, Positions] = {}
        for name, wanted in labels.items():
            if name not in self.axes and not (name == "player" and name in self.mean.dims):
                raise ValueError(f"sel takes names of the grid ({', '.join(self.axes) or 'none left'}), got {name!r}")
            source = self._cells if name in self.axes else self.mean
            positions[name] = selection.positions(name, source[name].values, wanted)
        return self._at(positions)

    def metric(self, metric: str, values: xr.Dataset | None = None) -> xr.DataArray:
        """One metric of `values`, which is `mean` by default, with a clear error if it was not recorded.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
            >>> result.metric("squared_distance", result.stderr).dims
            ('step_size', 'step')
        """
        values = self.mean if values is None else values
        if metric not in values.data_vars:
            hint = "; this sweep has no reference point" * (self.reference is None and metric == ranking.DISTANCE)
            raise ValueError(f"metric must be one of {list(values.data_vars)}, got {metric!r}{hint}")
        return values[metric]

    def curves(self, metric: str, values: xr.Dataset | None = None) -> xr.DataArray:
        """`metric`, for one that is a single number in each record.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
            >>> result.curves("squared_distance").shape
            (3, 101)
        """
        found = self.metric(metric, values)
        if own := set(found.dims) - {*self.axes, "seed", self.along}:
            hint = "; choose a player first, as in sel(player=0)" * (own == {"player"})
            raise ValueError(f"metric must be one number per record, got {metric!r} with dims {found.dims}{hint}")
        return found

    def best(self, metric: str = "squared_distance", maximize: bool = False) -> dict[str, Any]:
        """The algorithm's grid values with the least last record, or with `maximize` the greatest.

        Cells with a diverged run are passed over, and a winner on the edge of the grid gives a warning. Distances are
        not ranked if they are to different targets, or if runs settled at another equilibrium than the reference.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
            >>> result.best()
            {'step_size': 0.01}
        """
        if games := [name for name in self.axes if name in self.info["game_axes"] and self._cells.sizes[name] > 1]:
            example = ", ".join(f"{name}={self._cells[name].values.tolist()[0]!r}" for name in games)
            raise ValueError(f"best compares algorithms on one game; select it first, as in sel({example}).best()")
        found, _ = ranking.winners(self, self.axes, metric, maximize)
        own = [name for name in self.axes if name not in self.info["game_axes"]]
        return {name: self._cells[name].values.tolist()[found[name].item()] for name in own}

    def tuned(self, axis: str | Sequence[str], metric: str = "squared_distance", maximize: bool = False) -> "Sweep":
        """The sweep without this axis (or these axes), with the best value for each remaining cell.

        The values are chosen as by `best`, and are kept as a coordinate, such as `tuned.mean["step_size"]`.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
            >>> result.tuned("step_size").mean["step_size"].item()
            0.01
        """
        names = [axis] if isinstance(axis, str) else list(dict.fromkeys(axis))
        for name in names:
            checks.one_of(name, "the axis to tune", self.axes)
        found, is_found = ranking.winners(self, names, metric, maximize)
        picked = self._at(found)
        if is_found.all():
            return picked
        warnings.warn(
            f"in {int((~is_found).sum())} of {is_found.size} cells, no {' and '.join(names)} gives a finite {metric}, "
            "so there is no best one",
            stacklevel=2,
        )
        chosen = {name: picked._cells[name].where(is_found).variable for name in names}
        numeric = {name: values for name, values in chosen.items() if values.dtype.kind == "f"}
        return picked._changed(lambda each: each.assign_coords(numeric))

    def rate(self, metric: str = "squared_distance", start: float | None = None) -> xr.Dataset:
        """Fit c·tᵖ to each cell's mean curve. Gives p as `exponent`, and a 95% interval as `lower` and `upper`.

        t counts steps or observations, as the budget does. The interval covers the error that comes from the seeds; it
        cannot know whether the curve has left its first phase. It is most exact with `keep_runs=True`, and is NaN for
        one seed. A curve that is zero, not finite or changes sign after `start` gets NaN.

        Args:
            metric: the name of a metric. One with entries, such as regret, gets an exponent for each.
            start: the t from which to fit; by default a tenth of the last record's.

        Example:
            >>> game, method = jg.games.cournot(), jg.stochastic_gradient(jg.schedules.inverse_time(0.5, 5))
            >>> found = jg.sweep(game, method, jax.random.key(0), seeds=256, steps=2000).rate()
            >>> round(found["exponent"].item())
            -1
        """
        return rates.of_sweep(self, metric, start)

    def quantile(self, q: Numbers) -> xr.Dataset:
        """Quantiles over seeds; NaN where a run has diverged. Needs `keep_runs=True`.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> options = {"seeds": 8, "steps": 100, "grid": grid, "keep_runs": True}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), **options)
            >>> result.quantile([0.1, 0.9])["squared_distance"].dims
            ('quantile', 'step_size', 'step')
        """
        checks.require((np.asarray(q) >= 0) & (np.asarray(q) <= 1), "q", "between 0 and 1", q)
        return self.runs.map(storage.widened).quantile(q, "seed", skipna=False)

    def time_to(self, error: float, metric: str = "squared_distance") -> xr.DataArray:
        """For each run, the first recorded step (or observation) at which the metric is at most `error`, else inf.

        Needs `keep_runs=True`.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> options = {"seeds": 8, "steps": 100, "grid": grid, "keep_runs": True}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), **options)
            >>> result.time_to(100.0).dims
            ('step_size', 'seed')
        """
        curves = self.curves(metric, self.runs)
        times = xr.where(curves <= error, curves[self.along].astype(float), np.inf)
        return times.min(self.along).transpose(*self.axes, "seed").rename(self.along)

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each cell and record. Each metric has a column and a `_stderr` one; array metrics have many.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
            >>> result.to_dataframe().shape
            (303, 6)
        """
        index = [*self.axes, self.along]
        frame = self.mean.drop_vars(list(self.mean.data_vars)).drop_dims(
            set(self.mean.dims) - {*index}, errors="ignore"
        )
        for name, mean in self.mean.data_vars.items():
            own = [dim for dim in mean.dims if dim not in index]
            for entry in np.ndindex(*(mean.sizes[dim] for dim in own)):
                label = f"{name}{[mean[dim].values[k].item() for dim, k in zip(own, entry, strict=True)] or ''}"
                for suffix, values in (("", mean), ("_stderr", self.stderr[name])):
                    frame[label + suffix] = storage.widened(values.isel(dict(zip(own, entry, strict=True)), drop=True))
        return frame.assign(diverged_runs=self.diverged).to_dataframe(dim_order=index).reset_index()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF-4 file, which `jg.load` reads. If that fails, an earlier file stays as it was.

        Example:
            >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
            >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
            >>> result.save("result.nc")
        """
        notes = {name: note.get() for name, note in self._notes.items()}
        runs = {} if self._runs is None else {"runs": self._runs}
        storage.write(path, {"mean": self.mean, "stderr": self.stderr, **runs, **notes}, self._blocks, self.info)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sweep) or self.info != other.info:
            return False
        pairs = [(self.mean, other.mean), (self.stderr, other.stderr)]
        pairs += [] if self._runs is None else [(self.runs, other.runs)]
        mine, theirs = (each._cells.drop_vars(["x block", "x row"]) for each in (self, other))
        return (
            mine.equals(theirs)
            and all(a.map(storage.widened).equals(b.map(storage.widened)) for a, b in pairs)
            and actions.are_equal(self._actions, other._actions)
        )

    def __repr__(self) -> str:
        grid = " x ".join(f"{self._cells.sizes[name]} {name}" for name in self.axes) or "1 cell"
        unit = "steps" if self.along == "step" else "observations"
        records, diverged, errors = self.mean.sizes[self.along], self.diverged.values, self.reference_error.values
        reference = [self.reference or "none"]
        if floor := np.nan_to_num(errors).max():
            reference.append(f"sampled: squared distances below {floor:.2g} are within its error")
        if missing := np.isnan(errors).sum():
            reference.append(f"not found in {missing} of {errors.size} cells")
        if elsewhere := int(self.settled_elsewhere.sum()):
            reference.append(f"but the runs of {elsewhere} of {errors.size} cells settled at another equilibrium")
        kind = "Sweep of paired differences over" if self.info.get("difference") else "Sweep of"
        lines = [
            f"{kind} {grid} x {self.info['seeds']} seeds, {self.info[unit]:,} {unit}, {records} records",
            f"  metrics: {', '.join(map(str, self.mean.data_vars)) or 'none'}",
            f"  reference: {', '.join(reference)}",
            f"  diverged: {diverged.sum()} of {self.status.size} runs, in {np.count_nonzero(diverged)} cells",
        ]
        return "\n".join(lines)


def load(path: str | os.PathLike[str]) -> Sweep:
    """Read what `Sweep.save` wrote.

    Example:
        >>> result = jg.sweep(jg.games.cournot(), jg.stochastic_gradient(0.01), jax.random.key(0), seeds=8, steps=100)
        >>> result.save("result.nc")
        >>> jg.load("result.nc") == result
        True
    """
    datasets, blocks, info = storage.read(path)
    mean, stderr, runs = datasets.pop("mean"), datasets.pop("stderr"), datasets.pop("runs", None)
    return Sweep(mean, stderr, runs, {name: Deferred(note) for name, note in datasets.items()}, blocks, info)

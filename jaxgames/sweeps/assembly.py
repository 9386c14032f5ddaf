"""Turn the totals of a sweep's groups into its labelled result."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxgames.results.deferred import Deferred
from jaxgames.results.run import Status
from jaxgames.results.sweep import Sweep
from jaxgames.run.metrics import DISTANCE
from jaxgames.sweeps import references
from jaxgames.sweeps.cells import Cells, Request
from jaxgames.sweeps.fingerprints import fingerprints
from jaxgames.sweeps.groups import Group
from jaxgames.sweeps.settling import settled_elsewhere
from jaxgames.sweeps.totals import Totals
from jaxgames.types import JointAction

# Notes that wait keep the sweep's games alive. Beyond this size they are worked out at once.
_MOST_BYTES_HELD = 2**26


class _Layout:
    """How the groups' cells lie on the grid."""

    def __init__(self, request: Request, built: Cells) -> None:
        self.request, self.built, self.grid = request, built, request.grid
        self.names = tuple(self.grid.axes)
        self.coords = {name: axis.labels for name, axis in self.grid.axes.items()}

    def over_grid(self, parts: list[np.ndarray]) -> np.ndarray:
        """One array from each group's, which has its cells first."""
        whole = parts[0]
        if len(parts) > 1:
            whole = np.empty((self.grid.size, *whole.shape[1:]), np.result_type(*parts))
            for group, part in zip(self.built.groups, parts, strict=True):
                whole[group.cells] = part
        return whole.reshape(*self.grid.shape, *whole.shape[1:])

    def per_cell(self, values: np.ndarray | list[Any], *own: str) -> tuple[tuple[str, ...], np.ndarray]:
        """A variable from values in the order of the cells."""
        return (*self.names, *own), np.reshape(values, (*self.grid.shape, *np.shape(values)[1:]))

    def own_dims(self, metric: str, shape: tuple[int, ...]) -> list[str]:
        """Names for a metric's own axes. The first is "player" if it has an entry for each."""
        dims = [f"{metric}_dim_{axis}" for axis in range(len(shape))]
        if shape and "player" not in (*self.names, *self.built.groups[0].run.metrics):
            games = (self.built.cells[group.cells[0]].prepared for group in self.built.groups)
            if all(game.unconstrained().players == shape[0] for game in games):
                dims[0] = "player"
        return dims


def _notes(layout: _Layout, is_finite: np.ndarray, blocks: list[JointAction], mean: xr.Dataset) -> dict[str, Deferred]:
    """What else is known of each cell. With spaces, the names cannot collide with those of the grid."""
    request, built, x64 = layout.request, layout.built, jax.enable_x64.value
    is_automatic = built.reference not in (None, "given", "function")

    def places() -> np.ndarray:
        each = [np.stack(np.broadcast_arrays(k, np.arange(len(g.cells))), 1) for k, g in enumerate(built.groups)]
        return layout.over_grid(each).reshape(-1, 2)

    def cells() -> xr.Dataset:
        status = np.where(is_finite, np.int8(Status.OK), np.int8(Status.DIVERGED))
        named = {t: references.describe_reference("auto", {t}) for t in {cell.target for cell in built.cells}}
        targets = [named[cell.target] if is_automatic else built.reference or "" for cell in built.cells]
        variables = {
            "run status": ((*layout.names, "seed"), status),
            "reference error": layout.per_cell([cell.reference_error for cell in built.cells]),
            "reference kind": layout.per_cell(targets),
            "observations per step": layout.per_cell([cell.run.observations_per_step for cell in built.cells]),
            "x block": layout.per_cell(places()[:, 0]),
            "x row": layout.per_cell(places()[:, 1]),
        }
        return xr.Dataset(variables, layout.coords | {"seed": np.array(request.seeds)})

    def work() -> xr.Dataset:
        found = fingerprints(built.cells, built.reference in ("given", "function"))
        variables = {f"{name} digests": layout.per_cell(rows, f"{name} part") for name, rows in found.items()}
        variables["step form"] = layout.per_cell(
            [request.whole_gradients + 2 * request.hashes_every_draw] * len(built.cells)
        )
        return xr.Dataset(variables, layout.coords)

    def settled() -> xr.Dataset:
        curves, where = mean[DISTANCE].values.astype(float).reshape(len(built.cells), -1), places()

        def actions(cell: int) -> JointAction:
            return jax.tree.map(lambda leaf: np.asarray(leaf)[where[cell, 1]], blocks[where[cell, 0]])

        with jax.enable_x64(x64):
            found = settled_elsewhere(built.cells, curves, actions, request.budget)
        return xr.Dataset({"settled elsewhere": layout.per_cell(found)}, layout.coords)

    notes = {"cells": Deferred(cells), "work": Deferred(work)}
    if is_automatic:
        notes["settled"] = Deferred(settled)
    if sum(column.values.nbytes for group in built.groups for column in group.columns) > _MOST_BYTES_HELD:
        notes = {name: Deferred(note.get()) for name, note in notes.items()}
    return notes


def assemble(request: Request, built: Cells, all_totals: list[Totals], info: dict[str, Any]) -> Sweep:
    layout, groups, budget, seeds = _Layout(request, built), built.groups, request.budget, len(request.seeds)
    names, along = layout.names, "step" if budget.unit == "steps" else "observations"

    def at_points(group: Group, values: np.ndarray, axis: int) -> np.ndarray:
        return values if len(group.recorded) == len(group.repeats) else values.take(group.repeats, axis)

    coords: dict[str, Any] = {**layout.coords, along: budget.points}
    if along == "step":
        used = [np.tile(budget.points * group.run.observations_per_step, (len(group.cells), 1)) for group in groups]
        alike = len({group.run.observations_per_step for group in groups}) == 1
        coords["observations"] = (along, used[0][0]) if alike else ((*names, along), layout.over_grid(used))

    def variables(part: Callable[[Group, Totals, int], np.ndarray], *dims: str) -> dict[str, Any]:
        found = {}
        for k, name in enumerate(groups[0].run.metrics):
            values = layout.over_grid(
                [part(group, totals, k) for group, totals in zip(groups, all_totals, strict=True)]
            )
            shape = values.shape[len(names) + len(dims) :]
            if "player" in (own := layout.own_dims(name, shape)):
                coords["player"] = np.arange(shape[0])
            found[name] = (*names, *dims, *own), values
        return found

    def curve(group: Group, values: np.ndarray, k: int) -> np.ndarray:
        with np.errstate(over="ignore"):
            return at_points(group, np.moveaxis(values, -1, 0), 1).astype(
                group.run.program.measure.outputs[k].aval.dtype
            )

    def stderr(group: Group, totals: Totals, k: int) -> np.ndarray:
        return curve(group, np.sqrt(totals.squares[k] / (seeds * (seeds - 1) or np.nan)), k)

    mean = xr.Dataset(variables(lambda group, totals, k: curve(group, totals.mean[k], k), along), coords)
    errors = mean.copy(data={name: values for name, (_, values) in variables(stderr, along).items()})
    runs = None
    if info["keep_runs"]:
        kept = variables(lambda group, totals, k: at_points(group, totals.runs[k], 2), "seed", along)
        runs = xr.Dataset(kept, coords | {"seed": np.array(request.seeds)})
    is_finite = layout.over_grid([np.asarray(totals.answer[-1]) for totals in all_totals])
    blocks = [group.x_tree.unflatten(totals.answer[:-1]) for group, totals in zip(groups, all_totals, strict=True)]
    return Sweep(mean, errors, runs, _notes(layout, is_finite, blocks, mean), blocks, info)

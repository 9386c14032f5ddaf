"""Turn the totals of a sweep's groups into its labelled result."""

from typing import Any

import numpy as np
import xarray as xr

from jaxgames.results.run import Status
from jaxgames.results.sweep import Sweep
from jaxgames.run.budget import Budget
from jaxgames.sweeps.grid import Grid
from jaxgames.sweeps.groups import Group
from jaxgames.sweeps.seeds import Seeds
from jaxgames.sweeps.totals import Totals


def assemble(
    groups: list[Group],
    all_totals: list[Totals],
    grid: Grid,
    budget: Budget,
    numbers: Seeds,
    reference_error: np.ndarray,
    info: dict[str, Any],
) -> Sweep:
    seeds, names, along = info["seeds"], tuple(grid.axes), "step" if budget.unit == "steps" else "observations"

    def over_grid(parts: list[np.ndarray]) -> np.ndarray:
        """One array from each group's, which has its cells first."""
        whole = parts[0]
        if len(parts) > 1:
            whole = np.empty((grid.size, *whole.shape[1:]), whole.dtype)
            for group, part in zip(groups, parts, strict=True):
                whole[group.cells] = part
        return whole.reshape(*grid.shape, *whole.shape[1:])

    def at_points(group: Group, values: np.ndarray, axis: int) -> np.ndarray:
        return values if len(group.recorded) == len(group.repeats) else values.take(group.repeats, axis)

    grid_coords = {name: axis.labels for name, axis in grid.axes.items()}
    coords: dict[str, Any] = {**grid_coords, along: budget.points}
    if along == "step":
        used = [np.tile(budget.points * group.run.observations_per_step, (len(group.cells), 1)) for group in groups]
        alike = len({group.run.observations_per_step for group in groups}) == 1
        coords["observations"] = (along, used[0][0]) if alike else ((*names, along), over_grid(used))

    def variables(part: Any, *dims: str) -> dict[str, Any]:
        found = {}
        for k, name in enumerate(groups[0].run.metrics):
            values = over_grid([part(group, totals, k) for group, totals in zip(groups, all_totals, strict=True)])
            own = [f"{name}_dim_{axis}" for axis in range(values.ndim - len(names) - len(dims))]
            found[name] = (*names, *dims, *own), values
        return found

    def curve(group: Group, values: np.ndarray, k: int) -> np.ndarray:
        with np.errstate(over="ignore"):
            return at_points(group, np.moveaxis(values, -1, 0), 1).astype(
                group.run.program.measure.outputs[k].aval.dtype
            )

    def stderr(group: Group, totals: Totals, k: int) -> np.ndarray:
        return curve(group, np.sqrt(totals.squares[k] / (seeds * (seeds - 1) or np.nan)), k)

    is_finite = over_grid([np.asarray(totals.answer[-1]) for totals in all_totals])
    status = np.where(is_finite, np.int8(Status.OK), np.int8(Status.DIVERGED))
    rows = over_grid([np.stack(np.broadcast_arrays(k, np.arange(len(g.cells))), 1) for k, g in enumerate(groups)])
    # With spaces, these cannot collide with a name of the grid.
    cells = {
        "run status": ((*names, "seed"), status),
        "reference error": (names, reference_error.reshape(grid.shape)),
        "x block": (names, rows[..., 0]),
        "x row": (names, rows[..., 1]),
        **{name: (name, labels) for name, labels in (grid_coords | {"seed": np.array(numbers)}).items()},
    }
    mean = xr.Dataset(variables(lambda group, totals, k: curve(group, totals.mean[k], k), along), coords)
    runs = None
    if info["keep_runs"]:
        kept = variables(lambda group, totals, k: at_points(group, totals.runs[k], 2), "seed", along)
        runs = xr.Dataset(kept, coords | {"seed": np.array(numbers)})
    return Sweep(
        mean,
        mean.copy(data={name: values for name, (_, values) in variables(stderr, along).items()}),
        runs,
        cells,
        [group.x_tree.unflatten(totals.answer[:-1]) for group, totals in zip(groups, all_totals, strict=True)],
        info,
    )

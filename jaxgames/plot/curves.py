"""Curves of a metric over the course of the runs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgames.plot import scales, series, words
from jaxgames.plot.canvas import Canvas
from jaxgames.plot.legends import Entry, legend
from jaxgames.problem import checks
from jaxgames.problem.players import count_players
from jaxgames.results.ranking import DISTANCE
from jaxgames.results.run import Run
from jaxgames.results.sweep import Sweep
from jaxgames.types import Numbers

MOST_CURVES = 256
# The half-width of a 95% band, in standard errors.
BAND = 1.96
_CLOCKS = {"steps": "steps", "observations": "observations per player"}


class _Curve(NamedTuple):
    """`records` are the positions of the records that are drawn. `floor` is the sampling error of the reference."""

    name: series.Name
    remark: str
    records: np.ndarray
    steps: np.ndarray
    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray
    floor: float


def _one_per_record(values: xr.DataArray, where: Mapping[str, int], against: str) -> np.ndarray:
    found = values.isel(where, missing_dims="ignore").values.astype(float)
    checks.require(found.ndim == 1, f"the metric {against!r} in against", "one number per record", found)
    return found


def _of_run(name: str, run: Run, metric: str, against: str) -> Iterator[_Curve]:
    def recorded(metric: str) -> xr.DataArray:
        values = np.asarray(run.trace[metric]).astype(float)
        dims = ["step", *(f"{metric}_dim_{axis}" for axis in range(values.ndim - 1))]
        dims[1:2] = ["player"] if values.shape[1:2] == (count_players(run.x),) else dims[1:2]
        return xr.DataArray(values, dims=dims, name=metric)

    checks.require(np.ndim(run.step) == 1, "a Run", "one run, and not a batch from vmap", run.step)
    checks.one_of(metric, "metric", run.trace)
    checks.one_of(against, "against", [*_CLOCKS, *run.trace])
    values, (steps, records) = recorded(metric), np.unique(run.step, return_index=True)
    clocks = {"steps": np.asarray(run.step), "observations": np.asarray(run.observations)}
    for label, where in series.names(name, values, list(map(str, values.dims[1:]))):
        x = clocks[against] if against in clocks else _one_per_record(recorded(against), where, against)
        mean = values.isel(where).values[records]
        yield _Curve(label, " (diverged)" * bool(run.status), records, steps, x[records], mean, 0 * mean, 0.0)


def _of_sweep(name: str, result: Sweep, metric: str, against: str) -> Iterator[_Curve]:
    means, errors = result.metric(metric), result.metric(metric, result.stderr)
    checks.one_of(against, "against", [*_CLOCKS, *map(str, result.mean.data_vars)])
    dims = [str(dim) for dim in means.dims if dim != result.along]
    count = means.size // means.sizes[result.along]
    checks.require(count <= MOST_CURVES, "the curves to draw", f"at most {MOST_CURVES}; use sel", count)
    taken, diverged, is_distance = result.steps_taken, result.diverged, metric == DISTANCE
    along = {"steps": taken, "observations": taken * result.observations_per_step}
    elsewhere = result.settled_elsewhere if is_distance else diverged < 0
    for label, where in series.names(name, means, dims):
        cell = tuple(where[axis] for axis in result.axes)
        # Under a budget of observations several records can hold one step, which is drawn once, where it was taken.
        steps, records = np.unique(taken.values[cell], return_index=True)
        x = _one_per_record(along[against] if against in along else result.mean[against], where, against)
        floor = result.reference_error.values[cell] if is_distance else 0.0
        remarks = {
            "diverged": diverged.values[cell],
            "no reference": np.isnan(floor),
            "settled elsewhere": elsewhere.values[cell],
        }
        remark = next((f" ({text})" for text, holds in remarks.items() if holds), "")
        mean, error = (values.isel(where).values[records].astype(float) for values in (means, errors))
        yield _Curve(label, remark, records, steps, x[records], mean, BAND * error, float(np.nan_to_num(floor)))


def _horizontal(curves: list[_Curve], is_clock: bool, prefers_log: bool) -> scales.Scale:
    """Counts are logarithmic beside a logarithmic metric, or if they were recorded at growing intervals."""
    if not is_clock:
        return scales.suited([curve.x for curve in curves])
    gaps = np.diff(curves[0].steps)
    is_log = (prefers_log or gaps.max(initial=0) > 4 * np.median(gaps[:5] if len(gaps) else 0)) and curves[0].steps[-1]
    return scales.Scale("log" if is_log else "linear", 0, 0)


def _bound(bound: Callable[[np.ndarray], Numbers] | Numbers, curve: _Curve) -> np.ndarray:
    values = np.asarray(bound(curve.steps) if callable(bound) else bound)
    is_complete = values.ndim == 1 and (
        len(values) == len(curve.steps) if callable(bound) else len(values) > curve.records[-1]
    )
    checks.require(is_complete, "bound", "one value for each record", values)
    return values if callable(bound) else values[curve.records]


def convergence(
    results: Sweep | Run | Mapping[str, Sweep | Run],
    *,
    ax: Axes | None = None,
    metric: str = "squared_distance",
    against: str | None = None,
    bound: Callable[[np.ndarray], Numbers] | Numbers = None,
    **options: Any,
) -> Axes:
    """A curve for each cell, and each player of a per-player metric: the mean over seeds, with a 95% band.

    Methods differ in hue and dashes, and the step sizes of a method in shade. An axis is logarithmic for distances and
    for other positive values that span decades. A paired difference gets a line at zero.

    Args:
        results: a `Sweep` (also from `jg.compare`) or a `Run`, or a dict of them by name.
        ax: the axes to draw on; by default those of a new figure.
        metric: what to draw.
        against: "steps", "observations" or the name of a metric. The default is the unit of the budget.
        bound: a curve to draw over them: a function of the steps, such as one made from `jg.theory.bound`, or its
            values at the records.
        **options: matplotlib's keywords for the lines or the axes, such as `linewidth=1` or `yscale="linear"`.

    Example:
        >>> result = jg.sweep(jg.games.cournot(), jg.stochastic_gradient(0.01), jax.random.key(0), seeds=8, steps=100)
        >>> jg.plot.convergence(result, xlim=(10, 100)).get_ylabel()
        'squared distance to Nash'
    """
    named: dict[str, Sweep | Run] = words.named(results)
    curves, title = list[_Curve](), words.text(options.pop("label", ""))
    counts_observations = any(getattr(result, "along", None) == "observations" for result in named.values())
    against = {None: "observations" if counts_observations else "steps", "step": "steps"}.get(against, str(against))
    for name, result in named.items():
        checks.instance(result, "results", (Sweep, Run), "a Sweep, a Run, or a dict of them")
        own = ", ".join(filter(None, [title, name]))
        curves += (
            _of_run(own, result, metric, against)
            if isinstance(result, Run)
            else _of_sweep(own, result, metric, against)
        )
    limit = None if bound is None else _bound(bound, curves[0])
    is_difference, means = words.is_difference(named.values()), [curve.mean for curve in curves]
    if is_difference:
        vertical = scales.for_differences(means, [curve.margin for curve in curves])
    else:
        vertical = scales.suited(means, metric == DISTANCE)
    horizontal = _horizontal(curves, against in _CLOCKS, vertical.kind != "linear" or metric == DISTANCE)

    canvas = Canvas(ax, options, Line2D)
    ax, scheme, lines = canvas.ax, series.Scheme([curve.name for curve in curves], canvas.earlier_lines), []
    horizontal.apply(canvas, "x")
    vertical.apply(canvas, "y")
    is_log = {axis: options.get(f"{axis}scale", getattr(ax, f"get_{axis}scale")()) == "log" for axis in "xy"}
    for curve in curves:
        shown = curve.x > 0 if is_log["x"] else np.isfinite(curve.x)
        x, mean, margin = curve.x[shown], curve.mean[shown], curve.margin[shown]
        look: dict[str, Any] = {"linewidth": 1.3, "marker": "o" if len(x) == 1 else "", "label": curve.name.full}
        lines += ax.plot(x, mean, **look | scheme.look(curve.name) | canvas.for_artist)
        lower = np.maximum(mean - margin, mean / 10) if is_log["y"] else mean - margin
        ax.fill_between(x, lower, mean + margin, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    more: list[Entry] = []
    if limit is not None:
        shown = (curves[0].x > 0) | (not is_log["x"])
        more.append((ax.plot(curves[0].x[shown], limit[shown], "k--", linewidth=1)[0], "bound"))
    if is_difference:
        ax.axhline(0, color="k", linewidth=0.6)
    elif (floor := max(curve.floor for curve in curves)) > max(vertical.low, 0) / 100:
        more.append((ax.axhline(floor, color="0.5", linestyle=":"), "sampling error of the reference"))
    ax.grid(alpha=0.25, linewidth=0.5)
    canvas.label(_CLOCKS.get(against) or words.spoken(against), words.metric_label(metric, named.values()))
    # A logarithmic axis has no place for a run that lands on the reference in one step.
    remarks = [curve.remark or " (zero)" * (is_log["y"] and not curve.mean[curve.steps > 0].any()) for curve in curves]
    legend(canvas, *scheme.sections(lines, remarks, more))
    return ax

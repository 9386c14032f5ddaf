"""Convergence curves."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxgames.plot import style
from jaxgames.problem import checks
from jaxgames.results.run import Run
from jaxgames.results.sweep import Sweep

MOST_CURVES, MOST_LABELS = 256, 18


class _Curve(NamedTuple):
    label: str
    step: np.ndarray | None
    observations: np.ndarray
    mean: np.ndarray
    stderr: np.ndarray
    floor: float


def _curves(name: str, result: Any, metric: str) -> Iterator[_Curve]:
    checks.instance(result, "results", (Sweep, Run), "a Sweep, a Run, or a dict of them")
    if isinstance(result, Run):
        checks.one_of(metric, "metric", result.trace)
        values = np.asarray(result.trace[metric])
        checks.require(values.ndim == 1, "metric", "one number per record of one run", values)
        yield _Curve(name, np.asarray(result.step), np.asarray(result.observations), values, 0 * values, 0.0)
        return
    means, errors = result.curves(metric), result.curves(metric, result.stderr)
    checks.require(
        result.diverged.size <= MOST_CURVES,
        "the cells to draw",
        f"at most {MOST_CURVES}; use sel",
        result.diverged.size,
    )
    for label, where in style.labelled_cells(name, means, result.axes):
        mean = means.isel(where)
        step = mean["step"].values if result.along == "step" else None
        floor = float(result.reference_error.isel(where)) * (metric == "squared_distance")
        label += " (diverged)" * bool(result.diverged.isel(where))
        yield _Curve(label.strip(), step, mean["observations"].values, mean.values, errors.isel(where).values, floor)


def _looks(families: list[list[_Curve]], earlier: int) -> list[tuple[Any, str]]:
    """A colour for each curve while they last; else the cells of a result go by colour, and results by dashes."""
    count = earlier + sum(map(len, families))
    if count <= len(style.COLORS) or len(families) == 1 or len(families) > len(style.DASHES):
        return [(color, "-") for color in style.colors(count)[earlier:]]
    return [(color, style.DASHES[k]) for k, family in enumerate(families) for color in style.colors(len(family))]


def convergence(
    results: Any,
    *,
    ax: Axes | None = None,
    metric: str = "squared_distance",
    against: str | None = None,
    bound: Any = None,
) -> Axes:
    """A curve for each cell: the mean over seeds, with a band of 1.96 standard errors.

    Args:
        results: a `Sweep` or `Run`, or a dict of them by name.
        against: "steps" or "observations". The default is steps, unless a budget was in observations.
        bound: a curve to draw over them: a function of the steps, such as one made from `jg.theory.bound`, or its
            values at the records.
    """
    results = style.named(results)
    families = [list(_curves(name, result, metric)) for name, result in results.items()]
    curves = [curve for family in families for curve in family]
    checks.require(len(curves) > 0, "results", "at least one result", results)
    has_steps = all(curve.step is not None for curve in curves)
    against = against or ("steps" if has_steps else "observations")
    checks.one_of(against, "against, for these results,", ("steps", "observations") if has_steps else ("observations",))
    ax, entries = style.axes(ax), []
    every = np.concatenate([curve.mean for curve in curves])
    logarithmic = style.suits_log_axis(every)
    labelled = np.linspace(0, len(curves) - 1, min(len(curves), MOST_LABELS)).round()
    for number, (curve, (color, dashes)) in enumerate(zip(curves, _looks(families, len(ax.lines)), strict=True)):
        time = np.asarray(curve.step if against == "steps" else curve.observations)
        time, mean, margin = (values[time > 0].astype(float) for values in (time, curve.mean, 1.96 * curve.stderr))
        (line,) = ax.plot(
            time, mean, color=color, linestyle=dashes, linewidth=1.5, marker="o" if len(time) == 1 else ""
        )
        lower = np.maximum(mean - margin, mean / 10) if logarithmic else mean - margin
        ax.fill_between(time, lower, mean + margin, color=color, alpha=0.2, linewidth=0)
        entries.append((line, curve.label if number in labelled else ""))
    if bound is not None:
        time = np.asarray(curves[0].step if against == "steps" else curves[0].observations)
        values = np.asarray(bound(time if curves[0].step is None else curves[0].step) if callable(bound) else bound)
        checks.require(values.shape == time.shape, "bound", f"one value for each of the {len(time)} records", values)
        entries.append((ax.plot(time[time > 0], values[time > 0], "k--", linewidth=1.2)[0], "bound"))
    floor = max(curve.floor for curve in curves)
    if floor > 0 and floor > np.nanmin(every) / 100:
        entries.append((ax.axhline(floor, color="0.5", linestyle=":"), "sampling error of the reference"))
    ax.set(xscale="log", yscale="log" if logarithmic else "linear")
    ax.set_xlabel("steps" if against == "steps" else "observations per player")
    ax.set_ylabel(style.metric_label(metric, {getattr(result, "reference", None) for result in results.values()}))
    if logarithmic:
        style.limit_to_start(ax, every, max(curve.mean[0] for curve in curves))
    ax.grid(alpha=0.25, linewidth=0.5)
    style.legend(ax, entries)
    return ax

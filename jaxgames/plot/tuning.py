"""The last record of a sweep, across its grid."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from jaxgames.plot import style
from jaxgames.problem import checks
from jaxgames.results.sweep import Sweep


def _last(result: Sweep, metric: str, values: Any = None) -> Any:
    checks.instance(result, "result", Sweep, "a Sweep")
    return result.curves(metric, values).isel({result.along: -1}).where(result.diverged == 0)


def final_error(
    results: Any, *, ax: Axes | None = None, axis: str | None = None, metric: str = "squared_distance"
) -> Axes:
    """The last record against one axis of the grid, with a line for each value of the others.

    A cross at the top marks a value at which a run diverged.

    Args:
        results: a `Sweep`, or a dict of them by name.
        axis: by default "step_size" if the grid has it, and else its first name.
    """
    results, lines = style.named(results), []
    for name, result in results.items():
        mean = _last(result, metric)
        if not result.axes:
            raise ValueError("final_error needs a sweep over a grid, got a single cell; use convergence for that")
        axis = axis or ("step_size" if "step_size" in result.axes else result.axes[0])
        checks.one_of(axis, "axis", result.axes)
        others = [other for other in result.axes if other != axis]
        for label, where in style.labelled_cells(name, mean, others):
            lines.append((label, mean.isel(where), _last(result, metric, result.stderr).isel(where)))
    ax, entries, crosses = style.axes(ax), [], []
    every = np.concatenate([mean.values for _, mean, _ in lines])
    logarithmic, numeric = style.suits_log_axis(every), lines[0][1][axis].dtype.kind in "iuf"
    for number, ((label, mean, error), color) in enumerate(zip(lines, style.colors(len(lines)), strict=True)):
        order = np.argsort(mean[axis].values) if numeric else slice(None)
        places = mean[axis].values[order] if numeric else np.array(list(map(style.text, mean[axis].values.tolist())))
        values, margin = mean.values[order].astype(float), np.nan_to_num(1.96 * error.values[order].astype(float))
        below = np.minimum(margin, 0.9 * values) if logarithmic else margin
        drawn = ax.errorbar(
            places, values, [below, margin], color=color, fmt="o-" if numeric else "o", markersize=3.5, linewidth=1.3
        )
        entries.append((drawn.lines[0], label))
        if (lost := np.isnan(values)).any():
            height = np.full(lost.sum(), 0.98 - 0.03 * (number % 6))
            crosses += ax.plot(places[lost], height, "x", color=color, transform=ax.get_xaxis_transform())
    if numeric and (every_place := np.concatenate([mean[axis].values for _, mean, _ in lines])).min() > 0:
        ax.set_xscale("log" if every_place.max() >= 10 * every_place.min() else "linear")
    ax.set(xlabel=style.spoken(str(axis)), yscale="log" if logarithmic else "linear")
    ax.set_ylabel(f"final {style.metric_label(metric, {result.reference for result in results.values()})}")
    if logarithmic:
        style.limit_to_start(ax, every, max(float(r.curves(metric).isel({r.along: 0}).max()) for r in results.values()))
    if crosses:
        # Room above the data for the crosses.
        low, high = ax.get_ylim()
        ax.set_ylim(low, high * (high / low) ** 0.2 if logarithmic else high + 0.2 * (high - low))
    ax.grid(alpha=0.25, linewidth=0.5)
    style.legend(ax, entries + [(cross, "diverged") for cross in crosses[:1]])
    return ax


def heatmap(result: Sweep, *, ax: Axes | None = None, metric: str = "squared_distance") -> Axes:
    """The last record over a two-way grid. A cross marks a cell with a diverged run, and a star the least value."""
    last = _last(result, metric)
    checks.require(last.ndim == 2, "the sweep's grid", "two names (use sel to fix the others)", result.axes)
    values, ax = last.values.T, style.axes(ax)
    finite = values[np.isfinite(values)]
    norm, clipped = Normalize(), False
    if len(finite) and finite.min() > 0:
        # Cells on their way to diverging would take up the whole scale.
        ceiling = max(10 * float(result.curves(metric).isel({result.along: 0}).max()), 10 * finite.min())
        norm, clipped = LogNorm(finite.min(), min(finite.max(), ceiling)), finite.max() > ceiling
    colormap = mpl.colormaps["viridis"].with_extremes(bad="0.88")
    image = ax.imshow(values, origin="lower", aspect="auto", cmap=colormap, norm=norm)
    label = f"final {style.metric_label(metric, {result.reference})}"
    ax.figure.colorbar(image, ax=ax, label=label, extend="max" if clipped else "neither")
    entries = []
    if len(finite):
        row, column = np.unravel_index(np.nanargmin(values), values.shape)
        entries.append((ax.plot(column, row, "*", color="white", markeredgecolor="k", markersize=11)[0], "least"))
    if (lost := np.argwhere(result.diverged.values > 0)).size:
        entries.append((ax.plot(*lost.T, "x", color=style.COLORS[1], markersize=5)[0], "diverged"))
    for name, axis in zip(result.axes, (ax.xaxis, ax.yaxis), strict=True):
        labels = last[name].values.tolist()
        ticks = np.arange(0, len(labels), -(-len(labels) // (6 if axis is ax.xaxis else 12)))
        axis.set_ticks(ticks, [style.text(labels[tick]) for tick in ticks])
        axis.set_label_text(style.spoken(name))
    style.legend_above(ax, entries)
    return ax

"""The last record of a sweep, across its grid."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from jaxgames.plot import scales, series, words
from jaxgames.plot.canvas import Canvas
from jaxgames.plot.curves import BAND
from jaxgames.plot.legends import Entry, legend
from jaxgames.problem import checks
from jaxgames.results.ranking import DISTANCE
from jaxgames.results.sweep import Sweep


class _Line(NamedTuple):
    name: series.Name
    places: np.ndarray
    mean: np.ndarray
    margin: np.ndarray
    diverged: np.ndarray


def _last(result: Sweep, values: xr.DataArray) -> xr.DataArray:
    return values.isel({result.along: -1}).astype(float).where(result.diverged == 0)


def _scale(results: list[Sweep], metric: str, lines: list[np.ndarray]) -> scales.Scale:
    means = [result.metric(metric).transpose(..., result.along).values.astype(float) for result in results]
    is_distance = metric == DISTANCE and not words.is_difference(results)
    return scales.suited(lines, is_distance, [curve for mean in means for curve in mean.reshape(-1, mean.shape[-1])])


def _lines(name: str, result: Sweep, axis: str, metric: str) -> Iterator[_Line]:
    checks.one_of(axis, "axis", result.axes)
    mean, error = (_last(result, result.metric(metric, values)) for values in (result.mean, result.stderr))
    places = mean[axis].values
    is_numeric = places.dtype.kind in "iuf"
    order = np.argsort(places) if is_numeric else np.arange(len(places))
    places = places[order] if is_numeric else np.array(words.texts(places.tolist()))
    for label, where in series.names(name, mean, [str(dim) for dim in mean.dims if dim != axis]):
        own = [each.isel(where, missing_dims="ignore").values[order] for each in (mean, error, result.diverged)]
        yield _Line(label, places, own[0], np.nan_to_num(BAND * own[1]), own[2] > 0)


def final_error(
    results: Sweep | Mapping[str, Sweep],
    *,
    ax: Axes | None = None,
    axis: str | None = None,
    metric: str = "squared_distance",
    **options: Any,
) -> Axes:
    """The last record against one axis of the grid, with 95% bars, and a line for each value of the other axes.

    A cross at the top marks a value at which a run diverged, and a triangle at the bottom one far below all others.

    Args:
        results: a `Sweep`, or a dict of them by name.
        ax: the axes to draw on; by default those of a new figure.
        axis: by default "step_size" if the grid has it, and else its first name.
        metric: what to draw. A per-player metric has a line for each player.
        **options: matplotlib's keywords for the lines or the axes.

    Example:
        >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1]}
        >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
        >>> jg.plot.final_error(result).get_xlabel()
        'step size'
    """
    named, lines, title = words.named(results), list[_Line](), words.text(options.pop("label", ""))
    for name, result in named.items():
        checks.instance(result, "results", Sweep, "a Sweep, or a dict of them")
        if not result.axes:
            raise ValueError("final_error needs a sweep over a grid, got a single cell; use convergence for that")
        axis = axis or ("step_size" if "step_size" in result.axes else result.axes[0])
        lines += _lines(", ".join(filter(None, [title, name])), result, axis, metric)
    vertical, places = (
        _scale([*named.values()], metric, [line.mean for line in lines]),
        np.concatenate([line.places for line in lines]),
    )
    canvas = Canvas(ax, options, Line2D)
    ax, scheme, drawn = canvas.ax, series.Scheme([line.name for line in lines], canvas.earlier_lines), []
    if is_numeric := places.dtype.kind in "iuf":
        scales.for_grid(places).apply(canvas, "x")
    vertical.apply(canvas, "y")
    is_log, marks = options.get("yscale", ax.get_yscale()) == "log", dict[str, Line2D]()
    for line in lines:
        look: dict[str, Any] = scheme.look(line.name) | {
            "marker": series.MARKERS[scheme.number(line.name) % len(series.MARKERS)]
        }
        look |= {"markersize": 3.5, "linewidth": 1.2, "label": line.name.full} | (
            {} if is_numeric else {"linestyle": ""}
        )
        drawn += ax.plot(line.places, line.mean, **look | canvas.for_artist)
        lower = np.maximum(line.mean - line.margin, line.mean / 10) if is_log else line.mean - line.margin
        ax.vlines(line.places, lower, line.mean + line.margin, color=drawn[-1].get_color(), linewidth=1)
    for number, (line, own) in enumerate(zip(lines, drawn, strict=True)):
        is_below = is_log & (line.mean < max(vertical.low / 3, np.finfo(float).tiny))
        for label, marker, where, height in (
            ("diverged", "x", line.diverged, 0.97 - 0.04 * (number % 4)),
            ("below the axis", "v", is_below, 0.02),
        ):
            if where.any():
                look = {"color": own.get_color(), "markersize": 5, "transform": ax.get_xaxis_transform()}
                marks.setdefault(label, *ax.plot(line.places[where], np.full(where.sum(), height), marker, **look))
    if "diverged" in marks:
        # Room above the data for the crosses.
        low, high = ax.get_ylim()
        ax.set_ylim(low, high * (high / low) ** 0.2 if ax.get_yscale() == "log" else high + 0.2 * (high - low))
    if words.is_difference(named.values()):
        ax.axhline(0, color="k", linewidth=0.6)
    if not is_numeric:
        ax.margins(x=0.15)
        canvas.name_ticks([label.get_text() for label in ax.get_xticklabels()], canvas.width - 0.7)
    ax.grid(alpha=0.25, linewidth=0.5)
    canvas.label(words.spoken(axis), f"final {words.metric_label(metric, named.values())}")
    legend(canvas, *scheme.sections(drawn, [""] * len(drawn), [(mark, label) for label, mark in marks.items()]))
    return ax


def heatmap(
    result: Sweep, *, ax: Axes | None = None, metric: str = "squared_distance", maximize: bool = False, **options: Any
) -> Axes:
    """The last record over a two-way grid. A cross marks a cell with a diverged run, and a star the least value.

    Args:
        result: a `Sweep` with two axes.
        ax: the axes to draw on; by default those of a new figure.
        metric: what to draw. Select a player first for a per-player one.
        maximize: whether the star marks the greatest value instead.
        **options: matplotlib's keywords for `imshow` or the axes, such as `cmap` or `vmax`.

    Example:
        >>> game, grid = jg.games.cournot(), {"step_size": [0.001, 0.01, 0.1], "batch_size": [1]}
        >>> result = jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=8, steps=100, grid=grid)
        >>> jg.plot.heatmap(result, cmap="magma").get_ylabel()
        'batch size'
    """
    checks.instance(result, "result", Sweep, "a Sweep")
    last = _last(result, result.curves(metric))
    checks.require(last.ndim == 2, "the sweep's grid", "two names (use sel to fix the others)", result.axes)
    canvas, values = Canvas(ax, options, AxesImage), last.values.T
    ax, scale, given = canvas.ax, _scale([result], metric, [values.ravel()]), canvas.for_artist
    look: dict[str, Any] = {
        "origin": "lower",
        "aspect": "auto",
        "cmap": mpl.colormaps["viridis"].with_extremes(bad="0.88"),
    }
    if "norm" not in given:
        low, high = given.pop("vmin", scale.low), given.pop("vmax", scale.high)
        look["norm"] = (LogNorm if scale.kind == "log" and low > 0 else Normalize)(low, high)
    # A logarithmic scale would show an exact zero as missing.
    image = ax.imshow(np.where((values == 0) & isinstance(look.get("norm"), LogNorm), 1e-300, values), **look | given)
    is_cut = (values < image.norm.vmin).any(), (values > image.norm.vmax).any()
    extend = [["neither", "max"], ["min", "both"]][int(is_cut[0])][int(is_cut[1])]
    label = canvas.upright(f"final {words.metric_label(metric, [result])}")
    canvas.fit_type(ax.figure.colorbar(image, ax=ax, label=label, extend=extend).ax)
    entries: list[Entry] = []
    if not np.isnan(values).all():
        row, column = np.unravel_index(np.nanargmin(-values if maximize else values), values.shape)
        (star,) = ax.plot(column, row, "*", color="white", markeredgecolor="k", markersize=10)
        entries.append((star, "greatest" if maximize else "least"))
    if (lost := np.argwhere(result.diverged.values > 0)).size:
        entries.append((ax.plot(*lost.T, "x", color=series.COLORS[1], markersize=5)[0], "diverged"))
    for name, axis in zip(result.axes, (ax.xaxis, ax.yaxis), strict=True):
        labels, inches = words.texts(last[name].values.tolist()), canvas.width - 1.7
        most = max(2, canvas.letters(inches) // (max(map(len, labels)) + 1)) if axis is ax.xaxis else 12
        # Numbers between two labels can be guessed, and names cannot.
        ticks = range(0, len(labels), -(-len(labels) // most) if last[name].dtype.kind in "iuf" else 1)
        axis.set_ticks(ticks, [labels[tick] for tick in ticks])
        if axis is ax.xaxis and len(ticks) > most:
            canvas.name_ticks(labels, inches)
    canvas.label(*map(words.spoken, result.axes))
    legend(canvas, entries)
    return ax

"""What all figures share. Nothing here changes matplotlib's settings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", ":", "-.")
_POINTS = {"nash": "Nash", "stable_point": "the stable point"}


def axes(ax: Axes | None, size: tuple[float, float] = (6.0, 4.0)) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # Choosing a back end is slow, and needless when the caller brings the axes.

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def text(name: Any) -> str:
    """A name as plain text: matplotlib would read a pair of dollar signs as mathematics."""
    return (f"{name:.3g}" if isinstance(name, float) else str(name)).replace("$", r"\$")


def spoken(name: str) -> str:
    return text(name.replace("_", " "))


def metric_label(metric: str, references: set[Any]) -> str:
    if metric == "squared_distance" and len(references) == 1 and (point := _POINTS.get(*references)):
        return f"squared distance to {point}"
    several = len(references - {None}) > 1 or any(" and " in str(reference) for reference in references)
    return spoken(metric) + " to each method's own target" * (several and metric == "squared_distance")


def colors(count: int) -> list[Any]:
    return list(COLORS[:count]) if count <= len(COLORS) else list(mpl.colormaps["viridis"](np.linspace(0, 0.9, count)))


def named(results: Any) -> dict[str, Any]:
    return {text(name): result for name, result in results.items()} if isinstance(results, Mapping) else {"": results}


def legend(ax: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    """Add to the legend. Handles are passed outright, since matplotlib skips labels that start with an underscore."""
    earlier = ax.get_legend()
    kept = list(zip(earlier.legend_handles, (t.get_text() for t in earlier.texts), strict=True)) if earlier else []
    if shown := kept + [(handle, label) for handle, label in entries if label]:
        beside: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
        handles, labels = zip(*shown, strict=True)
        ax.legend(
            handles, labels, fontsize="small", framealpha=0.85, edgecolor="none", **(beside if len(shown) > 8 else {})
        )


def legend_above(ax: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    """For figures that leave no room inside."""
    if entries:
        handles, labels = zip(*entries, strict=True)
        columns = min(4, len(labels))
        ax.legend(
            handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize="small"
        )


def suits_log_axis(values: np.ndarray) -> bool:
    return bool((values > 0).any() and not (values < 0).any())


def labelled_cells(name: str, values: Any, axes: Sequence[str]) -> Iterator[tuple[str, dict[str, int]]]:
    """The label and position of each cell along these axes of a DataArray."""
    for index in np.ndindex(*(values.sizes[axis] for axis in axes)):
        where = dict(zip(axes, index, strict=True))
        yield _cell_label(name, {axis: values[axis][k].item() for axis, k in where.items()}), where


def _cell_label(name: str, cell: Mapping[str, Any]) -> str:
    parts = [text(value) if isinstance(value, str) else f"{spoken(axis)} {text(value)}" for axis, value in cell.items()]
    return ", ".join(filter(None, [name, *parts]))


def limit_to_start(ax: Axes, values: np.ndarray, start: float) -> None:
    """Let runs that blow up leave the picture instead of squashing the others."""
    finite = values[np.isfinite(values) & (values > 0)]
    if len(finite) and start > 0 and finite.max() > 1e3 * start > finite.min():
        ax.set_ylim(finite.min() / 3, 1e3 * start)

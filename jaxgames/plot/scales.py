"""The scale and the limits that suit some values."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxgames.plot.canvas import Canvas

# A curve this many times larger than is usual has blown up, and a point this many times smaller than the next is a dip.
_FAR = 1e3
# Values that span less than this factor are easier to read on a linear axis.
_WIDE = 30


class Scale(NamedTuple):
    """`low` and `high` span the values that should be in the picture; `is_cut` says that others lie outside."""

    kind: str
    low: float
    high: float
    is_cut: bool = False
    linear_below: float = 0

    def apply(self, canvas: Canvas, axis: Literal["x", "y"]) -> None:
        """Set the axis, unless the caller or an earlier figure on it chose another kind of scale."""
        ax = canvas.ax
        kind = canvas.for_axes.get(f"{axis}scale", getattr(ax, f"get_{axis}scale")() if canvas.had_data else self.kind)
        if not canvas.had_data and kind == self.kind:
            settings: dict[str, Any] = {"linthresh": self.linear_below, "linscale": 0.8} if kind == "symlog" else {}
            getattr(ax, f"set_{axis}scale")(kind, **settings)
            if kind == "symlog":
                getattr(ax, f"{axis}axis").get_major_locator().set_params(numticks=7)
        was_cut = canvas.had_data and not getattr(ax, f"get_autoscale{axis}_on")()
        if kind == self.kind and (self.is_cut or was_cut) and self.low < self.high:
            margin = 0.05 * (self.high - self.low)
            limits = [self.low / 3, self.high * 3] if kind == "log" else [self.low - margin, self.high + margin]
            limits += canvas.earlier_limits[axis] if canvas.had_data else ()
            ax.set(**{f"{axis}lim": (min(limits), max(limits))})


def _without_dips(values: np.ndarray) -> np.ndarray:
    """The positive values, less the one or two that lie far below all others."""
    ordered = np.sort(values[values > 0])
    lowest = ordered[: min(max(2, len(ordered) // 50), (len(ordered) - 1) // 2) + 1]
    gaps = np.flatnonzero(lowest[1:] > _FAR * lowest[:-1])
    return ordered[gaps[-1] + 1 :] if len(gaps) else ordered


def ceiling(curves: Sequence[np.ndarray], is_distance: bool) -> float:
    """The size beyond which curves have blown up. They should leave the picture instead of squashing the others."""
    sizes = [size for curve in curves if len(size := np.abs(curve[np.isfinite(curve) & (curve != 0)]))]
    if not sizes:
        return np.inf
    peaks, early = np.array([size.max() for size in sizes]), np.array([size[:2].max() for size in sizes])
    # Sums grow too, but not as far, or else all together.
    usual = np.quantile(peaks, 0.5, method="lower")
    is_wild = (peaks > _FAR**3 * early) | (
        (peaks > _FAR * np.array([size[0] for size in sizes])) & (peaks > _FAR * usual)
    )
    room = _FAR * max(size[0] for size in sizes) if is_distance and is_wild.any() else 0
    return max(peaks[~is_wild].max(initial=0), room) or np.inf


def suited(curves: Sequence[np.ndarray], is_distance: bool = False, whole: Sequence[np.ndarray] | None = None) -> Scale:
    """A logarithmic scale for distances and whatever else is positive and spans decades, and otherwise a linear one.

    Args:
        curves: the values of each line.
        is_distance: whether they are squared distances.
        whole: if the lines hold last records, the curves that these come from.
    """
    most = ceiling(whole or curves, is_distance)
    every = np.concatenate([curve[np.isfinite(curve)] for curve in curves])
    tame = [kept for curve in curves if len(kept := curve[np.abs(curve) <= most])]
    if not tame:
        return Scale("linear", 0, 1)
    shown, positive = np.concatenate(tame), np.concatenate(list(map(_without_dips, tame)))
    # A share that does not fall, such as an accuracy, may start near zero but is read near its end.
    is_share = 0.1 < shown.max() <= 1 and not any(curve[-1] < curve.max() / 2 for curve in whole or tame)
    if len(positive) and shown.min() >= 0:
        low, high = positive.min(), positive.max()
        if is_distance or (high > _WIDE * low and not is_share):
            return Scale("log", low, high, bool(low > every[every > 0].min() or high < every.max()))
    return Scale("linear", shown.min(), shown.max(), len(shown) < len(every))


def for_differences(curves: Sequence[np.ndarray], margins: Sequence[np.ndarray]) -> Scale:
    """Linear, unless the end would then be lost beside the start: then logarithmic on both sides of a linear middle."""
    every, most = np.concatenate(curves), ceiling(curves, False)
    shown = np.append(every[np.abs(every) <= most], 0)
    scale = Scale("linear", shown.min(), shown.max(), bool((np.abs(every) > most).any()))
    ends = [end for c, m in zip(curves, margins, strict=True) if (end := abs(c[-1]) + np.nan_to_num(m[-1])) > 0]
    largest = max(-scale.low, scale.high)
    if ends and largest > 100 * min(ends):
        return scale._replace(kind="symlog", linear_below=10 ** np.floor(np.log10(max(min(ends), largest * 1e-6))))
    return scale


def for_grid(places: np.ndarray) -> Scale:
    """For the values of an axis of a grid, which must all be in the picture."""
    distinct = np.unique(places)
    positive, gaps = distinct[distinct > 0], np.diff(distinct)
    is_even = len(gaps) > 1 and gaps.max() < 1.5 * gaps.min()
    if distinct[0] < 0 or len(positive) < 2 or positive[-1] < 10 * positive[0] or is_even:
        return Scale("linear", 0, 0)
    # A zero, or a value that stands for one, gets a linear stretch of its own.
    least = _without_dips(distinct)[0]
    return Scale("log" if distinct[0] == least else "symlog", 0, 0, linear_below=least)

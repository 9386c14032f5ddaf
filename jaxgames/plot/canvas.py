"""The axes that a figure is drawn on, and matplotlib's keywords. Nothing here changes matplotlib's global settings."""

import textwrap
from typing import Any

from matplotlib import cbook
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotParams

from jaxgames.problem import checks

COLUMN_INCHES = 3.25
# Axes narrower than this get the small type of a printed figure, in points.
_NARROW_INCHES, _SMALL_TYPE = 4.5, 8


def _new_figure(size: tuple[float, float]) -> Figure:
    from matplotlib import pyplot  # Choosing a back end is slow, and needless when the caller brings the axes.

    return pyplot.figure(figsize=size, layout="constrained")


def column(rows: int = 1, *, width: float = COLUMN_INCHES, height: float = 2.4) -> Axes | list[Axes]:
    """Axes as wide as one column of a paper: one, or a list of `rows` above each other.

    Args:
        rows: how many.
        width: of the figure, in inches.
        height: of each row, with its labels and legend.

    Example:
        >>> result = jg.sweep(jg.games.cournot(), jg.stochastic_gradient(0.01), jax.random.key(0), seeds=8, steps=100)
        >>> jg.plot.convergence(result, ax=jg.plot.column()).figure.savefig("figure.pdf")
    """
    rows = checks.count(rows, "rows")
    axes = _new_figure((width, rows * height)).subplots(rows, squeeze=False)[:, 0].tolist()
    return axes if rows > 1 else axes[0]


def _has_default_layout(figure: Figure) -> bool:
    is_untouched = vars(figure.subplotpars) == vars(SubplotParams())
    return is_untouched and figure.get_layout_engine() is None and all(ax.get_subplotspec() for ax in figure.axes)


class Canvas:
    """The axes of one call.

    Attributes:
        for_artist: the caller's keywords for what is drawn, such as the lines.
        for_axes: those for `Axes.set`.
        had_data, earlier_lines, earlier_limits: what was on the axes before this call.
        width: the inches that the axes and their labels may take.
        type_size: that of the labels, in points.
        may_grow: whether the figure's size is the library's to choose.
    """

    def __init__(
        self, ax: Axes | None, options: dict[str, Any], artist: type[Artist], size: tuple[float, float] = (6.0, 4.0)
    ) -> None:
        checks.instance(ax, "ax", (Axes, type(None)), "one matplotlib Axes")
        options = cbook.normalize_kwargs(options, artist)
        self.may_grow, given = ax is None and "figsize" not in options, options.pop("figsize", None)
        checks.require(ax is None or given is None, "figsize", "left out when ax is given", given)
        self.ax = ax = ax or _new_figure(size if given is None else given).subplots()
        self.for_axes = {
            k: v for k, v in options.items() if hasattr(ax, f"set_{k}") and not hasattr(artist, f"set_{k}")
        }
        self.for_artist = {name: value for name, value in options.items() if name not in self.for_axes}
        self.had_data, self.figure, self.earlier_lines = ax.has_data(), ax.figure.figure, len(ax.lines)
        self.earlier_limits = {"x": ax.get_xlim(), "y": ax.get_ylim()}
        if _has_default_layout(self.figure):
            # Without a layout, labels and legends fall off a small figure. This one still allows `tight_layout()`.
            self.figure.set_layout_engine("tight", pad=0.5)
        place, whole = ax.get_subplotspec(), ax.figure.bbox.width / self.figure.dpi
        self.width = whole * (len(place.colspan) / place.get_gridspec().ncols if place else ax.get_position().width)
        self.type_size = ax.xaxis.label.get_fontproperties().get_size_in_points()
        if self.width < _NARROW_INCHES and self.type_size > _SMALL_TYPE:
            self.type_size = _SMALL_TYPE
            self.fit_type(ax)
        ax.spines[["top", "right"]].set_visible(False)

    def fit_type(self, ax: Axes) -> None:
        if self.type_size == _SMALL_TYPE:
            ax.tick_params(which="both", labelsize=_SMALL_TYPE - 1)
            for axis in (ax.xaxis, ax.yaxis):
                axis.label.set_fontsize(_SMALL_TYPE)
                axis.get_offset_text().set_fontsize(_SMALL_TYPE - 1)

    def letters(self, inches: float) -> int:
        """About how many letters of a label fit in this width."""
        return int(inches * 72 / (0.53 * self.type_size))

    def name_ticks(self, names: list[str], inches: float) -> None:
        """Write names at 0, 1, … along the bottom: side by side if they fit when broken, and otherwise slanted."""
        room = max(1, self.letters(inches) // len(names))
        broken = [textwrap.fill(name, room, break_long_words=False) for name in names]
        if max(len(line) for name in broken for line in name.split("\n")) <= room + 1:
            self.ax.set_xticks(range(len(names)), broken)
        else:
            self.ax.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")

    def upright(self, label: str) -> str:
        """A label for a vertical axis, broken so that it is no taller than the axes."""
        return textwrap.fill(label, 24 if self.width < _NARROW_INCHES else 36, break_long_words=False)

    def label(self, xlabel: str, ylabel: str) -> None:
        """Label the axes, and then apply the caller's keywords, which overrule all that was chosen."""
        self.ax.set(xlabel=xlabel, ylabel=self.upright(ylabel))
        # A scale resets the ticks, so it goes first.
        self.ax.set(**dict(sorted(self.for_axes.items(), key=lambda item: not item[0].endswith("scale"))))

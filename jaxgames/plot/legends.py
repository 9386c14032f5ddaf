"""Legends. They stand below the axes, where they cover no data whatever is drawn or changed later."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.transforms import ScaledTranslation

from jaxgames.plot.canvas import COLUMN_INCHES, Canvas

# What is drawn and its label. A heading has nothing drawn.
Entry = tuple[Artist | None, str]
# In units of the type size: the sample of a line, the gap after it, and that between columns.
_SAMPLE, _GAP, _COLUMN_GAP = 2.2, 0.5, 1.0
_POINTS_PER_INCH, _MARGIN_INCHES, _FEW_ROWS = 72, 0.2, 4


def _columns(sections: Sequence[list[Entry]], rows: int) -> list[list[Entry]]:
    """Each section starts a column. matplotlib makes columns equally long, so short ones are filled with blanks."""
    if len(sections) == 1:
        places = np.array_split(np.arange(len(sections[0])), -(-len(sections[0]) // rows))
        return [[sections[0][k] for k in part] for part in places]
    parts = [section[start : start + rows] for section in sections for start in range(0, len(section), rows)]
    return [part + [(None, "")] * (rows - len(part)) for part in parts]


def _arranged(sections: Sequence[list[Entry]], size: float, inches: float) -> tuple[list[list[Entry]], float]:
    """The columns with the fewest rows that fit, and their width in inches."""
    font = FontProperties(size=size)
    lengths = {
        label: max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in label.split("\n"))
        for label in {"", *(label for section in sections for _, label in section)}
    }
    for rows in range(1, max(map(len, sections)) + 1):
        columns = _columns(sections, rows)
        points = sum(
            max(lengths[label] for _, label in each) + (_SAMPLE + _GAP + _COLUMN_GAP) * size for each in columns
        )
        if (width := (points - _COLUMN_GAP * size) / _POINTS_PER_INCH) <= inches:
            return columns, width
    return (
        _arranged([[entry for each in sections for entry in each]], size, inches) if sections[1:] else (columns, width)
    )


def legend(canvas: Canvas, *sections: list[Entry]) -> None:
    """Add to the legend. Handles are passed outright, since matplotlib skips labels that start with an underscore."""
    ax, size, room = canvas.ax, canvas.type_size * 0.85, canvas.width - _MARGIN_INCHES
    letters = int((room * _POINTS_PER_INCH / size - _SAMPLE - _GAP) / 0.6)
    shown = [[(drawn, textwrap.fill(label, max(letters, 12))) for drawn, label in each if label] for each in sections]
    if earlier := ax.get_legend():
        kept = zip(earlier.legend_handles, (text.get_text() for text in earlier.texts), strict=True)
        shown[0][:0] = [entry for entry in kept if entry[1]]
    if not (shown := list(filter(None, shown))):
        return
    # A short legend is kept to the width of a column, so that it still fits if the figure is shrunk to one.
    columns, width = _arranged(shown, size, min(room, COLUMN_INCHES - _MARGIN_INCHES))
    if len(columns[0]) > _FEW_ROWS or width > COLUMN_INCHES:
        columns, width = _arranged(shown, size, room)
    entries = [entry for each in columns for entry in each]
    labels = ax.xaxis.get_tightbbox()
    drop = (ax.bbox.y0 - labels.y0) / canvas.figure.dpi if labels else 0
    # A wide legend also uses the room under the labels of the vertical axis.
    is_centred = width < room - 0.9
    made = ax.legend(
        [Line2D([], [], linestyle="none") if drawn is None else drawn for drawn, _ in entries],
        [label for _, label in entries],
        loc="upper center" if is_centred else "upper right",
        bbox_to_anchor=(0.5 if is_centred else 1, 0),
        bbox_transform=ax.transAxes + ScaledTranslation(0, -max(drop, 0) - 0.06, canvas.figure.dpi_scale_trans),
        ncols=len(columns),
        fontsize=size,
        frameon=False,
        handlelength=_SAMPLE,
        handletextpad=_GAP,
        columnspacing=_COLUMN_GAP,
        labelspacing=0.25,
        borderpad=0,
        borderaxespad=0,
    )
    if canvas.may_grow:
        canvas.figure.set_figheight(canvas.figure.get_figheight() + made.get_window_extent().height / canvas.figure.dpi)

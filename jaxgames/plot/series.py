"""Which line of a figure is which: their names, their looks, and the legend that explains them.

Lines fall into families, such as methods, which differ in hue and dashes, so that they are also distinct in grey. The
members of a family, such as its step sizes, differ in shade.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.colors import to_hex, to_rgb
from matplotlib.lines import Line2D

from jaxgames.plot import words
from jaxgames.plot.legends import Entry

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", ":", "-.", (0, (7, 2)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 3)))
MARKERS = "os^DvPX"
# Up to this many lines are each named in full.
_FEW = 8


class Name(NamedTuple):
    """`member` is the line's label on the `axis` along which the lines of its `family` differ, and `rank` its place."""

    full: str
    family: str
    axis: str = ""
    member: str = ""
    rank: float = 0


def names(result: str, values: xr.DataArray, dims: Sequence[str]) -> Iterator[tuple[Name, dict[str, int]]]:
    """The name and position of each line, of which there is one for each entry along these dimensions."""
    labels = {dim: values[dim].values.tolist() for dim in dims}
    numeric = [dim for dim in dims if values[dim].dtype.kind in "iuf"]
    long = [dim for dim in numeric if len(labels[dim]) > 1]
    within = (
        "step_size" if len(labels.get("step_size", ())) > 1 else max(long, key=values.sizes.__getitem__, default="")
    )
    short = {dim: words.texts(labels[dim]) for dim in dims}
    titles = {dim: words.spoken("entry" if dim.startswith(f"{values.name}_dim_") else dim) for dim in dims}
    for index in np.ndindex(*map(len, labels.values())):
        where = dict(zip(dims, index, strict=True))
        parts = {
            d: short[d][k] if isinstance(labels[d][k], str) else f"{titles[d]} {short[d][k]}" for d, k in where.items()
        }
        full, family = (
            ", ".join(filter(None, [result, *(p for d, p in parts.items() if d != skip)])) for skip in ("", within)
        )
        if within:
            k = where[within]
            yield (
                Name(full, family, titles[within], short[within][k], labels[within][k] if within in numeric else k),
                where,
            )
        else:
            yield Name(full, family), where


def look(number: int) -> dict[str, Any]:
    """A hue with dashes. No pair comes twice among the first 49."""
    turn, k = divmod(number, len(COLORS))
    return {"color": COLORS[k], "linestyle": DASHES[(k + turn) % len(DASHES)]}


def _shade(color: str, place: float) -> str:
    """From pale at 0, through the colour itself, to dark at 1."""
    own = np.array(to_rgb("0.4" if color == "#000000" else color))
    return to_hex(tuple(own + (1 - own) * (0.6 - place) if place < 0.6 else own * (1 - 1.3 * (place - 0.6))))


class Scheme:
    """The looks of a figure's lines. `earlier` is how many the axes already have."""

    def __init__(self, lines: Sequence[Name], earlier: int = 0) -> None:
        self.lines, self.earlier = lines, earlier
        self.families = {family: [n for n in lines if n.family == family] for family in (n.family for n in lines)}

    def _place(self, name: Name) -> float:
        ranks = sorted(each.rank for each in self.families[name.family])
        return ranks.index(name.rank) / (len(ranks) - 1) if len(ranks) > 1 else 0.6

    def number(self, name: Name) -> int:
        """Which hue, dashes and marker are the line's."""
        is_alone = len(self.families) == 1 and len(self.lines) <= len(COLORS)
        return self.earlier + (self.lines.index(name) if is_alone else list(self.families).index(name.family))

    def look(self, name: Name) -> dict[str, Any]:
        own = look(self.number(name))
        if len(self.families) > 1 and len(self.families[name.family]) > 1:
            return own | {"color": _shade(own["color"], self._place(name))}
        if len(self.families) == 1 and len(self.lines) > len(COLORS):
            # This scale also runs from pale to dark in grey.
            return own | {"color": mpl.colormaps["viridis"](0.9 * (1 - self._place(name)))}
        return own

    def sections(self, drawn: Sequence[Line2D], remarks: Sequence[str], more: list[Entry]) -> list[list[Entry]]:
        """A legend that tells every line, followed by `more`. Many lines are explained by family and by shade."""
        rows = list(zip(self.lines, drawn, remarks, strict=True))
        if len(rows) <= _FEW or len(rows) == len(self.families):
            return [[*((line, (name.full + remark).strip()) for name, line, remark in rows), *more]]
        by_family = {family: [row for row in rows if row[0].family == family] for family in self.families}
        members = {tuple(name[2:4] for name in own) for own in self.families.values()}
        if len(members) > 1 or len(by_family) == 1:
            # Without one set of members, a shade means something else in each family.
            sections: list[list[Entry]] = [
                [(None, ", ".join(filter(None, [family, own[0][0].axis])))] * bool(own[1:])
                + [(line, (name.member if own[1:] else name.full) + remark) for name, line, remark in own]
                for family, own in by_family.items()
            ]
            return [*sections[:-1], sections[-1] + more]
        hues: list[Entry] = []
        for family, own in by_family.items():
            sample = Line2D([], [])
            sample.update_from(min(own, key=lambda row: abs(self._place(row[0]) - 0.6))[1])
            hues.append((sample, family))
        shades: list[Entry] = [(None, self.lines[0].axis)]
        for name in next(iter(self.families.values())):
            found = {remark for other, _, remark in rows if other.member == name.member}
            remark = found.pop() if len(found) == 1 else max(found).replace("(", "(some ")
            shades.append((Line2D([], [], color=_shade("0.4", self._place(name)), linewidth=3), name.member + remark))
        return [hues + more, shades]

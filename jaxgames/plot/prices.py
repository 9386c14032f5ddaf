"""Past prices beside the equilibrium."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgames.plot import words
from jaxgames.plot.canvas import Canvas
from jaxgames.plot.series import COLORS

MOST_ROWS = 300
_MOST_LETTERS, _PAST = 40, "0.6"


def _short(name: str) -> str:
    return words.text(name if len(name) <= _MOST_LETTERS else name[: _MOST_LETTERS - 1] + "…")


def past_and_equilibrium(table: pd.DataFrame, past: list[np.ndarray]) -> Axes:
    """A row for each company at each location: its past prices, and its equilibrium price with the interval.

    Args:
        table: the columns company, location, price, lower and upper. Only the first `MOST_ROWS` rows are drawn.
        past: the past prices for each row of the table.

    Example:
        >>> import numpy as np, pandas as pd
        >>> from jaxgames.plot.prices import past_and_equilibrium
        >>> table = pd.DataFrame({"company": ["A"], "location": "Town", "price": 7.5, "lower": 7.4, "upper": 7.6})
        >>> past_and_equilibrium(table, [np.array([5.0, 6.0, 9.0])]).get_xlabel()
        'price'
    """
    cut = f" (the first {MOST_ROWS} of {len(table):,} rows)" * (len(table) > MOST_ROWS)
    several = table["location"].nunique() > 1
    table, past = table[:MOST_ROWS], past[:MOST_ROWS]
    rows = np.arange(len(table))
    ax = Canvas(None, {}, Line2D, (7.0, 1.6 + 0.17 * max(len(table), 7))).ax
    price, lower, upper = table[["price", "lower", "upper"]].to_numpy(float).T
    seen = np.concatenate(past)
    dots = ax.plot(seen, np.repeat(rows, list(map(len, past))), "|", color=_PAST, alpha=0.5, markersize=7)[0]

    # A price far outside the past ones would squash all the others, so it leaves the picture as an arrow.
    ends = np.concatenate([seen, price, lower, upper])
    ends = ends[ends <= 3 * np.abs(seen).max()]
    margin = 0.04 * (np.ptp(ends) or 1)
    left, right = ends.min() - margin, ends.max() + margin
    color, priced = COLORS[0], np.isfinite(price)
    bars = ax.hlines(rows[priced], lower[priced], np.minimum(upper[priced], right), color=color, linewidth=2)
    points = ax.plot(price, rows, "o", color=color, markeredgecolor="white", markersize=6)[0]
    ax.plot(np.full((upper > right).sum(), right), rows[upper > right], ">", color=color, markersize=5, clip_on=False)
    for row in rows[~priced]:
        ax.text(right, row, "no price", color=COLORS[1], fontsize="x-small", ha="right", va="center")

    labels = [
        f"{_short(location)}: " * several + _short(company)
        for company, location in zip(table["company"], table["location"], strict=True)
    ]
    ax.set_yticks(rows, labels, fontsize="x-small" if several else "medium")
    ax.set(xlim=(left, right), ylim=(len(table) - 0.4, -0.6), xlabel=f"price{cut}")
    ax.set_ylabel("location: company" if several else "company")
    ax.grid(axis="x", color="0.92")
    ax.set_axisbelow(True)
    # A tall figure needs its scale at the top too.
    ax.tick_params(axis="x", top=len(table) > 30, labeltop=len(table) > 30)
    names = ["past prices", "equilibrium", "95% interval"]
    ax.figure.legend([dots, points, bars], names, loc="outside upper right", ncols=3, frameon=False, fontsize="small")
    return ax

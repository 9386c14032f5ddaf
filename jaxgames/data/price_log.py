"""A log of the prices that companies charged and the demand that they saw."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxgames.data.names import read_names
from jaxgames.data.numbers import read_numbers
from jaxgames.data.table import read_table

_COLUMNS = {
    "period": ("period", "date", "day", "week", "time", "time_stamp"),
    "company": ("company", "firm", "player", "cab_type"),
    "price": ("price",),
    "demand": ("demand", "rides", "sales", "quantity"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class PriceLog:
    """`prices` and `demand` are (periods, companies, locations)."""

    prices: np.ndarray
    demand: np.ndarray
    companies: tuple[str, ...]
    locations: tuple[str, ...]


def read_price_log(source: Any, *, decimal: str | None = None) -> PriceLog:
    """Read a path or DataFrame with the columns period (or date), company, price, demand, and perhaps location.

    A period is only a label that ties rows together. Periods that lack a row are left out with a `DataWarning`, and
    the rest are sorted by their prices, so that the order of the rows does not matter.
    """
    table = read_table(source, [_COLUMNS], optional={"location": ("location", "product")})
    table.cells = table.cells if "location" in table.cells else table.cells.assign(location="all")
    labels = ["period", "company", "location"]
    table.drop_incomplete([*labels, "price", "demand"], names=labels)
    numbers = read_numbers(table, ["price", "demand"], decimal)
    codes, (periods, companies, locations) = zip(*(read_names(table.cells[name]) for name in labels), strict=True)
    table.refuse_repeats(pd.DataFrame(np.stack(codes, 1), table.cells.index), "period, company and location")
    width = len(companies) * len(locations)
    complete = np.bincount(codes[0]) == width
    if not complete.any():
        raise ValueError(
            f"{table.source} must have a period with a row for every company {companies[:6]} and location "
            f"{locations[:6]}, got none"
        )
    if not complete.all():
        first = periods[int(np.argmin(complete))]
        table.say(
            f"left out {(~complete).sum()} of {len(periods)} periods that lack a company or location, such as {first!r}"
        )
    rows = np.lexsort(codes[::-1])
    rows = rows[complete[codes[0][rows]]]
    prices, demand = (numbers[name][rows].reshape(-1, width) for name in ("price", "demand"))
    order, shape = np.lexsort(np.hstack([demand, prices]).T), (-1, len(companies), len(locations))
    return PriceLog(prices[order].reshape(shape), demand[order].reshape(shape), companies, locations)

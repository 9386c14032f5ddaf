"""Daily ride counts, from a table of counts or of raw quotes."""

import dataclasses
import difflib
import re

import numpy as np
import pandas as pd

from jaxgames.data.dates import read_days
from jaxgames.data.files import Source
from jaxgames.data.headers import NamedColumns, Wanted
from jaxgames.data.names import read_names
from jaxgames.data.numbers import read_numbers
from jaxgames.data.table import Table, read_table
from jaxgames.problem import checks

_SHARED = {"company": ("company", "cab_type", "firm"), "location": ("location", "source"), "price": ("price",)}
_COUNTS = {"date": ("date", "day"), **_SHARED, "rides": ("rides", "demand", "count")}
_QUOTES = {"time_stamp": ("time_stamp",), **_SHARED}
MOST_COUNTS = 10**8


@dataclasses.dataclass(frozen=True, eq=False)
class Rides:
    """`counts` is (companies, days, locations): the rides of each day at the nominal `price`.

    Example:
        >>> import numpy as np
        >>> rides = jg.data.Rides(np.array([[[314.0]], [[402.0]]]), ("Lyft", "Uber"), ("2018-11-26",), ("Fenway",), 10)
        >>> jg.games.rideshare(rides).params["locations"]
        ('Fenway',)
    """

    counts: np.ndarray
    companies: tuple[str, ...]
    days: tuple[str, ...]
    locations: tuple[str, ...]
    price: float


def _complete_days(table: Table, present: np.ndarray, days: pd.Index, lacking: str) -> np.ndarray:
    """Which days to keep, given whether each (company, day, …) was recorded."""
    complete = np.asarray(np.moveaxis(present, 1, 0).reshape(len(days), -1).all(1))
    if not complete.any():
        raise ValueError(f"{table.source} must have at least one complete day, but all {len(days)} days lack {lacking}")
    if not complete.all():
        left_out = days[~complete].strftime("%Y-%m-%d")
        listed = ", ".join(left_out[:5]) + ", …" * (len(left_out) > 5)
        table.say(f"left out {len(left_out)} of {len(days)} days that lack {lacking}: {listed}")
    return complete


def read_rides(
    source: Source,
    *,
    columns: NamedColumns | None = None,
    price: float = 10,
    band: float = 5,
    timezone: str = "UTC",
    dayfirst: bool | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Rides:
    """Read a path or DataFrame of daily counts or of raw quotes. Whatever is left out gives a `DataWarning`.

    Counts have the columns date, company, location, price and rides; the rows at `price` are used. Quotes have
    time_stamp, cab_type, source and price; a day's count is its quotes from `price` up to, but not including,
    `price + band`. Companies, days and locations come out sorted.

    Args:
        columns: the name of the column for any of the roles date, company, location, price, rides, time_stamp and id.
        timezone: where days begin, for time stamps.
        dayfirst: whether 01/02/2024 is in February; needed only when no date in the table settles it.
        decimal: "." or ","; needed only when no number in the table settles it.
        sheet: the sheet of a workbook; needed only when several have such a table.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame(
        ...     {"date": "2018-11-26", "company": ["Uber", "Lyft"], "stop": "Fenway", "price": 10, "trips": [402, 314]}
        ... )
        >>> rides = jg.data.read_rides(table, columns={"location": "stop", "rides": "trips"})
        >>> rides.companies, rides.counts.ravel().tolist()
        (('Lyft', 'Uber'), [314.0, 402.0])
    """
    price, band = float(checks.scalar(price, "price")), float(checks.scalar(band, "band"))
    checks.positive(band, "band")
    table = read_table(source, Wanted([_COUNTS, _QUOTES], {"id": ("id",)}, columns or {}), sheet)
    counted = "rides" in table.cells
    table.drop_incomplete(list(_COUNTS if counted else _QUOTES), names=["company", "location"])
    if not counted and "id" in table.cells:
        # Sorting hashes keeps this linear in practice; a table of millions of strings does not.
        hashes = pd.util.hash_array(table.cells["id"].to_numpy(), categorize=False)
        ordered = np.sort(hashes)
        suspects = table.cells[np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])]
        repeated = suspects.duplicated().reindex(table.cells.index, fill_value=False)
        table.drop(repeated & ~table.missing("id"), "that repeat a quote with the same id")
    numbers = read_numbers(table, ["price", "rides"] if counted else ["price"], decimal)
    for column, values in numbers.items():
        if (values < 0).any():
            table.refuse(column, pd.Series(values < 0, table.cells.index), "must not be negative")
    day, days = pd.factorize(read_days(table, "date" if counted else "time_stamp", timezone, dayfirst), sort=True)
    (company, companies), (location, locations) = (read_names(table.cells[name]) for name in ("company", "location"))
    prices, shape = numbers["price"], (len(companies), len(days), len(locations))
    checks.require(
        np.prod(shape, dtype=float) <= MOST_COUNTS, "companies x days x locations", f"at most {MOST_COUNTS:,}", shape
    )

    used = np.isclose(prices, price) if counted else (prices >= price) & (prices < price + band)
    if not used.any():
        raise ValueError(
            f"price must be one that {table.source} has, {checks.describe(np.unique(prices)[:6])}, got {price:g}"
        )
    counts, cells = np.zeros(shape), (company[used], day[used], location[used])
    if counted:
        keys = pd.DataFrame({"company": company, "day": day, "location": location, "price": prices}, table.cells.index)
        table.refuse_repeats(keys, "date, company, location and price")
        present = np.zeros(shape, bool)
        counts[cells], present[cells] = numbers["rides"][used], True
        _refuse_unserved(table, present, companies, locations)
        kept = _complete_days(table, present, days, f"a count at price {price:g} for some company and location")
    else:
        np.add.at(counts, cells, 1)
        _refuse_misspelled(table, locations, np.bincount(location))
        present = np.zeros(shape[:2], bool)
        present[company, day] = True
        absent = [repr(name) for name, seen in zip(companies, present, strict=True) if not seen.all()]
        kept = _complete_days(table, present, days, f"any quote of {' or '.join(absent[:5])}")
        if zeros := int((counts[:, kept] == 0).sum()):
            table.say(
                f"{zeros:,} of {counts[:, kept].size:,} daily counts are zero: the company has quotes that day, "
                "but none at that location in the price band"
            )
    return Rides(counts[:, kept], companies, tuple(days[kept].strftime("%Y-%m-%d")), locations, price)


def _refuse_misspelled(table: Table, locations: tuple[str, ...], rows: np.ndarray) -> None:
    """A slip of the keyboard would become a location with almost no demand."""
    for rare in np.flatnonzero(20 * rows <= rows.max())[:1000]:
        common = [name for name, count in zip(locations, rows, strict=True) if count >= 20 * rows[rare]]
        for meant in difflib.get_close_matches(locations[rare], common[:1000], 1, 0.85):
            # Gate 12 is no misspelling of Gate 1.
            if re.findall(r"\d+|\b\w\b", meant) == re.findall(r"\d+|\b\w\b", locations[rare]):
                raise ValueError(
                    f"{table.source} has {rows[rare]} quotes at {locations[rare]!r} and many at {meant!r}; "
                    "if the first is misspelled, correct it, and otherwise give it a less similar name"
                )


def _refuse_unserved(table: Table, present: np.ndarray, companies: tuple[str, ...], locations: tuple[str, ...]) -> None:
    for company, location in np.argwhere(~present.any(1))[:1]:
        raise ValueError(
            f"{table.source} must have counts for every company at every location, got none for "
            f"{companies[company]!r} at {locations[location]!r}; is a name misspelled?"
        )

"""A log of the prices that companies charged and the demand that they saw."""

import dataclasses
import itertools
import re

import numpy as np
import pandas as pd

from jaxgames.data.files import Source
from jaxgames.data.headers import NamedColumns, Wanted, columns_in, columns_option, listed, simplify
from jaxgames.data.names import read_numbered_names
from jaxgames.data.numbers import read_numbers
from jaxgames.data.periods import read_periods
from jaxgames.data.table import Table, read_table

_PERIOD = {"period": ("period", "date", "day", "week", "time", "time_stamp")}
_COMPANY = {"company": ("company", "firm", "player", "cab_type")}
_AMOUNTS = {"price": ("price",), "demand": ("demand", "rides", "sales", "quantity")}
_OPTIONAL = {"location": ("location", "product"), "cost": (), "instrument": ()}
_NUMERIC = ("price", "demand", "cost", "instrument")
MOST_PRICES = 10**8


@dataclasses.dataclass(frozen=True, eq=False)
class PriceLog:
    """Past prices and demand, with the periods in the order of time.

    Attributes:
        prices: (periods, companies, locations), with NaN where the table has no price or no demand.
        demand: likewise.
        costs: (companies, locations), the mean of the cost columns, if any were named.
        instruments: (periods, instruments, locations), if any were named. Where the table has a row for each company,
            a column gives an instrument for each company.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"week": [1, 1, 2], "company": ["A", "B", "A"], "price": [5, 6, 7], "demand": 40})
        >>> jg.data.read_price_log(table).prices[..., 0].tolist()
        [[5.0, 6.0], [7.0, nan]]
    """

    prices: np.ndarray
    demand: np.ndarray
    companies: tuple[str, ...]
    locations: tuple[str, ...]
    costs: np.ndarray | None = None
    instruments: np.ndarray | None = None


def _options(*roles: str) -> str:
    """How to name the columns of some roles."""
    return f"{' '.join(f'--{role} NAME' for role in roles)} (in Python, {columns_option(*roles)})"


def _distinctive(headers: list[str]) -> list[str]:
    """The headers without the words that all of them start or end with: "price 1" and "price 2" give 1 and 2."""
    words = [list(re.finditer(r"[A-Z]?[a-z]+(?![^\W\dA-Z_])|[^\W\d_]+|\d+", header)) for header in headers]

    def shared(sequences: list[list[re.Match[str]]]) -> int:
        alike = (len({word[0].casefold() for word in each}) == 1 for each in zip(*sequences, strict=False))
        return len(list(itertools.takewhile(bool, alike)))

    start, end = shared(words), shared([each[::-1] for each in words])
    kept = [each[start : len(each) - end] for each in words]
    names = [each[0].string[each[0].start() : each[-1].end()] for each in kept if each]
    return names if len(set(names)) == len(headers) else headers


def _companies_in_columns(table: Table) -> tuple[str, ...]:
    """The companies of a table with a column for each. Demand and cost columns are put in their order."""
    companies = _distinctive(table.roles["price"])
    for role in ("demand", "cost"):
        columns = table.roles.get(role, [])
        if len(columns) != len(companies) and (role == "demand" or len(columns) > 1):
            raise ValueError(
                f"{role} must name a column for each of the {len(companies)} price columns, got {len(columns)}"
            )
        by_name = dict(zip(map(simplify, _distinctive(columns)), columns, strict=True))
        if sorted(by_name) == sorted(map(simplify, companies)):
            table.roles[role] = [by_name[simplify(company)] for company in companies]
    return tuple(companies)


def _check_one_row_for_each_company(table: Table, wanted: Wanted) -> None:
    # Without a company column, products may be the rivals, or the separate markets of one company.
    has_products = "location" not in wanted.named and simplify(table.headers.get("location")) == "product"
    if "period" not in table.roles or (has_products and "company" not in table.roles):
        raise wanted.not_found(table.source, [table.header.names])
    for role in ("demand", "cost"):
        if len(table.roles.get(role, ())) > 1:
            raise ValueError(f"with one price column, {role} must name one, got {listed(table.roles[role])}")


def _drop_unusable(table: Table, wide: bool) -> None:
    labels = [column for role in ("period", "company", "location") for column in table.roles.get(role, ())]
    if needed := labels if wide else [*labels, "price", "demand"]:
        table.drop_incomplete(needed, names=labels)
    if wide:
        missing = pd.DataFrame({c: table.missing(c) for role in ("price", "demand") for c in table.roles[role]})
        table.drop(missing.all(axis=1), "without a price or demand")
        if (gaps := missing.loc[table.cells.index].sum()).any():
            table.say(f"{gaps.sum():,} cells of {listed(list(gaps.index[gaps > 0]))} have no value, and count as gaps")
    for column in table.roles.get("period", ()):
        table.drop_summaries(column)


def _refuse_repeats(table: Table, keys: dict[str, np.ndarray]) -> None:
    present = [role for role in keys if role in table.roles]
    absent = [role for role in keys if role not in table.roles]
    remedy = (
        f". If a column gives the {' or the '.join(absent)}, name it with {_options(*absent)}. "
        f"The columns are {columns_in(table.header.names)}"
    ) * bool(absent)
    table.refuse_repeats(
        pd.DataFrame(keys, table.cells.index), " and ".join(present).replace(" and", ",", len(present) - 2), remedy
    )


def _mean_costs(costs: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(costs, 0) / np.isfinite(costs).sum(0)


def _read(source: Source, columns: NamedColumns, sheet: str | None) -> Table:
    layouts = [_PERIOD | _COMPANY | _AMOUNTS, _PERIOD | _AMOUNTS]
    wanted = Wanted(layouts, _OPTIONAL, columns, ("period", *_NUMERIC), ("cost", "instrument"), remedy=_options)
    if len(prices := wanted.names("price")) > 1 or "," in "".join(prices):
        # Each row of such a table is a period, even if no column names it.
        wanted = dataclasses.replace(wanted, layouts=[_AMOUNTS], optional=_PERIOD | _COMPANY | _OPTIONAL)
    table = read_table(source, wanted, sheet)
    if len(table.roles["price"]) > 1 and "company" in table.roles:
        raise ValueError(
            f"{table.source} has the company column {table.headers['company']!r}, so price must name one column, "
            f"got {listed(table.roles['price'])}"
        )
    if len(table.roles["price"]) == 1:
        _check_one_row_for_each_company(table, dataclasses.replace(wanted, layouts=layouts[:1]))
    if "demand" not in columns and simplify(table.headers["demand"]).startswith("sales"):
        table.say(f"took {table.headers['demand']!r} for the units sold; if it is revenue, the prices will be wrong")
    return table


def read_price_log(
    source: Source,
    *,
    columns: NamedColumns | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> PriceLog:
    """Read a path or DataFrame with the columns period (or date), company, price, demand, and perhaps location.

    Companies and locations come out sorted, with 2 before 10. The rows may come in any order, and any may be absent.

    Args:
        columns: the name of the column for any of those roles, and for cost and instrument, which are read only if
            named. Lists for price and demand, and perhaps cost, read a table with one column for each company; the
            companies then keep that order. A list for period joins columns such as year and week.
        dayfirst: whether 01/02/2024 is in February; needed only when the order of the periods depends on it.
        decimal: "." or ","; needed only when no number in the table settles it.
        sheet: the sheet of a workbook; needed only when several have such a table.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"week": [2, 1], "Ale $": [5, 4], "Cola $": [2, 3], "Ale": [70, 90], "Cola": [60, 35]})
        >>> log = jg.data.read_price_log(table, columns={"price": ["Ale $", "Cola $"], "demand": ["Ale", "Cola"]})
        >>> log.companies, log.demand[..., 0].tolist()
        (('Ale', 'Cola'), [[90.0, 35.0], [70.0, 60.0]])
    """
    table = _read(source, columns or {}, sheet)
    wide = len(table.roles["price"]) > 1
    _drop_unusable(table, wide)

    def names(role: str) -> tuple[np.ndarray, tuple[str, ...]]:
        return (
            read_numbered_names(table.cells[role])
            if role in table.roles
            else (np.zeros(len(table.cells), int), ("all",))
        )

    (company, in_rows), (location, locations) = names("company"), names("location")
    companies = _companies_in_columns(table) if wide else in_rows
    if "period" in table.roles:
        period = read_periods(table, table.roles["period"], dayfirst)
    else:
        table.say(f"no column gives the period, so each row follows the last; name one with {_options('period')}")
        period = pd.Series(location).groupby(location).cumcount().to_numpy()
    _refuse_repeats(table, {"period": period, **({} if wide else {"company": company}), "location": location})
    if not wide and "company" not in table.roles:
        table.say(f"no column gives the company, so all rows are taken for one; name one with {_options('company')}")
    periods = int(period.max()) + 1
    if periods * len(companies) * len(locations) > MOST_PRICES:
        raise ValueError(
            f"{table.source} may span at most {MOST_PRICES:,} combinations of period, company and location, got "
            f"{periods:,} x {len(companies):,} x {len(locations):,}; split it by location"
        )
    numbers = read_numbers(table, [column for role in _NUMERIC for column in table.roles.get(role, ())], decimal)

    def arranged(role: str) -> np.ndarray:
        """(periods, columns x companies that have their own rows, locations)."""
        values = np.full((periods, len(table.roles[role]), len(in_rows), len(locations)), np.nan)
        values[period, :, company, location] = np.stack([numbers[column] for column in table.roles[role]], 1)
        return values.reshape(periods, -1, len(locations))

    prices, demand = arranged("price"), arranged("demand")
    if (unsold := (prices == 0) & (demand == 0)).any():
        table.say(f"took {unsold.sum():,} prices of 0 with a demand of 0 for gaps, where nothing was on sale")
    gaps = unsold | np.isnan(prices) | np.isnan(demand)
    if gaps.all():
        raise ValueError(f"{table.source} must have a price together with its demand, got none")
    prices[gaps] = demand[gaps] = np.nan
    costs = np.broadcast_to(_mean_costs(arranged("cost")), prices.shape[1:]) if "cost" in table.roles else None
    instruments = arranged("instrument") if "instrument" in table.roles else None
    return PriceLog(prices, demand, companies, locations, costs, instruments)

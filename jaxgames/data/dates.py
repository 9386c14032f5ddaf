"""Dates and time stamps, in the spellings that spreadsheets and programs write."""

import re
import warnings

import numpy as np
import pandas as pd

from jaxgames.data.files import is_text
from jaxgames.data.numbers import is_number, read_numbers
from jaxgames.data.table import Table

_NUMERIC_DATE = re.compile(r"^(\d{1,2})([./-])\s?(\d{1,2})\2\s?(\d{4}|\d{2})(?!\d)")
_SCIENTIFIC = re.compile(r"\d[.,]?(\d*)[eE]\+?(\d+)")
_ZONE = re.compile(r"\d:\d\d(:\d\d([.,]\d+)?)?\s?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$")
# Each range holds the years 1973 to 2096 in one way of counting time, and no two overlap.
_UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SECONDS = 1e8, 4e9


def _from_numbers(table: Table, column: str, timezone: str) -> pd.Series:
    values = pd.Series(read_numbers(table, [column])[column], table.cells.index)
    typical = values.median()
    if 19_000_000 < typical < 22_000_000:
        return pd.to_datetime(values.astype("int64").astype(str), format="%Y%m%d", errors="coerce")
    if 20_000 < typical < 80_000:
        return pd.to_datetime(values.where(values.between(20_000, 80_000)), unit="D", origin="1899-12-30")
    per_second = next((k for k in _UNITS.values() if _SECONDS[0] < typical / k < _SECONDS[1]), np.nan)
    seconds = (values / per_second).where((values / per_second).between(*_SECONDS))
    times = pd.to_datetime(np.floor(seconds), unit="s", utc=True).dt.tz_convert(timezone).dt.tz_localize(None)
    if is_text(table.cells[column]) and _SCIENTIFIC.fullmatch(table.cells[column].iloc[0]):
        _check_rounding(table, column, times, per_second)
    return times


def _check_rounding(table: Table, column: str, times: pd.Series, per_second: float) -> None:
    """A spreadsheet saves 1544952607890 as 1.54495E+12."""
    written = filter(None, map(_SCIENTIFIC.fullmatch, table.cells[column].unique()))
    hours = min(10.0 ** (int(match[2]) - len(match[1])) for match in written) / per_second / 3600
    if hours > 12:
        table.refuse(column, times.notna(), f"is rounded to {hours:.0f} hours, too coarse to tell the day")
    margin = pd.Timedelta(hours=hours / 2)
    if unsure := int(((times - margin).dt.normalize() != (times + margin).dt.normalize())[times.notna()].sum()):
        table.say(
            f"{column} is rounded to {hours:.2g} hours, so {unsure:,} rows near midnight may belong to the day beside"
        )


def _day_comes_first(table: Table, column: str, texts: list[str], dayfirst: bool | None) -> bool:
    found = [match for match in map(_NUMERIC_DATE.match, texts) if match]
    if dayfirst is not None or not found:
        return bool(dayfirst)
    day_first = any(int(match[1]) > 12 for match in found)
    if day_first or any(int(match[3]) > 12 for match in found):
        return day_first
    unclear = [match.string for match in found if match[2] != "." and int(match[1]) != int(match[3])]
    if unclear:
        table.refuse(column, table.cells[column].isin(unclear), "may have the day or the month first; set dayfirst")
    return True


def parse_times(distinct: list[str], dayfirst: bool, timezone: str = "UTC") -> np.ndarray:
    """The time of each text, or NaT."""
    day, month = (1, 3) if dayfirst else (3, 1)

    def year_first(match: re.Match[str]) -> str:
        century = "" if len(match[4]) == 4 else "20" if match[4] < "69" else "19"
        return f"{century}{match[4]}-{int(match[month]):02}-{int(match[day]):02}"

    texts = pd.Series([_NUMERIC_DATE.sub(year_first, text) for text in distinct], dtype=object)
    times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    # Only what is not ISO goes to the slow parser, which would otherwise swap a month of 13 with the day.
    other = times.isna() & ~texts.str.match(r"\d{4}-\d\d-\d\d$")
    if other.any():
        with warnings.catch_warnings(action="ignore"):
            times[other] = pd.to_datetime(texts[other], format="mixed", utc=True, errors="coerce").dt.as_unit("us")
    has_zone = texts.map(lambda text: bool(_ZONE.search(text)))
    local = times.dt.tz_localize(None).mask(has_zone, times.dt.tz_convert(timezone).dt.tz_localize(None))
    return local.to_numpy()


def _from_text(table: Table, column: str, timezone: str, dayfirst: bool | None) -> pd.Series:
    codes, distinct = pd.factorize(table.cells[column])
    times = parse_times(list(distinct), _day_comes_first(table, column, list(distinct), dayfirst), timezone)
    return pd.Series(times[codes], table.cells.index)


def read_days(table: Table, column: str, timezone: str = "UTC", dayfirst: bool | None = None) -> pd.Series:
    """The day of each row. Times that name an instant are counted in `timezone`; others stand as written."""
    values = table.cells[column]
    if pd.api.types.is_datetime64_any_dtype(values):
        times = values if values.dt.tz is None else values.dt.tz_convert(timezone).dt.tz_localize(None)
    elif not is_text(values) or is_number(values.iloc[0]):
        times = _from_numbers(table, column, timezone)
    else:
        times = _from_text(table, column, timezone, dayfirst)
    if times.isna().any():
        table.refuse(column, times.isna(), "is not a date like the others; write it as 2018-11-26")
    return times.dt.normalize()

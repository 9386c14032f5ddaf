"""Put the periods of a log in the order of time, however they are labelled."""

import re

import numpy as np
import pandas as pd

from jaxgames.data.dates import parse_times
from jaxgames.data.files import is_text
from jaxgames.data.headers import listed, simplify
from jaxgames.data.names import read_names
from jaxgames.data.numbers import under_each_mark
from jaxgames.data.table import Table

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()


def _counted(labels: list[str]) -> np.ndarray | None:
    """Labels such as Week 7, or a year and its part, such as 2020-W07, Q3 2020 and 07/2020."""
    digits = [re.findall(r"\d+", label) for label in labels]
    wording = {simplify(re.sub(r"\d+", "", label)) for label in labels}
    if len(wording) > 1 or {len(found) for found in digits} not in ({1}, {2}):
        return None
    counts = np.array(digits, float)
    if counts.shape[1] == 1:
        return counts[:, 0] if any(wording) else None
    year, part = counts.T if counts[0, 0] > counts[0, 1] else counts.T[::-1]
    return 100 * year + part if ((year > 1800) & (year < 2200) & (part <= 53)).all() else None


def _numbers(labels: list[str]) -> np.ndarray | None:
    readings = [values for values in under_each_mark(np.array(labels, object)).T if np.isfinite(values).all()]
    return max(readings, key=lambda values: len(set(values)), default=None)


def _months(labels: list[str]) -> np.ndarray | None:
    """Names of months, alone or as a spreadsheet shortens them with their year, Jan-20."""
    found = [re.fullmatch(r"([a-z]{3})[a-z]*\W*(\d\d)?", label.casefold()) for label in labels]
    parts = [(match[1], int(match[2] or 0)) for match in found if match and match[1] in _MONTHS]
    months = np.array([12 * ((year - 69) % 100) + _MONTHS.index(month) for month, year in parts])
    # In Jan 20, the number may be a day. Years leave few months out between the first and the last.
    return months if len(parts) == len(labels) and np.median(np.diff(np.sort(months))) <= 3 else None


def _dates(table: Table, column: str, labels: list[str], dayfirst: bool | None) -> np.ndarray | None:
    if not all(re.search(r"\d", label) for label in labels):
        return None
    readings = [parse_times(labels, first) for first in ((True, False) if dayfirst is None else (dayfirst,))]
    ranks = [np.unique(times, return_inverse=True)[1] for times in readings if not np.isnat(times).any()]
    if len(ranks) < 2 or np.array_equal(ranks[0], ranks[1]):
        return next(iter(ranks), None)
    # Only the order matters here, and a table that is sorted shows it.
    if ordered := [rank for rank in ranks if len(set(np.sign(np.diff(rank)))) == 1]:
        return ordered[0]
    unclear = table.cells[column].isin(np.array(labels)[readings[0] != readings[1]])
    table.refuse(column, unclear, "may have the day or the month first; set dayfirst")


def _times(table: Table, column: str, dayfirst: bool | None) -> np.ndarray:
    """For each row, a number that grows with time."""
    if not is_text(table.cells[column]):
        return pd.factorize(table.cells[column], sort=True)[0]
    codes, distinct = pd.factorize(table.cells[column])
    labels = list(distinct)
    if len(labels) == 1:
        return codes
    for read in (_counted, _numbers, _months, lambda labels: _dates(table, column, labels, dayfirst)):
        if (times := read(labels)) is not None:
            return times[codes]
    table.say(
        f"the periods ({listed(labels, 3)}) are not all numbers or dates, so they are taken to follow each other "
        "as they first appear"
    )
    return pd.factorize(read_names(table.cells[column])[0])[0]


def read_periods(table: Table, columns: list[str], dayfirst: bool | None) -> np.ndarray:
    """Each row's period, counted from 0 in the order of time. Of several columns, the first is the coarsest."""
    period = np.zeros(len(table.cells), int)
    for column in columns:
        ranks = pd.factorize(_times(table, column, dayfirst), sort=True)[0]
        period = pd.factorize(period * (ranks.max() + 1) + ranks, sort=True)[0]
    return period

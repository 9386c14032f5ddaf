"""Decide which columns of a table of applicants are numbers, which are categories, and which say nothing of them."""

import re

import numpy as np
import pandas as pd

from jaxgames.data.files import as_text, is_text
from jaxgames.data.headers import simplify
from jaxgames.data.names import read_numbered_names
from jaxgames.data.numbers import is_number, under_each_mark
from jaxgames.data.table import Table

# Unless it is asked for, a column with more values than this is free text.
MOST_CATEGORIES, MOST_NAMED_CATEGORIES = 100, 1000
_COUNTERS = frozenset("no nr num number index idx row rownames serial code key obs sno srno slno serialno".split())


def _is_identifier(header: str, values: pd.Series) -> bool:
    """Whether a column only tells the rows apart, by its header or by counting them."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", header) or [""]
    last = words[-1].casefold()
    if last in ("id", "uuid") or simplify(header) in ("id", "uuid"):
        return True
    readings = under_each_mark(as_text(values).to_numpy()).T if is_text(values) else [pd.to_numeric(values)]
    return any(_counts_rows(header, last, np.asarray(numbers, float)) for numbers in readings)


def _counts_rows(header: str, last_word: str, numbers: np.ndarray) -> bool:
    if len(numbers) < 2 or np.mean(numbers == np.round(numbers)) < 0.9:
        return False
    distinct = len(np.unique(numbers))
    counts_up = np.mean(np.diff(numbers) == 1) > 0.9
    if distinct < 0.9 * len(numbers):
        # Files that were joined end to end count from the start again.
        return bool(counts_up and distinct >= 20)
    if last_word in _COUNTERS or simplify(header) in _COUNTERS or header == "#":
        return True
    if "rank" in header.casefold():
        return False
    if len(numbers) < 50:
        return bool(counts_up and len(numbers) >= (5 if numbers[0] in (0, 1) else 20))
    # Whole numbers that fill half of their range with hardly a repeat are no measurement, in whatever order they come.
    return bool(counts_up or (distinct > 0.98 * len(numbers) and np.ptp(numbers) < 2 * len(numbers)))


def is_numeric(table: Table, column: str) -> bool:
    """Whether a column is one of numbers, even if a few of them are mistyped."""
    values = table.cells[column][~table.missing(column)]
    if not is_text(values):
        return values.dtype.kind in "fiub"
    counts = values.value_counts(sort=False)[:1000]
    words = counts[~counts.index.map(is_number).to_numpy(bool)]
    # A short scale such as 0, 1, 2, 3+ is one of categories. A slip of the keyboard does not repeat.
    is_scale = len(words) > 0 and len(counts) <= 12 and words.min() > 2
    # Many different words among numbers, as in a column of tickets, are not slips either.
    return bool(words.sum() < counts.sum() / (10 if len(words) > 10 else 2) and not is_scale)


def why_ignored(table: Table, column: str, numeric: bool) -> str | None:
    """Why a column that nobody named is no feature, or None if it is one."""
    values = table.cells[column][~table.missing(column)]
    if values.empty:
        return "are empty"
    rows, distinct = len(values), values.nunique()
    is_free_text = distinct > MOST_CATEGORIES or distinct == rows > 2 or distinct > max(10, rows / 2)
    if _is_identifier(column, values) or (is_free_text and not numeric):
        return "name or number the rows, or hold free text"
    return None


def indicators(table: Table, column: str) -> dict[str, np.ndarray]:
    """A feature of 0 and 1 for each category but the most common, which the others are compared with."""
    codes, names = read_numbered_names(as_text(table.cells[column]))
    if len(names) > MOST_NAMED_CATEGORIES:
        raise ValueError(
            f"{table.source}: {column!r} may have at most {MOST_NAMED_CATEGORIES:,} categories, got {len(names):,}; "
            "leave it out with features="
        )
    common = np.bincount(codes).argmax()
    return {f"{column}={name}": (codes == k).astype(float) for k, name in enumerate(names) if k != common}

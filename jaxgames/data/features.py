"""Decide which columns of a table of applicants are numbers, which are categories, and which say nothing of them."""

import re

import numpy as np
import pandas as pd

from jaxgames.data.files import as_text, is_text
from jaxgames.data.headers import simplify
from jaxgames.data.names import read_numbered_names
from jaxgames.data.numbers import is_number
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
    texts = as_text(values)
    if not texts.str.fullmatch(r"\d+").all():
        return False
    numbers = texts.to_numpy(float)
    # Files that were joined end to end count from the start again.
    counts_up = np.mean(np.diff(numbers) == 1) > 0.9 if len(numbers) > 1 else False
    if not texts.is_unique:
        return bool(counts_up and texts.nunique() >= 20)
    if last in _COUNTERS or simplify(header) in _COUNTERS or header == "#":
        return True
    if "rank" in header.casefold():
        return False
    # Whole numbers that fill most of their range without one repeat are no measurement, in whatever order they come.
    return bool(
        np.ptp(numbers) < 2 * len(numbers) if len(numbers) >= 30 else counts_up and numbers[0] <= 1 < len(numbers) - 3
    )


def is_numeric(table: Table, column: str) -> bool:
    """Whether a column is one of numbers, even if a few of them are mistyped."""
    values = table.cells[column][~table.missing(column)]
    if not is_text(values):
        return values.dtype.kind in "fiub"
    counts = values.value_counts(sort=False)[:1000]
    words = counts[~counts.index.map(is_number).to_numpy(bool)]
    # A short scale such as 0, 1, 2, 3+ is one of categories. A slip of the keyboard does not repeat.
    is_scale = len(words) > 0 and len(counts) <= 12 and words.min() > 2
    return bool(words.sum() < counts.sum() / 2 and not is_scale)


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

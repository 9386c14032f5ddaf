"""Read the wanted columns of a table, and say where a bad cell is."""

import dataclasses
import inspect
import itertools
import os
import traceback
import warnings
from collections.abc import Hashable, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd

from jaxgames.data.files import Header, Source, as_text, is_text, possible_headers
from jaxgames.data.headers import Wanted, listed, simplify

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SUMMARIES = ("total", "totals", "grandtotal", "subtotal", "sum", "average", "mean")
MISSING = frozenset({"", "na", "n/a", "#n/a", "n.a.", "nan", "null", "none", "?", ".", "-", "–", "—"})


class DataWarning(UserWarning):
    """Rows or days of a table were left out, or read in a way that you should know of.

    Example:
        >>> import warnings, pandas as pd
        >>> table = pd.DataFrame({"grade": [1.5, None, 3.5], "label": [0, 1, 1]})
        >>> with warnings.catch_warnings(record=True, action="always", category=jg.data.DataWarning) as said:
        ...     applicants = jg.data.read_applicants(table)
        >>> print(said[0].message)
        the DataFrame: dropped 1 of 3 rows without a grade (first at row 1)
    """


def is_blank(values: pd.Series) -> pd.Series:
    return values.eq("") if is_text(values) else values.isna()


@dataclasses.dataclass
class Table:
    """The columns that a reader asked for.

    Attributes:
        cells: indexed by line or row. A role's only column is under the role's name, and any other under its header.
        roles: the names in `cells` of each role's columns.
        headers: the header of each column of `cells`.
        stored: for a column of text, the cells that the source holds as numbers.
    """

    cells: pd.DataFrame
    source: str
    header: Header
    roles: dict[str, list[str]]
    headers: dict[str, str]
    stored: dict[str, pd.Series]

    def place(self, line: Hashable) -> str:
        return f"{self.header.unit} {line}"

    def refuse(self, column: str, bad: pd.Series, problem: str) -> NoReturn:
        line = bad.index[bad.to_numpy()][0]
        cell = as_text(self.cells.loc[[line], column]).item()
        raise ValueError(f"{self.source}, {self.place(line)}: {column} {cell!r} {problem}")

    def say(self, message: str) -> None:
        # The warning points at the user's own line.
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
        inside = sum(1 for _ in itertools.takewhile(lambda file: file.startswith(_PACKAGE), files))
        warnings.warn(f"{self.source}: {message}", DataWarning, stacklevel=inside + 1)

    def drop(self, rows: pd.Series, reason: str) -> None:
        if rows.all():
            raise ValueError(f"{self.source} must have at least one complete row, got only rows {reason}")
        if rows.any():
            first = self.place(rows.index[rows.to_numpy()][0])
            self.say(f"dropped {rows.sum():,} of {len(rows):,} rows {reason} (first at {first})")
            self.cells = self.cells[~rows]

    def missing(self, column: str) -> pd.Series:
        values = self.cells[column]
        if not is_text(values):
            return values.isna()
        flags = (len(value) < 5 and value.casefold() in MISSING for value in values.to_numpy())
        return pd.Series(np.fromiter(flags, bool, len(values)), values.index)

    def drop_incomplete(self, columns: Sequence[str], names: Sequence[str] = ()) -> None:
        """Drop rows without a value in one of `columns`. In the columns of `names`, "NA" is a name like any other."""
        empty = pd.DataFrame({c: is_blank(self.cells[c]) if c in names else self.missing(c) for c in columns})
        self.drop(empty.any(axis=1), f"without a {' or '.join(empty.columns[empty.any()])}")

    def drop_summaries(self, column: str, only_last: bool = False) -> None:
        """Drop the rows that this column calls a total or an average. With `only_last`, only below all others."""
        codes, distinct = pd.factorize(self.cells[column], use_na_sentinel=False)
        is_summary = as_text(pd.Series(distinct)).map(simplify).isin(_SUMMARIES).to_numpy()[codes]
        if only_last:
            # A word that also stands higher up is a category.
            last = np.logical_and.accumulate(is_summary[::-1])[::-1]
            is_summary = last & (np.bincount(codes)[codes] == 1)
        self.drop(pd.Series(is_summary, self.cells.index), "that sum up the others")

    def refuse_repeats(self, keys: pd.DataFrame, what: str, remedy: str = "") -> None:
        repeated = keys.duplicated()
        if repeated.any():
            line = keys.index[repeated.to_numpy()][0]
            first = keys.index[(keys == keys.loc[line]).all(axis=1).to_numpy()][0]
            raise ValueError(
                f"{self.source} must have one row for each {what}, but {self.place(line)} repeats {self.place(first)}"
                + remedy
            )


def _find_header(source: str, rows: list[Header], wanted: Wanted) -> tuple[Header, dict[str, list[int]]]:
    by_sheet = {}
    for row in rows:
        if row.sheet not in by_sheet and (positions := wanted.find(source, row.names)) is not None:
            by_sheet[row.sheet] = row, positions
    if not any(name for row in rows for name in row.names):
        raise ValueError(f"{source} must have a header and rows below it, got an empty table")
    if not by_sheet:
        raise wanted.not_found(source, [row.names for row in rows])
    if len(by_sheet) > 1:
        raise ValueError(f"{source} has such a table on the sheets {listed(list(by_sheet))}; set sheet to one of them")
    return by_sheet.popitem()[1]


def read_table(source: Source, wanted: Wanted, sheet: str | None = None) -> Table:
    """Read the wanted columns of a file or DataFrame, without its blank rows."""
    name, rows = possible_headers(source, sheet)
    header, found = _find_header(name, rows, wanted)
    if wanted.others != 0:
        named = [k for k, text in enumerate(header.names) if text and not simplify(text).startswith("unnamed")]
        found["others"] = named[: wanted.others]
    roles, positions = {role: list[str]() for role in found}, dict[str, int]()
    for role, k in [(each, k) for each in found for k in found[each]]:
        column = role if len(found[role]) == 1 and role not in ("others", *wanted.by_header) else header.names[k]
        if positions.setdefault(column, k) != k or column in roles[role]:
            raise ValueError(f"{name} must have one column for {column}, got 2; rename one, or name each once")
        roles[role].append(column)
    values, stored = header.below(sorted(set(positions.values())))
    cells = pd.DataFrame({column: values[k] for column, k in positions.items()})
    headers = {column: header.names[k] for column, k in positions.items()}
    blank = pd.DataFrame({column: is_blank(cells[column]) for column in cells}).all(axis=1)
    # Files that were joined end to end repeat their header.
    repeated = pd.DataFrame({column: cells[column].isin([headers[column]]) for column in cells}).all(axis=1)
    if (blank | repeated).all():
        raise ValueError(f"{name} must have rows below its header, got none")
    numbers = {column: stored[k] for column, k in positions.items() if k in stored}
    return Table(cells[~(blank | repeated)], name, header, roles, headers, numbers)

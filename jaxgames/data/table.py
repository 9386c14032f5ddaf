"""Read the wanted columns of a table as text, and say where a bad cell is."""

import csv
import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jaxgames.data.headers import Columns, find_header
from jaxgames.problem import checks

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—"})
_DELIMITERS, _HEADER_LINES, _CHUNK_ROWS = ",;\t|", 50, 100_000


class DataWarning(UserWarning):
    """Rows or days of a table were left out, or read in a way that you should know of."""


@dataclasses.dataclass
class Table:
    """`cells` has the wanted columns under their standard names, indexed by line number (or row, for a DataFrame)."""

    cells: pd.DataFrame
    source: str
    delimiter: str | None

    def place(self, line: Any) -> str:
        return f"{'line' if self.delimiter else 'row'} {line}"

    def refuse(self, column: str, bad: pd.Series, problem: str) -> NoReturn:
        line = bad.index[bad.to_numpy()][0]
        raise ValueError(f"{self.source}, {self.place(line)}: {column} {self.cells.at[line, column]!r} {problem}")

    def say(self, message: str) -> None:
        warnings.warn(f"{self.source}: {message}", DataWarning, stacklevel=4)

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
        empty = pd.DataFrame(
            {c: self.cells[c].eq("") | self.cells[c].isna() if c in names else self.missing(c) for c in columns}
        )
        self.drop(empty.any(axis=1), f"without a {' or '.join(empty.columns[empty.any()])}")

    def refuse_repeats(self, keys: pd.DataFrame, what: str) -> None:
        repeated = keys.duplicated()
        if repeated.any():
            line = keys.index[repeated.to_numpy()][0]
            first = keys.index[(keys == keys.loc[line]).all(axis=1).to_numpy()][0]
            raise ValueError(
                f"{self.source} must have one row for each {what}, but {self.place(line)} repeats {self.place(first)}"
            )


def is_text(values: pd.Series) -> bool:
    return not (pd.api.types.is_numeric_dtype(values) or pd.api.types.is_datetime64_any_dtype(values))


def _read_csv(path: Path, **options: Any) -> Any:
    return pd.read_csv(
        path, header=None, dtype=str, na_filter=False, skip_blank_lines=False, encoding="utf-8-sig", **options
    )


def _read_file(path: Path, layouts: Sequence[Columns], optional: Columns, others: bool) -> Table:
    lines = _read_csv(path, sep="\x1f", names=[0], nrows=_HEADER_LINES, quoting=csv.QUOTE_NONE)[0]
    candidates = [
        ((number, delimiter), next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines)
        for delimiter in _DELIMITERS
    ]
    (number, delimiter), headers, positions = find_header(str(path), candidates, layouts, optional, others)
    # Two spare columns show a row with too many cells, which pandas would otherwise shift or cut.
    spare, parts = [len(headers), len(headers) + 1], list[pd.DataFrame]()
    options = {"sep": delimiter, "skiprows": number + 1, "skipinitialspace": True, "names": range(spare[-1] + 1)}
    with _read_csv(path, chunksize=_CHUNK_ROWS, **options) as chunks:
        for chunk in chunks:
            too_long = (chunk[spare].fillna("") != "").any(axis=1).to_numpy()
            if too_long.any():
                line = number + 2 + sum(len(part) for part in parts) + too_long.argmax()
                raise ValueError(
                    f"{path}, line {line}: more cells than the header's {len(headers)}; "
                    f"quote any {delimiter!r} in a cell"
                )
            parts.append(pd.DataFrame({name: _stripped(chunk[k]) for name, k in positions.items()}))
    cells = pd.concat(parts) if parts else pd.DataFrame(columns=list(positions))
    cells.index = pd.RangeIndex(number + 2, number + 2 + len(cells))
    # Files that were joined end to end repeat their header.
    is_header = (cells == [headers[k].strip() for k in positions.values()]).all(axis=1)
    return Table(cells[~is_header], str(path), delimiter)


def _stripped(values: pd.Series) -> pd.Series:
    return pd.Series(
        [str(value).strip() for value in values.astype(object).fillna("").to_numpy()], values.index, object
    )


def read_table(source: Any, layouts: Sequence[Columns], optional: Columns | None = None, others: bool = False) -> Table:
    """Read a path or DataFrame that has the columns of one of `layouts`. With `others`, keep its other named ones."""
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(drop=not any(source.index.names))
        _, _, positions = find_header("the DataFrame", [(None, list(frame.columns))], layouts, optional or {}, others)
        columns = {name: frame.iloc[:, k] for name, k in positions.items()}
        table = Table(
            pd.DataFrame({n: _stripped(v) if is_text(v) else v for n, v in columns.items()}), "the DataFrame", None
        )
    else:
        checks.instance(source, "data", (str, os.PathLike), "the path of a CSV file, or a DataFrame")
        path = Path(source).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"data must be the path of a CSV file, got {str(path)!r}, which is not a file")
        try:
            table = _read_file(path, layouts, optional or {}, others)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'") from error
        except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
            raise ValueError(f"{path} is not a CSV table: {error}".strip()) from error
    table.cells = table.cells[~(table.cells.isna() | table.cells.eq("")).all(axis=1)]
    if table.cells.empty:
        raise ValueError(f"{table.source} must have rows below its header, got none")
    return table

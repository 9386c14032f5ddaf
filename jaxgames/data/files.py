"""Open a text file, a workbook, a Parquet file or a DataFrame, as rows that may be the header and the cells below."""

import contextlib
import csv
import functools
import io
import itertools
import numbers
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from jaxgames.data.headers import listed
from jaxgames.problem import checks

type Source = str | os.PathLike[str] | pd.DataFrame

_DELIMITERS, _HEADER_ROWS, _CHUNK_ROWS = ",;\t|", 51, 100_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_KINDS = "CSV, .xlsx or Parquet"


class Cells(NamedTuple):
    """Some columns, by position. Their index is the line or row that the user sees.

    Attributes:
        values: each column as numbers, as times, or as text without surrounding spaces.
        stored: for a column of text, those of its cells that the source holds as numbers, and NaN for the rest.
    """

    values: dict[int, pd.Series]
    stored: dict[int, pd.Series]


class Header(NamedTuple):
    """A row that may be the header.

    Attributes:
        below: reads the columns at some positions.
        unit: "line" or "row", whichever the source has.
        point_is_decimal: whether 1.234 can be taken for a fraction, when no other number settles it.
    """

    names: list[str]
    below: Callable[[Sequence[int]], Cells]
    unit: str
    point_is_decimal: bool
    sheet: str | None = None


def is_text(values: pd.Series) -> bool:
    return not (pd.api.types.is_numeric_dtype(values) or pd.api.types.is_datetime64_any_dtype(values))


def as_text(values: pd.Series) -> pd.Series:
    """A whole number has no decimals, even where a gap has turned its column into floats."""
    cells = np.where(values.isna(), "", values.astype(object))
    texts = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() for cell in cells]
    return pd.Series(texts, values.index, object)


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """Each library has its own errors for a damaged file, and few of them name it."""
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is not {kind} ({str(error).strip()}); save it again as {_KINDS}") from error


def _frame_cells(frame: pd.DataFrame, positions: Sequence[int]) -> Cells:
    cells = Cells({}, {})
    for k in positions:
        column = frame.iloc[:, k]
        cells.values[k] = as_text(column) if is_text(column) else column
        if is_text(column) and not pd.api.types.is_string_dtype(column):
            kept = (c if isinstance(c, numbers.Real) and not isinstance(c, bool) else np.nan for c in column)
            cells.stored[k] = pd.Series(np.fromiter(kept, float, len(column)), column.index)
    return cells


def _frame_header(frame: pd.DataFrame) -> Header:
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    return Header([name.strip() for name in names], functools.partial(_frame_cells, frame), "row", True)


def _workbook_headers(path: Path, sheet: str | None) -> Iterator[Header]:
    # openpyxl warns of styles and other parts that it skips.
    with _reading(path, "an Excel workbook"), warnings.catch_warnings(action="ignore"):
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"{path} has no sheet {sheet!r}. Its sheets are {listed(list(sheets), 50)}")
    for name in sheets if sheet is None else [sheet]:
        frame = sheets[name].set_axis(sheets[name].index + 1)
        for k in range(min(len(frame), _HEADER_ROWS)):
            below = functools.partial(_frame_cells, frame.iloc[k + 1 :])
            yield Header(as_text(frame.iloc[k]).tolist(), below, "row", False, name)


def _text_cells(path: Path, text: bytes, lines: int, delimiter: str, width: int, positions: Sequence[int]) -> Cells:
    """The cells below a header that ends after `lines` lines."""
    stream, parts = _lines(text), list[pd.DataFrame]()
    for _ in range(lines):
        stream.readline()
    # Two spare columns show a row with too many cells, which pandas would otherwise shift or cut.
    spare = [width, width + 1]
    options = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        for chunk in pd.read_csv(stream, sep=delimiter, names=range(width + 2), chunksize=_CHUNK_ROWS, **options):
            too_long = (chunk[spare].fillna("") != "").any(axis=1).to_numpy()
            if too_long.any():
                line = lines + 1 + sum(map(len, parts)) + too_long.argmax()
                raise ValueError(
                    f"{path}, line {line}: more cells than the header's {width}; quote any {delimiter!r} in a cell"
                )
            parts.append(pd.DataFrame({k: as_text(chunk[k]) for k in positions}))
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{path} is not a CSV table below its header: {error}".strip()) from error
    cells = pd.concat(parts)
    return Cells(dict(cells.set_axis(pd.RangeIndex(lines + 1, lines + 1 + len(cells))).items()), {})


def _lines(text: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8")


def _text_headers(path: Path) -> list[Header]:
    with _reading(path, "a CSV table"), get_handle(path, "rb", compression="infer", is_text=False) as opened:
        content = opened.handle.read()
    # A table is not prose, so how it reads is no evidence. With a sample of one byte, what counts is that it decodes.
    decoded = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=1, threshold=np.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if decoded is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as 'CSV UTF-8' or as .xlsx")
    text, found = str(decoded).encode(), []
    if b"\0" in text:
        line = text.count(b"\n", 0, text.index(b"\0")) + 1
        raise ValueError(
            f"{path}, line {line}: a NUL character, which is not text; save the file as 'CSV UTF-8' or .xlsx"
        )
    for delimiter in _DELIMITERS:
        reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
        # With the wrong delimiter, a quote may never close.
        with contextlib.suppress(csv.Error):
            for row in itertools.islice(reader, _HEADER_ROWS):
                below = functools.partial(_text_cells, path, text, reader.line_num, delimiter, len(row))
                found.append((reader.line_num, Header([name.strip() for name in row], below, "line", delimiter == ",")))
    return [header for _, header in sorted(found, key=lambda pair: pair[0])]


def possible_headers(source: Source, sheet: str | None) -> tuple[str, list[Header]]:
    """What to call the source in a message, and the rows that may be its header, from the top."""
    checks.instance(source, "data", (str, os.PathLike, pd.DataFrame), f"the path of a {_KINDS} file, or a DataFrame")
    path = None if isinstance(source, pd.DataFrame) else Path(source).expanduser()
    if path and not path.is_file():
        raise FileNotFoundError(f"data must be the path of a {_KINDS} file, got {str(path)!r}, which is not a file")
    if path and path.suffix.lower() in (".xlsx", ".xlsm"):
        return str(path), list(_workbook_headers(path, sheet))
    checks.require(sheet is None, "sheet", "left out unless the file is an .xlsx workbook", sheet)
    if path is None:
        return "the DataFrame", [_frame_header(source)]
    if path.suffix.lower() in (".parquet", ".parq", ".pq"):
        with _reading(path, "a Parquet file"):
            return str(path), [_frame_header(pd.read_parquet(path))]
    return str(path), _text_headers(path)

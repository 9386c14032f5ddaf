"""Numbers as people write them: with decimal commas, grouped thousands, currency signs and percent signs."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxgames.data.files import is_text
from jaxgames.data.table import Table
from jaxgames.problem import checks

_DECORATION = re.compile(r"[$€£¥₹]|^(USD|EUR|GBP)|(USD|EUR|GBP)$")
_SPACED_GROUP = re.compile(r"(?<=\d)[\s'’](?=\d{3}(\D|$))")
_OTHER = {".": ",", ",": "."}


def _spelling(decimal: str) -> re.Pattern[str]:
    mark, group = re.escape(decimal), re.escape(_OTHER[decimal])
    return re.compile(rf"[+-]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?")


_SPELLINGS = {decimal: _spelling(decimal) for decimal in _OTHER}


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark with which `text` is a number."""
    text = _SPACED_GROUP.sub("", _DECORATION.sub("", unicodedata.normalize("NFKC", text)).strip()).replace("−", "-")
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    text, parts = (text[:-1].rstrip(), 100) if text.endswith("%") else (text, 1)
    return {
        decimal: float(text.replace(_OTHER[decimal], "").replace(decimal, ".")) / parts
        for decimal, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def is_number(text: str) -> bool:
    return bool(_readings(text))


def under_each_mark(texts: np.ndarray) -> np.ndarray:
    """(rows, 2): the values with a decimal point and with a decimal comma; NaN where that gives no number."""
    # Time stamps are all different, and too many for patterns.
    if all(map(str.isdecimal, texts)):
        return np.repeat(texts.astype(float)[:, None], 2, 1)
    codes, distinct = pd.factorize(texts)
    return np.array([(r.get(".", np.nan), r.get(",", np.nan)) for r in map(_readings, distinct)])[codes]


def read_numbers(table: Table, columns: Sequence[str], decimal: str | None = None) -> dict[str, np.ndarray]:
    """The columns as floats. A missing value is NaN.

    One decimal mark holds for all columns; unless it is given, the cells must settle which.
    """
    if decimal is not None:
        checks.one_of(decimal, "decimal", _OTHER)
    parsed, given = {}, {column: ~table.missing(column) for column in columns}
    for column in (column for column in columns if is_text(table.cells[column])):
        texts = table.cells[column][given[column]]
        parsed[column] = pd.DataFrame(under_each_mark(texts.to_numpy(object)), texts.index, [".", ","])
        if column in table.stored:
            stored = table.stored[column][texts.index]
            parsed[column] = parsed[column].mask(stored.notna(), stored, axis=0)
        if (bad := parsed[column].isna().all(axis=1)).any():
            table.refuse(column, bad, "is not a number")
    failures = {mark: sum(int(values[mark].isna().sum()) for values in parsed.values()) for mark in _OTHER}
    if decimal is None and not any(failures.values()) and not table.header.point_is_decimal:
        for column, values in parsed.items():
            if (unclear := values["."] != values[","]).any():
                table.refuse(column, unclear, "may have a decimal mark or a thousands mark; set decimal to '.' or ','")
    decimal = decimal or min(failures, key=lambda mark: failures[mark])
    numbers = {c: parsed[c][decimal] if c in parsed else table.cells[c][given[c]].astype(float) for c in columns}
    for column, values in numbers.items():
        if (bad := ~np.isfinite(values)).any():
            table.refuse(column, bad, f"is not a finite number with the decimal mark {decimal!r} that the table uses")
    return {column: values.reindex(table.cells.index).to_numpy() for column, values in numbers.items()}

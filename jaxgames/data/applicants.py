"""A table of applicants: numeric features and a yes-or-no outcome."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxgames.data.headers import simplify
from jaxgames.data.numbers import is_number, read_numbers
from jaxgames.data.table import is_text, read_table
from jaxgames.problem import checks

_OUTCOMES = {"1": 1.0, "yes": 1.0, "true": 1.0, "0": 0.0, "no": 0.0, "false": 0.0}


@dataclasses.dataclass(frozen=True, eq=False)
class Applicants:
    """`features` is (applicants, len(names)), standardised; `labels` holds 0 and 1."""

    features: np.ndarray
    labels: np.ndarray
    names: tuple[str, ...]


def read_applicants(
    source: Any,
    label: str = "label",
    *,
    features: Sequence[str] | None = None,
    most_negatives: int | None = None,
    decimal: str | None = None,
) -> Applicants:
    """Read a path or DataFrame, drop the rows with a missing value, and standardise the features.

    Args:
        label: the column of outcomes: 0 and 1, no and yes, or false and true.
        features: the columns to use. By default, every other named column of numbers, except one called id.
        most_negatives: after standardising, keep only this many of the rows with label 0, from the top.
        decimal: "." or ","; needed only when no number in the table settles it.
    """
    checks.instance(features, "features", (list, tuple, type(None)), "a list of column names")
    table = read_table(source, [{name: (name,) for name in (label, *(features or ()))}], others=features is None)

    def is_feature(name: str) -> bool:
        values = table.cells[name][~table.missing(name)].head(100)
        numeric = values.map(is_number).mean() > 0.5 if is_text(values) else values.dtype.kind in "fiub"
        return bool(len(values) and numeric and simplify(name) != "id")

    names = list(features or (name for name in table.cells if name != label and is_feature(name)))
    if not names:
        raise ValueError(f"{table.source} must have a column of numbers besides {label!r}, got none")
    if ignored := [name for name in table.cells if name not in (label, *names)]:
        table.say(f"ignored the columns {ignored}, which are not numeric features")
    table.drop_incomplete([label, *names])
    if is_text(table.cells[label]):
        table.cells[label] = table.cells[label].map(
            lambda text: f"{_OUTCOMES[text.casefold()]:g}" if text.casefold() in _OUTCOMES else text
        )
    numbers = read_numbers(table, [label, *names], decimal)
    labels, values = numbers[label], np.stack([numbers[name] for name in names], 1)
    if (bad := ~pd.Series(labels, table.cells.index).isin([0, 1])).any():
        table.refuse(label, bad, "must be 0 or 1")
    if constant := [name for name, column in zip(names, values.T, strict=True) if np.ptp(column) == 0]:
        raise ValueError(
            f"{table.source}: feature {constant[0]!r} must vary, got one value; leave it out with features="
        )
    kept = np.ones(len(labels), bool)
    if most_negatives is not None:
        kept = (labels == 1) | (np.cumsum(labels == 0) <= checks.count(most_negatives, "most_negatives"))
    return Applicants(((values - values.mean(0)) / values.std(0))[kept], labels[kept], tuple(names))

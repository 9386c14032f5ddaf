"""A table of applicants: their features, and whether each failed."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxgames.data.features import indicators, is_numeric, why_ignored
from jaxgames.data.files import Source, as_text
from jaxgames.data.headers import NamedColumns, Wanted, listed
from jaxgames.data.names import read_names
from jaxgames.data.numbers import read_numbers, under_each_mark
from jaxgames.data.table import Table, is_blank, read_table
from jaxgames.problem import checks

type Outcome = str | float | bool

_SPELLINGS = {"yes": "1", "true": "1", "no": "0", "false": "0"}


@dataclasses.dataclass(frozen=True, eq=False)
class Applicants:
    """What `jg.games.admissions` needs of a table.

    Attributes:
        features: (applicants, len(names)), standardised.
        labels: 1 for a failure, and 0 for a success.
        names: the column of each feature, or "column=value" for a category.

    Example:
        >>> import numpy as np
        >>> applicants = jg.data.Applicants(np.array([[-1.0], [1.0]]), np.array([1.0, 0.0]), ("grade",))
        >>> jg.games.admissions(applicants).params["features"]
        ('grade',)
    """

    features: np.ndarray
    labels: np.ndarray
    names: tuple[str, ...]


def _options(*roles: str) -> str:
    return " and ".join(f"{role}=" for role in roles)


def _outcomes(texts: Sequence[str]) -> list[str]:
    """Labels in a form in which 1, 1.0, yes and TRUE are the same."""
    texts = [" ".join(text.casefold().split()).rstrip(".") for text in texts]
    numbers = under_each_mark(np.array(texts, object))
    numbers = np.where(np.isnan(numbers[:, 0]), numbers[:, 1], numbers[:, 0])
    return [_SPELLINGS.get(t, t) if np.isnan(n) else f"{n:.15g}" for t, n in zip(texts, numbers, strict=True)]


def _failures_by_value(table: Table, label: str, success: Outcome | None) -> np.ndarray:
    codes, names = read_names(table.cells[label])
    outcomes = pd.Series(np.array(_outcomes(names), object)[codes], table.cells.index)
    counts = outcomes.value_counts()
    if len(counts) > 2:
        common = [names[codes[(outcomes == outcome).argmax()]] for outcome in counts.index[:2]]
        table.refuse(
            label,
            ~outcomes.isin(counts.index[:2]),
            f"is a third value, beside {listed(common)}; correct it, or divide a number with threshold=",
        )
    if success is None and not set(counts.index) <= {"0", "1"}:
        raise ValueError(f"{table.source}: {label!r} has the values {listed(names)}; set success= to one of them")
    good = "0" if success is None else _outcomes([str(success)])[0]
    if success is not None and good not in counts:
        raise ValueError(f"success must be a value of {label!r}, {listed(names, last='or')}, got {success!r}")
    return (outcomes != good).to_numpy()


def _failures_by_threshold(values: np.ndarray, threshold: float, success: Outcome | None) -> np.ndarray:
    checks.require(success in (None, "above", "below"), "with a threshold, success", "'above' or 'below'", success)
    threshold = checks.scalar(threshold, "threshold")
    expected = f"above the lowest label, {values.min():g}, and at most the highest, {values.max():g}"
    checks.require(values.min() < threshold <= values.max(), "threshold", expected, threshold)
    return (values < threshold) != (success == "below")


def _choose_features(table: Table) -> dict[str, bool]:
    """The columns to use, and whether each is one of numbers."""
    categories = table.roles.get("categories", [])
    named = [*table.roles.get("features", []), *categories]
    chosen, ignored = {}, dict[str, list[str]]()
    others = [column for column in table.roles["others"] if column not in table.roles["label"]]
    for column in dict.fromkeys(named if "features" in table.roles else [*others, *named]):
        numeric = column not in categories and is_numeric(table, column)
        if column not in named and (reason := why_ignored(table, column, numeric)):
            ignored.setdefault(reason, []).append(column)
        else:
            chosen[column] = numeric
    for reason, columns in ignored.items():
        table.say(f"ignored the columns {columns}, which {reason}; to use one, list it in features=")
    return chosen


def read_applicants(
    source: Source,
    label: str = "label",
    *,
    success: Outcome | None = None,
    threshold: float | None = None,
    features: Sequence[str] | None = None,
    categories: Sequence[str] | None = None,
    columns: NamedColumns | None = None,
    most_negatives: int | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Applicants:
    """Read a path or DataFrame, drop the rows with a missing number or label, and standardise the features.

    A column of text becomes a feature of 0 and 1 for each of its values but the most common. A blank is one such value.

    Args:
        label: the column of outcomes. It has two values, unless `threshold` is given.
        success: the value that is a success. It may be left out if failures are 1, yes or true, and successes 0, no or
            false. With `threshold`, it is "above" (the default) or "below".
        threshold: divides a label of numbers. The threshold itself counts as above.
        features: the columns to use. By default all others, but for row numbers, identifiers, free text and constants.
        categories: columns of numbers that are codes, to be read as text is.
        columns: the same choices as a dict, with the keys "label", "features" and "categories".
        most_negatives: after standardising, keep only this many of the successes, from the top.
        decimal: "." or ","; needed only when no number in the table settles it.
        sheet: the sheet of a workbook; needed only when several have such a table.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"grade": [3.9, 2.1, 3.2], "field": ["art", "law", "art"], "result": list("PFP")})
        >>> applicants = jg.data.read_applicants(table, "result", success="P")
        >>> applicants.names, applicants.labels.tolist()
        (('grade', 'field=law'), [0.0, 1.0, 0.0])
    """
    for name, given in (("features", features), ("categories", categories)):
        checks.instance(given, name, (list, tuple, type(None)), "a list of column names")
    checks.instance(columns, "columns", (Mapping, type(None)), "a dict from roles to column names")
    lists = {role: names for role, names in (("features", features), ("categories", categories)) if names}
    named = {"label": label, **lists, **(columns or {})}
    optional = {"features": (), "categories": ()}
    # The first column is always read, since that is where a row of totals says what it is.
    others = 1 if "features" in named else None
    wanted = Wanted([{"label": ()}], optional, named, optional, named.keys(), others, _options)
    table = read_table(source, wanted, sheet)
    (label,) = table.roles["label"]
    table.drop_summaries(next(iter(table.roles["others"]), label), only_last=True)
    # A row without a label may be a footnote, which says nothing of what a column holds.
    labelled = table.cells[~is_blank(table.cells[label])]
    chosen = _choose_features(dataclasses.replace(table, cells=labelled))
    if label in chosen:
        raise ValueError(f"the label {label!r} cannot also be a feature; leave it out of features=")
    numeric = [column for column in chosen if chosen[column]]
    # Of two labels such as + and -, or fraud and none, neither marks a missing value.
    written = as_text(labelled[label])
    has_two = success is not None and threshold is None and written.nunique() == 2
    table.drop_incomplete([label, *numeric], names=[label] * has_two)
    numbers = read_numbers(table, numeric + [label] * (threshold is not None), decimal)
    if threshold is None:
        failures = _failures_by_value(table, label, success)
    else:
        failures = _failures_by_threshold(numbers[label], threshold, success)
    if failures.all() or not failures.any():
        raise ValueError(f"{table.source}: {label!r} must have successes and failures in the complete rows, got one")

    values, constant = dict[str, np.ndarray](), []
    for column in chosen:
        found = {column: numbers[column]} if chosen[column] else indicators(table, column)
        if any(map(np.ptp, found.values())):
            values |= found
        else:
            constant.append(column)
    if constant and "features" in named:
        raise ValueError(f"{table.source}: feature {constant[0]!r} must vary, got one value; leave it out of features=")
    if constant:
        table.say(f"ignored the columns {constant}, which have one value")
    if not values:
        raise ValueError(f"{table.source} must have a column of features besides {label!r}, got none")
    kept = np.ones(len(failures), bool)
    if most_negatives is not None:
        kept = failures | (np.cumsum(~failures) <= checks.count(most_negatives, "most_negatives"))
    matrix = np.stack(list(values.values()), 1)
    return Applicants(((matrix - matrix.mean(0)) / matrix.std(0))[kept], failures[kept].astype(float), tuple(values))

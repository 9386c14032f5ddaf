"""Find the header row of a table, and the wanted columns in it."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from jaxgames.problem import checks

# For each column, the headers that it may go by.
Columns = Mapping[str, Sequence[str]]


def simplify(header: Any) -> str:
    """A header without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(header)).casefold())


def _match(headers: Sequence[Any], columns: Columns) -> dict[str, list[int]]:
    """The positions of each column, under the first of its names that is present."""
    simple = list(map(simplify, headers))
    found = {
        name: next((alias for alias in map(simplify, aliases) if alias in simple), None)
        for name, aliases in columns.items()
    }
    return {name: [k for k, header in enumerate(simple) if header == alias] for name, alias in found.items() if alias}


def find_header(
    source: str, candidates: list[tuple[Any, list[Any]]], layouts: Sequence[Columns], optional: Columns, others: bool
) -> tuple[Any, list[Any], dict[str, int]]:
    """The first candidate row that has all columns of a layout: its tag, its headers and the columns' positions."""
    for tag, headers in candidates:
        for layout in layouts:
            if len(_match(headers, layout)) == len(layout):
                found = _match(headers, {**layout, **optional})
                taken = {k for positions in found.values() for k in positions}
                for k, header in enumerate(headers if others else ()):
                    if k not in taken and simplify(header) and not simplify(header).startswith("unnamed"):
                        found.setdefault(str(header).strip(), []).append(k)
                if twice := [name for name, positions in found.items() if len(positions) > 1]:
                    raise ValueError(f"{source} must have one column for {twice[0]}, got {len(found[twice[0]])}")
                return tag, headers, {name: positions[0] for name, positions in found.items()}
    pairs = [(headers, layout) for _, headers in candidates or [(None, [])] for layout in layouts]
    headers, layout = max(pairs, key=lambda pair: (len(_match(*pair)), len(pair[0])))
    wanted = " or ".join(str(list(each)) for each in layouts)
    absent = [repr(name) for name in layout if name not in _match(headers, layout)]
    raise ValueError(
        f"{source} has no column {' or '.join(absent)}: it must have {wanted}, "
        f"got {checks.describe(headers) if len(headers) > 30 else headers}"
    )

"""Find the header row of a table, and the wanted columns in it."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence

from jaxgames.problem import checks

# A role is what a column is used for, such as "price". For each role, the headers that it goes by.
type Layout = Mapping[str, Sequence[str]]
# The user's own choice of a column, or of several, for some roles.
type NamedColumns = Mapping[str, str | Sequence[str]]

_UNIT = re.compile(r"[(\[].*[)\]]\s*$")
_MOST_LISTED = 100


def simplify(header: object) -> str:
    """A header without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(header)).casefold())


def listed(names: Sequence[object], most: int = 6, last: str = "and") -> str:
    """Names for a message, as in 'a', 'b' and 'c'."""
    shown = [repr(name) for name in names[:most]] + [f"{len(names) - most:,} more"] * (len(names) > most)
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else "".join(shown) or "none"


def positions_of(name: str, headers: Sequence[str]) -> list[int]:
    """Where a column that the user named is: as spelled, or else apart from case, spacing and punctuation."""
    exact = [k for k, header in enumerate(headers) if header == name.strip()]
    simple = simplify(name)
    return exact or [k for k, header in enumerate(headers) if simple and simplify(header) == simple]


def columns_option(*roles: str) -> str:
    return "columns={" + ", ".join(f"{role!r}: NAME" for role in roles) + "}"


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What a reader looks for in a table.

    Attributes:
        layouts: the table must have all roles of one of these. The first that it has is used.
        optional: roles that it may have besides.
        named: the user's choices, which replace the usual headers of a role.
        several: the roles for which the user may name more than one column.
        by_header: the roles whose columns keep their headers as their names, even if there is only one.
            Only these roles may share a column.
        others: how many columns with a header to read from the left, under the role "others". None reads all.
        remedy: tells how to name the column of each role that it is given.
    """

    layouts: Sequence[Layout]
    optional: Layout = dataclasses.field(default_factory=dict)
    named: NamedColumns = dataclasses.field(default_factory=dict)
    several: Collection[str] = ()
    by_header: Collection[str] = ()
    others: int | None = 0
    remedy: Callable[..., str] = columns_option

    def __post_init__(self) -> None:
        checks.instance(self.named, "columns", Mapping, "a dict from roles to column names")
        roles = dict.fromkeys(role for layout in (*self.layouts, self.optional) for role in layout)
        for role in self.named:
            checks.one_of(role, "each key of columns", roles)
            names = self.names(role)
            expected = "a column's name" + " or a list of them" * (role in self.several)
            checks.require(len(names) == 1 or (bool(names) and role in self.several), role, expected, names)

    def names(self, role: str) -> list[str]:
        names = self.named.get(role, ())
        return [
            str(name) for name in (names if isinstance(names, Collection) and not isinstance(names, str) else [names])
        ]

    def _named(self, role: str, headers: Sequence[str]) -> list[tuple[str, list[int]]]:
        """Each name given for a role, and where it is. A comma parts names, unless it belongs to a header."""
        names = []
        for name in self.names(role):
            parts = [part.strip() for part in name.split(",") if part.strip()]
            names += parts if role in self.several and parts and not positions_of(name, headers) else [name]
        return [(name, positions_of(name, headers)) for name in names]

    def _fitting(self, layout: Layout, headers: Sequence[str]) -> dict[str, list[tuple[str, list[int]]]]:
        """For each role, the name of each column that it needs, and all positions that fit that name."""
        found = {role: self._named(role, headers) for role in self.named}
        taken = {k for columns in found.values() for _, positions in columns for k in positions}
        free = {k: header for k, header in enumerate(headers) if k not in taken}
        plain, unitless = (
            {k: simplify(h) for k, h in free.items()},
            {k: simplify(_UNIT.sub("", h)) for k, h in free.items()},
        )
        for role, aliases in {**layout, **self.optional}.items():
            usual = set(map(simplify, aliases))
            positions = [k for k in free if plain[k] in usual] or [k for k in free if unitless[k] in usual]
            if not positions and role in layout:
                # A column that was named for another role is then reported as such, and not as missing.
                positions = [k for k in taken if simplify(headers[k]) in usual]
            if role not in found and (positions or role in layout):
                found[role] = [(role, positions)]
        return found

    def _possible_layouts(self) -> list[Layout]:
        possible = [layout for layout in self.layouts if self.named.keys() <= {*layout, *self.optional}]
        checks.require(bool(possible), "columns", "for one kind of table", list(self.named))
        return possible

    def find(self, source: str, headers: Sequence[str]) -> dict[str, list[int]] | None:
        """The positions of each role's columns, or None if this row is not the header."""
        for layout in self._possible_layouts():
            found = self._fitting(layout, headers)
            if all(positions for columns in found.values() for _, positions in columns):
                return self._one_each(source, headers, found)
        return None

    def _one_each(
        self, source: str, headers: Sequence[str], found: dict[str, list[tuple[str, list[int]]]]
    ) -> dict[str, list[int]]:
        for role, columns in found.items():
            for rivals in ([headers[k] for k in positions] for _, positions in columns if len(positions) > 1):
                remedy = "rename one" if len(set(rivals)) == 1 else f"choose one with {self.remedy(role)}"
                raise ValueError(
                    f"{source} must have one column for {role}, got {len(rivals)}: {listed(rivals)}; {remedy}"
                )
        chosen = {role: [positions[0] for _, positions in columns] for role, columns in found.items()}
        for pair in itertools.combinations(sorted(chosen, reverse=True), 2):
            if (shared := set(chosen[pair[0]]) & set(chosen[pair[1]])) and not set(pair) <= set(self.by_header):
                raise ValueError(
                    f"the column {headers[shared.pop()]!r} cannot be both the {pair[0]} and the {pair[1]}; name another"
                )
        return chosen

    def not_found(self, source: str, rows: Sequence[Sequence[str]]) -> ValueError:
        """The error for a table in which none of these rows is the header. It speaks of the row that comes closest."""

        def closeness(pair: tuple[Layout, Sequence[str]]) -> tuple[int, int]:
            found = sum(bool(positions) for columns in self._fitting(*pair).values() for _, positions in columns)
            return found, sum(cell[:1].isalpha() for cell in pair[1])

        layout, headers = max(
            ((layout, row) for row in rows or [[]] for layout in self._possible_layouts()), key=closeness
        )
        absent = [
            (role, name)
            for role, columns in self._fitting(layout, headers).items()
            for name, positions in columns
            if not positions
        ]
        return ValueError(
            f"{source} has no column {listed([name for _, name in absent], last='or')}. "
            f"Its columns are {columns_in(headers)}. Say which to use with {self.remedy(*dict(absent))}"
        )


def columns_in(headers: Sequence[str]) -> str:
    return listed([header[:60] for header in headers if header], _MOST_LISTED)

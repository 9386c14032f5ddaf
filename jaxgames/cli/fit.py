"""`jaxgames fit`: equilibrium prices from a log of prices and demand."""

import math
import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

import jaxgames as jg
from jaxgames.cli.options import Decimal, Force, Seed
from jaxgames.cli.output import Output

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from jaxgames.data import PriceLog

_COLUMNS = ["company", "location", "price", "lower", "upper"]
_WITHOUT_INSTRUMENTS = (
    "This assumes that past prices were not set in answer to swings in demand, such as a season or a holiday. If they "
    "were, these prices are biased: use --instrument to name columns that move prices and not demand, such as costs."
)
_WITH_INSTRUMENTS = (
    "This assumes that the instruments ({}) move prices, and move demand only through them. Past prices may have "
    "answered demand. F is the instruments' strength, and is weak below {}."
)


def _column(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="COLUMN", help=help)


def _typed_costs(texts: list[str]) -> list[tuple[str, float]] | None:
    """Each number of `--cost`, with its company if it names one. None if the option names columns."""
    try:
        parts = [part.rpartition("=") for text in texts for part in text.split(",")]
        return [(company.strip(), float(number)) for company, _, number in parts]
    except ValueError:
        return None


def _cost_of_each(costs: list[tuple[str, float]], companies: tuple[str, ...]) -> np.ndarray:
    from jaxgames.data.headers import listed, positions_of

    values = np.array([value for _, value in costs])
    jg.checks.finite(values, "--cost")
    if not any(name for name, _ in costs):
        if len(costs) in (1, len(companies)):
            return values
    elif sorted(positions := [positions_of(name, companies) for name, _ in costs]) == [
        [k] for k in range(len(companies))
    ]:
        return values[np.argsort(np.ravel(positions))]
    got = ",".join(f"{name}=" * bool(name) + f"{value:g}" for name, value in costs)
    raise ValueError(f"--cost must be one number, or one for each of {listed(companies, 30)}, got {got}")


def _figure(value: float) -> str:
    """At least four digits, and no exponent."""
    if not math.isfinite(value) or value == 0:
        return "-" if math.isnan(value) else f"{value:g}"
    return f"{value:.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"


def _report(table: "pd.DataFrame", instruments: list[str]) -> None:
    from jaxgames.data.fitted_pricing import LEAST_STRENGTH, LEVEL

    priced = table["price"].notna()
    counts = " to ".join(f"{count:,}" for count in sorted({*table["periods"][priced].agg(["min", "max"])}))
    print(f"Equilibrium prices from {counts} periods, with {LEVEL:.0%} intervals\n")
    shown = table.rename(columns={"instrument_f": "F"})[[*_COLUMNS, "cost", "periods", *["F"] * bool(instruments)]]
    lines = shown.to_string(index=False, float_format=_figure, na_rep="-").split("\n")
    print(*(f"{line}  {note}".rstrip() for line, note in zip(lines, ["", *table["note"]], strict=True)), sep="\n")
    assumption = (
        _WITH_INSTRUMENTS.format(", ".join(instruments), LEAST_STRENGTH) if instruments else _WITHOUT_INSTRUMENTS
    )
    print(f"\n{textwrap.fill(assumption, 100)}")
    for rows, problem in [
        (~priced, "are not given; the table says why"),
        (table["instrument_f"] < LEAST_STRENGTH, "rest on weak instruments, so nothing bounds their error"),
        (
            table["note"].str.contains("no upper bound"),
            "have no upper bound: the log needs more periods, or larger price changes",
        ),
        (
            table["note"].str.contains("outside the past"),
            "lie outside those in the log, where demand may not be linear",
        ),
    ]:
        if rows.any():
            warnings.warn(f"{rows.sum():,} of {len(table):,} prices {problem}", stacklevel=1)


def _no_prices(table: "pd.DataFrame") -> ValueError:
    """The error for a log that gives no price at all, with the first few reasons."""
    from jaxgames.data.headers import listed

    places = dict[str, dict[str, None]]()
    for row in table.itertuples():
        cost = f" for {row.company} at a cost of {row.cost:g}: its fitted demand there is below zero"
        places.setdefault(row.note + cost * row.note.endswith("profitable"), {})[row.location] = None
    reasons = [f"at {listed(list(at), 3)}, " * (list(at) != ["all"]) + reason for reason, at in places.items()]
    more = [f"and {len(reasons) - 5:,} more"] * (len(reasons) > 5)
    return ValueError("\n  ".join(["the log gives no equilibrium prices:", *reasons[:5], *more]))


def _draw(log: "PriceLog", table: "pd.DataFrame") -> "Axes":
    from jaxgames.plot.prices import past_and_equilibrium

    company, location = ({name: k for k, name in enumerate(names)} for names in (log.companies, log.locations))
    table = table.sort_values("location", key=lambda names: names.map(location), kind="stable")
    past = [log.prices[:, company[row.company], location[row.location]] for row in table.itertuples()]
    return past_and_equilibrium(table, [prices[~np.isnan(prices)] for prices in past])


def fit(
    file: Annotated[Path, typer.Argument(help="A CSV, .xlsx or Parquet table of past prices and demand.")],
    period: Annotated[list[str] | None, _column("The period or date; or several, such as year,week.")] = None,
    company: Annotated[str | None, _column("The company or brand.")] = None,
    location: Annotated[str | None, _column("The store or region, if there are several.")] = None,
    price: Annotated[list[str] | None, _column("The price; or a column for each company, parted by commas.")] = None,
    demand: Annotated[list[str] | None, _column("The units sold; or a column for each company.")] = None,
    cost: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COSTS",
            help="The cost of one unit: a number, one for each company (2,3 or A=2,B=3), or columns, whose mean is "
            "taken. By default 0.",
        ),
    ] = None,
    instrument: Annotated[list[str] | None, _column("Columns that move prices and not demand.")] = None,
    dense: Annotated[bool, typer.Option("--dense", help="Let prices move demand at other locations too.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write equilibrium.csv, details.csv and prices.png here.")
    ] = None,
    seed: Seed = 0,
    decimal: Decimal = None,
    dayfirst: Annotated[
        bool | None, typer.Option("--dayfirst/--monthfirst", help="For a table whose dates leave it open.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="For a workbook with several tables.")] = None,
    force: Force = False,
) -> None:
    """Fit linear demand to past prices, and print the equilibrium prices with 95% intervals.

    Each company maximises (price − cost) × demand. Columns called period (or date, or week), company, location, price
    and demand (or quantity) are found without being named.

    \b
    Example:
        jaxgames fit sales.xlsx --company brand --location store --demand units --cost wholesale --out results
    """
    from jaxgames.data.fitted_pricing import equilibrium_prices

    output = out and Output(out, ["equilibrium.csv", "details.csv", "prices.png"], force)
    typed = _typed_costs(cost or ["0"])
    named = {"period": period, "company": company, "location": location, "price": price, "demand": demand}
    named |= {"cost": None if typed else cost, "instrument": instrument}
    columns = {role: names for role, names in named.items() if names}
    log = jg.data.read_price_log(file, columns=columns, dayfirst=dayfirst, decimal=decimal, sheet=sheet)
    costs = _cost_of_each(typed or [], log.companies)[:, None] if log.costs is None else log.costs
    table = equilibrium_prices(log, costs, dense, seed)
    if table["price"].isna().all():
        raise _no_prices(table)
    _report(table, instrument or [])
    if output:
        output.table("equilibrium.csv", table[_COLUMNS])
        output.table("details.csv", table)
        output.figure("prices.png", lambda: _draw(log, table))
        output.finish()

"""`jaxgames fit`: equilibrium prices from a log of prices and demand."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

import jaxgames as jg
from jaxgames.cli.options import Decimal, Force, Seed
from jaxgames.cli.output import Output
from jaxgames.problem import checks


def fit(
    file: Annotated[
        Path, typer.Argument(help="A CSV table: period (or date), company, price, demand, and perhaps location.")
    ],
    cost: Annotated[float, typer.Option(help="The cost of serving one unit of demand.")] = 0.0,
    dense: Annotated[bool, typer.Option("--dense", help="Let prices move demand at other locations too.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write equilibrium.csv here.")] = None,
    seed: Seed = 0,
    decimal: Decimal = None,
    force: Force = False,
) -> None:
    """Fit linear demand to past prices, and print the equilibrium prices with 95% intervals.

    Each company maximises (price − cost) × demand. The past prices must have varied apart from each other, and not in
    answer to the demand of the same period.
    """
    import pandas as pd

    from jaxgames.games.fitted_pricing import LEVEL, equilibrium_prices

    checks.finite(cost, "--cost")
    output = out and Output(out, ["equilibrium.csv"], force)
    log = jg.data.read_price_log(file, decimal=decimal)
    point, (lower, upper) = equilibrium_prices(log, cost, "dense" if dense else "diagonal", seed)
    index = pd.MultiIndex.from_product([log.companies, log.locations], names=["company", "location"])
    table = pd.DataFrame({"price": point.ravel(), "lower": lower.ravel(), "upper": upper.ravel()}, index).reset_index()
    print(f"Equilibrium prices from {len(log.prices):,} periods, with {LEVEL:.0%} intervals\n")
    print(table.to_string(index=False, float_format=lambda value: f"{value:#.4g}"))
    if outside := int(((point < log.prices.min(0)) | (point > log.prices.max(0))).sum()):
        warnings.warn(
            f"{outside} of {point.size} prices lie outside those in the log, where demand may not be linear",
            stacklevel=1,
        )
    if output:
        output.table("equilibrium.csv", table)
        output.finish()

"""`jaxgames rideshare`: the poster's two results."""

import sys
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import jaxgames as jg
from jaxgames.cli.options import Decimal, Force, Seed
from jaxgames.cli.output import Output

METHODS = {
    "derivative-free": lambda schedule: jg.derivative_free(schedule, radius=5.0),
    "stochastic gradient": jg.stochastic_gradient,
    "adaptive gradient": lambda schedule: jg.adaptive_gradient(schedule, 6.0, probe="normal", structure="diagonal"),
}
OFFSET = 5


def _tuned(game: jg.Game, method: Any, key: jax.Array, observations: int, seeds: int) -> tuple[float, Any]:
    def algorithm(scale: float) -> Any:
        return method(jg.schedules.inverse_time(scale, OFFSET))

    # Good scales are near the inverse of the game's curvature, which is about this.
    curvature = 1 + 0.1 * np.mean(game.params["mean_demand"]) * 10 / game.params["price"]
    grid = {"scale": np.geomspace(0.01, 30, 16) / curvature}
    tuning_key, final_key = jax.random.split(key)
    scale = jg.sweep(game, algorithm, tuning_key, seeds=32, observations=observations, grid=grid).best()["scale"]
    # Fresh seeds, since the winner of the tuning is flattered by its own.
    # The adaptive method takes two observations in each step, so even counts are where all methods have just moved.
    record = [0, *2 * np.rint(np.geomspace(1, observations // 2, 199)), observations]
    return scale, jg.sweep(game, algorithm(scale), final_key, seeds=seeds, observations=observations, record=record)


def rideshare(
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="A table of daily counts or raw quotes.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("rideshare-results"),
    price: Annotated[float, typer.Option(help="The nominal price whose rows of --data are used.")] = 10,
    observations: Annotated[int, typer.Option(min=2, help="The budget of each company in each run.")] = 10_000,
    seeds: Annotated[int, typer.Option(min=2, help="Runs to average.")] = 128,
    seed: Seed = 0,
    decimal: Decimal = None,
    dayfirst: Annotated[bool | None, typer.Option("--dayfirst/--monthfirst", help="How to read 01/02/2024.")] = None,
    timezone: Annotated[str, typer.Option(help="Where days begin, for time stamps.")] = "UTC",
    column: Annotated[
        list[str] | None, typer.Option(metavar="ROLE=NAME", help="Names the column of --data that has this role.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of --data, if it is a workbook.")] = None,
    force: Force = False,
) -> None:
    """Tune and compare the poster's three methods on the ride-share game.

    Writes revenue.png and convergence.png, and their numbers as CSV. Without --data, demand is normal with the moments
    of two weeks in Boston.
    """
    import pandas as pd

    output = Output(out, ["revenue.png", "revenue.csv", "convergence.png", "convergence.csv"], force)
    if any("=" not in named for named in column or ()):
        raise typer.BadParameter(f"expected ROLE=NAME, such as rides=Trips, got {column}", param_hint="--column")
    columns = {role: name for role, _, name in (named.partition("=") for named in column or ())}
    rides = data and jg.data.read_rides(
        data, columns=columns, price=price, timezone=timezone, dayfirst=dayfirst, decimal=decimal, sheet=sheet
    )
    game = jg.games.rideshare(rides, price=price)
    companies, locations = game.params["companies"], game.params["locations"]
    noise = f"{len(rides.days)} recorded days" if rides else "normal noise with the Boston moments"
    print(f"{len(companies)} companies, {len(locations)} locations, {noise}")
    x, scales, results = np.asarray(jg.nash(game).x), {}, {}
    for number, (name, method) in enumerate(METHODS.items(), 1):
        print(f"[{number}/{len(METHODS)}] tuning and running: {name}", file=sys.stderr, flush=True)
        scales[name], results[name] = _tuned(game, method, jax.random.key(seed), observations, seeds)

    print(f"\n{'method':22}{'step size':20}squared distance to Nash after {observations:,} observations")
    for name, result in results.items():
        mean, error = (float(values["squared_distance"][-1]) for values in (result.mean, result.stderr))
        print(f"{name:22}{f'{scales[name]:.2g} / (t + {OFFSET})':20}{mean:.3g} ± {error:.2g}")
    change = jg.games.revenue_change(game, x)
    print(
        "\nChange in daily revenue at Nash: "
        + ", ".join(f"{c} {v:+,.0f}" for c, v in zip(companies, change.sum(1), strict=True))
    )
    print("The loss counts only the surcharge, so revenue can fall.")

    index = pd.MultiIndex.from_product([companies, locations], names=["company", "location"])
    output.table(
        "revenue.csv",
        pd.DataFrame({"nash_surcharge": x.ravel(), "revenue_change": change.ravel()}, index).reset_index(),
    )
    curves = pd.concat(
        {name: r.to_dataframe().assign(step_scale=scales[name]) for name, r in results.items()}, names=["method"]
    )
    output.table("convergence.csv", curves.reset_index(level=0))
    output.figure("revenue.png", lambda: jg.plot.revenue(game))
    output.figure("convergence.png", lambda: jg.plot.convergence(results))
    output.finish()

"""`jaxgames sweep`: any game and algorithm over a grid."""

import ast
import contextlib
import functools
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import jaxgames as jg
from jaxgames.cli.options import Force, Seed
from jaxgames.cli.output import Output
from jaxgames.problem import checks
from jaxgames.sweeps.grid import parameters

GAMES = ("rideshare", "cournot", "admissions", "strategic_prediction", "random_monotone")
ALGORITHMS = (
    "stochastic_gradient",
    "derivative_free",
    "adaptive_gradient",
    "certainty_equivalent",
    "repeated_gradient",
    "repeated_retraining",
    "extragradient",
    "optimistic_gradient",
)
_SPACINGS: dict[str, Any] = {"log": np.geomspace, "lin": np.linspace}
_FILES = ["result.nc", "curves.csv", "convergence.png", "final_error.png", "heatmap.png"]


def _function(name: str, what: str, built_in: tuple[str, ...], module: Any) -> Any:
    file, _, attribute = name.rpartition(":")
    if not file:
        checks.one_of(name.replace("-", "_"), f"{what}, unless it is file.py:function,", built_in)
        return getattr(module, name.replace("-", "_"))
    file = os.path.expanduser(file)
    if not Path(file).is_file():
        raise FileNotFoundError(f"{what} must name a Python file, got {file!r}, which is not a file")
    # As when the file is run, it can import its neighbours.
    sys.path.insert(0, str(Path(file).resolve().parent))
    defined = runpy.run_path(file, run_name=Path(file).stem)
    if attribute not in defined:
        raise ValueError(f"{what} must name something that {file} defines, got {attribute!r}")
    return defined[attribute]


def _value(text: str) -> Any:
    text = text.strip()
    if text.lower() in ("true", "false", "none", "inf"):
        return {"true": True, "false": False, "none": None, "inf": np.inf}[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _values(text: str) -> Any:
    spacing, _, rest = text.partition(":")
    if spacing not in _SPACINGS:
        values = {part.strip(): _value(part) for part in text.split(",") if part.strip()}
        return values if None in values.values() else list(values.values())
    try:
        start, stop, count = rest.split(":")
        return _SPACINGS[spacing](float(start), float(stop), int(count))
    except ValueError as error:
        raise ValueError(f"a range in --grid must look like {spacing}:1e-4:1e-1:16, got {text!r}") from error


def _assignments(texts: list[str] | None, option: str) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    names = [name.strip().replace("-", "_") for name, _, _ in pairs]
    for name, (_, _, value), text in zip(names, pairs, texts or (), strict=True):
        checks.require(bool(name and value) and names.count(name) == 1, option, "NAME=VALUE, with each name once", text)
    return {name: value for name, (_, _, value) in zip(names, pairs, strict=True)}


@contextlib.contextmanager
def _pointing_into(*names: str) -> Iterator[None]:
    """In place of a traceback, name the line of the user's file that an error came through."""
    files = {os.path.expanduser(name.rpartition(":")[0]) for name in names}
    try:
        yield
    except Exception as error:
        for frame in [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files][-1:]:
            error.add_note(f"At {frame.filename}, line {frame.lineno}: {frame.line}")
        raise


def _report(result: Any, output: Output) -> None:
    print(result)
    result.save(output.path("result.nc"))
    output.table("curves.csv", result.to_dataframe())
    if result.reference is not None:
        if result.diverged.size <= 64:
            output.figure("convergence.png", lambda: jg.plot.convergence(result))
        if result.axes:
            output.figure("final_error.png", lambda: jg.plot.final_error(result))
        if len(result.axes) == 2:
            output.figure("heatmap.png", lambda: jg.plot.heatmap(result))
    output.finish()
    if result.diverged.all():
        raise RuntimeError("every cell has a run that diverged; try smaller step sizes")
    if result.reference is not None and result.axes and not result.info["game_axes"]:
        try:
            best = result.best()
        except ValueError as error:
            # The work is done and saved, so distances that cannot be ranked are no failure.
            warnings.warn(str(error), stacklevel=1)
        else:
            print("Best:", ", ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in best.items()))


def sweep(
    game: Annotated[str, typer.Argument(help=f"{', '.join(GAMES)}, or file.py:function.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write result.nc, curves.csv and the figures.")],
    algorithm: Annotated[
        str, typer.Option(metavar="NAME", help=f"{', '.join(ALGORITHMS)}, or file.py:function.")
    ] = ALGORITHMS[0],
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUES", help="An axis: a,b,c or log:START:STOP:COUNT or lin:START:STOP:COUNT. Repeatable."
        ),
    ] = None,
    fixed: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="A fixed parameter, such as radius=5 or data=rides.csv. Repeatable."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs in each cell.")] = 64,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps in each run; 1000 unless --observations is given.")
    ] = None,
    observations: Annotated[
        int | None, typer.Option(min=1, help="The budget in observations, instead of --steps.")
    ] = None,
    seed: Seed = 0,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record progress here, and go on from it.")
    ] = None,
    force: Force = False,
) -> None:
    """Run an algorithm on a game over a grid and many seeds, and save the result and its figures.

    Example: jaxgames sweep rideshare --grid step_size=log:1e-5:1e-2:16 --seeds 128 --steps 1000 --out results
    """
    output = Output(out, _FILES, force)
    axes = {name: _values(text) for name, text in _assignments(grid, "--grid").items()}
    settings = {name: _value(text) for name, text in _assignments(fixed, "--set").items()}
    with _pointing_into(game, algorithm):
        makers = [_function(game, "GAME", GAMES, jg.games), _function(algorithm, "--algorithm", ALGORITHMS, jg)]
        for name in settings:
            checks.one_of(name, "a name in --set", [p for maker in makers for p in parameters(maker) if p not in axes])
        for k, maker in enumerate(makers):
            own = {name: value for name, value in settings.items() if name in parameters(maker)}
            makers[k] = functools.partial(maker, **own) if own else maker
        steps = 1000 if steps is None and observations is None else steps
        budget: dict[str, Any] = {"steps": steps, "observations": observations}
        result = jg.sweep(
            makers[0], makers[1], jax.random.key(seed), seeds=seeds, grid=axes, checkpoint=checkpoint, **budget
        )
    _report(result, output)

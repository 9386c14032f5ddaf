"""The `jaxgames` command."""

import sys
import warnings
from typing import Annotated, Any

import typer

from jaxgames.cli.fit import fit
from jaxgames.cli.rideshare import rideshare
from jaxgames.cli.sweep import sweep
from jaxgames.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (rideshare, sweep, fit):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxgames {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Learning in games whose data shifts with the players' actions."""


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 on success, 2 for a wrong command line, and 1 for any other error."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="jaxgames")
        except Exception as error:
            notes = [note for note in getattr(error, "__notes__", []) if "JAX_TRACEBACK_FILTERING" not in note]
            kind = (
                ""
                if isinstance(error, (ValueError, TypeError, OSError, RuntimeError, MemoryError))
                else f"{type(error).__name__}: "
            )
            print(f"error: {kind}{error}", *notes, sep="\n", file=sys.stderr)
            sys.exit(1)

"""Options that several commands share."""

from typing import Annotated

import typer

Force = Annotated[bool, typer.Option("--force", help="Overwrite earlier results.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed.")]
Decimal = Annotated[
    str | None, typer.Option(metavar="MARK", help="'.' or ',', for a table whose numbers leave it open.")
]

"""Save how far a sweep is, so that it can go on after being killed."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgames.results import archive
from jaxgames.run.budget import Budget
from jaxgames.run.cells import Cell, Group
from jaxgames.run.grid import Grid
from jaxgames.run.jobs import Progress
from jaxgames.run.ledger import Ledger
from jaxgames.run.program import is_self_contained
from jaxgames.run.tiling import TileShape
from jaxgames.tracing.fingerprint import array_digest, portable_digest

KIND, VERSION = "sweep checkpoint", 1


class Saved(NamedTuple):
    """`done` jobs are in the ledgers' `arrays`; `under_way` has the later ones that had started, by job number."""

    shapes: list[TileShape]
    done: int
    arrays: list[list[np.ndarray]]
    under_way: dict[int, Progress]


def identify(
    cells: list[Cell], groups: list[Group], grid: Grid, key: Any, seeds: int, budget: Budget, **options: Any
) -> dict[str, str]:
    """A digest of each thing that the results depend on, under the name that a refusal gives it."""

    def of_parts(parts: list[Any], with_numbers: bool = True) -> list[str]:
        distinct = {id(part): part for part in parts}
        texts = {
            k: f"{p.structure}{[array_digest(leaf) for leaf in p.leaves if with_numbers]}" for k, p in distinct.items()
        }
        digests = {k: portable_digest(text) for k, text in texts.items()}
        return [digests[id(part)] for part in parts]

    games, algorithms, points = map(list, zip(*cells, strict=True))
    reference = options.pop("reference")
    programs = []
    for group in groups:
        cell = cells[group.cells[0]]
        if options["metrics"] or not is_self_contained(cell.at(0)[:2]):
            captured = group.numbers[: len(group.numbers) - sum(len(part.leaves) for part in cell)]
            programs.append([repr(group.code), *map(array_digest, captured)])
    things = {
        "key": array_digest(key),
        "grid": [(name, axis.labels.tolist()) for name, axis in grid.axes.items()],
        "number of seeds": seeds,
        "budget or record": (budget.unit, budget.amount, array_digest(budget.points)),
        "game": of_parts(games),
        "algorithm": of_parts(algorithms),
        # A computed point may differ in its last digits from one machine to the next.
        "reference": (reference, of_parts(points, with_numbers=reference in ("given", "function"))),
        "schedule, optimiser or metric": programs,
        **options,
    }
    return {name: portable_digest(repr(thing)) for name, thing in things.items()}


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], identity: dict[str, str]) -> None:
        path = Path(path)
        self.path = path.with_name(f"{path.name}.{jax.process_index()}") if jax.process_index() else path
        self.identity = identity

    def load(self) -> Saved | None:
        if not self.path.exists():
            return None
        saved = archive.read(self.path, KIND, VERSION)
        for name, digest in self.identity.items():
            if saved["identity"].get(name) != digest:
                raise ValueError(
                    f"checkpoint {self.path} is from a sweep with another {name}; pass another path, or delete the "
                    "file to start afresh"
                )
        under_way = {number: Progress(*progress) for number, *progress in saved["under_way"]}
        return Saved([TileShape(*shape) for shape in saved["shapes"]], saved["done"], saved["arrays"], under_way)

    def save(self, shapes: list[TileShape], done: int, ledgers: list[Ledger], under_way: dict[int, Progress]) -> None:
        content = {
            "identity": self.identity,
            "shapes": [list(shape) for shape in shapes],
            "done": done,
            "arrays": [ledger.arrays() for ledger in ledgers],
            "under_way": [[number, *progress] for number, progress in under_way.items()],
        }
        archive.write(self.path, KIND, VERSION, content)

"""Save how far a sweep is, so that it can go on after being killed."""

import errno
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxgames.compiler import TileShape
from jaxgames.results import archive
from jaxgames.sweeps.cells import Cells, Request
from jaxgames.sweeps.jobs import Progress
from jaxgames.sweeps.seeds import Flat
from jaxgames.tracing.fingerprint import array_digest, portable_digest
from jaxgames.types import Array

KIND, VERSION = "sweep checkpoint", 2
# The things whose digests in version 1 depend on how that release traced. Running some seeds again checks them instead.
_TRACED = ("game", "algorithm", "reference", "schedule, optimiser or metric")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Saved(NamedTuple):
    """The jobs of a process are its tiles, in order.

    Attributes:
        shapes, backends: for each group, its tiles' shape and the name of the back end whose state they hold.
        done: how many jobs are in `arrays`, which are those of each group's `Totals`.
        under_way: the later jobs that had started, by number.
        is_verified: whether the file is known to be from the same games and methods.
    """

    shapes: list[TileShape]
    backends: list[str]
    done: int
    arrays: list[list[np.ndarray]]
    under_way: dict[int, Progress]
    is_verified: bool = True


def identify(request: Request, built: Cells, keep_runs: bool) -> dict[str, str]:
    """A digest of each thing that the results depend on, under the name that a refusal gives it."""
    known: dict[int, str] = {}

    def digest(array: Array) -> str:
        if id(array) not in known:
            known[id(array)] = array_digest(array)
        return known[id(array)]

    def numbers(parts: list[Flat]) -> list[list[str]]:
        return [list(map(digest, part.leaves)) for part in parts]

    cells, budget = built.cells, request.budget
    programs = {id(cell.run): (cell.run.program, list(map(digest, cell.captured))) for cell in cells}
    games = {id(cell.game): cell.game.structure for cell in cells}
    things = {
        "key": array_digest(request.key),
        "grid": [(name, axis.labels.tolist()) for name, axis in request.grid.axes.items()],
        "number of seeds": len(request.seeds),
        "choice of seeds": request.seeds,
        "budget or record": (budget.unit, budget.amount, array_digest(budget.points)),
        "metrics": list(request.metrics or {}),
        "keep_runs": keep_runs,
        "back end (plain and the others cannot go on from each other)": request.whole_gradients,
        "number of processes": jax.process_count(),
        "game": (numbers([cell.game for cell in cells]), list(dict.fromkeys(map(str, games.values())))),
        "algorithm or schedule": ([cell.method_name for cell in cells], numbers([cell.algorithm for cell in cells])),
        # A computed point may differ in its last digits from one machine to the next.
        "reference": (
            built.reference,
            built.reference in ("given", "function") and numbers([c.reference for c in cells]),
        ),
        "method, schedule, optimiser or metric": list(dict.fromkeys(map(repr, programs.values()))),
    }
    return {name: portable_digest(repr(thing)) for name, thing in things.items()}


def _own_file(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path.with_name(f"{path.name}.{jax.process_index()}") if jax.process_index() else path


def hashes_every_draw(path: str | os.PathLike[str]) -> bool:
    """Whether the sweep in this file was begun by release 0.1.0, and so must go on with the draws of that release."""
    return _own_file(path).exists() and archive.read(_own_file(path), KIND, VERSION).get("hashes_every_draw", True)


class Checkpoint:
    """The file of one process. It is never written over once it holds another sweep's progress."""

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, str], hashes_every_draw: bool) -> None:
        self.path, self.identity, self.hashes_every_draw = _own_file(path), identity, hashes_every_draw
        self._last_seen: tuple[int, ...] | None = None
        self._is_failing = False

    def _stamp(self) -> tuple[int, ...] | None:
        found = self.path.stat() if self.path.exists() else None
        return found and (found.st_ino, found.st_mtime_ns, found.st_size)

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"checkpoint {self.path} is from a sweep with another {difference}; pass another path, or delete the file "
            "to start afresh"
        )

    def load(self) -> Saved | None:
        if (stamp := self._stamp()) is None:
            return None
        saved = archive.read(self.path, KIND, VERSION)
        is_old = "backends" not in saved
        if is_old:
            # Version 1 knew only the seeds from 0 on.
            saved["identity"]["choice of seeds"] = portable_digest(repr(range(saved["arrays"][0][-1].shape[1])))
        for name, digest in saved["identity"].items():
            if self.identity.get(name) != digest and not (is_old and name in _TRACED):
                raise self.refusal(name)
        self._last_seen = stamp
        shapes = [TileShape(*shape) for shape in saved["shapes"]]
        under_way = {number: Progress(*progress) for number, *progress in saved["under_way"]}
        if not is_old:
            return Saved(shapes, saved["backends"], saved["done"], saved["arrays"], under_way)
        # Version 1 had one back end, and kept each call's means, deviations and runs in three lists.
        for number, progress in under_way.items():
            under_way[number] = progress._replace(
                records=tuple([x for part in call for x in part] for call in progress.records)
            )
        return Saved(shapes, ["lanes"] * len(shapes), saved["done"], saved["arrays"], under_way, is_verified=False)

    def begin(self, saved: Saved) -> None:
        """The first save. No work can be lost yet, so a path that will never serve raises."""
        try:
            self._write(saved)
        except OSError as error:
            if error.errno not in _NO_ROOM and self._last_seen is None:
                error.add_note("The checkpoint must be a file that can be written; pass another path.")
                raise
            self._report(error)

    def save(self, saved: Saved) -> None:
        """A failure is reported and does not end the sweep. The next save tries again."""
        try:
            self._write(saved)
        except (OSError, ValueError) as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        if not self._is_failing:
            warnings.warn(f"the sweep goes on, but its progress is not being saved: {error}", stacklevel=1)
        self._is_failing = True

    def _write(self, saved: Saved) -> None:
        if self._stamp() != self._last_seen:
            # Someone else wrote there. This raises unless it was the same sweep.
            self.load()
        content = {
            "identity": self.identity,
            "hashes_every_draw": self.hashes_every_draw,
            "shapes": [list(shape) for shape in saved.shapes],
            "backends": saved.backends,
            "done": saved.done,
            "arrays": saved.arrays,
            "under_way": [[number, *progress] for number, progress in saved.under_way.items()],
        }
        archive.write(self.path, KIND, VERSION, content)
        self._last_seen, self._is_failing = self._stamp(), False

"""Write a command's files, and never over earlier ones unasked."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxgames.results.archive import atomically


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _check_writable(target: Path) -> None:
    """Write a byte beside the place of a file, and leave nothing behind. Permissions alone do not tell."""
    existing = next(path for path in (target, *target.parents) if os.path.exists(path))
    if existing.is_dir() == (existing == target):
        kinds = "file, but it is a folder" if existing == target else "folder, but it is a file"
        raise NotADirectoryError(f"--out needs {existing} to be a {kinds}; choose another --out")
    home = target.parent if existing == target else existing
    try:
        with tempfile.TemporaryDirectory(dir=home) as trial, atomically(trial / target.relative_to(home)) as file:
            file.write_bytes(b"0")
    except OSError as error:
        raise OSError(f"--out must be a folder that can be written, got {target.parent}: {error.strerror}") from error


class Output:
    """A folder, checked before the work starts for the files that the command may write."""

    def __init__(self, folder: Path, names: Sequence[str], force: bool) -> None:
        folder = folder.expanduser()
        self.folder, self.names, self.written = folder, names, list[str]()
        if (earlier := [name for name in names if os.path.lexists(folder / name)]) and not force:
            raise FileExistsError(f"{folder} already has {', '.join(earlier)}; choose another --out, or pass --force")
        for target in {folder.resolve() / names[0], *((folder / name).resolve() for name in earlier)}:
            _check_writable(target)

    def path(self, name: str) -> Path:
        self.written.append(name)
        return self.folder / name

    def table(self, name: str, frame: Any) -> None:
        text = frame.select_dtypes(exclude="number").map(_as_text)
        with atomically(self.path(name)) as temporary:
            frame.assign(**text).rename(columns=_as_text).to_csv(temporary, index=False, encoding="utf-8")

    def figure(self, name: str, draw: Callable[[], Any]) -> None:
        import matplotlib as mpl

        mpl.use("agg")
        from matplotlib import pyplot

        figure = draw().figure
        with atomically(self.path(name)) as temporary:
            figure.savefig(temporary, dpi=200, format="png")
        pyplot.close(figure)

    def finish(self) -> None:
        # With --force, a figure of the earlier result must not stay beside the new one.
        for name in set(self.names) - set(self.written):
            (self.folder / name).unlink(missing_ok=True)
        print(f"\nWrote {', '.join(self.written)} in {self.folder}")

"""Files that appear whole or not at all, and say which kind and version they are."""

import contextlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxgames.results import trees
from jaxgames.types import PyTree
from jaxgames.version import __version__


@contextlib.contextmanager
def atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move what was written there into place. A link is followed, and stays a link."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else OSError
        raise error(f"the path to write must name a file, got {str(path)!r}, which is a folder or a device")
    temporary = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:8]}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        # The system's message names no file, or the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"jaxgames {kind}", "format_version": version, "written_by": __version__}


def check_header(found: dict[Any, Any], path: Any, kind: str, version: int) -> None:
    if found.get("format") != f"jaxgames {kind}":
        raise ValueError(f"{path} must be a jaxgames {kind}, got {found.get('format', 'another kind of file')}")
    if found["format_version"] > version:
        raise ValueError(
            f"{path} has format version {found['format_version']}, from jaxgames {found['written_by']}, and this "
            f"jaxgames {__version__} reads up to version {version}; upgrade jaxgames"
        )


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    """Yield the file to open, and give the errors of a file library one clear message."""
    if not (file := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"path must name a saved {kind}, got {str(path)!r}, which is not a file")
    try:
        yield file
    except PermissionError:
        raise
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is truncated, damaged or not a jaxgames {kind}") from error


def write(path: str | os.PathLike[str], kind: str, version: int, content: PyTree) -> None:
    """Save a pytree as a NumPy .npz archive: numbered arrays, and an `outline` of JSON."""
    arrays: list[np.ndarray] = []
    outline = json.dumps(header(kind, version) | {"content": trees.encode(content, arrays)})
    with atomically(path) as temporary, temporary.open("wb") as file:
        np.savez(file, *arrays, outline=np.frombuffer(outline.encode(), np.uint8))


def read(path: str | os.PathLike[str], kind: str, version: int) -> Any:
    with reading(path, kind) as source, source.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
        outline = json.loads(file["outline"].tobytes())
        arrays = [file[f"arr_{k}"] for k in range(len(file.files) - 1)]
    check_header(outline, path, kind, version)
    return trees.decode(outline["content"], arrays)

"""A sweep's grid: its axes, and which function each goes to."""

import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgames.problem import checks

RESERVED = ("step", "observations", "seed", "key", "game")
MOST_CELLS = 10**6
# A game or an algorithm, or a function that returns one.
type Maker = Any
# An index on each of some axes.
Position = tuple[int, ...]


class Axis(NamedTuple):
    labels: np.ndarray
    values: list[Any]


def parameters(value: Maker) -> list[str]:
    """The keywords that a game or algorithm function takes; a ready value takes none."""
    if not callable(value):
        return []
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    bound = value.keywords.keys() & {"key", "game"} if isinstance(value, functools.partial) else ()
    return [name for name, p in inspect.signature(value).parameters.items() if p.kind in kinds and name not in bound]


def _axis(name: str, entry: Any) -> Axis:
    if isinstance(entry, str) or not hasattr(entry, "__len__") or getattr(entry, "ndim", 1) == 0:
        raise TypeError(f"grid[{name!r}] must be a sequence or a dict of labelled values, got {checks.describe(entry)}")
    given = np.asarray(entry).tolist() if hasattr(entry, "ndim") else entry
    labels = [label.item() if getattr(label, "shape", None) == () else label for label in given]
    if not any(all(isinstance(label, kind) for label in labels) for kind in (float, numbers.Real, str)):
        raise TypeError(
            f"grid[{name!r}] must hold only numbers or only strings, got {checks.describe(entry)}; "
            "name other values in a dict, as in {'slow': schedule_a, 'fast': schedule_b}"
        )
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"grid[{name!r}] must hold at least one value and none twice, got {checks.describe(labels)}")
    return Axis(np.array(labels), list(entry.values()) if isinstance(entry, Mapping) else labels)


class Grid:
    """The product of the axes. Cells are numbered with the last axis moving fastest."""

    def __init__(self, grid: Mapping[str, Any] | None, game: Maker, algorithm: Maker) -> None:
        checks.instance(grid, "grid", (Mapping, type(None)), "a dict from parameter names to their values")
        self.game_takes, self.algorithm_takes = parameters(game), parameters(algorithm)
        for_game, for_algorithm = (
            [n for n in names if n not in RESERVED] for names in (self.game_takes, self.algorithm_takes)
        )
        for name in grid or {}:
            if name not in for_game + for_algorithm:
                raise ValueError(
                    f"grid name {name!r} must be a parameter of the game function ({_choices(game, for_game)}) or of "
                    f"the algorithm function ({_choices(algorithm, for_algorithm)})"
                )
        self.axes = {name: _axis(name, entry) for name, entry in (grid or {}).items()}
        self.game_axes = [name for name in self.axes if name in for_game]
        self.algorithm_axes = [name for name in self.axes if name in for_algorithm]
        self.shape = tuple(len(axis.values) for axis in self.axes.values())
        self.size = math.prod(self.shape)
        checks.require(self.size <= MOST_CELLS, "the number of cells in grid", f"at most {MOST_CELLS:,}", self.size)

    def cells(self) -> Iterator[tuple[Position, Position]]:
        """For each cell, its position on the game's axes and on the algorithm's."""
        names = list(self.axes)
        game, algorithm = ([names.index(name) for name in axes] for axes in (self.game_axes, self.algorithm_axes))
        for index in itertools.product(*map(range, self.shape)):
            yield tuple(map(index.__getitem__, game)), tuple(map(index.__getitem__, algorithm))

    def maker(self, value: Maker, names: list[str], position: Position) -> Callable[..., Any]:
        if not callable(value):
            return lambda: value
        return functools.partial(
            value, **{name: self.axes[name].values[k] for name, k in zip(names, position, strict=True)}
        )

    def describe(self, cell: int) -> str:
        position = np.unravel_index(cell, self.shape)
        return ", ".join(
            f"{name}={axis.labels[k]}" for (name, axis), k in zip(self.axes.items(), position, strict=True)
        )


def _choices(value: Maker, names: list[str]) -> str:
    return ", ".join(names) or "it has none" if callable(value) else "a ready value was passed, not a function"

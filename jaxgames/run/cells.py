"""Build and check every cell of a sweep, and gather the cells that can share one compiled program."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgames.algorithms.mixed import as_algorithm
from jaxgames.problem import checks, keys
from jaxgames.problem.prepare import Preparer, cast, prepare
from jaxgames.run import references, stepping
from jaxgames.run.budget import Budget
from jaxgames.run.grid import Grid, parameters
from jaxgames.run.metrics import Metrics
from jaxgames.run.program import Code, program_of
from jaxgames.run.seeds import Flat, arrays_for, on_host, over_seeds

Position = tuple[int, ...]


class Cell(NamedTuple):
    game: Flat
    algorithm: Flat
    reference: Flat

    @property
    def layout(self) -> tuple[Any, ...]:
        return tuple((part.structure, part.by_seed, part.shapes) for part in self)

    def at(self, seed: int) -> list[Any]:
        return [part.at(seed) for part in self]


def _equal(a: Any, b: Any) -> bool:
    return a is b or (bool((a == b).all()) if keys.is_key(a) else a.tobytes() == b.tobytes())


def _across_cells(per_cell: tuple[Any, ...], by_seed: bool) -> Any:
    first, xp = per_cell[0], arrays_for(per_cell[0])
    values = first[None] if all(_equal(value, first) for value in per_cell) else xp.stack(per_cell)
    values = values if by_seed else values[:, None]
    return xp.transpose(values, (*range(2, values.ndim), 0, 1))


class Group(NamedTuple):
    """Cells that differ only in their `numbers`, each of shape (*own shape, cells, seeds) with 1 where all agree.

    `recorded` are the distinct steps that are recorded, and `repeats` names one of them for each point of the budget.
    """

    code: Code
    cells: list[int]
    numbers: list[np.ndarray]
    x_tree: Any
    steps: int
    recorded: np.ndarray
    repeats: np.ndarray


class Cells:
    """The game, algorithm and reference of every cell. Each distinct one is made once."""

    def __init__(self, game: Any, algorithm: Any, grid: Grid, key: jax.Array, seeds: int) -> None:
        self.grid, self.key, self.seeds = grid, key, seeds
        self._make_game, self._make_algorithm = game, algorithm
        self._prepare: Callable[[Any], Any] = Preparer()
        self._random, self._sees_game = "key" in parameters(game), "game" in parameters(algorithm)
        self.positions = list(grid.cells())
        self._raw_game, self._game = functools.cache(self._raw_game_at), functools.cache(self._game_at)
        self._algorithm = functools.cache(self._algorithm_at)
        self.games = [self._game(at) for at, _ in self.positions]
        if not self._random and self.positions[0][0] != self.positions[-1][0] and self._last_trace_is_stale():
            self._prepare = prepare
            self._raw_game.cache_clear()
            self._game.cache_clear()
            self.games = [self._game(at) for at, _ in self.positions]
        self.algorithms = [
            self._algorithm(own, at if self._sees_game else None, game[1].dtype)
            for (at, own), game in zip(self.positions, self.games, strict=True)
        ]
        pairs = zip(self.positions, self.games, self.algorithms, strict=True)
        for (at, _), (game, first) in {(at, a.uses): (g, a) for (at, _), (_, g), (_, a) in pairs}.items():
            with self._naming(grid.game_axes, at):
                stepping.playable(game, first)

    def _last_trace_is_stale(self) -> bool:
        """Games share the trace of a function, which is wrong if the game function changed a global that it reads."""
        shared, fresh = self.games[-1][0], Flat.of(prepare(self._raw_game(self.positions[-1][0])))
        return shared.structure != fresh.structure or not all(map(_equal, shared.leaves, fresh.leaves))

    @contextlib.contextmanager
    def _naming(self, names: list[str], position: Position) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if names:
                error.add_note(f"In the sweep's cell {self.grid.describe(names, position)}.")
            raise

    def _game_maker(self, at: Position) -> Callable[..., Any]:
        return self.grid.maker(self._make_game, self.grid.game_axes, at)

    def _raw_game_at(self, at: Position) -> Any:
        return self._game_maker(at)()

    def _flat(self, at: Position, function: Callable[[Any], Any]) -> Flat:
        """`function` of the game at this position, for every seed if the game is random."""
        if self._random:
            return over_seeds(lambda key: function(self._game_maker(at)(key=key)), self.key, self.seeds)
        return Flat.of(function(self._raw_game(at)))

    def _game_at(self, at: Position) -> tuple[Flat, Any]:
        with self._naming(self.grid.game_axes, at):
            flat = self._flat(at, prepare if self._random else self._prepare)
            return flat, flat.at(0)

    def _algorithm_at(self, own: Position, at: Position | None, dtype: np.dtype) -> tuple[Flat, Any]:
        make = self.grid.maker(self._make_algorithm, self.grid.algorithm_axes, own)
        with self._naming(self.grid.algorithm_axes, own):
            if at is None:
                flat = Flat.of(as_algorithm(make()), dtype)
            else:
                flat = self._flat(at, lambda game: cast(as_algorithm(make(game=game)), dtype))
            return flat, flat.at(0)

    def check(self, steps: Callable[[int], int]) -> None:
        """Raise for a bad number in any cell, given its `steps`."""
        for cell, ((game, first_game), (algorithm, first)) in enumerate(zip(self.games, self.algorithms, strict=True)):
            with self._naming(self.grid.game_axes + self.grid.algorithm_axes, sum(self.positions[cell], ())):
                stepping.check_values(first_game, first, 0, steps(cell))
                if self._random:
                    _check_every_seed(game, algorithm, steps(cell))

    def references(self, reference: Any, budget: Budget) -> tuple[list[Flat], np.ndarray, str | None]:
        """Each cell's reference and its squared sampling error, and what kind of point they are."""
        targets = [algorithm.target for _, algorithm in self.algorithms]
        auto = references.is_auto(reference)
        computable = all(map(references.has_computable_target, (game for _, game in self.games), targets))
        if reference is None or (auto and not computable):
            return [Flat.of(None)] * len(targets), np.zeros(len(targets)), None

        @functools.cache
        def find(at: Position, target: Any) -> tuple[Flat, float]:
            def of_game(game: Any) -> Any:
                prepared = prepare(game) if self._random else self._game(at)[1]
                return references.find_reference(
                    reference, lambda: game, prepared, target, references.samples_for(budget.amount)
                )

            with self._naming(self.grid.game_axes, at):
                both = self._flat(at, of_game)
                for leaf in both.leaves:
                    checks.require(np.isfinite(leaf), "the reference", "found for every seed's game", leaf)
            point = Flat(both.structure.children()[0], both.leaves[:-1], both.by_seed[:-1], both.shapes[:-1])
            return point, float(both.leaves[-1].mean())

        found = [find(at, target if auto else None) for (at, _), target in zip(self.positions, targets, strict=True)]
        kind = references.describe_reference(reference, set(targets))
        return [point for point, _ in found], np.array([error for _, error in found]), kind

    def with_references(self, points: list[Flat]) -> list[Cell]:
        return [Cell(g, a, point) for (g, _), (a, _), point in zip(self.games, self.algorithms, points, strict=True)]


def _check_every_seed(game: Flat, algorithm: Flat, steps: int) -> None:
    def valid(game_leaves: Any, algorithm_leaves: Any) -> Any:
        instance = game.structure.unflatten(game_leaves)
        return instance.check() & stepping.check_values(
            instance, algorithm.structure.unflatten(algorithm_leaves), 0, steps
        )

    axes = [[0 if varies else None for varies in part.by_seed] for part in (game, algorithm)]
    if any(game.by_seed + algorithm.by_seed):
        for seed in np.flatnonzero(~np.asarray(jax.vmap(valid, axes)(game.leaves, algorithm.leaves)))[:1]:
            valid(jax.tree.leaves(game.at(seed)), jax.tree.leaves(algorithm.at(seed)))


def make_groups(cells: list[Cell], metrics: Metrics, budget: Budget) -> list[Group]:
    programs: dict[Any, Any] = {}
    members: dict[Any, list[tuple[int, list[np.ndarray]]]] = {}
    for number, cell in enumerate(cells):
        layout = cell.layout
        if layout not in programs:
            game, algorithm, reference = cell.at(0)
            code, captured = program_of(game, algorithm, reference, metrics)
            by_seed = (False,) * len(captured) + sum((part.by_seed for part in cell), ())
            kind = jax.tree.structure(code), by_seed, jax.tree.structure(game.x0)
            programs[layout] = members.setdefault(kind, []), list(map(on_host, captured))
        group, captured = programs[layout]
        group.append((number, [*captured, *(leaf for part in cell for leaf in part.leaves)]))

    groups = []
    for (structure, by_seed, x_tree), group in members.items():
        code, columns = structure.unflatten([]), zip(*(numbers for _, numbers in group), strict=True)
        numbers = [_across_cells(column, varies) for column, varies in zip(columns, by_seed, strict=True)]
        cells_in_group, plan = [number for number, _ in group], budget.steps(code.observations_per_step)
        groups.append(Group(code, cells_in_group, numbers, x_tree, *plan))
    return groups

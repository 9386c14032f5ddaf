"""Build the cells of a sweep. Each is traced as soon as it is built, since the next may change what it reads."""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.algorithms.mixed import as_algorithm
from jaxgames.algorithms.protocol import Algorithm, Target
from jaxgames.equilibria.jumps import may_jump
from jaxgames.problem import checks
from jaxgames.problem.cleaning import cast
from jaxgames.problem.game import Game
from jaxgames.problem.modules import is_function
from jaxgames.problem.prepare import prepare
from jaxgames.problem.prepared import PreparedGame
from jaxgames.run import stepping
from jaxgames.run.budget import Budget
from jaxgames.run.metrics import Metrics, Reference, clean_metrics, moves, with_deployments
from jaxgames.run.program import RunProgram, check_step_fits, exact_steps, program_of
from jaxgames.sweeps import references
from jaxgames.sweeps.grid import Grid, Maker, Position
from jaxgames.sweeps.groups import Column, Group, Pool
from jaxgames.sweeps.seeds import Flat, Seeds, on_host, over_seeds
from jaxgames.sweeps.siblings import MOST_BYTES_KEPT, Eldest, latest
from jaxgames.tracing.node import dynamic_leaves, is_dynamic
from jaxgames.tracing.snapshot import is_inert, is_library_code, snapshot
from jaxgames.types import Array, Key, PyTree, Structure, Validity


class Request(NamedTuple):
    """The arguments of `sweep` that decide its cells. The last two are fields of a `PreparedGame`."""

    game: Maker
    algorithm: Maker
    grid: Grid
    key: Key
    seeds: Seeds
    budget: Budget
    reference: Reference
    metrics: Metrics | None
    whole_gradients: bool
    hashes_every_draw: bool = False

    def prepared(self, game: Game) -> PreparedGame:
        return prepare(game).unchecked(whole_gradients=self.whole_gradients, hashes_every_draw=self.hashes_every_draw)


class Cell(NamedTuple):
    """One point of the grid. `reference_error` is the squared sampling error of its reference."""

    run: RunProgram
    captured: list[Array]
    game: Flat
    algorithm: Flat
    reference: Flat
    reference_error: float
    target: Target
    method_name: str

    @property
    def prepared(self) -> PreparedGame:
        """The game of its first seed."""
        return self.game.at(0)


class Cells(NamedTuple):
    """`reference` says what kind of point the cells are measured against.

    If there is a `finish`, their automatic references are still blank, and it gives the cells with the real ones.
    """

    cells: list[Cell]
    groups: list[Group]
    reference: str | None
    dtype: np.dtype
    finish: Callable[[], "Cells"] | None = None


# A run's program, the numbers that it captured, and its steps.
_Compiled = tuple[RunProgram, list[Array], int]


def _without_static_params(game: PreparedGame) -> PreparedGame:
    """The traced functions have absorbed those, so games that differ in nothing else can share their programs."""
    if game.dynamics is not None or all(map(is_dynamic, jax.tree.leaves(game.params))):
        return game
    return game.unchecked(params=dynamic_leaves(game.params))


class _Setting:
    """One game of the grid, with the reference and the metrics, as they stand at one moment."""

    def __init__(
        self, request: Request, make: Callable[..., Game], written: Game | None, pool: Pool, before: "_Setting | None"
    ) -> None:
        """`written` is the game, unless it differs from seed to seed. It may be a sibling of the one `before`."""
        self.request, self.make, self.written, self.pool = request, make, written, pool
        self._references: dict[Target, tuple[Flat, float]] = {}
        self._programs: dict[tuple[object, ...], _Compiled] = {}
        # The methods whose numbers suit this game.
        self._passed: set[tuple[object, ...]] = set()
        kept = latest(written, request.whole_gradients, request.hashes_every_draw) if written and not before else []
        self.eldest: Eldest | None = before.eldest if before else next(iter(kept), None)
        self.is_new = not self._follows(before)
        if self.is_new:
            self.flat: Flat = self.over_games(request.prepared)
            self.eldest = Eldest(written, self.flat) if written else None
        if self.eldest and not before and sum(leaf.nbytes for leaf in self.flat.leaves) <= MOST_BYTES_KEPT:
            kept[:] = [self.eldest]
        self.waits = False
        self.dtype = written.dtype if written else self.game.dtype

    def _follows(self, before: "_Setting | None") -> bool:
        """Take over the traces of the eldest if this is its sibling, and what still holds of the work `before`."""
        if not (self.written and self.eldest):
            return False
        near = before.flat if before else self.eldest.prepared
        if not (flat := self.eldest.sibling(self.written, near)):
            return False
        pairs = zip(flat.leaves, near.leaves, strict=True)
        self.flat = flat._replace(leaves=[new if before and new is old else self.pool([new])[0] for new, old in pairs])
        if not self.eldest.differ_in_params_alone(flat, near):
            self.game.check()
        elif before:
            self._passed = before._passed
            if not (isinstance(self.request.reference, str) or is_function(self.request.reference)):
                self._references = before._references
        return True

    @functools.cached_property
    def game(self) -> PreparedGame:
        return self.flat.at(0)

    @functools.cached_property
    def bare(self) -> PreparedGame:
        return _without_static_params(self.game)

    def over_games(self, function: Callable[[Game], PyTree], *reads: object) -> Flat:
        """`function` of the game, for every seed if the game is random."""
        if self.written is None:
            flat = over_seeds(
                lambda key: function(self.make(key=key)), (self.make, reads), self.request.key, self.request.seeds
            )
        else:
            flat = Flat.of(function(self.written))
        return flat._replace(leaves=self.pool(flat.leaves))

    def _reference(self, target: Target) -> tuple[Flat, float]:
        request, reference = self.request, self.request.reference
        if reference is None or moves(self.game, reference):
            return Flat.of(None), 0.0
        if references.is_auto(reference) and not references.has_computable_target(self.game, target):
            raise references.NoTarget
        if self.waits:
            return Flat.of(self.game.x0), 0.0

        def find(game: Game) -> PyTree:
            prepared = prepare(game) if self.written is None else self.bare
            return references.find_reference(reference, game, prepared, target, request.budget.amount)

        both = self.over_games(find, reference)
        first = np.asarray(both.leaves[0])
        if self.written is None and (missing := np.isnan(first).reshape(len(first), -1).any(1).sum()):
            seeds = f"{missing} of its seeds' games" if both.by_seed[0] else "its game"
            warnings.warn(
                f"the squared distances of a cell will read NaN: found no reference point for {seeds}", stacklevel=2
            )
            both.leaves[-1] = both.leaves[-1] * np.nan
        point = Flat(both.structure.children()[0], both.leaves[:-1], both.by_seed[:-1], both.made_by)
        return point, float(both.leaves[-1].mean())

    def with_references(self, cells: list[Cell]) -> list[Cell]:
        """These cells of a setting that `waits` for its references, with them."""
        self.waits = False
        found = {target: self._reference(target) for target in self._references}
        return [cell._replace(reference=found[cell.target][0], reference_error=found[cell.target][1]) for cell in cells]

    def _check_every_game(self, algorithm: Algorithm) -> None:
        """The quick check of all seeds' games, and the full one, which raises, of those that fail it."""
        valid = self.over_games(
            lambda game: jnp.asarray(stepping.checked_for(prepare(game), algorithm).check()), algorithm
        )
        for seed in np.flatnonzero(~valid.leaves[0]).tolist():
            stepping.checked_for(self.flat.at(seed), algorithm)

    def _compiled(self, written: Algorithm, flat: Flat, purpose: Target) -> _Compiled:
        request, kind = self.request, (flat.kind, self.request.reference is None)
        shared = self.eldest.programs if self.eldest and request.metrics is None else {}
        if (known := shared.get(kind)) is None:
            stepping.checked_for(self.bare, written)
            if self.written is None and may_jump(self.game):
                self._check_every_game(written)
            stepping.check_values(self.game, written, 0, 1)
        if purpose not in self._references:
            self._references[purpose] = self._reference(purpose)
        if known is None:
            reference = request.reference if moves(self.game, request.reference) else self._references[purpose][0].at(0)
            metrics, method = clean_metrics(request.metrics, reference is not None), flat.at(0)
            has_users_code = metrics or is_function(reference) or not is_library_code(method)
            run, captured = program_of(self.game if has_users_code else self.bare, method, reference, metrics)
            known = run, list(map(on_host, captured))
            if self.eldest and not has_users_code and not may_jump(self.bare):
                shared[kind] = known
        return known[0], self.pool(known[1]), request.budget.steps(known[0].observations_per_step)[0]

    def cell(self, written: Algorithm, flat: Flat) -> Cell:
        """`written` is the algorithm of the first seed, and `flat` is that of all seeds with its schedules traced."""
        target = written.target
        purpose = target if isinstance(self.request.reference, str) else None
        if (known := self._programs.get(kind := flat.kind)) is None:
            known = self._programs[kind] = self._compiled(written, flat, purpose)
        run, captured, steps = known
        if not (self.request.grid.game_axes and is_library_code(written)):
            stepping.check_values(self.game, written, 0, steps)
        elif (numbers := (kind, *(leaf.tobytes() for leaf in flat.leaves))) not in self._passed:
            # The library's methods do not look at `params`, so games that differ only there share their checks.
            stepping.check_values(self.game, written, 0, steps)
            self._passed.add(numbers)
        if self.written is None:
            _check_every_seed(self.flat, flat, steps)
        if steps > exact_steps(self.dtype):
            check_step_fits(run, [*captured, *self.flat.leaves, *flat.leaves], steps, self.dtype)
        return Cell(run, captured, self.flat, flat, *self._references[purpose], target, type(written).__name__)


def _check_every_seed(game: Flat, algorithm: Flat, steps: int) -> None:
    def valid(game_leaves: list[Array], algorithm_leaves: list[Array]) -> Validity:
        instance, method = game.structure.unflatten(game_leaves), algorithm.structure.unflatten(algorithm_leaves)
        return instance.check() & stepping.check_values(instance, method, 0, steps)

    if not any(game.by_seed + algorithm.by_seed):
        return
    axes = [[0 if varies else None for varies in part.by_seed] for part in (game, algorithm)]
    for seed in np.flatnonzero(~np.asarray(jax.vmap(valid, axes)(game.leaves, algorithm.leaves)))[:1].tolist():
        valid(jax.tree.leaves(game.at(seed)), jax.tree.leaves(algorithm.at(seed)))


class _Builder:
    def __init__(self, request: Request, may_wait: bool) -> None:
        self.request, self.pool, grid = request, Pool(), request.grid
        self.is_random, self.sees_game = "key" in grid.game_takes, "game" in grid.algorithm_takes
        given = [value for name in grid.algorithm_axes for value in grid.axes[name].values]
        # All that a call of the algorithm function can reach, and so all that it can change.
        self._reach = request.algorithm, tuple(value for value in given if type(value) not in (float, int, str))
        self._is_inert = not callable(request.algorithm) or is_inert(self._reach)
        self._seen: object = None
        self.latest: _Setting | None = None
        # With one game, the shapes of all that a kernel takes are known without the reference.
        is_one_game = self._is_inert and not (grid.game_axes or self.is_random)
        self._may_wait = may_wait and is_one_game and references.is_auto(request.reference)

    def _has_changed(self) -> bool:
        """Whether the algorithm function may have changed what a game, a reference or a metric reads."""
        if self._is_inert:
            return False
        before, self._seen = self._seen, snapshot(self._reach).key
        return self._seen is None or self._seen != before

    def of_game(self, at: Position, algorithms: dict[int, Position], cells: dict[int, Cell]) -> None:
        """Add the cells of the game at one position, given the position of each one's algorithm."""
        request, grid = self.request, self.request.grid
        make, setting = grid.maker(request.game, grid.game_axes, at), None
        number = next(iter(algorithms))
        try:
            game = None if self.is_random else make()
            if not self.is_random:
                checks.instance(game, "game", Game, "a jg.Game")
            for number, own in algorithms.items():
                make_algorithm = grid.maker(request.algorithm, grid.algorithm_axes, own)
                flat = None
                if self.sees_game and self.is_random:
                    flat = over_seeds(
                        functools.partial(_for_seed, make, make_algorithm),
                        (make, make_algorithm),
                        request.key,
                        request.seeds,
                    )
                    written = flat.at(0)
                else:
                    written = as_algorithm(make_algorithm(game=game) if self.sees_game else make_algorithm())
                if (len(algorithms) > 1 and self._has_changed()) or setting is None:
                    setting = self.latest = _Setting(request, make, game, self.pool, self.latest)
                    setting.waits = self._may_wait and setting.is_new
                flat = flat or Flat.of(written.with_traced_schedules(setting.dtype), setting.dtype)
                cells[number] = setting.cell(written, flat)
        except Exception as error:
            if grid.axes:
                error.add_note(f"In the sweep's cell {grid.describe(number)}.")
            raise


def _for_seed(make_game: Callable[..., Game], make_algorithm: Callable[..., Algorithm], key: Key) -> Algorithm:
    game = make_game(key=key)
    return cast(as_algorithm(make_algorithm(game=game)).with_traced_schedules(game.dtype), game.dtype)


def _grouped(cells: list[Cell], budget: Budget) -> list[Group]:
    members: dict[tuple[RunProgram, tuple[bool, ...], Structure], list[int]] = collections.defaultdict(list)
    # Most neighbours have the very same program, which saves comparing them.
    by_identity: dict[tuple[object, ...], list[int]] = {}
    for number, cell in enumerate(cells):
        by_seed = (False,) * len(cell.captured) + cell.game.by_seed + cell.algorithm.by_seed + cell.reference.by_seed
        if (identity := (id(cell.run), by_seed)) not in by_identity:
            by_identity[identity] = members[cell.run, by_seed, jax.tree.structure(cell.prepared.x0)]
        by_identity[identity].append(number)

    groups = []
    for (run, by_seed, x_tree), group in members.items():
        rows = [
            [*c.captured, *c.game.leaves, *c.algorithm.leaves, *c.reference.leaves]
            for c in map(cells.__getitem__, group)
        ]
        columns = list(map(Column.of, zip(*rows, strict=True), by_seed))
        groups.append(Group(run, group, columns, x_tree, *budget.steps(run.observations_per_step)))
    return groups


def build_cells(request: Request, *, may_wait: bool = False) -> Cells:
    """With `may_wait`, the search for a new game's reference can be left to `finish`."""
    by_game: dict[Position, dict[int, Position]] = collections.defaultdict(dict)
    for number, (at, own) in enumerate(request.grid.cells()):
        by_game[at][number] = own
    built, builder = dict[int, Cell](), _Builder(request, may_wait)
    try:
        for at, algorithms in by_game.items():
            builder.of_game(at, algorithms, built)
    except references.NoTarget:
        return build_cells(request._replace(reference=None))
    cells = [built[number] for number in range(len(built))]
    if len({cell.run.metrics for cell in cells}) > 1:
        # Only some of the methods count their deployments unasked.
        return build_cells(request._replace(metrics=with_deployments(request.metrics)))
    kind = references.describe_reference(request.reference, {cell.target for cell in cells})
    setting = builder.latest
    assert setting is not None

    def finish() -> Cells:
        try:
            finished = setting.with_references(cells)
        except references.NoTarget:
            return build_cells(request._replace(reference=None))
        return Cells(finished, _grouped(finished, request.budget), kind, setting.dtype)

    return Cells(cells, _grouped(cells, request.budget), kind, setting.dtype, finish if setting.waits else None)

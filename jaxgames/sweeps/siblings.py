"""Games that differ only in their floats, in one grid or in the next sweep. The first lends the others its traces."""

import itertools

import jax
import numpy as np

from jaxgames.problem.cleaning import cast_leaf
from jaxgames.problem.game import Game
from jaxgames.problem.prepared import PreparedGame
from jaxgames.run.program import RunProgram
from jaxgames.sweeps.seeds import Flat, on_host
from jaxgames.tracing.arrays import is_float, is_key, settings
from jaxgames.tracing.caches import Cache
from jaxgames.tracing.guard import Guard
from jaxgames.tracing.node import is_dynamic
from jaxgames.tracing.snapshot import Same, is_library_code, snapshot
from jaxgames.tracing.traced import Traced
from jaxgames.tracing.user_code import holds_python
from jaxgames.types import Array

MOST_BYTES_KEPT = 2**22
_latest = Cache[list["Eldest"]](most_entries=16)


def _parts(game: Game) -> list[object]:
    static = [leaf for leaf in jax.tree.leaves(game.params) if not is_dynamic(leaf)]
    return [game.loss, game.distribution, game.feasible, game.penalty, *static]


def _is_equal(a: Array, b: Array) -> bool:
    """Bit for bit."""
    return a.tobytes() == b.tobytes()


class Eldest:
    """The leaves that `prepare` made of a game as it was `written`.

    Attributes:
        programs: for its siblings' use, the programs into which no code of the user's went besides the game's.
    """

    def __init__(self, written: Game, prepared: Flat) -> None:
        self.prepared = prepared
        self.programs: dict[tuple[object, ...], tuple[RunProgram, list[Array]]] = {}
        # Games of one structure have the user's code in the same parts.
        self._is_users = [not is_library_code(part) for part in _parts(written)]
        self.structure, self.seen = jax.tree.structure(written), self._all_that_is_read(written)
        self._places: list[int] | None = None
        self._in_params: set[int] = set()

    def _users_parts(self, game: Game) -> list[object]:
        return list(itertools.compress(_parts(game), self._is_users))

    def _all_that_is_read(self, game: Game) -> object:
        """None if something could change unseen. A custom derivative keeps the very arrays that it read."""
        seen = snapshot(self._users_parts(game))
        return seen.key and (seen.key, [Same(array) for array in seen.arrays if array.ndim])

    def _find_places(self, written: Game) -> list[int] | None:
        """Where each of a game's leaves went; None if anything else was derived from its numbers."""
        game = self.prepared.at(0)
        parts = jax.tree.leaves(game, is_leaf=lambda part: isinstance(part, (Guard, Traced)))
        if isinstance(written, PreparedGame) or written.dynamics or written.origin:
            return None
        if any(isinstance(part, Guard) or (isinstance(part, Traced) and holds_python(part)) for part in parts):
            return None
        if any(map(is_dynamic, jax.tree.leaves(self._users_parts(written)))):
            return None
        places = {path: k for k, (path, _) in enumerate(jax.tree.leaves_with_path(game))}
        self._in_params = {k for path, k in places.items() if path[0].name == "params"}
        found = [places.get(path, -1) for path, _ in jax.tree.leaves_with_path(written)]
        return None if -1 in found else found

    def sibling(self, game: Game, near: Flat) -> Flat | None:
        """What `prepare` would make of another game, if this one tells. Equal arrays are those of a `near` one."""
        given, structure = jax.tree.flatten(game)
        if structure != self.structure or self.seen is None or self._all_that_is_read(game) != self.seen:
            return None
        self._places = self._places or self._find_places(game)
        if self._places is None:
            return None
        leaves, dtype = list(near.leaves), game.dtype
        for place, leaf in zip(self._places, given, strict=True):
            if is_key(leaf) or is_key(old := leaves[place]):
                return None
            new = cast_leaf(on_host(leaf), dtype)
            # Integers may be indices, which were checked by their values.
            if (new.shape, new.dtype) != (old.shape, old.dtype) or not (is_float(old) or np.array_equal(leaf, old)):
                return None
            leaves[place] = old if _is_equal(new, old) else new
        return near._replace(leaves=leaves)

    def differ_in_params_alone(self, sibling: Flat, near: Flat) -> bool:
        """And there only by numbers that are not NaN, so that one passes all checks that the other does."""
        pairs = enumerate(zip(sibling.leaves, near.leaves, strict=True))
        changed = {k: np.asarray(new) for k, (new, old) in pairs if new is not old}
        return self._in_params.issuperset(changed) and not any(np.isnan(new).any() for new in changed.values())


def latest(game: Game, *options: bool) -> list[Eldest]:
    """Where the eldest of the games with these functions is kept between sweeps, if it is small."""
    return _latest.get((jax.tree.structure(game), options, settings()), list)

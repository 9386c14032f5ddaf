"""Check what a user tells a `Learner`, and lay it out as the algorithms expect it."""

from typing import Any

import jax
import numpy as np

from jaxgames.problem import checks
from jaxgames.problem.players import is_tuple
from jaxgames.problem.prepared import PreparedGame
from jaxgames.types import ByPlayer, Numbers, PyTree


def _as_array(value: Any, name: str, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold numbers, got {checks.describe(value)}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype) if dtype.kind == "f" or np.isfinite(array).all() else array
    if not np.isfinite(converted).all():
        checks.require(np.isfinite(converted), name, f"finite in {dtype.name}", array)
    if dtype.kind != "f":
        checks.require(converted == array, name, "whole numbers, like the sampler's", array)
    return converted


def _is_number_list(value: Any) -> bool:
    return type(value) is list


class Layout:
    """The arrays that one `tell` takes, for `actions` deployed joint actions.

    Alike players' observations are (actions, players, [batch,] *shape); otherwise they are a tuple over the players of
    (actions, [batch,] *shape). Only the controlled players appear, and the batch only if it is larger than one.
    """

    def __init__(self, game: PreparedGame, players: tuple[int, ...], actions: int, batch_size: int) -> None:
        self.game, self.players, self.actions = game, players, actions
        self.batch = (batch_size,) if batch_size > 1 else ()

    def _entries(self, observations: ByPlayer) -> PyTree:
        if not isinstance(observations, (tuple, list)) or len(observations) != len(self.players):
            raise ValueError(
                f"observations must be a tuple with an entry for each of the {len(self.players)} controlled players, "
                f"got {checks.describe(observations)}"
            )
        return observations

    def infer_shapes(self, observations: ByPlayer) -> tuple[Any, ...]:
        """The shape of one observation of each distinct player, for a game that has no distribution to tell it."""
        game = self.game

        def shapes(tree: PyTree, leading: int) -> PyTree:
            def one(leaf: Numbers) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(np.shape(leaf)[leading + len(self.batch) :], game.dtype)

            return jax.tree.map(one, tree, is_leaf=_is_number_list)

        if game.alike:
            return (shapes(observations, 2),)
        if observations is None:
            return (None,) * game.players
        seen = dict(zip(self.players, self._entries(observations), strict=True))
        # What rivals see is never used; their own action's shape suits every structure of estimate.
        return tuple(shapes(seen[i], 1) if i in seen else game.action_shape(i) for i in range(game.players))

    def _checked(self, given: PyTree, like: PyTree, leading: tuple[int, ...], axes: str) -> PyTree:
        shapes, structure = jax.tree.flatten(like)
        expected = [(*leading, *self.batch, *shape.shape) for shape in shapes]
        try:
            leaves = [
                leaf.astype(float).filled(np.nan) if np.ma.is_masked(leaf) else np.asarray(leaf)
                for leaf in structure.flatten_up_to(given)
            ]
        except ValueError:
            leaves = None
        if leaves is None or [leaf.shape for leaf in leaves] != expected:
            got = checks.shapes(structure.unflatten(leaves) if leaves else given)
            raise ValueError(
                f"observations must have shape {structure.unflatten(expected)}, with axes ({axes}"
                f"{', batch' if self.batch else ''}, then one observation), got {got}"
            )
        arrays = [_as_array(leaf, "observations", np.dtype(s.dtype)) for leaf, s in zip(leaves, shapes, strict=True)]
        return structure.unflatten(arrays if self.batch else [np.expand_dims(a, len(leading)) for a in arrays])

    def _of_all_players(self, own: np.ndarray) -> np.ndarray:
        if self.players == tuple(range(self.game.players)):
            return own
        whole = np.zeros((self.actions, self.game.players, *own.shape[2:]), own.dtype)
        whole[:, self.players] = own
        return whole

    def losses(self, observations: ByPlayer) -> np.ndarray:
        """(actions, players), averaged over the batch."""
        like, leading = jax.ShapeDtypeStruct((), self.game.dtype), (self.actions, len(self.players))
        return self._of_all_players(self._checked(observations, like, leading, "deployed action, player").mean(2))

    def data(self, observations: ByPlayer, shapes: tuple[Any, ...]) -> Any:
        """Every player's observations, with the deployed actions first and a batch axis; zeros for rivals."""
        if self.game.alike:
            own = self._checked(observations, shapes[0], (self.actions, len(self.players)), "deployed action, player")
            return jax.tree.map(self._of_all_players, own)
        entries = (None,) * len(self.players) if observations is None else self._entries(observations)
        seen = dict(zip(self.players, entries, strict=True))
        return tuple(
            self._checked(seen[i], like, (self.actions,), "deployed action")
            if i in seen
            else jax.tree.map(lambda s: np.zeros((self.actions, *(self.batch or (1,)), *s.shape), s.dtype), like)
            for i, like in enumerate(shapes)
        )


def clean_players(players: Any, count: int) -> tuple[int, ...]:
    if players is None:
        return tuple(range(count))
    chosen = tuple(checks.count(i, "players", 0) for i in (players if is_tuple(players) else np.atleast_1d(players)))
    valid = chosen and max(chosen) < count and len(set(chosen)) == len(chosen)
    checks.require(bool(valid), "players", f"distinct indices below {count}", players)
    return chosen

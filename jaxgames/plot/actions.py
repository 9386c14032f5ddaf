"""Figures in the space of actions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from jaxgames.equilibria.expectation import Expectation
from jaxgames.equilibria.points import nash, ready
from jaxgames.games.rideshare import revenue_change
from jaxgames.plot import style
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import size, unvector, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.results.run import Run
from jaxgames.tracing.compiling import compiled

_ARROWS = 21


@compiled
def _field(game: PreparedGame, points: Any) -> jax.Array:
    expectation = Expectation(game, keys.fixed_or(None), 1024)

    def at(point: jax.Array) -> jax.Array:
        return vector(game.map_actions(lambda i: expectation.gradient(i, unvector(point, game.x0))))

    return jax.lax.map(at, points, batch_size=_ARROWS)


def _path(game: Game, run: Any) -> np.ndarray:
    if isinstance(run, Run):
        if "x" not in run.trace:
            raise ValueError(
                "a run must record its actions, with metrics={'x': lambda game, at: at.x}; got none named 'x'"
            )
        run = run.trace["x"]
    path = np.asarray(run, float)
    if path.ndim == 0 or path[0].size != size(game.x0):
        raise ValueError(
            f"a path must have shape (records, {size(game.x0)} entries of the joint action), got {path.shape}"
        )
    return path.reshape(len(path), -1)


def trajectories(game: Game, runs: Any, *, ax: Axes | None = None, coordinates: tuple[int, int] | None = None) -> Axes:
    """Paths of play over the direction of descent, −(G + H), in the plane of two coordinates.

    The other coordinates are held at Nash, which a star marks, or at `x0` if there is none.

    Args:
        runs: a `Run` that recorded a metric "x", an array of joint actions, or a dict of either by name.
        coordinates: two positions in the flattened joint action; by default the first of each of the first two players.
    """
    game, ax = ready(game, "trajectories"), style.axes(ax, (5.2, 4.6))
    paths = {name: _path(game, run) for name, run in style.named(runs).items()}
    owners = np.asarray(
        vector(game.map_actions(lambda i, own: jax.tree.map(lambda leaf: jnp.full(leaf.shape, i), own), game.x0)), int
    )
    pair = list(coordinates or (0, int(np.argmax(owners == 1)) or 1))
    checks.require(
        len(pair) == 2 and all(0 <= k < len(owners) for k in pair),
        "coordinates",
        f"two positions below {len(owners)}",
        pair,
    )
    found = nash(game, check=False)
    center = np.asarray(vector(found.x if found.converged else game.x0))
    seen = np.concatenate([center[None], *paths.values()])[:, pair]
    # A diverging path would leave no room for the rest.
    reach = 4 * max(np.abs(path[0, pair] - center[pair]).max() for path in paths.values()) or np.inf
    seen = seen[(np.abs(seen - center[pair]) <= reach).all(1)]
    margin = 0.1 * np.where(np.ptp(seen, 0) > 0, np.ptp(seen, 0), 1)
    low, high = seen.min(0) - margin, seen.max(0) + margin
    plane = np.stack(np.meshgrid(*np.linspace(low, high, _ARROWS).T), -1)
    points = np.tile(center, (_ARROWS**2, 1))
    points[:, pair] = plane.reshape(-1, 2)
    descent = -np.asarray(_field(game, points))[:, pair].reshape(plane.shape)
    length = np.linalg.norm(descent / (high - low), axis=-1, keepdims=True)
    arrows = descent / np.where(length > 0, length, 1) * 0.7 / _ARROWS
    ax.quiver(
        *np.moveaxis(plane, -1, 0),
        *np.moveaxis(arrows, -1, 0),
        color="0.72",
        angles="xy",
        scale_units="xy",
        scale=1,
        pivot="mid",
    )
    entries = []
    for (name, path), color in zip(paths.items(), style.colors(len(paths)), strict=True):
        entries.append(
            (ax.plot(*path[:, pair].T, "-o", color=color, linewidth=1.3, markevery=[0], markersize=5)[0], name)
        )
    if found.converged:
        entries.append((ax.plot(*center[pair], "*", color="white", markeredgecolor="k", markersize=13)[0], "Nash"))
    labels = [
        f"player {owners[k]}" + f", entry {np.sum(owners[:k] == owners[k])}" * bool(np.sum(owners == owners[k]) > 1)
        for k in pair
    ]
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel=labels[0], ylabel=labels[1])
    style.legend(ax, entries)
    return ax


def revenue(game: Game, x: Any = None, *, ax: Axes | None = None) -> Axes:
    """The change in expected daily revenue of a `rideshare` game at `x` (by default Nash), by location and company."""
    change = np.asarray(revenue_change(game, nash(game) if x is None else x))
    companies, locations = game.params["companies"], game.params["locations"]
    ax, height = style.axes(ax, (6.5, 1.6 + 0.14 * change.size)), 0.8 / len(companies)
    rows = np.arange(len(locations))
    bars = [
        ax.barh(rows - 0.4 + (k + 0.5) * height, values, height, color=color)
        for k, (values, color) in enumerate(zip(change, style.colors(len(companies)), strict=True))
    ]
    ax.set_yticks(rows, list(map(style.text, locations)))
    ax.set_ylim(len(locations) - 0.5, -0.5)
    ax.axvline(0, color="k", linewidth=0.8)
    note = "" if game.params["whole_fare"] else "\n(the loss counts only the surcharge, so revenue can fall)"
    ax.set_xlabel(f"change in expected daily revenue{' at Nash' * (x is None)}{note}")
    ax.set_axisbelow(True)
    ax.grid(axis="x", alpha=0.25, linewidth=0.5)
    style.legend_above(ax, list(zip(bars, map(style.text, companies), strict=True)))
    return ax

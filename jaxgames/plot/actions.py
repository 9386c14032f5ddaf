"""Figures in the space of actions."""

import textwrap
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from jaxgames.equilibria.expectation import Expectation
from jaxgames.equilibria.points import nash, ready
from jaxgames.games.rideshare import revenue_change
from jaxgames.plot import series, words
from jaxgames.plot.canvas import Canvas
from jaxgames.plot.legends import Entry, legend
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import size, unvector, vector
from jaxgames.problem.prepared import PreparedGame
from jaxgames.results.run import Run
from jaxgames.tracing.compiling import compiled
from jaxgames.types import Array, JointAction, Numbers

# Arrows along each side, and the turns that `_motion` takes to find a feasible point.
_ARROWS, _TURNS = 17, 60
_HATCHES = ("", "////", "....", "xxxx", "\\\\\\\\", "++++", "oooo")


@compiled
def _motion(game: PreparedGame, center: Array, pair: Array, places: Array, window: Array) -> jax.Array:
    """The step of gradient play at each place in the plane, or NaN where no feasible action lies."""
    expectation = Expectation(game, keys.fixed_or(None), 1024)

    def project(point: jax.Array) -> jax.Array:
        return vector(game.project(unvector(point, game.x0)))

    def at(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        # On a simplex, the other coordinates must give way to the two that are shown.
        point = jax.lax.fori_loop(0, _TURNS, lambda _, point: project(point.at[pair].set(place)), center)
        gradient = vector(game.map_actions(lambda i: expectation.gradient(i, unvector(point, game.x0))))
        return point, jnp.where((jnp.abs(point[pair] - place) < 1e-3 * window).all(), gradient, jnp.nan)

    points, gradients = jax.lax.map(at, places, batch_size=_ARROWS)
    # A step that crosses a small part of the window, and is yet far above rounding.
    sizes = jnp.abs(gradients) / jnp.full(center.shape, window.max()).at[pair].set(window)
    step_size = 0.02 / jnp.maximum(jnp.where(sizes < jnp.inf, sizes, 0).max(), 1e-30)

    def landing(point: jax.Array) -> jax.Array:
        return vector(game.map_actions(lambda i, own: game.prox(i, own, step_size), unvector(point, game.x0)))

    return (jax.vmap(landing)(points - step_size * gradients) - points)[:, pair]


def _draw_arrows(ax: Axes, game: PreparedGame, center: np.ndarray, pair: list[int], corners: np.ndarray) -> None:
    places, window = (
        np.stack(np.meshgrid(*np.linspace(corners[0], corners[1], _ARROWS).T), -1).reshape(-1, 2),
        np.ptp(corners, 0),
    )
    motion = np.asarray(_motion(game, center, np.array(pair), places.astype(game.dtype), window.astype(game.dtype)))
    places, motion = (values[np.isfinite(motion).all(1)] for values in (places, motion))
    if motion.any():
        # Lengths follow the speed, so that arrows vanish at an equilibrium. The fastest are cut to the spacing.
        speed = np.linalg.norm(motion / window, axis=1, keepdims=True)
        arrows = motion / np.maximum(speed, np.quantile(speed[speed > 0], 0.6)) * 0.85 / _ARROWS
        ax.quiver(*places.T, *arrows.T, color="0.65", angles="xy", scale_units="xy", scale=1, pivot="mid")


def _path(game: Game, run: Run | Numbers) -> np.ndarray:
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


def trajectories(
    game: Game,
    runs: Run | Numbers | Mapping[str, Run | Numbers],
    *,
    ax: Axes | None = None,
    coordinates: tuple[int, int] | None = None,
    **options: Any,
) -> Axes:
    """Paths of play in the plane of two coordinates, over arrows that show how projected gradient play would move.

    A dot marks each start, and a star Nash. For the arrows, the other coordinates are held at Nash (or at `x0` if there
    is none), as far as the feasible set allows.

    Args:
        game: the game that was played.
        runs: a `Run` that recorded a metric "x", an array of joint actions, or a dict of either by name.
        ax: the axes to draw on; by default those of a new figure.
        coordinates: two positions in the flattened joint action; by default the first of each of the first two players.
        **options: matplotlib's keywords for the paths or the axes.

    Example:
        >>> game, metrics = jg.games.cournot(), {"x": lambda game, at: at.x}
        >>> run = jg.solve(game, jg.stochastic_gradient(0.01), jax.random.key(0), steps=100, metrics=metrics)
        >>> jg.plot.trajectories(game, run).get_xlabel()
        'player 0'
    """
    game, title = ready(game, "trajectories"), words.text(options.pop("label", ""))
    paths = {name or title: _path(game, run) for name, run in words.named(runs).items()}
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
    center = np.asarray(vector(game.as_action(found.x, "x") if found.converged else game.x0))
    seen = np.concatenate([center[None], *paths.values()])[:, pair]
    # A diverging path would leave no room for the rest.
    starts: np.ndarray = np.stack([path[0, pair] for path in paths.values()])
    first, every = (abs(points - center[pair]) for points in (starts, seen))
    is_near = every <= (4 * first.max() or np.inf)
    seen = seen[is_near.all(1)]
    margin = 0.1 * np.where(np.ptp(seen, 0) > 0, np.ptp(seen, 0), 1)
    low, high = seen.min(0) - margin, seen.max(0) + margin
    canvas = Canvas(ax, options, Line2D, (5.2, 4.6))
    ax, entries = canvas.ax, list[Entry]()
    low, high = np.transpose([options.get(f"{axis}lim", own) for axis, *own in zip("xy", low, high, strict=True)])
    _draw_arrows(ax, game, center, pair, np.array([low, high]))
    for number, (name, path) in enumerate(paths.items()):
        look: dict[str, Any] = series.look(number) | {
            "linewidth": 1.3,
            "marker": "o",
            "markevery": [0],
            "markersize": 4,
            "label": name,
        }
        entries.append((ax.plot(*path[:, pair].T, **look | canvas.for_artist)[0], name))
    if found.converged:
        entries.append((ax.plot(*center[pair], "*", color="white", markeredgecolor="k", markersize=11)[0], "Nash"))
    labels = [
        f"player {owners[k]}" + f", entry {np.sum(owners[:k] == owners[k])}" * bool(np.sum(owners == owners[k]) > 1)
        for k in pair
    ]
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    canvas.label(*labels)
    legend(canvas, entries)
    return ax


def revenue(game: Game, x: JointAction = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """The change in expected daily revenue of a `rideshare` game, by location and company.

    Args:
        game: from `jg.games.rideshare`.
        x: the surcharges; by default those of Nash.
        ax: the axes to draw on; by default those of a new figure.
        **options: matplotlib's keywords for the bars or the axes.

    Example:
        >>> len(jg.plot.revenue(jg.games.rideshare(), np.ones((2, 11))).patches)
        22
    """
    change = np.asarray(revenue_change(game, nash(game) if x is None else x))
    companies, locations = game.params["companies"], game.params["locations"]
    canvas = Canvas(ax, options, Rectangle, (6.5, 1.4 + 0.14 * change.size))
    ax, rows, height, entries = canvas.ax, np.arange(len(locations)), 0.8 / len(companies), list[Entry]()
    for k, (company, values) in enumerate(zip(companies, change, strict=True)):
        look = {"facecolor": series.look(k)["color"], "hatch": _HATCHES[k % len(_HATCHES)], "linewidth": 0}
        bars = ax.barh(rows - 0.4 + (k + 0.5) * height, values, height, edgecolor="white")
        for bar in bars:
            bar.set(**look | canvas.for_artist)
        entries.append((bars[0], words.text(company)))
    ax.set_yticks(rows, list(map(words.text, locations)))
    ax.set_ylim(len(locations) - 0.5, -0.5)
    ax.axvline(0, color="k", linewidth=0.8)
    ax.locator_params(axis="x", nbins=int(canvas.width))
    ax.set_axisbelow(True)
    ax.grid(axis="x", alpha=0.25, linewidth=0.5)
    note = [] if game.params["whole_fare"] else ["(the loss counts only the surcharge, so revenue can fall)"]
    lines = [f"change in expected daily revenue{' at Nash' * (x is None)}", *note]
    label = "\n".join(textwrap.fill(line, canvas.letters(canvas.width - 0.5)) for line in lines)
    canvas.label(label, "")
    if canvas.width < 5:
        # The label is then wider than the axes, and reaches under the names of the locations.
        ax.set_xlabel(ax.get_xlabel(), loc="right")
    legend(canvas, entries)
    return ax

"""The prediction game on a graph."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgames as jg
from jaxgames import checks
from jaxgames.types import JointAction, Key, Numbers, Params, Player


def _loss(params: Params, i: Player, x: JointAction, z: jax.Array) -> jax.Array:
    return (x[i] - z) ** 2 / 2


def _outcome(params: Params, i: Player, x: JointAction, key: Key) -> jax.Array:
    if "weights" not in params:
        heard = (params["matrix"] @ x)[i]
    elif "rows" in params:
        heard = jax.ops.segment_sum(params["weights"] * x[params["columns"]], params["rows"], len(x))[i]
    else:
        heard = params["weights"][i] @ x[params["columns"][i]]
    shift = params["own_effect"][i] * x[i] + params["influence"] * heard
    return params["mean"][i] + shift + params["noise"][i] * jax.random.normal(key, dtype=x.dtype)


def _links(adjacency: Numbers) -> tuple[int, dict[str, np.ndarray]]:
    """The number of players, and the graph in the form that is quickest for it."""
    if hasattr(adjacency, "tocoo"):
        matrix = adjacency.tocoo()
        shape, rows, columns, weights = matrix.shape, matrix.row, matrix.col, matrix.data
    elif hasattr(adjacency, "sum_duplicates"):
        matrix = (adjacency.to_bcoo() if hasattr(adjacency, "to_bcoo") else adjacency).sum_duplicates()
        shape, (rows, columns), weights = matrix.shape, np.asarray(matrix.indices).T, matrix.data
    else:
        matrix = checks.floats(adjacency, "adjacency")
        shape, rows = matrix.shape, None
    checks.require(len(shape) == 2 and shape[0] == shape[1] > 0, "adjacency's shape", "(players, players)", shape)
    if rows is None:
        checks.finite(matrix, "adjacency")
        return shape[0], {"matrix": matrix}
    order, weights = np.argsort(rows, kind="stable"), checks.floats(weights, "adjacency")
    checks.finite(weights, "adjacency")
    rows, columns, weights, degrees = rows[order], columns[order], weights[order], np.bincount(rows, minlength=shape[0])
    if degrees.max() > 1 + 3 * degrees.mean():
        return shape[0], {"rows": np.int32(rows), "columns": np.int32(columns), "weights": weights}
    # With degrees alike, each player's neighbours fit in a row of their own, padded with weights of zero.
    places = rows, np.arange(len(rows)) - (np.cumsum(degrees) - degrees)[rows]
    size = shape[0], max(1, int(degrees.max()))
    table: dict[str, np.ndarray] = {"columns": np.zeros(size, np.int32), "weights": np.zeros(size)}
    table["columns"][places], table["weights"][places] = columns, weights
    return shape[0], table


def network(
    adjacency: Numbers,
    *,
    mean: Numbers = 1.0,
    own_effect: Numbers = -0.3,
    influence: Numbers = 0.1,
    noise: Numbers = 1.0,
) -> jg.Game:
    """Each player predicts an outcome that its own and its neighbours' predictions move, with loss ½(x_i − z_i)².

    z_i = mean_i + own_effect_i x_i + influence Σ_j adjacency[i, j] x_j + noise_i ε_i, with standard normal ε_i. With a
    sparse adjacency, time and memory grow with the players and their links.

    Args:
        adjacency: (players, players): an array, a SciPy sparse matrix, or JAX's BCOO or BCSR.
        mean: one number or one per player, like `own_effect` and `noise`.

    Example:
        >>> ring = np.roll(np.eye(4), 1, 1) + np.roll(np.eye(4), -1, 1)
        >>> print(jg.nash(jg.games.network(ring, mean=2.2)).x.round(2))
        [2. 2. 2. 2.]
    """
    players, links = _links(adjacency)
    numbers = {"mean": mean, "own_effect": own_effect, "noise": noise}
    params = {name: checks.each(value, name, players) for name, value in numbers.items()}
    checks.positive(params["noise"], "noise", or_zero=True)
    params |= links | {"influence": checks.scalar(influence, "influence")}
    return jg.Game(_loss, jg.Reparameterized(_outcome), x0=jnp.zeros(players), params=params)

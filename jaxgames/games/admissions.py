"""Universities post admission rules, and applicants shift their features in answer to all of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import jaxgames as jg
from jaxgames import checks
from jaxgames.types import JointAction, Numbers, Params, Player

if TYPE_CHECKING:
    from os import PathLike

    from pandas import DataFrame


def _loss(params: Params, i: Player, x: jax.Array, z: jax.Array) -> jax.Array:
    rule = x[i]
    score = z[:-1] @ rule[:-1] + rule[-1]
    return jax.nn.softplus(score) - z[-1] * score + 0.5 * params["regularization"] * rule[:-1] @ rule[:-1]


def _moved(params: Params, i: Player, x: jax.Array, rows: jax.Array) -> jax.Array:
    """Applicants as university i sees them."""
    shift = jnp.broadcast_to(jnp.sum(jnp.asarray(params["effects"])[i] * x, 0), rows.shape)
    return rows + (rows[..., -1:] * shift if params["only_failing"] else shift)


def _applicant(params: Params, i: Player, x: jax.Array, key: jax.Array) -> jax.Array:
    return _moved(params, i, x, jnp.asarray(params["rows"])[jax.random.randint(key, (), 0, len(params["rows"]))])


def _generated(applicants: int, features: int) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    generator = np.random.default_rng(0)
    values = generator.normal(size=(applicants, features))
    labels = values @ np.linspace(-1.5, -0.5, features) + generator.logistic(size=applicants) > 0
    return values, labels.astype(float), tuple(f"feature {k}" for k in range(features))


def _positions(manipulable: Sequence[int | str] | None, names: tuple[str, ...]) -> list[int]:
    if manipulable is None:
        return list(range(len(names)))
    checks.instance(
        manipulable, "manipulable", (list, tuple, range, np.ndarray), "a list of feature names or positions"
    )
    positions = []
    for feature in manipulable:
        # The name of a column of categories stands for all of its features.
        found = [k for k, name in enumerate(names) if feature in (k, name) or name.startswith(f"{feature}=")]
        checks.require(bool(found), "each of manipulable", f"a position below {len(names)} or one of {names}", feature)
        positions += found
    return positions


def admissions(
    data: "str | PathLike[str] | DataFrame | jg.data.Applicants | None" = None,
    *,
    universities: int = 2,
    strength: Numbers = 0.5,
    rival_strength: float = 0.25,
    manipulable: Sequence[int | str] | None = None,
    only_failing: bool = False,
    regularization: float = 0.05,
    label: str = "label",
    success: str | float | None = None,
    threshold: float | None = None,
    applicants: int = 2000,
    features: int = 5,
) -> jg.Game:
    """Each university fits a logistic score of the risk that an applicant fails, with an ℓ2 penalty.

    x_i holds a weight for each feature and then a constant, which is not penalised. z_i is one applicant's features
    and then the label. The manipulable features that university i sees have moved by −Σ_j ε_ij x_j.

    Args:
        data: None to generate `applicants` with `features`; else a table's path or DataFrame, or the
            `jg.data.Applicants` that `jg.data.read_applicants` makes of one, with more options.
        strength: ε_ii, or the whole matrix ε.
        rival_strength: ε_ij for j ≠ i, unless `strength` is a matrix.
        manipulable: the names or positions (from 0) of the features that can move; by default all.
        only_failing: whether only applicants with label 1 move. If all do, the constant undoes the common shift, and
            the Nash equilibrium is the stable point; otherwise a university gains by anticipating them.
        regularization: λ in (λ/2)‖weights‖².
        label: the table's column of outcomes. Without `success` or `threshold`, 1, yes or true in it is a failure.
        success: which of the label's two values is a success; with `threshold`, "above" (the default) or "below".
        threshold: divides a label of numbers.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"grade": [3.9, 2.1, 3.2], "field": ["art", "law", "art"], "chance": [0.9, 0.4, 0.7]})
        >>> game = jg.games.admissions(table, label="chance", threshold=0.5, manipulable=["grade"])
        >>> game.params["features"], game.x0.shape
        (('grade', 'field=law'), (2, 3))
    """
    count = checks.count(universities, "universities")
    if (success is not None or threshold is not None) and (data is None or isinstance(data, jg.data.Applicants)):
        raise ValueError("success and threshold say how to read a table, so data must be a path or a DataFrame")
    if data is None:
        values, labels, names = _generated(checks.count(applicants, "applicants"), checks.count(features, "features"))
    else:
        if not isinstance(data, jg.data.Applicants):
            data = jg.data.read_applicants(data, label, success=success, threshold=threshold)
        values, labels, names = data.features, data.labels, data.names
    strength, regularization = checks.floats(strength, "strength"), checks.scalar(regularization, "regularization")
    checks.positive(regularization, "regularization", or_zero=True)
    if strength.ndim == 0:
        strength = np.eye(count) * strength + (1 - np.eye(count)) * checks.scalar(rival_strength, "rival_strength")
    elif strength.shape != (count, count):
        raise ValueError(f"strength must be a number or a {count} x {count} matrix, got shape {strength.shape}")
    moves = np.isin(np.arange(len(names) + 1), _positions(manipulable, names)).astype(float)
    rows, effects = np.column_stack([values, labels]), -strength[..., None] * moves[None, None]
    params = {"regularization": regularization, "features": names, "rows": rows, "effects": effects}
    params["only_failing"] = bool(only_failing)
    everyone = jg.Empirical(np.broadcast_to(rows, (count, *rows.shape)))
    pool = jg.Reparameterized(_applicant) if only_failing else jg.LocationFamily(everyone, effects)
    return jg.Game(_loss, pool, x0=np.zeros((count, len(names) + 1)), params=params)


def accuracy(game: jg.Game, x: JointAction) -> jax.Array:
    """The share of applicants that each university of an `admissions` game classifies rightly, once they have moved.

    Example:
        >>> game = jg.games.admissions(applicants=200, features=1, strength=0, rival_strength=0)
        >>> bool((jg.games.accuracy(game, [[-1.5, 0.0], [-1.5, 0.0]]) > 0.7).all())
        True
    """
    x = jnp.asarray(game.as_action(x.x if isinstance(x, jg.Equilibrium) else x, "x"))
    rows = jnp.stack([_moved(game.params, i, x, game.params["rows"]) for i in range(game.players)])
    scores = jnp.einsum("ind,id->in", rows[..., :-1], x[:, :-1], precision="highest") + x[:, -1:]
    return jnp.mean((scores > 0) == (rows[..., -1] == 1), axis=1, dtype=x.dtype)

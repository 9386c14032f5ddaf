"""Least squares from a log of past play to a location family."""

from typing import Any

import numpy as np

from jaxgames.problem import checks
from jaxgames.problem.location import Empirical, LocationFamily
from jaxgames.problem.players import entries, is_tuple

# Below this, a combination of the standardised actions counts as never having moved.
LEAST_VARIATION = 0.01


class FittedFamily(LocationFamily):
    """A `LocationFamily` whose base holds the intercept plus each residual.

    Attributes:
        stderr: the standard error of each entry of `effects`, in the same layout.
    """

    stderr: Any


def _per_player(log: Any, name: str) -> list[np.ndarray]:
    """Each player's part of a log, with the rounds first."""
    if not is_tuple(log) and np.ndim(log) < 2:
        raise ValueError(
            f"{name} must have shape (rounds, players, ...), or be a tuple over players, got {np.shape(log)}"
        )
    for part in entries(log):
        checks.finite(checks.floats(part, name), name)
    return [np.asarray(part, float) for part in (log if is_tuple(log) else np.moveaxis(np.asarray(log), 1, 0))]


def _regress(x: np.ndarray, z: np.ndarray, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Slopes of z (rounds, m) on x (rounds, k) with an intercept, and their standard errors; both (m, k)."""
    rounds, k = x.shape
    if rounds < k + 2:
        raise ValueError(f"actions must hold at least {k + 2} rounds to fit {k} effects and their errors, got {rounds}")
    deviation = x.std(0)
    for fixed in np.flatnonzero(deviation <= 1e-6 * np.abs(x).max(0))[:1]:
        raise ValueError(f"actions never varied enough to identify the effects: {names[fixed]} is constant")
    left, singular, right = np.linalg.svd((x - x.mean(0)) / (deviation * rounds**0.5), full_matrices=False)
    if singular[-1] < LEAST_VARIATION:
        tied = [
            name
            for name, weight in zip(names, np.abs(right[-1]), strict=True)
            if weight > 0.3 * np.abs(right[-1]).max()
        ]
        raise ValueError(f"actions never varied enough to identify the effects: {' and '.join(tied[:4])} move together")
    inverse = right.T / singular / (deviation[:, None] * rounds**0.5)
    slopes = inverse @ (left.T @ (z - z.mean(0)))
    variance = ((z - z.mean(0) - (x - x.mean(0)) @ slopes) ** 2).sum(0) / (rounds - k - 1)
    return slopes.T, np.sqrt(np.outer(variance, (inverse**2).sum(1)))


def fit_location_family(
    actions: Any, observations: Any, *, structure: str = "dense", names: Any = None
) -> FittedFamily:
    """Fit z_i = ζ_i + Σ_j effects[i][j] x_j to a log, by least squares.

    The standard errors assume noise that is independent across rounds, of constant variance, and not anticipated by
    the actions: prices that were raised because demand was known to be high give biased effects.

    Args:
        actions: (rounds, players, d), or a tuple with (rounds, d_i) for each player.
        observations: (rounds, players, m), or such a tuple.
        structure: "dense", or "diagonal" where each entry of the data answers only the same entry of the actions.
        names: what to call each entry of the joint action in an error.
    """
    checks.one_of(structure, "structure", ("dense", "diagonal"))
    played, seen = _per_player(actions, "actions"), _per_player(observations, "observations")
    if len(played) != len(seen) or len({np.shape(part)[:1] for part in played + seen}) > 1:
        got = f"{checks.shapes(tuple(played))} and {checks.shapes(tuple(seen))} by player"
        raise ValueError(f"actions and observations must have the same rounds and players, got {got}")
    xs, zs = ([part.reshape(len(part), int(np.prod(part.shape[1:]))) for part in parts] for parts in (played, seen))
    names = list(names or (f"entry {k} of player {j}" for j, x in enumerate(xs) for k in range(x.shape[1])))
    joint, players = np.hstack(xs), range(len(xs))
    if structure == "dense":
        columns, rows = (np.cumsum([part.shape[1] for part in parts])[:-1] for parts in (xs, zs))
        effects, stderr = (
            [np.hsplit(block, columns) for block in np.vsplit(m, rows)] for m in _regress(joint, np.hstack(zs), names)
        )
        shifts = [joint @ np.hstack(effects[i]).T for i in players]
    else:
        if len(sizes := {part.shape[1] for part in xs + zs}) > 1:
            raise ValueError(
                f"structure='diagonal' needs actions and observations of one size, got sizes {sorted(sizes)}"
            )
        x, z = np.stack(xs, 1), np.stack(zs, 1)
        fits = [_regress(x[..., k], z[..., k], names[k :: x.shape[2]]) for k in range(x.shape[2])]
        effects, stderr = (list(np.stack(parts, -1)) for parts in zip(*fits, strict=True))
        shifts = [np.einsum("jd,tjd->td", effects[i], x) for i in players]
    base = [part - shift.reshape(part.shape) for part, shift in zip(seen, shifts, strict=True)]
    if is_tuple(actions) or is_tuple(observations):
        return FittedFamily(Empirical(tuple(base)), tuple(map(tuple, effects)), tuple(map(tuple, stderr)))
    return FittedFamily(Empirical(np.stack(base)), np.array(effects), np.array(stderr))

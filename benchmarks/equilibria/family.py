"""A family of random games with known answers, and the disguises that each game is solved in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxgames as jg

# A larger error counts as wrong.
TOLERANCE = {np.float32: 2e-3, np.float64: 1e-6}


class Family(NamedTuple):
    """All in the family's natural units, in which the answer is of size about 1.

    Attributes:
        draw: (NumPy generator) -> the numbers of one game, as a dict with the "start" among them.
        loss: (numbers, i, x, z), in JAX.
        error: (numbers, x) -> how far x is from right, from SciPy or a closed form, in float64.
        feasible: (numbers, units) -> the set, for actions in those units.
        sample: (numbers, i, x, key).
        shared: (numbers, x) -> the constraints that all share.
        one_unit: whether a player's coordinates must share one unit, as on a simplex.
    """

    draw: Callable
    loss: Callable
    error: Callable
    feasible: Callable = lambda numbers, units: None
    sample: Any = None
    shared: Any = None
    one_unit: bool = False
    find: Callable = jg.nash


def decades(generator, low, high, shape=()):
    return 10 ** generator.uniform(low, high, shape)


def box(lower, upper):
    return lambda numbers, units: jg.per_player(jg.sets.Box(lower * units, upper * units))


def simplex(numbers, units):
    return jg.per_player(jg.sets.Simplex(units[:, 0]))


def distance(x, right):
    return np.abs(x - right).max() / max(1, np.abs(right).max())


def disguised(family, generator, dtype):
    """One game's numbers, with units over eight decades, loss scales over six, and constants of up to a million."""
    numbers = family.draw(generator)
    shape = numbers["start"].shape
    units = decades(generator, -3, 3) * decades(generator, -1, 1, (shape[0], 1) if family.one_unit else shape)
    # Shared constraints give all players one multiplier, so a player's own scale would change the answer.
    scales = decades(generator, -2, 2) * decades(generator, -1, 1, () if family.shared else shape[0])
    constant = generator.choice([-1, 0, 1]) * decades(generator, 0, 6)
    numbers |= {
        "units": np.broadcast_to(units, shape),
        "scales": np.broadcast_to(scales, shape[0]),
        "constant": constant,
    }
    return {name: np.asarray(value, dtype) for name, value in numbers.items()}


def game_of(family, numbers):
    def loss(p, i, x, z):
        return p["scales"][i] * (family.loss(p, i, x / p["units"], z) + p["constant"])

    data = family.sample and jg.Reparameterized(lambda p, i, x, key: family.sample(p, i, x / p["units"], key))
    feasible = family.feasible(numbers, numbers["units"])
    game = jg.Game(loss, data, x0=numbers["start"] * numbers["units"], feasible=feasible, params=numbers)
    return jg.with_shared_constraints(game, lambda p, x: family.shared(p, x / p["units"])) if family.shared else game


def errors(family, games, dtype, *, traced=False):
    """The error of each of so many games; NaN where the solver refuses."""

    def solve(numbers):
        found = family.find(game_of(family, numbers), check=False)
        return found.x[:-1] if family.shared else found.x, found.converged

    solve, found = jax.jit(solve) if traced else solve, []
    with jax.enable_x64(dtype == np.float64):
        for seed in games:
            numbers = disguised(family, np.random.default_rng([seed, np.dtype(dtype).itemsize]), dtype)
            x, converged = solve(numbers)
            exact = {name: value.astype(float) for name, value in numbers.items()}
            found.append(family.error(exact, np.array(x, float) / exact["units"]) if converged else np.nan)
    return np.array(found)

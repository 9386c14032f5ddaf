"""Ride-share companies set prices at several locations, and demand answers."""

from typing import Any

import jax
import numpy as np

import jaxgames as jg
from jaxgames import checks
from jaxgames.types import Action, JointAction, Numbers, Params, Player, PyTree

COMPANIES = ("Lyft", "Uber")
# Rides a day at a price of 10 in late 2018: the mean and standard deviation for Lyft, then for Uber.
BOSTON = {
    "Haymarket Square": (447.643, 113.35, 291.929, 76.13),
    "Back Bay": (434.143, 116.08, 506.214, 141.97),
    "North End": (440.500, 125.14, 450.214, 133.17),
    "North Station": (377.071, 86.51, 514.786, 130.70),
    "Beacon Hill": (355.000, 87.33, 336.571, 91.19),
    "Boston University": (318.714, 89.39, 434.000, 111.82),
    "Fenway": (328.143, 86.04, 456.000, 120.35),
    "South Station": (365.143, 99.25, 404.929, 114.31),
    "Theatre District": (366.214, 92.91, 396.357, 98.39),
    "Financial District": (433.214, 103.52, 451.571, 121.21),
    "Northeastern University": (325.643, 90.49, 456.929, 126.04),
}
BOSTON_PRICE = 10
_BOSTON_MOMENTS = np.array(list(BOSTON.values())).T.reshape(2, 2, -1).swapaxes(0, 1)


def _loss(params: Params, i: Player, x: jax.Array, z: jax.Array) -> jax.Array:
    own = x[i]
    counted = own + params["price"] if params["whole_fare"] else own
    return -0.5 * z @ counted + 0.5 * params["regularization"][i] * own @ own


def _demand(data: Any, price: Numbers) -> tuple[Any, Any, tuple[str, ...], tuple[str, ...]]:
    """The base distribution, its mean, and the names of the companies and locations."""
    if data is None:
        expected = f"{BOSTON_PRICE}, the price of the built-in demand, unless data is given"
        checks.require(price == BOSTON_PRICE, "price", expected, price)
        mean, std = _BOSTON_MOMENTS.copy()
        return jg.Normal(mean, std), mean, COMPANIES, tuple(BOSTON)
    if isinstance(data, (np.ndarray, jax.Array, list)):
        days = checks.floats(data, "data")
        if days.ndim != 3:
            raise ValueError(f"data, as an array, must have shape (companies, days, locations), got {days.shape}")
        companies = tuple(f"Company {k + 1}" for k in range(days.shape[0]))
        locations = tuple(f"Location {k + 1}" for k in range(days.shape[2]))
    else:
        rides = data if isinstance(data, jg.data.Rides) else jg.data.read_rides(data, price=price)
        checks.require(price == rides.price, "price", f"{rides.price:g}, at which data was read", price)
        days, companies, locations = rides.counts, rides.companies, rides.locations
        # Boston's own places keep the order of the built-in game, so that results line up.
        order = {name.casefold(): k for k, name in enumerate(locations)}
        if order.keys() == set(map(str.casefold, BOSTON)):
            chosen = [order[name.casefold()] for name in BOSTON]
            days, locations = days[..., chosen], tuple(locations[k] for k in chosen)
    checks.positive(days, "the ride counts in data", or_zero=True)
    return jg.Empirical(days), days.mean(1), companies, locations


def _effects(own: Action, cross: Numbers, mean: PyTree, price: Numbers) -> Any:
    """Elasticities as slopes of demand: (N, N, L) if prices act only locally, else (N, N, L, L)."""
    (companies, locations), xp = mean.shape, checks.numpy_for(own, cross, mean, price)
    dense = own.ndim > 1 or cross.ndim > 1

    def blocks(elasticity: Numbers, name: str) -> Any:
        shapes = (), (locations,), (locations, locations), (companies, locations, locations)
        if elasticity.shape not in shapes:
            raise ValueError(
                f"{name} must be a number, one for each of {locations} locations, a {locations} x {locations} matrix, "
                f"or {companies} such matrices, got shape {elasticity.shape}"
            )
        checks.finite(elasticity, name)
        if not dense:
            return elasticity * mean / price
        matrix = elasticity if elasticity.ndim > 1 else xp.diag(xp.broadcast_to(elasticity, (locations,)))
        return xp.broadcast_to(matrix, (companies, locations, locations)) * mean[..., None] / price

    is_own = np.eye(companies, dtype=bool).reshape(companies, companies, *[1] * (1 + dense))
    rivals = max(1, companies - 1)
    return xp.where(is_own, blocks(own, "own_elasticity")[:, None], blocks(cross, "cross_elasticity")[:, None] / rivals)


def rideshare(
    data: Any = None,
    *,
    price: float = 10,
    regularization: Numbers = 1.0,
    own_elasticity: Numbers = -1.5,
    cross_elasticity: Numbers = 0.75,
    limit: Numbers = 10.0,
    whole_fare: bool = False,
    shared: bool = False,
) -> jg.Game:
    """Each company adds x_i to the nominal price at each location, with loss −½ z_iᵀx_i + (λ/2)‖x_i‖².

    Demand is z_i = ζ_i + (μ_i / price) (own_elasticity x_i + cross_elasticity · the rivals' mean x), where ζ_i is a day
    at the nominal price and μ_i its mean. `game.params` holds `companies`, `locations` and `noise`.

    Args:
        data: None for two companies in Boston, with independent **normal** noise of the real days' moments. To draw
            real days: a table's path or DataFrame, a `jg.data.Rides`, or an array (companies, days, locations).
        price: the nominal price, whose rows of the table are used.
        regularization: λ, one or one per company.
        own_elasticity: a number, one per location, a matrix whose entry (a, b) is the answer of demand at a to the
            price at b, or one matrix per company.
        cross_elasticity: likewise, for the rivals' prices.
        limit: the largest surcharge or discount.
        whole_fare: whether the loss counts z_iᵀ(price + x_i) and not only the surcharge.
        shared: whether all companies draw the same day.

    Example:
        >>> game = jg.games.rideshare(own_elasticity=-2.0)
        >>> game.params["companies"], game.x0.shape
        (('Lyft', 'Uber'), (2, 11))
    """
    price, limit = checks.scalar(price, "price"), checks.scalar(limit, "limit")
    checks.positive(price, "price")
    checks.require(limit > 0, "limit", "positive", limit)
    base, mean, companies, locations = _demand(data, price)
    own, cross = checks.floats(own_elasticity, "own_elasticity"), checks.floats(cross_elasticity, "cross_elasticity")
    regularization = checks.each(regularization, "regularization", len(companies))
    checks.positive(regularization, "regularization", or_zero=True)
    params = {
        "price": price,
        "whole_fare": bool(whole_fare),
        "regularization": regularization,
        "mean_demand": mean,
        "companies": companies,
        "locations": locations,
        "noise": "normal" if data is None else "recorded days",
    }
    demand = jg.LocationFamily(base, _effects(own, cross, mean, price), shared=shared)
    return jg.Game(_loss, demand, x0=np.zeros(mean.shape), feasible=jg.sets.Box(-limit, limit), params=params)


def revenue_change(game: jg.Game, x: JointAction) -> Numbers:
    """(price + x)·E[z] − price·μ: the change in a `rideshare` game's daily revenue, by company and location.

    Example:
        >>> game = jg.games.rideshare([[[100.0]]])  # One company, day and location.
        >>> jg.games.revenue_change(game, [[-1.0]]).round().tolist()
        [[35.0]]
    """
    if not isinstance(getattr(game, "params", None), dict) or "mean_demand" not in game.params:
        raise TypeError(f"game must come from jg.games.rideshare, got {checks.describe(game)}")
    x = game.as_action(x.x if isinstance(x, jg.Equilibrium) else x, "x")
    effects, mean, price = game.distribution.effects, game.params["mean_demand"], game.params["price"]
    shift = checks.numpy_for(x, effects).einsum("ijab,jb->ia" if effects.ndim == 4 else "ija,ja->ia", effects, x)
    return (price + x) * (mean + shift) - price * mean

"""The pricing game that a log of prices and demand implies, and how sure its equilibrium is."""

from typing import Any

import jax
import numpy as np

import jaxgames as jg
from jaxgames.types import ByPlayer, Numbers, Player

REFITS, LEVEL = 1000, 0.95


def _loss(cost: jax.Array, i: Player, x: jax.Array, z: jax.Array) -> jax.Array:
    return (cost - x[i]) @ z


def equilibrium_prices(log: Any, cost: float, structure: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The Nash prices of the fitted market, and their lower and upper bounds by the wild bootstrap."""
    names = [f"the price of {company} at {location}" for company in log.companies for location in log.locations]
    fitted = jg.fit_location_family(log.prices, log.demand, structure=structure, names=names)
    own = np.einsum("iil->il" if structure == "diagonal" else "iill->il", fitted.effects)
    for rising in np.flatnonzero(own >= 0)[:1]:
        raise ValueError(
            f"fitted demand does not fall with {names[rising]} (slope {own.flat[rising]:.3g}), "
            "so there is no best price"
        )

    def prices(intercept: Numbers, effects: ByPlayer, check: bool = False) -> Any:
        market = jg.LocationFamily(jg.Normal(intercept, 0), effects)
        game = jg.Game(_loss, market, x0=log.prices.mean(0), feasible=jg.sets.Box(0, np.inf), params=cost)
        return jg.nash(game, check=check)

    intercept, periods = fitted.base.rows.mean(1), len(log.prices)
    point = np.asarray(prices(intercept, fitted.effects, check=True).x)
    residuals = (fitted.base.rows - intercept[:, None]).swapaxes(0, 1)
    # Residuals are smaller than the noise by what the fit has absorbed.
    inflation = np.sqrt(periods / (periods - 1 - (len(names) if structure == "dense" else len(log.companies))))
    signs = np.random.default_rng(seed).choice([-1, 1], (REFITS, periods, 1, 1))
    refits = (
        jg.fit_location_family(log.prices, log.demand + (s * inflation - 1) * residuals, structure=structure)
        for s in signs
    )
    intercepts, effects = map(
        np.stack, zip(*((refit.base.rows.mean(1), refit.effects) for refit in refits), strict=True)
    )
    found = jax.lax.map(lambda pair: prices(*pair), (intercepts, effects), batch_size=50)
    # A refit without an equilibrium says nothing against any price.
    lower, upper = (np.where(np.asarray(found.converged)[:, None, None], found.x, end) for end in (0, np.inf))
    tail = (1 - LEVEL) / 2
    return point, np.stack(
        [np.quantile(lower, tail, 0, method="lower"), np.quantile(upper, 1 - tail, 0, method="higher")]
    )

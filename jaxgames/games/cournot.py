"""Cournot competition with uncertain demand."""

import jax
import numpy as np

import jaxgames as jg
from jaxgames import checks
from jaxgames.types import Numbers, Params, Player


def _loss(params: Params, i: Player, x: jax.Array, z: jax.Array) -> jax.Array:
    return (params["cost"][i] - z + 0.5 * params["congestion"] * x[i]) * x[i]


def _price(params: Params, i: Player, x: jax.Array, key: jax.Array) -> jax.Array:
    return params["intercept"] - params["slope"] * x.sum() + params["noise"] * jax.random.normal(key, dtype=x.dtype)


def cournot(
    firms: int = 5,
    *,
    intercept: float = 100.0,
    slope: float = 1.0,
    cost: Numbers = 10.0,
    congestion: float = 1.0,
    noise: float = 10.0,
    capacity: Numbers = np.inf,
) -> jg.Game:
    """Firm i makes 0 ≤ q_i ≤ capacity, at loss (cost_i − z) q_i + congestion · q_i² / 2.

    All firms see one price z = intercept − slope · Σ q + noise · N(0, 1). `cost` and `capacity` are each a number, or
    one for each firm.

    Example:
        >>> round(float(jg.nash(jg.games.cournot(5)).x[0]), 2)
        12.86
    """
    firms = checks.count(firms, "firms")
    params = {"intercept": checks.scalar(intercept, "intercept"), "cost": checks.each(cost, "cost", firms)}
    for name, value in {"slope": slope, "congestion": congestion, "noise": noise}.items():
        params[name] = checks.scalar(value, name)
        checks.positive(params[name], name, or_zero=True)
    feasible = (
        jg.per_player(jg.sets.Box(0, checks.each(capacity, "capacity", firms)))
        if np.ndim(capacity)
        else jg.sets.Box(0, capacity)
    )
    return jg.Game(_loss, jg.Reparameterized(_price, shared=True), x0=np.zeros(firms), feasible=feasible, params=params)

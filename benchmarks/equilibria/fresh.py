"""Families that were written after the solver was done."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from benchmarks.equilibria.family import Family, box, decades, distance, simplex


def cournot_error(p, x):
    """Firm i's share of the market is 1 − cost_i / price, or nothing."""
    price = optimize.brentq(
        lambda price: np.maximum(1 - p["cost"] / price, 0).sum() - 1, p["cost"].min(), 1e3, xtol=1e-14
    )
    return distance(x[:, 0], np.maximum(1 - p["cost"] / price, 0) * p["revenue"] / price)


def congestion_error(p, x):
    """The most that a player saves by shifting flow, at its marginal delays."""
    total = x.sum(0)
    marginal = p["free"] * (1 + (total / p["capacity"]) ** 4 + 4 * x * total**3 / p["capacity"] ** 4)
    return max(-x.min(), np.abs(x.sum(1) - 1).max(), ((marginal * x).sum(1) / marginal.min(1) - 1).max())


def water_filling_error(p, x):
    floor = p["noise"] + p["leak"] * x[::-1]
    levels = [optimize.brentq(lambda h, f=f: np.maximum(h - f, 0).sum() - 1, 0, 1e3, xtol=1e-14) for f in floor]
    return distance(x, np.maximum(np.array(levels)[:, None] - floor, 0))


def newsvendor_error(p, x):
    """The stock is a quantile of the recorded demands, less what the rival's stock takes away."""
    quantile = np.sort(p["days"], 0)[np.ceil(25 * (1 - p["cost"])).astype(int) - 1, np.arange(3)]
    return distance(x, np.tile(quantile / (1 + p["theft"]), (2, 1)))


def quantal_error(p, x):
    return distance(
        x, special.softmax(np.stack([p["payoff"] @ x[1], -p["payoff"].T @ x[0]]) / p["temperature"], axis=1)
    )


def chebyshev_error(p, x):
    rows = np.column_stack([np.vstack([p["features"], -p["features"]]), -np.ones(24)])
    found = optimize.linprog([0, 0, 1], rows, np.append(p["labels"], -p["labels"]), bounds=(None, None))
    return distance(x[0], found.x[:2])


def wells(p, u):
    return (u**2 - 1) ** 2 + p["tilt"] * u + p["ripple"] * u**3


def wells_error(p, x):
    roots = np.roots([4, 3 * p["ripple"], -4, p["tilt"]])
    return distance(x[0], min(roots[np.isreal(roots)].real, key=lambda u: wells(p, u)))


def commons_error(p, x):
    """Each takes value / (price + cost) − 1, or nothing, at the price that clears the shared stock."""

    def taken(price):
        return np.maximum(p["value"] / (price + p["cost"]) - 1, 0)

    is_scarce = taken(0).sum() > p["stock"]
    return distance(
        x[:, 0], taken(optimize.brentq(lambda q: taken(q).sum() - p["stock"], 0, 99, xtol=1e-14) if is_scarce else 0)
    )


def fused_error(p, x):
    """By the dual, which is least squares in a box."""
    steps = np.diff(np.eye(5), axis=0)
    dual = optimize.lsq_linear(steps.T, p["signal"], (-p["weight"], p["weight"]), method="bvls", tol=1e-14).x
    return distance(x[:, :].ravel(), p["signal"] - steps.T @ dual)


def three_player_values(p, x, xp):
    return xp.stack([xp.einsum("abc,b,c->a", p["payoff"][i], x[(i + 1) % 3], x[(i + 2) % 3]) for i in range(3)])


def three_player_error(p, x):
    values = three_player_values(p, x, np)
    return max(-x.min(), np.abs(x.sum(1) - 1).max(), (values.max(1) - (values * x).sum(1)).max())


def scattered(r, shape):
    return r.normal(size=shape) * decades(r, -2, 3) * r.integers(2)


def mixed(r, players, size):
    return r.dirichlet(np.full(size, decades(r, -0.5, 1)), players)


FAMILIES = {
    "Cournot, unit-elastic demand": Family(
        lambda r: {"cost": r.uniform(0.5, 2, 5), "revenue": r.uniform(2, 9), "start": decades(r, -3, 3, (5, 1))},
        lambda p, i, x, z: (p["cost"][i] - p["revenue"] / x.sum()) * x[i, 0],
        cournot_error,
        box(0, np.inf),
    ),
    "congestion on four roads": Family(
        lambda r: {"free": r.uniform(1, 3, 4), "capacity": r.uniform(0.3, 1.5, 4), "start": mixed(r, 3, 4)},
        lambda p, i, x, z: x[i] @ (p["free"] * (1 + (x.sum(0) / p["capacity"]) ** 4)),
        congestion_error,
        simplex,
        one_unit=True,
    ),
    "water filling": Family(
        lambda r: {"noise": decades(r, -2, 0.5, (2, 5)), "leak": r.uniform(0, 0.9, (2, 5)), "start": mixed(r, 2, 5)},
        lambda p, i, x, z: -jnp.log1p(x[i] / (p["noise"][i] + p["leak"][i] * x[1 - i])).sum(),
        water_filling_error,
        simplex,
        one_unit=True,
    ),
    "newsvendors on recorded days": Family(
        lambda r: {
            "days": r.lognormal(0, 0.6, (25, 3)),
            "cost": r.uniform(0.1, 0.9, 3),
            "theft": r.uniform(0, 0.7),
            "start": np.abs(scattered(r, (2, 3))),
        },
        lambda p, i, x, z: p["cost"] @ x[i] - jnp.where(x[i] < z, x[i], z).sum(),
        newsvendor_error,
        box(0, np.inf),
        lambda p, i, x, key: p["days"][jax.random.randint(key, (), 0, 25)] - p["theft"] * x[1 - i],
    ),
    "quantal response": Family(
        lambda r: {"payoff": r.normal(size=(4, 4)), "temperature": decades(r, -0.7, 0.5), "start": mixed(r, 2, 4)},
        lambda p, i, x, z: (2 * i - 1) * (x[0] @ p["payoff"] @ x[1]) + p["temperature"] * jnp.sum(x[i] * jnp.log(x[i])),
        quantal_error,
        simplex,
        one_unit=True,
    ),
    "least maximum error": Family(
        lambda r: {"features": r.normal(size=(12, 2)), "labels": 3 * r.normal(size=12), "start": scattered(r, (1, 2))},
        lambda p, i, x, z: jnp.abs(p["features"] @ x[i] - p["labels"]).max(),
        chebyshev_error,
    ),
    "two wells": Family(
        lambda r: {
            "tilt": r.choice([-1, 1]) * r.uniform(0.4, 1),
            "ripple": r.uniform(-0.2, 0.2),
            "start": scattered(r, (1, 1)),
        },
        lambda p, i, x, z: wells(p, x[i, 0]),
        wells_error,
    ),
    "a shared stock": Family(
        lambda r: {
            "value": r.uniform(1, 5, 4),
            "cost": r.uniform(0.5, 2, 4),
            "stock": decades(r, -0.5, 1),
            "start": np.abs(scattered(r, (4, 1))),
        },
        lambda p, i, x, z: p["cost"][i] * x[i, 0] - p["value"][i] * jnp.log1p(x[i, 0]),
        commons_error,
        box(0, np.inf),
        shared=lambda p, x: x.sum() - p["stock"],
    ),
    "total variation": Family(
        lambda r: {"signal": 2 * r.normal(size=5), "weight": decades(r, -1, 0.5), "start": scattered(r, (1, 5))},
        lambda p, i, x, z: jnp.sum((x[i] - p["signal"]) ** 2) / 2 + p["weight"] * jnp.abs(jnp.diff(x[i])).sum(),
        fused_error,
    ),
    "three players, general-sum": Family(
        lambda r: {"payoff": r.normal(size=(3, 3, 3, 3)), "start": mixed(r, 3, 3)},
        lambda p, i, x, z: -three_player_values(p, x, jnp)[i] @ x[i],
        three_player_error,
        simplex,
        one_unit=True,
    ),
}

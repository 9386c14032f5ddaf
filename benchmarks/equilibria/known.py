"""The families that the solver was developed on."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import jaxgames as jg
from benchmarks.equilibria.family import Family, box, decades, distance, simplex


def logit_prices(p):
    """Each price is the cost plus 1 / (slope (1 − share))."""
    prices = p["cost"] + 1 / p["slope"]
    for _ in range(2000):
        utility = p["value"] - p["slope"] * prices
        others = np.log1p(np.exp(utility) @ (1 - np.eye(len(prices))))
        markup = 1 + special.lambertw(np.exp(p["value"] - p["slope"] * p["cost"] - 1 - others)).real
        prices, before = p["cost"] + markup / p["slope"], prices
        if np.abs(prices - before).max() < 1e-13:
            break
    return prices


def logit(sellers):
    return Family(
        lambda r: {
            "value": r.uniform(1, 14, sellers),
            "slope": decades(r, -0.3, 0.6),
            "cost": r.uniform(0.1, 1.5, sellers),
            "start": decades(r, -2, 2.5, (sellers, 1)),
        },
        lambda p, i, x, z: (
            -(x[i, 0] - p["cost"][i]) * jax.nn.softmax(jnp.append(p["value"] - p["slope"] * x[:, 0], 0))[i]
        ),
        lambda p, x: distance(x[:, 0], logit_prices(p)),
        box(0, np.inf),
    )


_ROUTES = np.vstack([np.kron(np.eye(3), np.ones(4)), -np.kron(np.ones(3), np.eye(4))])


def draw_transport(r):
    demand, supply = r.uniform(0.3, 1, 4), r.uniform(0.3, 1, 3)
    limits = np.append(supply * demand.sum() / supply.sum() * r.uniform(1.02, 1.5), -demand)
    return {"cost": r.uniform(0.1, 1, (3, 4)), "limits": limits, "start": r.integers(2) * decades(r, -2, 2, (3, 4))}


def transport_error(p, x):
    best = optimize.linprog(p["cost"].ravel(), _ROUTES, p["limits"]).fun
    return max(abs((p["cost"] * x).sum() - best), (_ROUTES @ x.ravel() - p["limits"]).max(), -x.min())


def matrix_game(size, is_zero_sum):
    def draw(r):
        payoff = r.normal(size=(2, size, size))
        payoff[1] = -payoff[0].T if is_zero_sum else payoff[1]
        start = np.eye(size)[r.integers(size, size=2)] if r.integers(2) else r.dirichlet(np.ones(size), 2)
        return {"payoff": payoff + r.integers(2) * decades(r, 0, 3), "start": start}

    def regret(p, x):
        values = [(p["payoff"][i] - p["payoff"][i].mean()) @ x[1 - i] for i in range(2)]
        return max(np.abs(x.sum(1) - 1).max(), -x.min(), *(values[i].max() - values[i] @ x[i] for i in range(2)))

    return Family(draw, lambda p, i, x, z: -x[i] @ p["payoff"][i] @ x[1 - i], regret, simplex, one_unit=True)


def draw_lasso(r):
    factor, skew = r.normal(size=(2, 6, 6))
    matrix = factor @ factor.T / 6 + 0.2 * np.eye(6) + np.kron([[0, 1], [1, 0]], np.ones((3, 3))) * (skew - skew.T) / 4
    return {
        "matrix": matrix,
        "pull": r.normal(size=6),
        "weight": r.uniform(0.1, 1),
        "start": r.normal(size=(2, 3)) * decades(r, -2, 3) * r.integers(2),
    }


def lasso_loss(p, i, x, z):
    blocks = p["matrix"].reshape(2, 3, 2, 3)
    smooth = blocks[i, :, i] @ x[i] / 2 + blocks[i, :, 1 - i] @ x[1 - i] - p["pull"].reshape(2, 3)[i]
    return x[i] @ smooth + p["weight"] * jnp.abs(x[i]).sum()


def lasso_error(p, x):
    right, step = np.zeros(6), 0.2 / np.linalg.norm(p["matrix"], 2) ** 2
    for _ in range(100_000):
        moved = right - step * (p["matrix"] @ right - p["pull"])
        right, before = np.sign(moved) * np.maximum(np.abs(moved) - step * p["weight"], 0), right
        if np.abs(right - before).max() < 1e-12:
            break
    return distance(x.ravel(), right)


def draw_regression(r):
    features = np.column_stack([np.ones(41), r.normal(size=(41, 2)) + r.uniform(0, 5)])
    return {
        "rows": np.column_stack([features, features @ r.normal(size=3) + r.standard_t(3, 41)]),
        "start": r.normal(size=(1, 3)) * decades(r, -2, 2) * r.integers(2),
    }


def regression_error(p, x):
    features, labels = p["rows"][:, :3], p["rows"][:, 3]
    equations = np.hstack([features, np.eye(41), -np.eye(41)])
    found = optimize.linprog(
        [0] * 3 + [1] * 82, A_eq=equations, b_eq=labels, bounds=[(None, None)] * 3 + [(0, None)] * 82
    )
    return distance(x[0], found.x[:3])


def tullock_error(p, x):
    values = p["prize"]
    return distance(x[:, 0], values**2 * values[::-1] / values.sum() ** 2)


def barrier_error(p, x):
    total = optimize.brentq(
        lambda s: np.maximum(p["pull"] - p["weight"] / (1 - s), 0).sum() - s, 0, 1 - 1e-12, xtol=1e-14
    )
    return distance(x[:, 0], np.maximum(p["pull"] - p["weight"] / (1 - total), 0))


def draw_echo(r):
    turn = np.linalg.qr(r.normal(size=(3, 3)))[0]
    echo = turn * (1 + r.choice([-1, 1], 3) * r.uniform(0.2, 2, 3)) @ turn.T
    return {"echo": echo, "mean": r.normal(size=3), "start": r.normal(size=(3, 1)) * decades(r, -2, 3)}


FAMILIES = {
    "one logit seller": logit(1),
    "three logit sellers": logit(3),
    "transport": Family(
        draw_transport,
        lambda p, i, x, z: p["cost"][i] @ x[i],
        transport_error,
        box(0, np.inf),
        shared=lambda p, x: jnp.asarray(_ROUTES, x.dtype) @ x.ravel() - p["limits"],
    ),
    "zero-sum 5 x 5": matrix_game(5, True),
    "general-sum 6 x 6": matrix_game(6, False),
    "l1 penalty": Family(draw_lasso, lasso_loss, lasso_error),
    "absolute deviations on rows": Family(
        draw_regression,
        lambda p, i, x, z: jnp.abs(z[:3] @ x[i] - z[3]),
        regression_error,
        sample=lambda p, i, x, key: p["rows"][jax.random.randint(key, (), 0, 41)],
    ),
    "Tullock contest": Family(
        lambda r: {"prize": r.uniform(1, 8, 2), "start": decades(r, -3, 3, (2, 1))},
        lambda p, i, x, z: x[i, 0] - p["prize"][i] * x[i, 0] / x.sum(),
        tullock_error,
        box(1e-9, 1e4),
    ),
    "log barrier": Family(
        lambda r: {"pull": r.uniform(1, 3, 3), "weight": decades(r, -2, -0.3), "start": decades(r, -4, -0.6, (3, 1))},
        lambda p, i, x, z: x[i, 0] ** 2 / 2 - p["pull"][i] * x[i, 0] - p["weight"] * jnp.log(1 - x.sum()),
        barrier_error,
        box(0, 10),
    ),
    "repelling stable point": Family(
        draw_echo,
        lambda p, i, x, z: (x[i, 0] - z) ** 2,
        lambda p, x: distance(x[:, 0], np.linalg.solve(np.eye(3) - p["echo"], p["mean"])),
        sample=lambda p, i, x, key: p["mean"][i] + p["echo"][i] @ x[:, 0] + jax.random.normal(key, dtype=x.dtype),
        find=jg.stable_point,
    ),
}

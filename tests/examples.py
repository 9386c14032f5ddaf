"""Games with known answers, written as a user would."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxgames as jg

KEY = jax.random.key(0)
BOSTON_NASH = np.array(
    [
        [4.34904, 4.35774, 4.35690, 4.34739, 4.33474, 4.33002, 4.33356, 4.34082, 4.34067, 4.35579, 4.33289],
        [4.32190, 4.36528, 4.35803, 4.36367, 4.33123, 4.34903, 4.35308, 4.34697, 4.34541, 4.35794, 4.35304],
    ]
)

# A small market with rho < 1/2: z_i = MEAN_i + noise + OWN x_i + CROSS x_-i, and loss x_i² / 2 - z_i x_i.
MEAN, OWN, CROSS = np.array([[1.0, 2.0], [1.5, 0.5]]), -0.25, 0.1
EFFECTS = np.array([[OWN, CROSS], [CROSS, OWN]])[..., None] * np.ones(2)


def market_loss(params, i, x, z):
    own = jg.player(x, i)
    return 0.5 * params["penalty"] * own @ own - z @ own


def market_sample(params, i, x, key):
    noise = params["noise"] * jax.random.normal(key, (2,), x[0].dtype)
    return params["mean"][i] + noise + OWN * x[i] + CROSS * x[1 - i]


def market(penalty=1.0, noise=0.3, kind=jg.Reparameterized, limit=3.0, **options):
    options = {"x0": np.zeros((2, 2)), "feasible": jg.sets.Box(-limit, limit)} | options
    params = {"penalty": penalty, "noise": noise, "mean": MEAN}
    return jg.Game(market_loss, kind(market_sample), params=params, **options)


def market_point(anticipates=(True, True), penalty=1.0):
    """Nash; or where the players that do not anticipate their effect on the data take it as given."""
    diagonal = [penalty - OWN * (2 if each else 1) for each in anticipates]
    return np.linalg.solve([[diagonal[0], -CROSS], [-CROSS, diagonal[1]]], MEAN)


def duopoly(intercept=16.0):
    return jg.Game(lambda a, i, x, z: -(a - x.sum()) * x[i], x0=np.zeros(2), params=intercept)


def bilinear():
    return jg.Game((lambda p, i, x, z: x[0] * x[1], lambda p, i, x, z: -x[0] * x[1]), x0=(1.0, 1.0))


def cournot(cost=(10, 8, 6, 4, 2), beta=(1.2, 1.1, 1, 0.9, 0.8), start=10.0):
    def loss(params, i, q, z):
        c, b = params["cost"][i], params["beta"][i]
        return c * q[i] + b / (b + 1) * 5 ** (-1 / b) * q[i] ** ((b + 1) / b) - q[i] * (5000 / q.sum()) ** (1 / 1.1)

    params = {"cost": jnp.asarray(cost, float), "beta": jnp.asarray(beta, float)}
    return jg.Game(loss, x0=np.full(len(beta), start), feasible=jg.sets.Box(0, np.inf), params=params)


def river_basin():
    a, b = jnp.array([0.1, 0.12, 0.15]), jnp.array([0.01, 0.05, 0.01])
    pollution = jnp.array([[3.25, 1.25, 4.125], [2.2915, 1.5625, 2.8125]])
    game = jg.Game(
        lambda p, i, x, z: -(3 - 0.01 * x.sum() - a[i] - b[i] * x[i]) * x[i],
        x0=np.zeros(3),
        feasible=jg.sets.Box(0, np.inf),
    )
    return jg.with_shared_constraints(game, lambda p, x: pollution @ x - 100)


def coin_sample(params, i, x, key):
    sign_key, coin_key = jax.random.split(key)
    s = jax.random.rademacher(sign_key, (), x.dtype)
    return s, jax.random.bernoulli(coin_key, 0.5 + params["mu"] * s + 0.25 * x[0] * s).astype(x.dtype)


def coin_log_prob(params, i, x, z):
    s, y = z
    p = 0.5 + params["mu"] * s + 0.25 * x[0] * s
    return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)


def biased_coin(distribution=None, mu=0.1):
    return jg.Game(
        lambda p, i, x, z: (z[1] - x[0] * z[0] - 0.5) ** 2,
        distribution or jg.ScoreFunction(coin_sample, coin_log_prob),
        x0=np.zeros(1),
        feasible=jg.sets.Box(0, 0.5),
        params={"mu": mu},
    )


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def start_python(code, *arguments, **environment):
    """A fresh interpreter that can import this module."""
    root = os.path.dirname(os.path.dirname(__file__))
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=root, env=os.environ | environment, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out

"""Five games, each written twice: for jaxgames as a user would, and vectorised over players by hand."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgames as jg


class ByHand(NamedTuple):
    """Actions are (players, d). `own` and `x` are separate so that one gradient serves all players."""

    x0: np.ndarray
    lower: float
    upper: float
    data: Callable  # (key, own, x) -> (players, m)
    loss: Callable  # (penalty, own, z) -> (players,)


class Case(NamedTuple):
    make: Callable  # (penalty) -> jg.Game
    by_hand: ByHand
    step_size: float  # safe for every method
    radius: float
    cost: float  # roughly the nanoseconds of one hand-written step, to size the work


def pricing_loss(penalty, own, z):
    return jnp.sum(-0.5 * z * own + 0.5 * penalty * own**2, axis=-1)


def boston():
    demand = jg.games.rideshare().distribution
    mean, std = (np.float32(part) for part in (demand.base.mean, demand.base.std))

    def data(key, own, x):
        return mean + std * jax.random.normal(key, (2, 11)) + mean * (-0.15 * own + 0.075 * x[::-1])

    by_hand = ByHand(np.zeros((2, 11), np.float32), -10, 10, data, pricing_loss)
    return Case(lambda penalty=1.0: jg.games.rideshare(regularization=penalty), by_hand, 1e-3, 5.0, 60)


def dense(players=4, d=16):
    generator, diagonal = np.random.default_rng(0), np.arange(players)
    effects = np.float32(generator.normal(size=(players, players, d, d)) * 0.3 / np.sqrt(players * d))
    effects[diagonal, diagonal] -= np.eye(d, dtype=np.float32)
    mean, own_effects = np.float32(generator.uniform(1, 3, (players, d))), effects[diagonal, diagonal]
    cross = effects * (1 - np.eye(players, dtype=np.float32))[..., None, None]

    def loss(params, i, x, z):
        return pricing_loss(params["penalty"], x[i], z)

    def make(penalty=1.0):
        demand = jg.LocationFamily(jg.Normal(mean, 1.0), effects)
        return jg.Game(
            loss, demand, x0=np.zeros((players, d)), feasible=jg.sets.Box(-3, 3), params={"penalty": penalty}
        )

    def data(key, own, x):
        shift = jnp.einsum("imd,id->im", own_effects, own) + jnp.einsum("ijmd,jd->im", cross, x)
        return mean + jax.random.normal(key, mean.shape) + shift

    return Case(make, ByHand(np.zeros((players, d), np.float32), -3, 3, data, pricing_loss), 1e-2, 1.0, 300)


def logit(players=3, products=8):
    quality = jnp.linspace(1.0, 2.0, players * products).reshape(players, products)

    def margin_loss(penalty, own, z):
        return jnp.sum(-(own - 0.5) * z + 0.05 * penalty * own**2, axis=-1)

    def loss(params, i, x, z):
        return margin_loss(params["penalty"], x[i], z)

    def sales(params, i, x, key):
        appeal = jnp.exp(quality - x)
        own = appeal[i] * jnp.exp(0.3 * jax.random.normal(key, (products,)))
        return 5 * own / (1 + own + appeal.sum(0) - appeal[i])

    def make(penalty=1.0):
        start, box = np.ones((players, products)), jg.sets.Box(0, 5)
        return jg.Game(loss, jg.Reparameterized(sales), x0=start, feasible=box, params={"penalty": penalty})

    def data(key, own, x):
        appeal = jnp.exp(quality - x)
        mine = jnp.exp(quality - own + 0.3 * jax.random.normal(key, x.shape))
        return 5 * mine / (1 + mine + appeal.sum(0) - appeal)

    return Case(make, ByHand(np.ones((players, products), np.float32), 0, 5, data, margin_loss), 2e-2, 0.5, 150)


def network(inputs=4, hidden=8):
    """Each of two players fits a one-layer network to labels that the rival's output weights shift."""
    start = np.float32(np.random.default_rng(0).normal(size=(2, hidden * (inputs + 2))) * 0.2)

    def unpack(flat):
        weights = flat[..., 2 * hidden :].reshape(*flat.shape[:-1], hidden, inputs)
        return {"bias": flat[..., :hidden], "out": flat[..., hidden : 2 * hidden], "weights": weights}

    def fit_loss(penalty, net, z):
        prediction = net["out"] @ jnp.tanh(net["weights"] @ z[:-1] + net["bias"])
        return 0.5 * (prediction - z[-1]) ** 2 + penalty * sum(jnp.sum(leaf**2) for leaf in net.values())

    def example(key, rival_out):
        noise = jax.random.normal(key, (inputs + 1,))
        return jnp.append(noise[:-1], jnp.tanh(noise[:-1].sum()) + 0.1 * noise[-1] - 0.3 * rival_out.mean())

    def loss(params, i, x, z):
        return fit_loss(params["penalty"], jg.player(x, i), z)

    def sample(params, i, x, key):
        return example(key, x["out"][1 - i])

    def make(penalty=1.0):
        box = jg.sets.Box(-2, 2)
        return jg.Game(loss, jg.Reparameterized(sample), x0=unpack(start), feasible=box, params={"penalty": penalty})

    def data(key, own, x):
        return jax.vmap(example)(jax.random.split(key), unpack(x)["out"][::-1])

    def losses(penalty, own, z):
        return jax.vmap(fit_loss, (None, 0, 0))(penalty, unpack(own), z)

    return Case(make, ByHand(start, -2, 2, data, losses), 2e-3, 0.5, 400)


def crowd(players=200):
    """Cournot competition with a noisy price."""
    cost = jnp.linspace(1.0, 3.0, players)

    def loss(params, i, x, z):
        return (cost[i] - z) * x[i] + 0.5 * params["penalty"] * x[i] ** 2

    def price(params, i, x, key):
        return 8 + jax.random.normal(key) - x.sum() / players

    def make(penalty=1.0):
        start, box = np.ones(players), jg.sets.Box(0, 10)
        return jg.Game(loss, jg.Reparameterized(price), x0=start, feasible=box, params={"penalty": penalty})

    def data(key, own, x):
        return 8 + jax.random.normal(key, x.shape) - (x.sum() - x + own) / players

    def losses(penalty, own, z):
        return jnp.sum((cost[:, None] - z) * own + 0.5 * penalty * own**2, axis=-1)

    return Case(make, ByHand(np.ones((players, 1), np.float32), 0, 10, data, losses), 1e-2, 0.5, 400)


GAMES = {"boston": boston, "dense": dense, "logit": logit, "network": network, "crowd": crowd}

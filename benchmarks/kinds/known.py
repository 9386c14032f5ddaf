"""The kinds of game that the compiler was tuned on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.random import normal

import jaxgames as jg
from benchmarks.kinds.kind import Kind, numbers


def neighbour_lists(n=1000):
    near, level = jnp.asarray(np.random.default_rng(0).integers(n, size=(n, 5))), numbers(n, 1, 2)
    return Kind(
        lambda i, x, z: x[i] * (x[i] / 2 - z),
        lambda i, x, key: level[i] - 0.3 * x[i] + x[near[i]].sum() / 10 + normal(key),
        jnp.zeros(n),
        (8, 16, 200),
        lambda own, x, key: own * (own / 2 - level + 0.3 * own - x[near].sum(1) / 10 - normal(key, (n,))),
    )


def dense_matrix(n=500):
    links = jnp.fill_diagonal(numbers((n, n)), 0, inplace=False) / (2 * n)
    return Kind(
        lambda i, x, z: (z - x[i]) ** 2 / 2,
        lambda i, x, key: links[i] @ x + 1 + normal(key),
        jnp.zeros(n),
        (8, 16, 200),
        lambda own, x, key: (links @ x + 1 + normal(key, (n,)) - own) ** 2 / 2,
    )


def logit_shares(n=200):
    appeal = numbers(n, 1, 2)

    def all_losses(own, x, key):
        before, after = jnp.exp(appeal - x), jnp.exp(appeal - own)
        return -own * (n + 0.3 * n * normal(key, (n,))) * after / (before.sum() + after - before)

    return Kind(
        lambda i, x, z: -x[i] * z,
        lambda i, x, key: (n + 0.3 * n * normal(key)) * jax.nn.softmax(appeal - x)[i],
        jnp.full(n, 0.5),
        (8, 32, 400),
        all_losses,
    )


def two_networks():
    def output(weights, i, features):
        for layer in weights[:-1]:
            features = jnp.tanh(features @ layer[i])
        return features @ weights[-1][i]

    def sample(i, x, key):
        features = normal(key, (16,))
        return features, 0.3 * output(x, 1 - i, features) + jnp.sin(features[0])

    x0 = [numbers((2, *shape), -0.2, 0.2) for shape in ((16, 64), (64, 64), (64,))]
    options = {"largest_step": 0.01, "batch_size": 64, "optimizer": optax.adam}
    return Kind(lambda i, x, z: (z[1] - output(x, i, z[0])) ** 2, sample, x0, (4, 4, 50), **options)


def gamma_noise():
    return Kind(
        lambda i, x, z: -x[i] @ z,
        lambda i, x, key: jnp.exp(0.3 * x[i - 1] - x[i]) * jax.random.gamma(key, 2.0, (3,)),
        jnp.full((3, 3), 0.5),
        (16, 32, 300),
        feasible=jg.sets.Box(0, 5),
        project=lambda x: x.clip(0, 5),
    )


def loop_in_the_sampler():
    def sample(i, x, key):
        def relax(level, shock):
            return level + (x[i] - x[1 - i] / 2 - level) / 5 + shock / 10, None

        return jax.lax.scan(relax, jnp.zeros(4), normal(key, (20, 4)))[0]

    return Kind(lambda i, x, z: jnp.sum((1 - z) ** 2 + x[i] ** 2 / 10), sample, jnp.zeros((2, 4)), (16, 32, 200))


def small_solves():
    def sample(i, x, key):
        return normal(key, (5,)) + jnp.linalg.solve(jnp.outer(x[i], x[i]) / 10 + jnp.eye(5), x[1 - i])

    return Kind(lambda i, x, z: jnp.sum((1 + 0.3 * z - x[i]) ** 2), sample, jnp.zeros((2, 5)), (16, 32, 200))


def simplices():
    costs = numbers((2, 10, 10), -2, 2)
    return Kind(
        lambda i, x, z: x[i] @ z,
        lambda i, x, key: x[i] + costs[i] @ x[1 - i] + 0.3 * normal(key, (10,)),
        jnp.full((2, 10), 0.1),
        (16, 32, 500),
        largest_step=0.05,
        feasible=jg.sets.Simplex(),
        project=jax.vmap(optax.projections.projection_simplex),
    )


def minibatches():
    table, passed = numbers((5000, 10), -2, 2), numbers(5000).round()

    def sample(i, x, key):
        k = jax.random.randint(key, (), 0, len(table))
        return table[k] - x[i] / 2 - x[1 - i] / 5, passed[k]

    def loss(i, x, z):
        return jnp.sum(x[i] ** 2) / 100 + optax.sigmoid_binary_cross_entropy(x[i] @ z[0], z[1])

    return Kind(loss, sample, jnp.zeros((2, 10)), (16, 16, 300), largest_step=0.3, batch_size=32)


def long_actions(size=200):
    response = numbers((2, size, 2 * size), -0.02, 0.02)
    return Kind(
        lambda i, x, z: jnp.sum((z - x[i]) ** 2) / 2,
        lambda i, x, key: response[i] @ x.ravel() + 1 + normal(key, (size,)),
        jnp.zeros((2, size)),
        (16, 16, 200),
    )


KINDS = [
    neighbour_lists, dense_matrix, logit_shares, two_networks, gamma_noise, loop_in_the_sampler, small_solves,
    simplices, minibatches, long_actions,
]  # fmt: skip

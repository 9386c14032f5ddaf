"""Functions of two vectors of four numbers, over a wide range of `jax.numpy` and `lax`, and games made of them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse

import jaxgames as jg

MATRIX = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32) / 3
ORDER, PAIRS = np.array([2, 0, 3, 1]), np.array([0, 0, 2, 3])
SPARSE = sparse.BCOO.fromdense(np.where(MATRIX > 0, MATRIX, 0))


def _recurrence(a, b):
    last, path = lax.scan(lambda y, pair: (0.5 * y + pair[0] * pair[1], jnp.sin(y)), a[0], (a, b), reverse=True)
    return path + last


def _newton(a, b):
    target = 2 + jnp.tanh(lax.stop_gradient(b))
    return a * lax.while_loop(lambda y: jnp.abs(y * y - target).max() > 1e-5, lambda y: (y + target / y) / 2, target)


# These are smooth or merely kinked, so that rounding errors stay small. The first group fits the fused back end.
SIMPLE = {
    "arithmetic": lambda a, b: a * b / (2 + b**2) - jnp.sqrt(1 + a**2) + jnp.abs(b) ** 1.5 + (2 + a * a) ** -2,
    "functions": lambda a, b: jax.nn.softplus(a) * jax.nn.sigmoid(b) + jnp.expm1(jnp.cos(a)) + jax.nn.gelu(b),
    "reductions": lambda a, b: jax.nn.softmax(a) * b.sum() + jnp.prod(jnp.tanh(a)) + a.max() - b.min() + jnp.var(b),
    "products": lambda a, b: MATRIX @ a + jnp.outer(a, b).T @ jnp.tanh(b) / 9 + jnp.einsum("i,ij,j", a, MATRIX, b),
    "moves": lambda a, b: (
        jnp.roll(a, 1) + jnp.pad(b[1:], (1, 0))[::-1] + jnp.tile(a[::2], 2) * b.reshape(2, 2).T.ravel()
    ),
    "joins": lambda a, b: (
        jnp.concatenate(jnp.split(a, [1])[::-1]) + jnp.stack([a, b], 1).mean(1) + jnp.diag(jnp.diag(b))
    ),
    "tables": lambda a, b: a[ORDER] + b.at[PAIRS].add(a) + jax.ops.segment_sum(a, PAIRS, 4) + a.at[1].set(b[3]),
    "running totals": lambda a, b: (
        jnp.cumsum(a) / 3 + lax.cummax(b, reverse=True) + jnp.tril(jnp.outer(a, b)).sum(1) / 9
    ),
    "sorting": lambda a, b: jnp.sort(a + jnp.arange(4.0)) + b[jnp.argmax(b)] + jnp.clip(a, -0.3, 0.4),
    "branches": lambda a, b: (
        lax.cond(a[0] > b[0], lambda: (a[0] - b[0]) * b, lambda: 0 * a) + jnp.where(a > 0, a, a / 4)
    ),
    "recurrence": _recurrence,
    "booleans": lambda a, b: (
        a * ((b[None] < 99) & (b[:, None] > -99)).all(1) + jnp.any(a > 99) + jnp.isfinite(b).sum() / 8
    ),
}
GENERAL = {
    "solve": lambda a, b: jnp.linalg.solve(3 * jnp.eye(4) + jnp.outer(jnp.tanh(a), jnp.tanh(a)), b),
    "pivots": lambda a, b: jnp.linalg.solve(3 * jnp.eye(4)[ORDER] + jnp.outer(jnp.tanh(a), jnp.tanh(b)) / 2, b),
    "factors": lambda a, b: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(jnp.eye(4) + jnp.outer(a, a)), True), b),
    "long loop": lambda a, b: lax.scan(
        lambda y, t: (0.5 * jnp.sin(y + t * b) + a / 4, None), a, jnp.linspace(0, 1, 200)
    )[0],
    "iteration": _newton,
    "special": lambda a, b: jax.scipy.special.gammaln(2 + a**2) + jnp.arctan2(a, 2 + b**2) + jax.scipy.special.erfc(b),
    "signals": lambda a, b: jnp.convolve(a, b[:3], "same") / 3 + jnp.fft.irfft(jnp.fft.rfft(a) / 2),
    "boolean product": lambda a, b: (
        a + (jnp.ones((4, 4), bool) @ (b < 99)).sum() / 8 + jnp.interp(b, ORDER * 0.0 + np.arange(4), a)
    ),
    "ranks": lambda a, b: a[jnp.argsort(b + 9 * jnp.asarray(ORDER))] + jnp.sort(jnp.stack([a, b]), 0)[0] + SPARSE @ b,
    "checkpoint": jax.checkpoint(lambda a, b: lax.fori_loop(0, 3, lambda k, y: jnp.tanh(y + b[k]), a)),
}
NOISES = {
    "normal": lambda key: jax.random.normal(key, (4,)),
    "rows": lambda key: jnp.asarray(MATRIX)[jax.random.randint(key, (), 0, 4)],
    "gamma": lambda key: jax.random.gamma(key, jnp.array([0.3, 1, 2, 9])) / 3 - jax.random.beta(key, 0.5, 2.0),
    "mixture": lambda key: jax.random.laplace(key, (4,)) * jax.random.bernoulli(jax.random.fold_in(key, 1)),
}


def game_of(in_loss, in_sample, noise="normal", feasible=None, drifts=False):
    """A function of one number, `weight`, that returns a game of three players."""
    first, second = (SIMPLE | GENERAL)[in_loss], (SIMPLE | GENERAL)[in_sample]

    def loss(params, i, x, z):
        return jnp.sum((x[i] - z) ** 2) + params["weight"] * jnp.tanh(first(x[i], x[(i + 1) % 3])).sum()

    def sample(params, i, x, key):
        return params["level"][i] + 0.2 * jnp.tanh(second(x[i - 1], x[i])) + params["weight"] * NOISES[noise](key)

    def dynamics(params, deployed, step, key):
        return params | {"level": 0.9 * params["level"] + 0.1 * deployed.mean(1) + 0.01 * jax.random.normal(key, (3,))}

    def game(weight=0.2):
        x0, params = (
            np.random.default_rng(1).normal(size=(3, 4)) / 2,
            {"weight": weight, "level": np.array([0.5, -0.3, 1])},
        )
        options = {"feasible": feasible or jg.sets.Box(-2, 2), "dynamics": dynamics if drifts else None}
        return jg.Game(loss, jg.Reparameterized(sample), x0=x0, params=params, **options)

    return game


def assert_same(result, oracle, tolerance=2e-4):
    """Two sweeps agree in every run, record and moment."""
    assert not oracle.diverged.any() and result.status.equals(oracle.status)
    for ours, theirs in zip(jax.tree.leaves(result.x), jax.tree.leaves(oracle.x), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    for part in ("mean", "stderr", *["runs"] * oracle.info["keep_runs"]):
        for name, values in getattr(oracle, part).items():
            np.testing.assert_allclose(getattr(result, part)[name], values, rtol=5 * tolerance, atol=tolerance)

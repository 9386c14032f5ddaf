"""Every method as a researcher writes it without this library: jit(vmap(vmap(scan))), with autodiff gradients.

Each returns its first memory and `step(x, memory, key, t) -> (x, memory)`.
"""

import jax
import jax.numpy as jnp

ESTIMATOR_STEP, RETRAINING_BATCH = 1e-3, 16


def clip(game, x, margin=0.0):
    return jnp.clip(x, game.lower + margin, game.upper - margin)


def gradient(game, penalty, x, key):
    return jax.grad(lambda own: game.loss(penalty, own, game.data(key, own, x)).sum())(x)


def model_gradient(game, penalty, x, z, estimate):
    by_action, by_data = jax.grad(lambda own, z: game.loss(penalty, own, z).sum(), (0, 1))(x, z)
    players = jnp.arange(len(x))
    own_blocks = estimate.reshape(*z.shape, *x.shape)[players, :, players]
    return by_action + jnp.einsum("imd,im->id", own_blocks, by_data)


def zero_estimate(game):
    return jnp.zeros((*jax.eval_shape(game.data, jax.random.key(0), game.x0, game.x0).shape, game.x0.size))


def stochastic_gradient(game, eta, penalty, radius):
    return None, lambda x, _, key, t: (clip(game, x - eta * gradient(game, penalty, x, key)), None)


def derivative_free(game, eta, penalty, radius):
    def step(x, _, key, t):
        sphere_key, data_key = jax.random.split(key)
        v = jax.random.normal(sphere_key, x.shape)
        v /= jnp.linalg.norm(v, axis=1, keepdims=True)
        y = x + radius * v
        seen = game.loss(penalty, y, game.data(data_key, y, y))
        return clip(game, x - eta * x.shape[1] / radius * seen[:, None] * v, radius), None

    return None, step


def adaptive_gradient(game, eta, penalty, radius):
    def step(x, estimate, key, t):
        probe_key, z_key, q_key = jax.random.split(key, 3)
        y = clip(game, x + jax.random.rademacher(probe_key, x.shape, x.dtype))
        u, z = (y - x).ravel(), game.data(z_key, x, x)
        error = game.data(q_key, y, y) - z - estimate @ u
        moved = clip(game, x - eta * model_gradient(game, penalty, x, z, estimate))
        return moved, estimate + ESTIMATOR_STEP * error[..., None] * u

    return zero_estimate(game), step


def certainty_equivalent(game, eta, penalty, radius):
    def step(x, memory, key, t):
        estimate, inverse, mean_y, mean_z = memory
        probe_key, data_key = jax.random.split(key)
        y = clip(game, x + jax.random.rademacher(probe_key, x.shape, x.dtype))
        z = game.data(data_key, y, y)
        dy, dz, weight = y.ravel() - mean_y, z - mean_z, t / (t + 1)
        direction = inverse @ dy
        gain = weight * direction / (1 + weight * dy @ direction)
        estimate += (dz - estimate @ dy)[..., None] * gain
        memory = estimate, inverse - jnp.outer(gain, direction), mean_y + dy / (t + 1), mean_z + dz / (t + 1)
        return clip(game, x - eta * model_gradient(game, penalty, x, z + estimate @ (x - y).ravel(), estimate)), memory

    estimate = zero_estimate(game)
    return (estimate, jnp.eye(game.x0.size), jnp.zeros(game.x0.size), estimate[..., 0]), step


def repeated_gradient(game, eta, penalty, radius):
    def step(x, _, key, t):
        z = game.data(key, x, x)
        return clip(game, x - eta * jax.grad(lambda own: game.loss(penalty, own, z).sum())(x)), None

    return None, step


def repeated_retraining(game, eta, penalty, radius):
    """Projected Newton steps until they stop moving, which like the library's needs no step size."""

    def step(x, _, key, t):
        batch = jax.vmap(game.data, (0, None, None))(jax.random.split(key, RETRAINING_BATCH), x, x)
        slope = jax.grad(lambda flat: jax.vmap(game.loss, (None, None, 0))(penalty, flat.reshape(x.shape), batch).sum())

        def newton(carry):
            moved = clip(game, carry[0] - jnp.linalg.solve(jax.jacfwd(slope)(carry[0]), slope(carry[0])))
            return moved, jnp.abs(moved - carry[0]).max(), carry[2] + 1

        found = jax.lax.while_loop(lambda c: (c[1] > 1e-5) & (c[2] < 50), newton, (x.ravel(), jnp.inf, 0))[0]
        return found.reshape(x.shape), None

    return None, step


def extragradient(game, eta, penalty, radius):
    def step(x, _, key, t):
        first, second = jax.random.split(key)
        ahead = clip(game, x - eta * gradient(game, penalty, x, first))
        return clip(game, x - eta * gradient(game, penalty, ahead, second)), None

    return None, step


def optimistic_gradient(game, eta, penalty, radius):
    def step(x, last, key, t):
        w = gradient(game, penalty, x, key)
        return clip(game, x - eta * jnp.where(t == 0, w, 2 * w - last)), w

    return jnp.zeros_like(game.x0), step


def best_options():
    """XLA's kernel library can make these games many times slower."""
    return {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.default_backend() == "cpu" else None


def sweep(method, game, radius, reference, steps, record):
    """`(step sizes, penalties, keys) -> (mean, standard deviation)`. One of the first two may be an array."""

    def run(eta, penalty, key):
        memory, step = method(game, eta, penalty, radius)

        def block(state, inputs):
            state, _ = jax.lax.scan(lambda state, each: (step(*state, *each), None), state, inputs)
            return state, jnp.sum((state[0] - reference) ** 2)

        shape = steps // record, record
        inputs = jax.random.split(key, shape), jnp.arange(steps, dtype=float).reshape(shape)
        return jax.lax.scan(block, (jnp.asarray(game.x0), memory), inputs)[1]

    def all_runs(eta, penalty, keys):
        if keys.ndim == 0:
            return run(eta, penalty, keys), 0.0
        over_seeds = jax.vmap(run, (None, None, 0))
        axes = tuple(0 if jnp.ndim(value) else None for value in (eta, penalty))
        errors = (jax.vmap(over_seeds, (*axes, None)) if 0 in axes else over_seeds)(eta, penalty, keys)
        return errors.mean(-2), errors.std(-2)

    return all_runs

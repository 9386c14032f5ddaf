import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import KEY


def test_rounds_are_solved_whatever_the_conditioning():
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))[0]
    goal = jnp.linspace(-1, 1, 40)

    def game(condition):
        curvature = axes * np.geomspace(1, 1 / condition, 40) @ axes.T
        return jg.Game(lambda a, i, x, z: (x[i] - goal) @ a @ (x[i] - goal), x0=np.zeros((1, 40)), params=curvature)

    grid = {"condition": [1.0, 3.0, 30.0, 1e3]}
    result = jg.sweep(game, jg.repeated_retraining(1), KEY, seeds=1, steps=3, grid=grid, reference=None)
    np.testing.assert_allclose(result.x, np.broadcast_to(goal, result.x.shape), atol=3e-4)


@pytest.mark.parametrize("unit", [1.0, 5e4])
def test_a_logistic_fit_with_a_feature_in_large_units(unit):
    def applicant(unit, i, x, key):
        a, b = jax.random.normal(key, (2,))
        return jnp.array([unit * (1 + 0.5 * a), b, 1]), jax.nn.sigmoid(1 + 0.5 * a - b + 0.5)

    def loss(unit, i, x, z):
        return jax.nn.softplus(z[0] @ x[i]) - z[1] * z[0] @ x[i]

    game = jg.Game(loss, jg.Reparameterized(applicant), x0=np.zeros((2, 3)), params=unit)
    for seed in range(10, 20):
        x = jg.solve(game, jg.repeated_retraining(200), jax.random.key(seed), steps=50).x
        np.testing.assert_allclose(x * np.array([unit, 1, 1]), [[1, -1, 0.5]] * 2, atol=1e-3)

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import KEY, biased_coin, coin_log_prob, coin_sample, market


def test_random_games_have_the_constants_asked_for_and_the_promised_modulus():
    def constants(key):
        found = jg.certify(jg.games.random_monotone(key, 3, 2, rho=0.4, noise=2.0))
        assert found.exact
        return found, found.holds, found.promised_modulus

    found, holds, promised = jax.jit(lambda keys: jax.lax.map(constants, keys))(jax.random.split(KEY, 20))
    np.testing.assert_allclose(
        [found.alpha, found.rho, found.variance, promised], np.tile([[1], [0.4], [24], [0.2]], 20), 1e-4
    )
    assert holds.all() and np.all(found.modulus >= promised)


def test_beta_must_be_taken_in_the_joint_action():
    data = jg.LocationFamily(jg.Normal(np.zeros(2), 1), np.eye(2))
    found = jg.certify(jg.Game(lambda p, i, x, z: 0.5 * x[i] ** 2 + (0.1 * x[i] + 3 * x[1 - i]) * z, data, x0=[0, 0]))
    np.testing.assert_allclose([found.modulus, found.lipschitz, found.rho], [-1.8, 4.2, np.sqrt(2 * 9.01)], rtol=1e-5)
    assert not found.holds


def test_a_nonlinear_game_gets_an_estimate_over_its_set():
    game = jg.Game(lambda p, i, x, z: jnp.exp(x[i]), x0=[0, 0], feasible=jg.sets.Box(-2, 1))
    found = jg.certify(game)
    np.testing.assert_allclose([found.modulus, found.lipschitz], np.exp([-2, 1]), rtol=0.2)
    assert not found.exact and "not a proof" in str(found)
    coin = jg.certify(biased_coin(), points=4, samples=2**14)
    np.testing.assert_allclose([coin.alpha, coin.modulus], [2, 1], rtol=0.15)


@pytest.mark.slow
def test_theorem_two_bounds_every_admissible_step_size_and_its_schedules_reach_one_over_t():
    game = jg.games.random_monotone(jax.random.key(1), condition=2.0)
    found, start = jg.certify(game), float(np.sum(game.params["equilibrium"] ** 2))
    limit = float(jg.theory.step_size_limit(found))
    sizes = limit * np.geomspace(0.01, 1, 5)
    result = jg.sweep(game, jg.stochastic_gradient, KEY, seeds=64, steps=3000, grid={"step_size": sizes})
    bound = jg.theory.bound(found, sizes[:, None], result.mean["step"].values, start)
    assert np.all(result.mean["squared_distance"] <= bound * (1 + 1e-4))
    one_step = (start + 2 * limit**2 * found.variance) / (1 + found.modulus * limit)
    np.testing.assert_allclose(bound[-1, 1], one_step, rtol=1e-5)
    with pytest.raises(ValueError, match="at most Theorem 2's limit"):
        jg.theory.bound(found, 2 * limit, 1, start)

    def method(make):
        return make()

    makers = {
        "inverse": functools.partial(jg.stochastic_gradient, jg.theory.inverse_time_schedule(found)),
        "halving": functools.partial(jg.stochastic_gradient, jg.theory.halving_schedule(found)),
        "adaptive": functools.partial(jg.adaptive_gradient, **jg.theory.adaptive_schedules(found)),
        "free": functools.partial(jg.derivative_free, **jg.theory.derivative_free_schedules(found, 1.0)),
    }
    result = jg.sweep(
        game.replace(feasible=jg.sets.Ball(5)),
        method,
        KEY,
        seeds=32,
        steps=100_000,
        grid={"make": makers},
        record=[1000, 100_000],
    )
    slopes = np.diff(np.log(result.mean["squared_distance"].values))[:, 0] / np.log(100)
    assert np.all(slopes < [-0.85, -0.85, -0.85, -0.4])


def test_the_statistical_limit_counts_shared_noise():
    # W = [[3, 1], [1, 3]] and w = -noise: the limit is 100 tr(W⁻²) apart, and 100 ‖W⁻¹ 1‖² on one price.
    game = jg.games.cournot(2)
    np.testing.assert_allclose(jg.theory.statistical_limit(game), 100 / 8, rtol=0.04)
    apart = game.replace(distribution=game.distribution.replace(shared=False))
    np.testing.assert_allclose(jg.theory.statistical_limit(apart), 100 * (1 / 4 + 1 / 16), rtol=1e-5)


@pytest.mark.slow
def test_check_gradients():
    def mixture(params, i, x, key):
        return x[i] * jax.random.bernoulli(key, jax.nn.sigmoid(x[i])).astype(float)

    assert jg.check_gradients(market(), KEY).passed
    assert jg.check_gradients(biased_coin(), KEY).passed
    with pytest.raises(ValueError, match="ScoreFunction"):
        jg.check_gradients(jg.Game(lambda p, i, x, z: z * x[i], jg.Reparameterized(mixture), x0=[1, 2]), KEY)
    wrong = biased_coin(jg.ScoreFunction(coin_sample, lambda *arguments: -coin_log_prob(*arguments)))
    assert not jg.check_gradients(wrong, KEY, check=False).passed


def test_a_loss_that_curves_in_the_data_is_not_called_affine():
    data = jg.LocationFamily(jg.Empirical([[[-0.1], [0.1]]]), np.ones((1, 1, 1)))
    game = jg.Game(lambda p, i, x, z: 0.5 * x[i] ** 2 - 3 * jnp.cos(z[0]), data, x0=[0], feasible=jg.sets.Box(-5, 5))
    found = jg.certify(game)
    assert not found.exact and found.modulus < -1.5

import jax
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import BOSTON_NASH, biased_coin, bilinear, cournot, duopoly, flat, river_basin


@pytest.fixture(params=["float32", "float64"])
def close(request):
    """Compare to the precision in use, or to the `digits` that the answer is known to."""
    with jax.enable_x64(request.param == "float64"):
        rtol = 1e-5 if request.param == "float64" else 1e-4
        yield lambda found, known, digits=9: np.testing.assert_allclose(
            flat(found), flat(known), rtol, 0.6 * 10.0**-digits
        )


@pytest.mark.slow
def test_boston(close):
    game = jg.games.rideshare()
    found, optimum, stable = jg.nash(game), jg.social_optimum(game), jg.stable_point(game)
    close(found.x, BOSTON_NASH)
    assert found.converged and not found.stderr.any()
    close(jg.games.revenue_change(game, found)[:, [0, 1, 10]], [[-161.4, -141.8, -98.7], [-85.0, -175.1, -162.0]], 1)
    close(jg.expected_loss(game, found.x), [-6037.855, -6777.999])
    close([jg.expected_loss(game, optimum.x).sum(), optimum.x[:, 0]], [-14407.009, 6.164083, 7.075766])
    close(jg.price_of_anarchy(game), 1.12416)
    close([stable.x, jg.expected_loss(game, stable.x)], [np.full(22, 10), -4689.286, -5324.375])
    close(jg.nash(jg.games.rideshare(whole_fare=True)).x[:, 0], [-2.174519, -2.160948])


def test_boston_constants(close):
    game = jg.games.rideshare()
    found = jg.certify(game)
    close(
        [found.modulus, found.lipschitz, found.alpha, found.beta, found.rho], [38.3383, 89.9812, 1, 0.5, 0.5, 57.2037]
    )
    close(jg.theory.step_size_limit(found), 0.00236755)
    # The built-in standard deviations have five digits.
    np.testing.assert_allclose([found.variance, jg.theory.statistical_limit(game)], [64818.3, 19.969], rtol=1e-4)
    assert found.exact and not found.holds
    assert "Exact" in str(found) and "does not apply (fails: ρ < 1/2)" in str(found)


def test_boston_from_the_real_days(data, x64):
    game = jg.games.rideshare(data / "boston_daily_rides.csv")
    assert game.params["locations"] == jg.games.rideshare().params["locations"]
    np.testing.assert_allclose(jg.nash(game).x, BOSTON_NASH, atol=1e-5)
    np.testing.assert_allclose(jg.certify(game).variance, 64818.3, rtol=1e-5)


@pytest.mark.slow
def test_games_without_data(close):
    close(jg.nash(duopoly()).x, [16 / 3, 16 / 3])
    close(jg.nash(cournot()).x, [36.93251, 41.81814, 43.70658, 42.65924, 39.17895])
    close(jg.nash(bilinear()).x, [0, 0])


@pytest.mark.slow
def test_river_basin(close):
    game = river_basin()
    found = jg.nash(game)
    close(found.x, [21.144796, 16.027853, 2.725963, 0.574360, 0])
    # From the linear KKT system with the first constraint active.
    close(jg.social_optimum(game).x, [24.624912, 14.656555, 0.399598, 0.496579, 0])
    q = flat(found.x[:3])
    close(jg.expected_loss(game, found.x), -(3 - 0.01 * q.sum() - [0.1, 0.12, 0.15] - q * [0.01, 0.05, 0.01]) * q)
    np.testing.assert_allclose(jg.exploitability(game, found.x), 0, atol=1e-3)


@pytest.mark.slow
def test_one_player(close):
    drifting = jg.Reparameterized(lambda p, i, x, key: 10 + 0.9 * x[0] + 0.1 * jax.random.normal(key))
    gaussian = jg.Game(lambda p, i, x, z: 0.5 * (z - x[0]) ** 2, drifting, x0=[0])
    mu = np.linspace(6, 7, 5)[None]
    demand = jg.LocationFamily(jg.Normal(mu, 1), np.full((1, 1, 5), -1.5))
    pricing = jg.Game(lambda p, i, x, z: -x[0] @ z, demand, x0=np.zeros((1, 5)), feasible=jg.sets.Box(0, 5))
    close([jg.nash(gaussian).x, jg.stable_point(gaussian).x], [100, 100])
    close([jg.nash(pricing).x, jg.stable_point(pricing).x], [mu / 3, mu / 1.5])
    close(jg.expected_loss(gaussian, [0]), 0.5 * (100 + 0.01))


@pytest.mark.slow
def test_biased_coin():
    for find, known in ((jg.nash, 0.2), (jg.stable_point, 0.1 / 0.75)):
        found = find(biased_coin())
        assert 0 < found.stderr[0] < 0.015
        assert abs(found.x[0] - known) < 3.5 * found.stderr[0]
    slope = jax.jit(jax.grad(lambda mu: jg.nash(biased_coin(mu=mu), samples=2**16).x[0]))(0.1)
    np.testing.assert_allclose(slope, 2, rtol=0.1)

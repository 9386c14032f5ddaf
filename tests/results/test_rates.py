import jax
import numpy as np
import pytest
from scipy import stats

import jaxgames as jg
from jaxgames.results import rates
from tests.examples import KEY

NOISY_BOWL = jg.Game(
    lambda p, i, x, z: (x[i] - z) ** 2 / 2, jg.Reparameterized(lambda p, i, x, key: jax.random.normal(key)), x0=[0, 0]
)


@pytest.mark.parametrize("keep_runs", [False, True])
def test_the_intervals_cover_a_known_exponent_as_often_as_they_say(keep_runs):
    # With steps of 1 / (t + 1), x is the mean of t draws, whose expected square is exactly 1 / t.
    method, options = jg.stochastic_gradient(lambda t: 1 / (t + 1)), {"steps": 300, "record": 10, "reference": [0, 0]}
    found = [
        jg.sweep(NOISY_BOWL, method, KEY, seeds=range(32 * k, 32 * k + 32), keep_runs=keep_runs, **options).rate()
        for k in range(200)
    ]
    assert 0.9 <= np.mean([each["lower"] < -1 < each["upper"] for each in found]) <= 0.99
    assert abs(np.mean([each["exponent"] for each in found]) + 1) < 0.03


def test_exact_powers_for_each_player_and_under_a_budget_of_observations():
    metrics = {
        "powers": lambda game, at: -(at.step ** np.array([0.5, -2.0])),
        "wave": lambda game, at: at.step % 2 - 0.5,
    }
    method = jg.stochastic_gradient(0.1, batch_size=7)
    result = jg.sweep(NOISY_BOWL, method, KEY, seeds=2, observations=500, reference=None, metrics=metrics)
    found = result.rate("powers", start=20)
    assert found["exponent"].dims == ("player",)
    np.testing.assert_allclose(found.to_dataarray(), [[0.5, -2]] * 3, atol=1e-4)
    assert np.isnan(result.rate("wave")["exponent"])
    with pytest.raises(ValueError, match="at least two records"):
        result.rate("powers", start=499)


@pytest.mark.parametrize("freedom", [1, 2, 15, 10**6])
def test_students_quantile(freedom):
    assert rates.student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-3)

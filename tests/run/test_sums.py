"""`cumulative` and `regret` against NumPy's sums of every step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import CROSS, KEY, MEAN, OWN, biased_coin, duopoly, market, market_point

TOTAL = jg.cumulative(lambda game, at: at.x)
SUMS = {"regret": jg.regret, "total": TOTAL, "mean": lambda game, at: TOTAL(game, at) / at.step}
EVERY_STEP = {"x": lambda game, at: at.x, "deployed": lambda game, at: at.deployed}


def market_losses(x):
    return np.sum(x * x / 2 - (MEAN + OWN * x + CROSS * x[..., ::-1, :]) * x, -1)


@pytest.mark.parametrize("backend", ["plain", "lanes", "unrolled"])
def test_sums_equal_numpys_whatever_is_recorded(backend):
    def runs(**options):
        method = jg.extragradient(0.05)
        return jg.sweep(market(), method, KEY, seeds=3, steps=100, keep_runs=True, **options).runs

    every, found = runs(record=1, metrics=EVERY_STEP), runs(record=[0, 7, 100], metrics=SUMS, backend=backend)
    x, deployed = (every[name].values[:, 1:].astype(float) for name in ("x", "deployed"))
    regret = (market_losses(deployed) - market_losses(market_point())).sum(2).cumsum(1)
    np.testing.assert_allclose(found["regret"][:, 1:], regret[:, [6, 99]], rtol=1e-4)
    np.testing.assert_allclose(found["total"][:, 1:], x.cumsum(1)[:, [6, 99]], rtol=1e-5)
    np.testing.assert_allclose(found["mean"][:, -1], x.mean(1), rtol=1e-5)
    assert not found["regret"][:, 0].any() and found["regret"].dims == ("seed", "step", "player")


def test_a_long_sum_keeps_its_digits_and_sums_nest():
    tenth = jg.cumulative(lambda game, at: 0.1 + 0 * at.x[0])
    metrics, steps = {"tenths": tenth, "nested": jg.cumulative(tenth)}, 3_000_000
    last = jg.sweep(duopoly(), jg.stochastic_gradient(0.1), KEY, seeds=2, steps=steps, metrics=metrics).mean.isel(
        step=-1
    )
    np.testing.assert_allclose([last["tenths"], last["nested"]], [steps / 10, steps * (steps + 1) / 20], rtol=1e-6)


def test_a_run_goes_on_with_its_sums_and_is_differentiable():
    def run(step_size=0.1, metrics=SUMS, **options):
        return jg.solve(
            duopoly(), jg.stochastic_gradient(step_size), KEY, reference=[16 / 3] * 2, metrics=metrics, **options
        )

    first = run(steps=4)
    np.testing.assert_allclose(run(steps=6, state=first.state).trace["total"][-1], run(steps=10).trace["total"][-1])
    plain = run(steps=6, state=first.state, metrics=None)
    with pytest.raises(ValueError, match="must come from a run that had it too"):
        run(steps=1, state=plain.state)
    # After one step x is 16 times the step size.
    assert jax.grad(lambda size: run(size, steps=1).trace["total"][-1, 0])(0.1) == pytest.approx(16)


def test_regret_in_a_moving_market_is_that_of_the_market_in_which_it_was_played():
    game = jg.Game(lambda p, i, x, z: (x[i] - p) ** 2, x0=[0], params=0.0, dynamics=lambda p, x, t, key: p + 1)
    run = jg.solve(
        game, jg.stochastic_gradient(0.0), KEY, steps=4, reference=lambda now: jnp.reshape(now.params, 1), metrics=SUMS
    )
    np.testing.assert_allclose(run.trace["regret"][:, 0], [0, 0, 1, 5, 14])


def test_regret_where_the_expected_loss_is_sampled():
    # The expected loss is 1/4 − 2 μ x + x² / 2.
    options = {"steps": 200, "metrics": {"regret": jg.regret}}
    run = jg.solve(biased_coin(), jg.repeated_gradient(0.0), KEY, reference=[0.2], **options)
    np.testing.assert_allclose(run.trace["regret"][-1], 200 * 0.02, rtol=0.08)
    with pytest.raises(ValueError, match="regret needs a reference"):
        jg.solve(biased_coin(), jg.repeated_gradient(0.0), KEY, **options)

"""With no step size given, a run ends at the equilibrium, and its interval means what it says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgames as jg
from tests.examples import KEY

TWO, Box, Sampled, normal = np.zeros(2), jg.sets.Box, jg.Reparameterized, jax.random.normal


def in_units(units, start):
    data = Sampled(lambda p, i, x, key: 5 + 0.3 * x[1 - i] / p + normal(key, (2,)))
    return jg.Game(
        lambda p, i, x, z: jnp.sum((x[i] / p - z) ** 2), data, x0=np.full((2, 2), start) * units, params=np.array(units)
    )


def test_the_path_does_not_depend_on_the_units_of_any_coordinate():
    units = np.array([2.0**-20, 2.0**13])
    plain, scaled = (
        jg.solve(in_units(u, 1.0), jg.stochastic_gradient(), KEY, steps=500).x for u in (np.ones(2), units)
    )
    assert_allclose(scaled / units, plain, rtol=1e-5)


@pytest.mark.parametrize(
    ("game", "right"),
    [
        (in_units([1e-9, 1e6], 0.0), np.array([[1e-9, 1e6]] * 2) * 5 / 0.7),
        (in_units([1.0, 1.0], 1e5), 5 / 0.7),
        (jg.Game(lambda p, i, x, z: x[i] - 3 * x[i] / x.sum(), x0=TWO + 1e-6, feasible=Box(1e-6, 1000)), 0.75),
        (jg.Game(lambda p, i, x, z: -(x[i] - 1) * jax.nn.sigmoid(40 - x[i]), x0=TWO + 2), 36.4621),
        (jg.Game(lambda p, i, x, z: x[i] ** 2 / 2 - 20 * x[i] - jnp.log(10 - x.sum()), x0=TWO + 1), 4.96674),
        (jg.Game(lambda p, i, x, z: 0.1 * (x[i] - 1) ** 2 + (1 - 2 * i) * (x[0] - 1) * (x[1] - 1), x0=TWO + 3), 1),
    ],
    ids=["from zero", "from afar", "after a huge gradient", "beside a plateau", "beside NaN", "under rotation"],
)
def test_the_default_step_arrives(game, right):
    run = jg.solve(game, jg.stochastic_gradient(), KEY, steps=10_000)
    assert run.status == jg.Status.OK
    assert_allclose(run.x, right, rtol=0.01)


@pytest.mark.parametrize(
    "game",
    [
        jg.Game(
            lambda p, i, x, z: x[i] ** 2 + 1.0 * (z > 1),
            Sampled(lambda p, i, x, key: jnp.sqrt(normal(key) + 2)),
            x0=TWO,
        ),
        jg.Game(lambda p, i, x, z: (x[i] + 1) ** 2 - 1e-3 * jnp.log(x[i]), x0=TWO + 1),
    ],
    ids=["data", "loss"],
)
def test_a_run_that_met_nan_does_not_end_ok(game):
    assert jg.solve(game, jg.stochastic_gradient(0.25), KEY, steps=1000).status == jg.Status.DIVERGED


def test_an_interval_covers_or_is_not_given():
    def pricing(upper):
        demand = Sampled(lambda p, i, x, key: 100 - 10 * x[i] + 4 * x[1 - i] + 5 * normal(key))
        return jg.Game(lambda p, i, x, z: -(x[i] - 2) * z, demand, x0=TWO + 1, feasible=Box(0, upper))

    def judged(game, at):
        lower, upper = jg.confidence_interval(at)
        truth = jnp.minimum(game.feasible.upper, 7.5)
        return jnp.stack([jnp.isfinite(upper).mean(), ((lower > truth) | (upper < truth)).mean()])

    options = {
        "grid": {"upper": [7.0, 7.5, 7.6, 20.0]},
        "record": [10, 100, 1000, 10_000],
        "metrics": {"judged": judged},
    }
    result = jg.sweep(pricing, jg.stochastic_gradient(), KEY, seeds=300, steps=10_000, reference=None, **options)
    given, missed = np.moveaxis(result.mean["judged"].values, -1, 0)
    assert missed.max() < 0.1 and given[:, 0].max() == 0
    assert given[0, -1] == 0 and given[2, -1] > 0.8 and given[3, -1] > 0.95

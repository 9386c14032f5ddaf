"""A point that is returned is an equilibrium, and what is said about it is true."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxgames as jg
from benchmarks.equilibria import family, fresh, known
from jaxgames.sweeps import references
from tests.examples import KEY

TWO, Box, normal = np.zeros(2), jg.sets.Box, jax.random.normal
NOISE = jg.Reparameterized(lambda p, i, x, key: normal(key))
FAMILIES = known.FAMILIES | fresh.FAMILIES


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("three logit sellers", np.float32),
        ("transport", np.float32),
        ("general-sum 6 x 6", np.float32),
        ("absolute deviations on rows", np.float32),
        ("log barrier", np.float32),
        ("repelling stable point", np.float64),
        ("total variation", np.float64),
        ("two wells", np.float32),
    ],
)
@pytest.mark.slow
def test_random_games_in_any_units_are_solved(name, dtype):
    assert np.all(family.errors(FAMILIES[name], range(25), dtype, traced=True) < family.TOLERANCE[dtype])


@pytest.mark.slow
def test_a_better_action_far_away_counts_unless_the_search_is_local():
    contest = jg.Game(lambda p, i, x, z: x[i] - 100 * x[i] ** 3 / (x**3).sum(), x0=TWO + 70, feasible=Box(1e-6, 1000))
    with pytest.raises(jg.EquilibriumError, match="can still gain 25"):
        jg.nash(contest)
    assert_allclose(jg.nash(contest, local=True).x, 75, rtol=1e-5)
    assert_allclose(jg.exploitability(contest, TWO + 75), 25, rtol=1e-4)


@pytest.mark.parametrize("constant", [lambda x, i: 1e8, lambda x, i: 1e7 * x[1 - i]], ids=["fixed", "from the rival"])
def test_exploitability_survives_a_large_constant(constant):
    game = jg.Game(lambda p, i, x, z: constant(x, i) - (x[i] - 2) * (100 - 10 * x[i] + 4 * x[1 - i]), x0=TWO)
    assert_allclose(jg.exploitability(game, TWO + 7), 1.6, rtol=1e-3)


def test_of_several_equilibria_it_is_the_one_that_play_reaches_and_a_failure_has_no_derivative():
    def point(start, pull):
        return jg.nash(
            jg.Game(lambda p, i, x, z: p * x[i] ** 2 / 2 - x[i] * jnp.tanh(2 * x[1 - i]), x0=start, params=pull)
        ).x[0]

    starts = np.array([[0.2, 0.2], [0.5, -0.3], [0.3, -0.5], [-40, 30], [1, 2]], np.float32)
    x, slope = jax.jit(jax.vmap(jax.value_and_grad(point, 1)))(starts, np.float32([1, 1, 1, 1, -1]))
    assert_allclose(x, 0.957504 * np.array([1, 1, -1, -1, np.nan]), rtol=1e-5)
    assert np.isnan(slope).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("loss", "feasible", "cause"),
    [
        (lambda p, i, x, z: -x[i] * (50 + 5 * z[0] > x[i]), Box(0, np.inf), "as x moves, at a comparison"),
        (
            lambda p, i, x, z: x[i] ** 2 / 2 - 2.0 * lax.map(lambda s: jnp.argsort(x + s * z)[i], jnp.ones(1))[0],
            None,
            "a sorting",
        ),
        (lambda p, i, x, z: (1 - x[i]) * (10 - x[i]) * (1 + jnp.sign(x[1 - i] - x[i])), Box(0, 10), "a sign"),
    ],
    ids=["far from the start", "sorting in a loop", "without noise"],
)
@pytest.mark.slow
def test_a_jump_that_would_mislead_a_run_is_refused_with_its_cause(loss, feasible, cause):
    game = jg.Game(loss, jg.Reparameterized(lambda p, i, x, key: normal(key, (2,))), x0=TWO + 3, feasible=feasible)
    with pytest.raises(ValueError, match=cause):
        jg.solve(game, jg.stochastic_gradient(), KEY, steps=10)


def test_a_jump_in_the_data_is_named_and_does_not_concern_a_method_that_takes_the_data_as_given():
    def sample(p, i, x, key):
        return {"noise": normal(key), "sales": x[i] / 2 * (normal(key) > x[i])}

    game = jg.Game(lambda p, i, x, z: (x[i] - 1) ** 2 + z["sales"], jg.Reparameterized(sample), x0=TWO)
    with pytest.raises(ValueError, match=r"jump of z\['sales'\] in the sampler"):
        jg.solve(game, jg.stochastic_gradient(), KEY, steps=10)
    assert_allclose(jg.solve(game, jg.repeated_gradient(0.25), KEY, steps=50).x, 1, rtol=1e-5)


def test_a_harmless_jump_is_let_pass():
    game = jg.Game(lambda p, i, x, z: (x[i] - 3) ** 2 + 1.0 * (x[i] > 1), x0=TWO)
    assert_allclose(jg.solve(game, jg.stochastic_gradient(0.25), KEY, steps=50).x, 3, rtol=1e-5)


def test_every_seeds_game_is_checked_for_jumps():
    def game(key):
        fine = 2.0 * jax.random.bernoulli(key)
        return jg.Game(lambda p, i, x, z: x[i] ** 2 / 2 + p * (z > x[i]), NOISE, x0=TWO + 1, params=fine)

    key = next(k for k in map(jax.random.key, range(99)) if game(jax.random.fold_in(k, 0)).params == 0)
    with pytest.raises(ValueError, match="misses a jump"):
        jg.sweep(game, jg.stochastic_gradient(), key, seeds=16, steps=10, reference=None)


@pytest.mark.slow
def test_the_sampling_error_is_honest_for_rare_events_and_heavy_tails_in_small_units():
    def sample(p, i, x, key):
        rare, heavy, plain = jax.random.split(key, 3)
        return 1e-9 * jnp.stack(
            [1e4 * jax.random.bernoulli(rare, 1e-4) + normal(plain), jax.random.pareto(heavy, 1.16)]
        )

    found = jg.nash(
        jg.Game(lambda p, i, x, z: jnp.sum((x[i] - z) ** 2), jg.Reparameterized(sample), x0=np.zeros((8, 2)))
    )
    assert np.all(np.abs(found.x - 1e-9 * np.array([1, 7.25])) <= 4 * found.stderr)
    assert np.median(found.stderr[:, 0]) < 3e-9


def test_a_certificate_in_mixed_units():
    units = np.array([1, 1e4, 1e-2])
    matrix = np.array([[1, 0.9, 0.8], [0.9, 1, 0.9], [0.8, 0.9, 1]]) * units * units[:, None]
    game = jg.Game(lambda p, i, x, z: x[i] * (p[i] @ x - p[i, i] * x[i] / 2), x0=np.ones(3), params=matrix)
    assert_allclose(jg.certify(game).modulus, 1 / np.linalg.eigvalsh(np.linalg.inv(matrix))[-1], rtol=1e-2)


def test_a_certificate_sees_the_slope_that_a_kink_gives():
    demand = jg.Reparameterized(lambda p, i, x, key: 50 + normal(key))
    found = jg.certify(jg.Game(lambda p, i, x, z: 0.005 * x[i] ** 2 + x[i] - 10 * jnp.minimum(x[i], z), demand, x0=[0]))
    assert_allclose([found.modulus, found.lipschitz], [0.01, 0.01 + 10 / np.sqrt(2 * np.pi)], rtol=0.12)
    assert jg.certify(jg.Game(lambda p, i, x, z: x[i] ** 2 + jnp.abs(x[i] - 1), x0=[0])).lipschitz == np.inf


def test_a_cell_without_an_equilibrium_reads_nan_and_the_sweep_goes_on(monkeypatch, caplog):
    def game(a):
        return jg.Game(lambda p, i, x, z: p * x[i] ** 2 - x[i], x0=TWO + 1, params=a)

    monkeypatch.setattr(references, "QUIET_SECONDS", 0)
    with pytest.warns(UserWarning, match="will read NaN"), caplog.at_level(logging.WARNING, "jaxgames"):
        result = jg.sweep(game, jg.stochastic_gradient(0.1), KEY, seeds=2, steps=99, grid={"a": [1.0, -1.0, 2.0]})
    assert_allclose(result.mean["squared_distance"][:, -1], [0, np.nan, 0], atol=1e-6)
    assert "still finding the sweep's reference" in caplog.text


def test_a_game_too_large_to_solve_unasked_is_swept_without_a_reference():
    def loss(p, i, x, z):
        return (jnp.tanh(z @ x[i]).sum() - z[0]) ** 2

    game = jg.Game(loss, jg.Reparameterized(lambda p, i, x, key: normal(key, (40,))), x0=np.zeros((1, 40, 30)))
    with pytest.warns(UserWarning, match="too large"):
        assert jg.sweep(game, jg.stochastic_gradient(0.01), KEY, seeds=1, steps=2).reference is None

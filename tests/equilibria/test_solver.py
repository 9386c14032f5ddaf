import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import KEY, MEAN, cournot, duopoly, finish, market, market_point, start_python


def alone(loss, start, feasible=None):
    return jg.Game(lambda p, i, x, z: loss(x[0]), x0=np.array([start], float), feasible=feasible)


@pytest.mark.parametrize("feasible", [None, jg.sets.Box(-0.3, 0.5), jg.sets.Ball(0.7), jg.sets.Simplex()])
@pytest.mark.slow
def test_no_player_gains_by_deviating_in_random_games(feasible):
    def check(key):
        game = jg.games.random_monotone(key, 3, 4, condition=100.0, rotation=5.0).replace(feasible=feasible)
        found = jg.nash(game)

        def gain(i, scale, noise):
            moved = game.project(found.x.at[i].add(scale * noise))
            return (jg.expected_loss(game, found.x) - jg.expected_loss(game, moved))[i]

        noise = jax.random.normal(key, (90, 4))
        gains = jax.vmap(gain)(jnp.arange(90) % 3, jnp.geomspace(1e-2, 1, 90), noise)
        return gains.max(), jnp.abs(found.x - game.params["equilibrium"]).max()

    gains, errors = jax.jit(lambda keys: jax.lax.map(check, keys))(jax.random.split(KEY, 30))
    assert gains.max() < 2e-4
    assert feasible is not None or errors.max() < 1e-4


@pytest.mark.parametrize("feasible", [jg.sets.Box, jg.sets.Ball, jg.sets.Simplex])
@pytest.mark.slow
def test_implicit_derivatives_equal_finite_differences_with_active_constraints(feasible, x64):
    base = jg.games.random_monotone(jax.random.key(3), 2, 3)

    def point(theta):
        def loss(params, i, x, z):
            return base.loss(params, i, x, z) + theta[0] * jnp.sum(jnp.exp(x[i]))

        chosen = feasible(-theta[1], theta[1]) if feasible is jg.sets.Box else feasible(theta[1])
        return jg.nash(base.replace(loss=loss, feasible=chosen)).x

    theta, value = np.array([0.3, 0.6]), jax.jit(point)
    differences = np.stack([(value(theta + h) - value(theta - h)) / 2e-6 for h in 1e-6 * np.eye(2)], -1)
    assert np.abs(differences[..., 1]).max() > 0.1
    np.testing.assert_allclose(jax.jit(jax.jacrev(point))(theta), differences, atol=1e-6)


def test_second_derivatives(x64):
    def point(a):
        return jg.nash(alone(lambda x: jnp.exp(x) - a * x, 0)).x[0]

    np.testing.assert_allclose(jax.jit(jax.hessian(point))(2.0), -1 / 4)


@pytest.mark.slow
def test_stderr_covers_the_truth_as_often_as_it_should():
    data = jg.Reparameterized(lambda p, i, x, key: jax.random.exponential(key, (2,)) * (1 + 0.25 * x[1 - i]))
    game = jg.Game(lambda p, i, x, z: jnp.sum((x[i] - z) ** 2), data, x0=np.zeros((2, 2)))
    found = jax.jit(jax.vmap(lambda key: jg.nash(game, key=key, samples=1024)))(jax.random.split(KEY, 200))
    assert 0.91 < np.mean(np.abs(found.x - 4 / 3) < 1.96 * found.stderr) < 0.975


def test_expectations_are_exact_for_choices_of_rows_but_not_for_a_reused_key():
    rows = jnp.array([1.0, 2.0, 6.0])

    def chosen(params, i, x, key):
        first, second = jax.random.split(key)
        return rows[jax.random.randint(first, (), 0, 3)] + jax.random.normal(second) ** 2

    def reused(params, i, x, key):
        return jax.random.normal(key) * jax.random.normal(key)

    exact, tied = (
        jg.nash(jg.Game(lambda p, i, x, z: (x[i] - z) ** 2, jg.Reparameterized(f), x0=[0])) for f in (chosen, reused)
    )
    np.testing.assert_allclose([exact.x, exact.stderr], [[4], [0]], rtol=1e-6)
    assert abs(tied.x[0] - 1) < 4 * tied.stderr[0]


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (alone(lambda x: x, 0), "found no Nash"),
        (alone(lambda x: jnp.exp(-x), 0), "found no Nash"),
        (alone(lambda x: -(x**2), 0), "maximum or a saddle"),
        (alone(lambda x: -(x**4), 0), "maximum or a saddle"),
        (alone(lambda x: x**3, 1), "found no Nash"),
        (alone(lambda x: x[0] * x[1], [0, 0]), "maximum or a saddle"),
        (
            jg.Game(lambda p, i, x, z: jnp.where(i == 0, 1.0, -1.0) * (x[0] - x[1]) ** 2, x0=[0, 0]),
            "maximum or a saddle",
        ),
        (jg.Game(lambda p, i, x, z: 0.5 * (x[0] - x[1]) ** 2 + x[i], x0=[1e3, 0]), "found no Nash"),
    ],
)
@pytest.mark.slow
def test_a_game_without_an_equilibrium_fails_clearly(game, message):
    with pytest.raises(jg.EquilibriumError, match=message):
        jg.nash(game)
    assert not jg.nash(game, check=False).converged


@pytest.mark.parametrize(
    ("game", "known"),
    [
        (alone(lambda x: (x**2 - 1) ** 2, 0.01), 1),
        (alone(lambda x: -(x**2), 0.1, jg.sets.Box(-1, 2)), 2),
        (alone(lambda x: -x, 0, jg.sets.Box(0, 1e6)), 1e6),
        (alone(lambda x: jnp.sqrt(1 + (x - 3) ** 2), 1e3), 3),
        (alone(lambda x: (x - 1) ** 4, 2), 1),
        (
            jg.Game(
                lambda p, i, x, z: p[i] * (x[i] * p[i] - 1 - 0.1 * x[1 - i] * p[1 - i]) ** 2,
                x0=[0, 0],
                params=np.array([1e-4, 1e4]),
            ),
            [1e4 / 0.9, 1e-4 / 0.9],
        ),
    ],
    ids=["double well", "concave", "linear", "flat far away", "quartic", "badly scaled"],
)
@pytest.mark.slow
def test_awkward_games(game, known):
    np.testing.assert_allclose(jg.nash(game).x, known, rtol=1e-4)


def test_a_matrix_game_on_the_simplex():
    payoff = jnp.array([[0.0, -1, 2], [1, 0, -3], [-2, 3, 0]])
    game = jg.Game(lambda p, i, x, z: x[i] @ payoff @ x[1 - i], x0=np.eye(3)[:2], feasible=jg.sets.Simplex())
    np.testing.assert_allclose(jg.nash(game).x, [[1 / 2, 1 / 3, 1 / 6]] * 2, atol=1e-5)


def test_under_vmap_one_failure_leaves_the_others_right():
    found = jax.vmap(lambda a: jg.nash(alone(lambda x: a * x**2 - x, 0)))(jnp.array([1.0, 0.0, -1.0, 2.0]))
    assert found.converged.tolist() == [True, False, False, True]
    np.testing.assert_allclose(found.x[:, 0], [0.5, np.nan, np.nan, 0.25], rtol=1e-6)


@pytest.mark.parametrize(("firms", "start"), [(50, 1e4), (50, 1e-3), (500, 1e4), (500, 1e-3)])
@pytest.mark.slow
def test_large_cournot_from_a_poor_start(firms, start):
    cost, beta = np.linspace(10, 2, firms), np.linspace(1.2, 0.8, firms)
    q = np.asarray(jg.nash(cournot(cost, beta, start)).x, float)
    price = (5000 / q.sum()) ** (1 / 1.1)
    slope = cost + (q / 5) ** (1 / beta) - price * (1 - q / (1.1 * q.sum()))
    assert np.abs(np.where(q > 0, slope, np.minimum(slope, 0))).max() < 1e-4 * price


TWO_LARGE_PLAYERS = """
weight = jnp.geomspace(1, 100, 5000)
def point(a):
    loss = lambda p, i, x, z: jnp.sum(weight * (x[i] ** 3 / 3 - a * x[i]) + (x[i] - x[1 - i].mean()) ** 2)
    return jg.nash(jg.Game(loss, x0=np.ones((2, 5000)), feasible=jg.sets.Box(0, 9))).x
x, slope = jax.jvp(point, [4.0], [1.0])
np.testing.assert_allclose([x, slope * 8], 2, rtol=1e-4)
"""
MANY_PLAYERS = "np.testing.assert_allclose(jg.nash(jg.games.cournot(10_000)).x, 90 / 10_002, rtol=2e-3)"


@pytest.mark.parametrize("program", [TWO_LARGE_PLAYERS, MANY_PLAYERS], ids=["two players", "many players"])
@pytest.mark.slow
def test_ten_thousand_variables_fit_in_a_gibibyte(program):
    # ru_maxrss would include the memory of the process that this one was forked from.
    code = (
        f"import jax, jax.numpy as jnp, numpy as np, jaxgames as jg\n{program}\nprint(open('/proc/self/status').read())"
    )
    if not os.path.exists("/proc/self/status"):
        pytest.skip("peak memory is read from /proc")
    assert int(finish(start_python(code)).split("VmHWM:")[1].split()[0]) < 2**20


def test_a_kink_in_the_loss_gives_the_quantile_with_an_honest_error_and_no_derivative():
    def newsvendor(cost):
        demand = jg.Reparameterized(lambda p, i, x, key: 10 + 2 * jax.random.normal(key))
        return jg.Game(
            lambda p, i, x, z: cost * x[i] - 3 * jnp.minimum(x[i], z), demand, x0=[0], feasible=jg.sets.Box(0, 30)
        )

    found = jg.nash(newsvendor(1.0))
    # The 2/3 quantile, whose error is sqrt(p (1 − p) / n) over the density there.
    np.testing.assert_allclose(found.stderr, (2 / 9 / 2**14) ** 0.5 / 0.1818, rtol=0.3)
    assert abs(found.x[0] - 10.8615) < 4 * found.stderr[0]
    with pytest.raises(TypeError, match="kink"):
        jax.eval_shape(jax.grad(lambda cost: jg.nash(newsvendor(cost)).x[0]), 1.0)


def test_a_users_function_is_not_mistaken_for_jaxs_normal():
    @jax.jit
    def _normal(key):
        return 5 + 2 * jax.random.normal(key)

    game = jg.Game(lambda p, i, x, z: (x[i] - z) ** 2, jg.Reparameterized(lambda p, i, x, key: _normal(key)), x0=[0])
    np.testing.assert_allclose(jg.nash(game).x, 5, rtol=1e-6)


@pytest.mark.slow
def test_best_responses_and_exploitability():
    np.testing.assert_allclose(jg.best_response(duopoly(), 1, [4, 0]), 6, rtol=1e-6)
    np.testing.assert_allclose(jg.exploitability(duopoly(), [4, 0]), [16, 36], rtol=1e-5)
    pennies = jg.Game(lambda p, i, x, z: jnp.where(i == 0, 1.0, -1.0) * x[0] * x[1], x0=[1, 1])
    np.testing.assert_array_equal(jg.exploitability(pennies, [0, 1]), [np.inf, 0])


def test_the_static_game_of_the_stable_point_returns_it():
    stable = market_point((False, False))
    np.testing.assert_allclose(jg.nash(jg.static_game(market(kind=jg.BlackBox), stable)).x, stable, rtol=1e-5)
    np.testing.assert_allclose(jg.nash(jg.static_game(market(), np.zeros((2, 2)))).x, MEAN, rtol=1e-5)


def test_price_of_anarchy_needs_totals_of_one_sign():
    def shifted(by):
        return duopoly().replace(loss=lambda a, i, x, z: by - (a - x.sum()) * x[i])

    np.testing.assert_allclose(jg.price_of_anarchy(shifted(0.0)), 9 / 8, rtol=1e-5)
    np.testing.assert_allclose(jg.price_of_anarchy(shifted(50.0)), (100 - 512 / 9) / 36, rtol=1e-5)
    with pytest.raises(ValueError, match=r"3.11\d* at Nash and -4 at the social optimum"):
        jg.price_of_anarchy(shifted(30.0))


def test_refusals():
    with pytest.raises(ValueError, match="BlackBox"):
        jg.nash(market(kind=jg.BlackBox))
    with pytest.raises(ValueError, match="dynamics"):
        jg.stable_point(market(dynamics=lambda params, x, step, key: params))
    with pytest.raises(ValueError, match=r"x must have the shape of x0, \(2, 2\), got \(2,\)"):
        jg.expected_loss(market(), np.zeros(2))
    with pytest.raises(ValueError, match="i must be below the number of players"):
        jg.best_response(duopoly(), 2, [0, 0])

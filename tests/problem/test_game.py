import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import EFFECTS, KEY, MEAN, biased_coin, coin_sample, market, market_loss, market_point, river_basin

PARAMS = {"penalty": 1.0}
ZEROS = np.zeros((2, 2))


def run(game, steps=3):
    return jg.solve(game, jg.stochastic_gradient(0.1), KEY, steps=steps)


def located(base=None, effects=EFFECTS, x0=ZEROS):
    return jg.Game(market_loss, jg.LocationFamily(base or jg.Normal(MEAN, 1), effects), x0=x0, params=PARAMS)


def test_a_game_is_a_pytree_with_static_ints_and_strings():
    game = jg.Game(market_loss, x0=np.zeros((2, 2)), params={"penalty": 2.0, "n": 3, "name": "a", "on": True})
    assert len(jax.tree.leaves(game)) == 2
    doubled = jax.jit(lambda g: jax.tree.map(lambda leaf: 2 * leaf, g))(game)
    assert doubled.params == {"penalty": 4.0, "n": 3, "name": "a", "on": True}
    assert jax.grad(lambda g: g.params["penalty"] ** g.params["n"])(game).params["penalty"] == 12
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), game, doubled)
    np.testing.assert_array_equal(jax.vmap(lambda g: g.params["penalty"])(stacked), [2, 4])


@pytest.mark.parametrize(
    "game",
    [
        located(),
        located(effects=EFFECTS[..., None] * np.eye(2)),
        located(jg.Empirical(MEAN[:, None] + np.array([-1.0, 0.25, 0.75])[None, :, None])),
        located((jg.Normal(MEAN[0], 1), jg.Empirical(MEAN[1:])), ((-0.25, 0.1 * np.eye(2)), (EFFECTS[1, 0], -0.25))),
        market().replace(x0=([0, 0], [0, 0])),
        market(x0=[[0, 0], [50, -50]]),
    ],
    ids=["diagonal", "dense", "empirical", "unlike", "tuple of lists", "integer and infeasible"],
)
def test_ways_to_state_one_game(game):
    np.testing.assert_allclose(np.array(jg.nash(game).x), market_point(), rtol=1e-5)


def test_a_zero_block():
    game = located(effects=((None, None), (None, -0.25)))
    np.testing.assert_allclose(jg.nash(game).x, MEAN / [[1], [1.5]], rtol=1e-5)


def test_alike_players_may_branch_on_their_index_and_index_numpy_arrays():
    table = np.array([1.0, 2.0, 3.0])
    game = jg.Game(lambda p, i, x, z: (x[i] - (10 if i == 0 else table[i])) ** 2, x0=np.zeros(3))
    np.testing.assert_allclose(run(game, 200).x, [10, 2, 3], rtol=1e-5)
    with pytest.raises(Exception, match=r"jnp.where\(i == 0"):
        run(game.replace(x0=np.zeros(100)))


def test_sets_and_step_sizes_per_player():
    game = jg.Game(lambda p, i, x, z: -x[i], x0=np.zeros(3), feasible=jg.per_player(jg.sets.Box(0, [1, 1, 0.1])))
    for step_size in (jg.per_player([0.1, 0.2, 0.3]), (0.1, lambda t: 0.2, jg.schedules.inverse_time(1.0))):
        np.testing.assert_allclose(jg.solve(game, jg.stochastic_gradient(step_size), KEY, steps=2).x, [0.2, 0.4, 0.1])


@pytest.mark.parametrize("shared", [False, True])
def test_players_draw_apart_unless_they_share(shared):
    noise = jg.Reparameterized(lambda p, i, x, key: jax.random.normal(key), shared=shared)
    x = run(jg.Game(lambda p, i, x, z: z * x[i], noise, x0=np.zeros(2))).x
    assert (x[0] == x[1]) == shared


def test_empirical_rows_are_drawn_whole_and_evenly():
    rows = np.arange(6.0).reshape(1, 3, 2)
    draw = jg.LocationFamily(jg.Empirical(rows), np.zeros((1, 1, 2))).sample
    drawn = jax.jit(jax.vmap(lambda key: draw(None, 0, np.zeros((1, 2)), key)))(jax.random.split(KEY, 3000))
    distinct, counts = np.unique(drawn, axis=0, return_counts=True)
    np.testing.assert_array_equal(distinct, rows[0])
    np.testing.assert_allclose(counts, 1000, rtol=0.1)


def test_results_take_the_precision_of_x0(x64):
    single = run(market(x0=np.zeros((2, 2), np.float32), kind=jg.Reparameterized))
    assert single.x.dtype == np.float32
    assert jg.nash(located(x0=np.zeros((2, 2), np.float32))).x.dtype == np.float32
    assert market(x0=np.zeros((2, 2), int)).dtype == np.float64


def sampled(sample):
    return jg.Game(lambda p, i, x, z: z * x[i], jg.Reparameterized(sample), x0=np.ones(2))


NAN_TABLE = jnp.array([1.0, np.nan])
UNIFORM = jg.Reparameterized(lambda p, i, x, key: jax.random.uniform(key))
BAD_GAMES = [
    (lambda: jg.Game(lambda p, i, x, z: jnp.where(z > x[i], -x[i], 0), UNIFORM, x0=[0.2]), "Autodiff misses a jump"),
    (lambda: sampled(lambda p, i, x, key: x[i] + np.random.default_rng().normal()), "must draw from its `key`"),
    (lambda: sampled(lambda p, i, x, key: x[i] + jax.random.normal(KEY)), "must draw from its `key`"),
    (lambda: market().replace(distribution=market_loss), "distribution must be None or"),
    (lambda: river_basin().replace(loss=market_loss), "before with_shared_constraints"),
    (lambda: market(dynamics=lambda p, x, t, key: p | {"noise": x[2, 0]}), "dynamics indexes an array.*out of range"),
    (lambda: jg.Game(lambda p, i, x, z: x[i], x0=ZEROS), r"loss must return a scalar, got an array of shape \(2,\)"),
    (lambda: jg.Game(lambda p, i, x, z: None, x0=ZEROS), "loss must return a scalar, got None"),
    (lambda: jg.Game(lambda x, z: 0.0, x0=ZEROS), r"loss\(params, i, x, z\)"),
    (lambda: jg.Game(lambda p, i, x, z: x[i] * x[i + 1], x0=np.ones(3)), "out of range for player 2"),
    (lambda: jg.Game(lambda p, i, x, z: x[i, 2], x0=ZEROS), "out of range for player 0"),
    (lambda: jg.Game(lambda p, i, x, z: x[p[i]].sum(), x0=ZEROS, params=np.array([[0], [2]])), "player 1"),
    (lambda: jg.Game(lambda p, i, x, z: x[i] * NAN_TABLE[i], x0=np.ones(2)), "loss reads must be free of NaN"),
    (lambda: jg.Game(market_loss, market_loss, x0=ZEROS), "distribution must be None or a jg.Reparameterized"),
    (lambda: jg.Game(jg.BlackBox(market_loss), market_loss, x0=ZEROS), "loss must be a function"),
    (lambda: jg.Game((market_loss,) * 3, x0=ZEROS), "loss is a tuple.*2 players, got 3"),
    (lambda: market(x0=0.0), "x0 must hold the players on the first axis"),
    (lambda: market(x0=[np.zeros(2), np.zeros(2)]), r"tuple\(x0\) or jnp.stack"),
    (lambda: market(x0=ZEROS + np.nan), "x0 must be finite"),
    (lambda: market(penalty=np.nan), "params must be free of NaN"),
    (lambda: market(feasible=jg.sets.Box(0, np.ones(3))), r"upper must fit one player's action, of shape \(2,\)"),
    (lambda: market(feasible=jg.sets.Box(0, np.ones((2, 2)))), "per_player"),
    (lambda: market(feasible=(0, 1)), "feasible must be None or a set"),
    (lambda: market(feasible=jg.sets.Projection(lambda x: x[0])), "must return one player's action"),
    (lambda: located(effects=np.zeros((2, 2, 3))), r"must have shape \(2, 2\) or \(2,\), got \(3,\)"),
    (lambda: located(effects=np.zeros((3, 2, 2))), "2 x 2 blocks"),
    (lambda: located(jg.Empirical(np.full((2, 9, 2), np.nan))), r"rows must be finite, got nan at index \(0, 0, 0\)"),
    (lambda: located(jg.Normal(np.zeros((3, 2)), 1)), r"base must have shape \(2, m\)"),
    (lambda: located(jg.Normal(MEAN, -1)), "std must be finite and not negative"),
    (lambda: biased_coin(jg.Reparameterized(coin_sample)), r"z\[1\] depends on x only through a step.*ScoreFunction"),
    (lambda: sampled(lambda p, i, x, key: jax.random.poisson(key, x[i])), "ScoreFunction"),
    (lambda: sampled(lambda p, i, x, key: jnp.round(x[i] + jax.random.normal(key))), "ScoreFunction"),
    (lambda: sampled(lambda p, i, x, key: 1.0 * jax.random.categorical(key, x).astype(float)), "ScoreFunction"),
    (lambda: market(kind=jg.BlackBox), "got a BlackBox; derivative_free, adaptive_gradient"),
    (lambda: market(dynamics=lambda p, x, t, key: p["noise"]), "dynamics must return params"),
    (lambda: market(penalty=1, dynamics=lambda p, x, t, key: p | {"penalty": t}), "must be a float, got 1"),
]


@pytest.mark.parametrize(("make", "message"), BAD_GAMES)
def test_bad_games(make, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        run(make())


@pytest.mark.slow
def test_discrete_noise_that_does_not_depend_on_the_actions_is_fine():
    game = sampled(lambda p, i, x, key: x[i] / 2 - jax.random.poisson(key, 3.0).astype(float))
    found = jg.nash(game)
    assert np.all(np.abs(found.x - 3) < 4 * found.stderr)


def test_alike_players_may_make_names_of_their_index():
    game = jg.Game(lambda p, i, x, z: (x[i] - p[f"goal {i}"]) ** 2, x0=[0, 0], params={"goal 0": 1.0, "goal 1": 2.0})
    np.testing.assert_allclose(jg.solve(game, jg.stochastic_gradient(0.5), KEY, steps=1).x, [1, 2])

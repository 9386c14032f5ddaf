import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse as jax_sparse

import jaxgames as jg
from jaxgames.tracing.traced import trace
from jaxgames.tracing.work import work
from tests.examples import KEY


def test_rideshare_with_three_companies_and_full_matrices():
    generator = np.random.default_rng(0)
    days, penalty = generator.uniform(100, 300, (3, 5, 2)), np.array([1.0, 2.0, 3.0])
    own, cross = np.array([[-1.5, 0.2], [0.1, -1.0]]), np.array([0.5, 0.3])
    game = jg.games.rideshare(
        days, price=8, regularization=penalty, own_elasticity=own, cross_elasticity=cross, limit=50
    )
    slope = days.mean(1)[..., None] / 8
    jacobian = np.block(
        [
            [
                penalty[i] * np.eye(2) - (slope[i] * own + (slope[i] * own).T) / 2
                if i == j
                else -slope[i] * np.diag(cross) / 4
                for j in range(3)
            ]
            for i in range(3)
        ]
    )
    np.testing.assert_allclose(jg.nash(game).x.ravel(), np.linalg.solve(jacobian, days.mean(1).ravel() / 2), rtol=1e-5)


def test_rideshare_refuses_bad_parameters():
    for options in ({"price": 15}, {"limit": 0}, {"regularization": [1, 2, 3]}, {"own_elasticity": np.ones(3)}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            jg.games.rideshare(**options)


def test_cournot():
    np.testing.assert_allclose(jg.nash(jg.games.cournot(4, slope=2.0)).x, 90 / (2 * 5 + 1), rtol=1e-5)
    np.testing.assert_allclose(jg.stable_point(jg.games.cournot(4, slope=2.0)).x, 90 / (2 * 4 + 1), rtol=1e-5)
    np.testing.assert_allclose(jg.nash(jg.games.cournot(2, capacity=[6, 99], cost=[10, 4])).x, [6, 30], rtol=1e-5)


def test_strategic_prediction():
    game = jg.games.strategic_prediction(3, 2, 4)
    effects, b, mean = game.params["effects"], game.params["truth"], np.full((2, 4), 0.5)
    # The residual is θᵀ(b − x_i) + Σ A_ij x_j + noise, and E θθᵀ = mean meanᵀ + 4 I.
    own = [effects[i, i].T - mean for i in range(3)]
    blocks = [
        [own[i] @ effects[i, j] + (i == j) * (5 * np.eye(2) - own[i] @ mean.T) for j in range(3)] for i in range(3)
    ]
    expected = np.linalg.solve(np.block(blocks), np.concatenate([4 * b - own[i] @ mean.T @ b for i in range(3)]))
    found = jg.nash(game)
    np.testing.assert_allclose(found.x.ravel(), expected, atol=1e-5)
    assert not found.stderr.any()


@pytest.mark.parametrize(
    "make",
    [
        lambda v: jg.games.rideshare(own_elasticity=-v, regularization=v, limit=10 * v),
        lambda v: jg.games.cournot(slope=v, cost=v, noise=v, capacity=v),
        lambda v: jg.games.admissions(strength=v, regularization=v, applicants=20),
        lambda v: jg.games.strategic_prediction(own_effect=v, noise=v),
        lambda v: jg.games.random_monotone(KEY, rho=v, condition=v),
    ],
)
def test_games_are_pure_functions_of_traced_numbers(make):
    for traced, concrete in zip(jax.tree.leaves(jax.jit(make)(1.5)), jax.tree.leaves(make(1.5)), strict=True):
        np.testing.assert_allclose(traced, concrete, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_with_two_universities_retraining_misses_nash_unless_everyone_moves():
    game = jg.games.admissions(applicants=300, manipulable=[0, 1], strength=1.0)
    np.testing.assert_allclose(jg.nash(game).x, jg.stable_point(game).x, atol=1e-4)

    game = jg.games.admissions(applicants=300, manipulable=[0, 1], strength=1.0, only_failing=True)
    nash, stable = jg.nash(game).x, jg.stable_point(game).x
    assert np.abs(nash - stable).max() > 0.05
    assert np.all(jg.expected_loss(game, nash) < jg.expected_loss(game, stable))
    # Small steps settle at the stable point, but with so strong a response, full retraining overshoots for ever.
    np.testing.assert_allclose(jg.solve(game, jg.repeated_gradient(), KEY, steps=100_000).x, stable, atol=0.04)
    assert np.abs(jg.solve(game, jg.repeated_retraining(5000), KEY, steps=10).x - stable).max() > 0.5


@pytest.mark.slow
def test_the_credit_table(data, x64):
    with pytest.warns(jg.data.DataWarning, match="dropped 29,731 of 150,000 rows"):
        table = jg.data.read_applicants(data / "credit_data.zip", "SeriousDlqin2yrs", most_negatives=10_000)
    assert table.features.shape == (18_357, 10)
    game = jg.games.admissions(table, universities=1, strength=0, regularization=1000 / 18_357, manipulable=[0, 5, 7])
    found = jg.nash(game)
    np.testing.assert_allclose(
        [jg.expected_loss(game, found), jg.games.accuracy(game, found)], [[0.65044051], [0.66426976]], rtol=1e-7
    )


def test_a_users_table_of_applicants(tmp_path):
    (tmp_path / "a.csv").write_text("Class of 2020\nID;Name;Grade;Admitted \n1;Ann;1,5;yes\n2;Bo;3,5;No\n3;Cy;;no\n")
    with (
        pytest.warns(jg.data.DataWarning, match="dropped 1 of 3"),
        pytest.warns(jg.data.DataWarning, match="'ID', 'Name'"),
    ):
        game = jg.games.admissions(tmp_path / "a.csv", label="admitted", manipulable=["Grade"])
    np.testing.assert_array_equal(game.distribution.base.rows[0], [[-1, 1], [1, 0]])


@pytest.mark.parametrize(
    "form", [np.asarray, scipy.sparse.csr_array, jax_sparse.BCOO.fromdense], ids=["dense", "csr", "bcoo"]
)
@pytest.mark.parametrize("has_hub", [False, True])
def test_the_network_game_solves_its_linear_system(form, has_hub):
    generator = np.random.default_rng(0)
    adjacency = generator.uniform(-1, 1, (30, 30)) * (generator.random((30, 30)) < 0.1)
    adjacency[0] += 0.2 * has_hub
    mean, effects = generator.normal(size=30), -0.3 * np.eye(30) + 0.1 * adjacency
    found = jg.nash(jg.games.network(form(adjacency), mean=mean))
    np.testing.assert_allclose(found.x, np.linalg.solve(np.eye(30) - effects, mean), atol=1e-5)


@pytest.mark.parametrize(
    "task", [jg.nash, lambda game: jg.solve(game, jg.stochastic_gradient(), KEY, steps=10)], ids=["nash", "solve"]
)
def test_ten_times_the_players_of_a_network_take_ten_times_the_work(task):
    def cost(players):
        links = np.repeat(np.arange(players), 5), np.random.default_rng(0).integers(0, players, 5 * players)
        game = jg.games.network(scipy.sparse.coo_array((np.ones(5 * players), links), shape=(players, players)))
        return work(
            trace(lambda mean: task(game.replace(params=game.params | {"mean": mean})).x, np.ones(players)).graph
        )

    assert cost(100_000) < 12 * cost(10_000)

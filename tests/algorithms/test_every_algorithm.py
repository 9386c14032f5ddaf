"""One table of all algorithms through the same tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgames as jg
from tests.compiler.programs import assert_same
from tests.examples import CROSS, KEY, MEAN, OWN, flat, market, market_point

ALGORITHMS = {
    "stochastic_gradient": jg.stochastic_gradient,
    "derivative_free": lambda step_size: jg.derivative_free(step_size, 0.5, feedback="baseline"),
    "adaptive_gradient": jg.adaptive_gradient,
    "certainty_equivalent": jg.certainty_equivalent,
    "repeated_gradient": lambda step_size: jg.repeated_gradient(step_size, optimizer=optax.adam),
    "repeated_retraining": lambda step_size: jg.repeated_retraining(400),
    "extragradient": jg.extragradient,
    "optimistic_gradient": lambda step_size: jg.optimistic_gradient(step_size, batch_size=2),
}
PAIR = np.array([[0.75, 0.25], [0.25, 0.75]])
FURTHER = {
    "performative_gradient": lambda step_size: jg.performative_gradient(step_size, horizon=300, batch_size=6),
    "two_stage": lambda step_size: jg.two_stage(200, 20 * step_size),
    "hold": lambda step_size: jg.hold(jg.adaptive_gradient(step_size), 2),
    "lazy": lambda step_size: jg.lazy(jg.repeated_gradient(step_size), jnp.sqrt),
    "gossip": lambda step_size: jg.gossip(jg.repeated_gradient(step_size), PAIR),
    "delayed": lambda step_size: jg.delayed(jg.extragradient(step_size), 3),
    "asynchronous": lambda step_size: jg.asynchronous(jg.optimistic_gradient(step_size), 0.6),
    "nested": lambda step_size: jg.hold(
        jg.asynchronous(jg.gossip(jg.delayed(jg.lazy(jg.repeated_gradient(step_size), 2), 1), PAIR), 0.7), 2
    ),
}


@pytest.fixture
def precision(make):
    """PerfGD divides by its own small moves, which magnifies the rounding of float32 from step to step."""
    # For all threads, since a process's first sweep compiles in a second one.
    jax.config.update("jax_enable_x64", make is FURTHER["performative_gradient"])
    yield
    jax.config.update("jax_enable_x64", False)


def cases(*names, fast=()):
    marks = {name: () if name in fast else pytest.mark.slow for name in FURTHER}
    return [pytest.param((ALGORITHMS | FURTHER)[name], id=name, marks=marks.get(name, ())) for name in names]


@pytest.mark.parametrize("make", cases(*ALGORITHMS, *FURTHER))
@pytest.mark.slow
def test_sweeps_solves_continuations_and_transformations_agree(make, compilations, precision):
    def solve(key, step_size=0.02, penalty=1.0, steps=300, **options):
        return jg.solve(market(penalty), make(step_size), key, steps=steps, record=[steps], **options)

    def sweep(step_sizes, penalty):
        return jg.sweep(market(penalty), make, KEY, seeds=11, steps=300, grid={"step_size": step_sizes}, reference=None)

    key = jax.random.fold_in(KEY, 9)
    whole, swept = solve(key), sweep([0.01, 0.02], 1.0)
    np.testing.assert_allclose(swept.x[1, 9], whole.x, atol=1e-4)
    assert not np.allclose(swept.x[1, 8], whole.x, atol=1e-4)
    continued = solve(key, steps=123, state=solve(key, steps=177).state)
    np.testing.assert_allclose(flat(continued.state), flat(whole.state), rtol=1e-5, atol=1e-6)

    compilations.clear()
    assert not np.allclose(solve(key, 0.03, 1.5, steps=200).x, whole.x)
    assert not np.allclose(sweep([0.015, 0.03], 1.5).x, swept.x)
    assert compilations == []

    batched = jax.jit(jax.vmap(lambda step_size, penalty: solve(key, step_size, penalty)))
    runs = batched(jnp.array([0.02, 0.01]), jnp.array([1.0, np.nan]))
    np.testing.assert_allclose(runs.x[0], whole.x, atol=1e-4)
    assert runs.status.tolist() == [jg.Status.OK, jg.Status.INVALID]


@pytest.mark.any_device
@pytest.mark.parametrize("make", cases(*FURTHER))
def test_every_back_end_agrees_with_the_plain_one(make, precision):
    agree_with_plain(market(), make, steps=210 if make is FURTHER["two_stage"] else 13)


@pytest.mark.any_device
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "make"),
    [
        (
            {"feasible": jg.sets.Simplex()},
            lambda step_size: jg.stochastic_gradient(geometry="entropy", average="uniform"),
        ),
        ({"penalty": jg.penalties.L1(0.7)}, lambda step_size: jg.stochastic_gradient()),
    ],
    ids=["mirror", "proximal"],
)
def test_every_back_end_agrees_on_mirror_and_proximal_steps(options, make):
    agree_with_plain(market().replace(**options), make, steps=13)


def agree_with_plain(game, make, steps):
    def sweep(backend):
        options = {"seeds": 3, "record": 4, "grid": {"step_size": [0.02, 0.05]}, "keep_runs": True}
        return jg.sweep(game, make, KEY, steps=steps, reference=game.x0, backend=backend, **options)

    # The kernel has no loops, and so no linear solves.
    oracle, solves = sweep("plain"), make in (FURTHER["two_stage"], FURTHER["performative_gradient"])
    for backend in ("lanes", "unrolled") if solves else ("lanes", "unrolled", "fused"):
        assert_same(sweep(backend), oracle)


@pytest.mark.parametrize("make", cases(*FURTHER, fast=["nested"]))
def test_a_learner_that_is_saved_on_the_way_takes_the_steps_of_solve(make, tmp_path, x64):
    game, algorithm, steps = market(noise=0.0), make(0.05), 202 if make is FURTHER["two_stage"] else 14
    # Only methods that use w need to be told how the data responds.
    told = game if algorithm.uses == "gradient" else game.replace(distribution=None)
    learner = jg.Learner(told, algorithm, KEY)
    while learner.step < steps:
        actions = learner.ask()
        if learner.observations == 6:
            learner.save(tmp_path / "learner.npz")
            learner = jg.Learner.load(tmp_path / "learner.npz", told, algorithm)
        seen = MEAN + OWN * actions + CROSS * actions[:, ::-1]
        learner.tell(seen if algorithm.batch_size == 1 else np.stack([seen] * algorithm.batch_size, 2))
    assert (tmp_path / "learner.npz").exists() and np.abs(learner.x).min() > 0.01
    np.testing.assert_allclose(learner.x, jg.solve(game, algorithm, KEY, steps=steps).x, atol=1e-6)


def unlike_game():
    """A pytree against a scalar, with data of different shapes. Nash is a = (0.8, 0.8), b = 0.2 and 0.6."""

    def first(params, i, x, z):
        return 0.5 * (x[0]["a"] @ x[0]["a"] + x[0]["b"] ** 2) - z["a"] @ x[0]["a"] - z["b"] * x[0]["b"]

    def first_data(params, i, x, key):
        return {"a": 1 - 0.125 * x[0]["a"] + 0.1 * jax.random.normal(key, (2,)), "b": x[1] / 3}

    def second_data(params, i, x, key):
        return 0.75 - 0.125 * x[1] + 0.1 * jax.random.normal(key)

    return jg.Game(
        (first, lambda params, i, x, z: 0.5 * x[1] ** 2 - z * x[1]),
        (jg.Reparameterized(first_data), jg.Reparameterized(second_data)),
        x0=({"a": np.zeros(2), "b": 0}, 0),
        feasible=(jg.sets.Ball(3), jg.sets.Box(-2, 2)),
    )


@pytest.mark.parametrize("make", cases(*ALGORITHMS, "hold", "lazy", "delayed", "asynchronous"))
@pytest.mark.slow
def test_unlike_players_with_pytree_actions_reach_their_target_in_float64(make, x64):
    algorithm = make(jg.schedules.inverse_time(2.0, 50.0))
    x = jg.solve(unlike_game(), algorithm, KEY, observations=40_000).x
    expected = [0.8, 0.8, 0.2, 0.6] if algorithm.target == "nash" else [8 / 9, 8 / 9, 2 / 9, 2 / 3]
    assert jax.tree.structure(x) == jax.tree.structure(unlike_game().x0)
    assert flat(x).dtype == np.float64
    np.testing.assert_allclose(flat(x), expected, atol=0.025)


def test_alike_players_with_pytree_actions():
    def loss(params, i, x, z):
        own = jg.player(x, i)
        return jnp.sum((own["w"] - z) ** 2) + (own["b"] - x["b"].mean() / 2 - 1) ** 2

    data = jg.BlackBox(lambda params, i, x, key: 1 + 0.1 * jax.random.normal(key, (2, 3)))
    game = jg.Game(loss, data, x0={"w": np.zeros((3, 2, 3)), "b": np.zeros(3)})
    result = jg.sweep(game, jg.certainty_equivalent(), KEY, seeds=4, steps=3000)
    assert result.reference is None
    np.testing.assert_allclose(result.x["w"], 1, atol=0.02)
    np.testing.assert_allclose(result.x["b"], 2, atol=0.02)


@pytest.mark.slow
def test_a_different_algorithm_for_each_player():
    result = jg.sweep(market(), (jg.repeated_gradient(), jg.adaptive_gradient()), KEY, seeds=16, steps=5000)
    np.testing.assert_allclose(result.x.mean(0), market_point((False, True)), atol=0.01)
    assert result.reference == "stable_point/nash"
    assert result.mean["squared_distance"][-1] < 2e-3
    pair = jg.extragradient(), jg.certainty_equivalent()
    np.testing.assert_allclose(jg.solve(market(), pair, KEY, steps=5000).x, market_point(), atol=0.03)


@pytest.mark.slow
def test_learning_under_a_shared_constraint_whose_multiplier_has_no_data():
    game = jg.with_shared_constraints(market(), lambda params, x: x.sum() - 2)
    result = jg.sweep(game, jg.certainty_equivalent(), KEY, seeds=4, steps=5000, metrics={"x": lambda game, at: at.x})
    np.testing.assert_allclose(result.mean["x"][-1, :4].sum(), 2, atol=0.02)
    assert result.mean["squared_distance"][-1] < 5e-3


class Momentum(jg.Algorithm):
    step_size: float
    decay: float = 0.5

    def init(self, game, key):
        return game.x0, jnp.zeros_like(game.x0)

    def tell(self, game, state, turn, feedback):
        velocity = self.decay * state[1] + feedback[0].gradient
        return game.project(state[0] - self.step_size * velocity), velocity

    def point(self, game, state):
        return state[0]


def test_a_users_own_algorithm_gets_sweep_solve_and_learner():
    result = jg.sweep(market, Momentum, KEY, seeds=2, steps=50, grid={"step_size": [0.05, 0.1]})
    ours = jg.solve(
        market(), jg.stochastic_gradient(optimizer=optax.sgd(0.1, 0.5)), jax.random.fold_in(KEY, 1), steps=50
    )
    np.testing.assert_allclose(result.x[1, 1], ours.x, atol=1e-5)
    learner = jg.Learner(market(), Momentum(0.1), KEY)
    learner.tell(np.ones((1, 2, 2)))
    np.testing.assert_allclose(learner.x, 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jg.stochastic_gradient(-0.1), "step_size must be finite and not negative, got -0.1"),
        (lambda: jg.stochastic_gradient(np.nan), "step_size must be finite"),
        (lambda: jg.stochastic_gradient(lambda t: 0.1 - 0.1 * t), "step_size must be finite and not negative"),
        (lambda: jg.stochastic_gradient(lambda t: 1 / jnp.asarray(t)), "step_size must be finite.*got inf"),
        (lambda: jg.stochastic_gradient([0.1, 0.2]), "per_player.*grid"),
        (lambda: jg.stochastic_gradient((0.1, 0.2, 0.3)), "2 players, got 3"),
        (lambda: jg.stochastic_gradient("0.1"), "step_size must be a number"),
        (lambda: jg.stochastic_gradient(batch_size=0), "batch_size must be a whole number of at least 1, got 0"),
        (lambda: jg.stochastic_gradient(0.1, optimizer=optax.adam(0.1)), "pass the factory"),
        (lambda: jg.stochastic_gradient(optimizer=optax.adam), "step_size must be given"),
        (lambda: jg.stochastic_gradient(optax.adam(0.1)), "optimizer="),
        (lambda: jg.stochastic_gradient, "algorithm must be an algorithm such as"),
        (lambda: (jg.stochastic_gradient(),) * 3, "2 players, got 3"),
        (lambda: jg.derivative_free(0.1), "radius must be given"),
        (lambda: jg.derivative_free(0.1, 3.0), "radius must be less than.*feasible set, 3.0, got 3.0"),
        (lambda: jg.derivative_free(0.1, 1.0, feedback="two"), "feedback must be one of"),
        (lambda: jg.adaptive_gradient(0.1, 0), "probe_scale must be finite and positive, got 0"),
        (lambda: jg.stochastic_gradient(average="mean"), "average must be True, False, 'uniform' or None"),
        (lambda: jg.stochastic_gradient(batch_size="all"), "batch_size, as a string, must be one of 'exact'"),
        (lambda: (jg.stochastic_gradient(batch_size="exact"), jg.extragradient()), "given to all or none"),
        (lambda: jg.stochastic_gradient(geometry="mirror"), "geometry must be one of"),
        (lambda: jg.stochastic_gradient(geometry="entropy"), r"needs feasible=jg.sets.Simplex\(\), got Box"),
        (lambda: jg.performative_gradient(0.1, horizon=0), "horizon must be a whole number of at least 1"),
        (lambda: jg.two_stage(4), "rounds must be more than the 4 entries of the joint action"),
        (lambda: jg.two_stage(9, -1.0), "probe_scale must be finite and positive"),
        (lambda: jg.hold(jg.stochastic_gradient(), 0), "steps must be a whole number of at least 1, got 0"),
        (lambda: jg.hold(jg.stochastic_gradient, 2), "algorithm must be an algorithm such as"),
        (lambda: jg.hold(jg.derivative_free(0.1, 3.0), 2), "radius must be less than"),
        (lambda: jg.lazy(jg.repeated_gradient(), lambda k: k - 1), "samples must be finite and positive, got 0"),
        (lambda: jg.lazy(jg.repeated_gradient(), lambda k: int(k**1.5)), "samples gets k as a traced float"),
        (lambda: jg.lazy(jg.derivative_free(0.1, 1.0), 5), "must see the data.*use jg.hold"),
        (lambda: jg.delayed(jg.stochastic_gradient(), -1), "the delay, must be a whole number of at least 0, got -1"),
        (lambda: jg.delayed(jg.stochastic_gradient(), 1.5), "the delay, must be a whole number"),
        (lambda: jg.asynchronous(jg.stochastic_gradient(), 1.2), "probability must be between 0 and 1, got 1.2"),
        (lambda: jg.asynchronous(jg.stochastic_gradient(), (0.5,) * 3), "probability must be one number or 2"),
        (lambda: jg.gossip(jg.repeated_gradient(), [[1, 0], [0.5, 0.5]]), "each column.*doubly stochastic"),
        (lambda: jg.gossip(jg.repeated_gradient(), [[1, 0.5], [0, 0.5]]), "each row.*doubly stochastic"),
        (lambda: jg.gossip(jg.repeated_gradient(), [[2, -1], [-1, 2]]), "weights must be finite and not negative"),
        (lambda: jg.gossip(jg.repeated_gradient(), [0.5, 0.5]), "weights must be a square matrix"),
        (lambda: jg.gossip(jg.repeated_gradient(), np.eye(3)), "each of the 2 players, got 3"),
        (lambda: jg.gossip(jg.repeated_retraining(), PAIR), "steps from its last action"),
        (lambda: (jg.gossip(jg.repeated_gradient(), PAIR),) * 2, "a step_size that all have agreed on"),
        (lambda: jg.certainty_equivalent(forgetting=1.5), r"forgetting must be in \(0, 1\], got 1.5"),
    ],
)
def test_bad_algorithms(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.solve(market(), make(), KEY, steps=5)


def test_derivative_free_play_stays_in_a_ball_and_refuses_a_simplex():
    game = market(kind=jg.BlackBox, feasible=jg.sets.Ball(1.0))
    metrics = {"norm": lambda game, at: jnp.linalg.norm(at.deployed, axis=-1).max()}
    norms = jg.solve(game, jg.derivative_free(0.5, 0.4), KEY, steps=150, metrics=metrics).trace["norm"]
    assert 0.95 < norms.max() <= 1 + 1e-6
    with pytest.raises(ValueError, match="inner set of a Simplex"):
        jg.solve(market(feasible=jg.sets.Simplex()), jg.derivative_free(0.5, 0.1), KEY, steps=1)

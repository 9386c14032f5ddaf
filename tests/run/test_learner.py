import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import CROSS, KEY, MEAN, OWN, finish, flat, market, market_loss, market_point, start_python

BARE = jg.Game(market_loss, x0=np.zeros((2, 2)), feasible=jg.sets.Box(-3, 3), params={"penalty": 1.0})


def demand(actions, noise=0.0):
    return MEAN + OWN * actions + CROSS * actions[:, ::-1] + noise


def losses(actions, z):
    return (0.5 * actions**2 - z * actions).sum(-1)


@pytest.mark.parametrize(
    "algorithm",
    [
        jg.stochastic_gradient(),
        jg.derivative_free(0.05, 0.5, feedback="two_point"),
        jg.adaptive_gradient(0.1, batch_size=2),
        jg.certainty_equivalent(),
        jg.extragradient(0.1),
        (jg.repeated_retraining(2), jg.optimistic_gradient(0.1)),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_a_learner_takes_the_steps_of_solve(algorithm):
    run = jg.solve(market(noise=0.0), algorithm, KEY, steps=8)
    learner, batch = jg.Learner(market(noise=0.0), algorithm, KEY), getattr(algorithm, "batch_size", 2)
    while learner.step < 8:
        actions = learner.ask()
        seen = losses(actions, demand(actions)) if getattr(algorithm, "uses", "") == "loss" else demand(actions)
        learner.tell(seen if batch == 1 else np.stack([seen] * batch, 2))
    np.testing.assert_allclose(learner.x, run.x, atol=1e-5)
    assert learner.observations == run.state.observations


def test_a_learner_without_a_sampler_reaches_nash_from_a_numpy_simulator():
    learner, generator = jg.Learner(BARE, jg.certainty_equivalent(), KEY), np.random.default_rng(0)
    for _ in range(3000):
        actions = np.round(learner.ask(), 1)
        learner.tell(demand(actions, 0.3 * generator.normal(size=actions.shape)), deployed=actions)
    np.testing.assert_allclose(learner.x, market_point(), atol=0.03)


@pytest.mark.parametrize("x0", [np.zeros((2, 2)), (np.zeros(2), np.zeros(2))], ids=["alike", "tuple"])
def test_one_firm_among_rivals_reaches_its_best_response(x0):
    learner = jg.Learner(BARE.replace(x0=x0), jg.certainty_equivalent(), KEY, players=[1])
    for _ in range(1000):
        actions = np.stack([[2.0, -1.0], learner.ask()[1][0] if type(x0) is tuple else learner.ask()[0, 1]])[None]
        if type(x0) is tuple:
            learner.tell((demand(actions)[:, 1],), (actions[:, 0], actions[:, 1]))
        else:
            learner.tell(demand(actions)[:, 1:], actions)
    np.testing.assert_allclose(learner.x, [[2, -1], (MEAN[1] + CROSS * np.array([2, -1])) / 1.5], atol=0.02)
    with pytest.raises(ValueError, match="deployed must give the rivals' real actions"):
        learner.tell(demand(actions)[:, 1:])


@pytest.mark.parametrize("steps_before", [0, 2])
def test_bad_observations_are_refused_and_change_nothing(steps_before):
    learner, twin = (jg.Learner(BARE, jg.certainty_equivalent(), KEY) for _ in range(2))
    for each in [learner, twin] * steps_before:
        each.tell(demand(each.ask()))
    good = demand(learner.ask())
    np.testing.assert_array_equal(learner.ask(), twin.ask())
    for bad in (
        good * np.nan,
        np.ma.masked_greater(good, good.min()),
        good[0],
        good[..., :1],
        good.astype(float) * 1e300,
        good * 1e30,
        "text",
        None,
        [[1, 2], [3]],
    ):
        with pytest.raises((ValueError, TypeError, FloatingPointError)):
            learner.tell(bad)
    with pytest.raises(ValueError, match="deployed must be finite"):
        learner.tell(good, learner.ask() * np.nan)
    learner.ask()[...] = 99
    for each in (learner, twin):
        each.tell(good)
    np.testing.assert_array_equal(flat(learner.state), flat(twin.state))


def test_a_learner_is_restored_in_another_process(tmp_path):
    learner, path = jg.Learner(BARE, jg.certainty_equivalent(), jax.random.PRNGKey(5)), tmp_path / "learner"
    for step in range(10):
        if step == 5:
            learner.save(path)
        learner.tell(demand(learner.ask()))
    code = """
import sys, jaxgames as jg
from tests.run.test_learner import BARE, demand
learner = jg.Learner.load(sys.argv[1], BARE, jg.certainty_equivalent())
for _ in range(5):
    learner.tell(demand(learner.ask()))
learner.save(sys.argv[1])
"""
    finish(start_python(code, path))
    np.testing.assert_array_equal(
        flat(jg.Learner.load(path, BARE, jg.certainty_equivalent()).state), flat(learner.state)
    )
    with pytest.raises(ValueError, match="of the kind that"):
        jg.Learner.load(path, BARE, jg.adaptive_gradient())
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="truncated"):
        jg.Learner.load(path, BARE, jg.certainty_equivalent())


def test_a_gradient_that_the_model_does_not_give_is_refused():
    with pytest.raises(ValueError, match="needs the slope of the data"):
        jg.Learner(BARE, jg.stochastic_gradient(), KEY).tell(np.ones((1, 2, 2)))
    scaled = jg.Reparameterized(lambda p, i, x, key: x[i] * jnp.exp(jax.random.normal(key)))
    with pytest.raises(ValueError, match="noise is additive"):
        jg.Learner(BARE.replace(distribution=scaled), jg.stochastic_gradient(), KEY)


def test_a_tell_without_its_ask_is_refused():
    learner = jg.Learner(market(), jg.certainty_equivalent(), KEY)
    actions = learner.ask()
    learner.tell(np.ones((1, 2, 2)))
    with pytest.raises(RuntimeError, match="its own ask"):
        learner.tell(np.ones((1, 2, 2)))
    learner.tell(np.ones((1, 2, 2)), deployed=actions)
    assert learner.step == 2

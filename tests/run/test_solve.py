import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgames as jg
from tests.examples import KEY, biased_coin, duopoly, market, market_point

TARGET, RATE, WEIGHT = 1.0, 0.25, 1.0


def test_a_run_follows_its_closed_form_at_the_points_asked_for():
    def run(**options):
        metrics = {"x": lambda game, at: at.x, "step": lambda game, at: at.step}
        return jg.solve(
            duopoly(), jg.stochastic_gradient(0.001), KEY, reference=[16 / 3] * 2, metrics=metrics, **options
        )

    for record, expected in ((400, [0, 400, 800, 1000]), ([700, 3, 256], [3, 256, 700])):
        found = run(steps=1000, record=record)
        assert found.step.tolist() == found.trace["step"].tolist() == expected
        np.testing.assert_allclose(
            found.trace["squared_distance"], 2 * (16 / 3 * 0.997 ** np.array(expected)) ** 2, rtol=1e-3
        )
    steps = run(steps=1e4).step
    assert (len(steps), steps[0], steps[1], steps[-1]) == (200, 0, 1, 10_000) and np.all(np.diff(steps) > 0)


def test_a_budget_of_observations():
    algorithm = jg.adaptive_gradient(0.1, batch_size=3)
    run = jg.solve(market(), algorithm, KEY, observations=40, record=[0, 5, 6, 40], reference=np.zeros((2, 2)))
    assert (run.step.tolist(), run.observations.tolist()) == ([0, 0, 1, 6], [0, 0, 6, 36])
    more = jg.solve(market(), algorithm, KEY, steps=2, state=run.state)
    assert (more.step.tolist(), more.observations.tolist()) == ([6, 7, 8], [36, 42, 48])


def test_both_kinds_of_key_give_one_run_and_neighbouring_keys_do_not():
    keys = jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2), jax.random.key(1, impl="rbg")
    typed, old, other, rbg = (jg.solve(market(), jg.stochastic_gradient(0.1), key, steps=1).x for key in keys)
    np.testing.assert_array_equal(typed, old)
    assert not np.isclose(typed, other).any() and np.isfinite(rbg).all()


def test_changed_globals_take_effect_without_compiling(monkeypatch, compilations):
    game = jg.Game(lambda p, i, x, z: (x[i] - TARGET) ** 2, x0=np.zeros(1))
    scheduled, metrics = jg.stochastic_gradient(lambda t: RATE), {"m": lambda game, at: WEIGHT * at.x[0]}

    def results():
        return [
            jg.nash(game).x.item(),
            jg.solve(game, jg.stochastic_gradient(0.25), KEY, steps=1).x.item(),
            jg.solve(game, scheduled, KEY, steps=1, metrics=metrics).trace["m"].tolist()[-1],
            jg.sweep(game, scheduled, KEY, seeds=1, steps=1, metrics=metrics).mean["m"].values[-1],
        ]

    np.testing.assert_allclose(results(), [1, 0.5, 0.5, 0.5], rtol=1e-6)
    for name, value in {"TARGET": 3.0, "RATE": 0.1, "WEIGHT": 10.0}.items():
        monkeypatch.setitem(globals(), name, value)
    compilations.clear()
    np.testing.assert_allclose(results(), [3, 1.5, 6, 6], rtol=1e-6)
    assert compilations == []


def penalty(y):
    return (y - TARGET) ** 2


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda y: jax.lax.cond(y > -9, f, f, y)])
def test_a_global_behind_jaxs_own_caches_takes_effect(wrap, monkeypatch):
    wrapped = wrap(penalty)
    game = jg.Game(lambda p, i, x, z: wrapped(x[i]), x0=[0])
    for target in (1.0, 2.0):
        monkeypatch.setitem(globals(), "TARGET", target)
        assert jg.solve(game, jg.stochastic_gradient(0.5), KEY, steps=1).x == target


def test_callbacks_that_print_alike_are_told_apart():
    def simulator(table, x):
        return np.float32(table[1000])

    for value in (1.0, 2.0):
        callback = functools.partial(simulator, np.where(np.arange(2000) == 1000, value, 0))
        data = jg.BlackBox(lambda p, i, x, key, f=callback: jax.pure_callback(f, x[0], x, vmap_method="sequential"))
        game = jg.Game(lambda p, i, x, z: (x[i] - z) ** 2, data, x0=[0])
        assert jg.solve(game, jg.repeated_gradient(0.5), KEY, steps=1).x == value


def test_a_global_that_an_optimiser_reads_takes_effect(monkeypatch):
    algorithm = jg.stochastic_gradient(optimizer=optax.sgd(lambda count: RATE))
    for rate in (0.25, 0.5):
        monkeypatch.setitem(globals(), "RATE", rate)
        np.testing.assert_allclose(jg.solve(duopoly(), algorithm, KEY, steps=1).x, 16 * rate)


def test_equal_functions_and_optimisers_and_any_kind_of_float_compile_once(compilations):
    def run(rate):
        game = jg.Game(lambda p, i, x, z: jax.nn.relu(p * x[i] + 1), x0=np.zeros(2), params=rate)
        return jg.solve(game, jg.stochastic_gradient(optimizer=optax.adam(float(rate))), KEY, steps=1).x

    rates = 0.1, np.float32(0.2), np.float64(0.3), jnp.float32(0.4)
    run(rates[0])
    compilations.clear()
    found = [run(rate) for rate in rates]
    assert compilations == []
    np.testing.assert_allclose(np.array(found)[:, 0], -np.array(rates), rtol=1e-4)


def test_gradients_through_a_run_equal_finite_differences(x64):
    def final(theta):
        game = market().replace(loss=lambda p, i, x, z: 0.5 * theta[0] * x[i] @ x[i] - z @ x[i])
        run = jg.solve(game, jg.stochastic_gradient(theta[1]), KEY, steps=300, reference=market_point())
        return run.x.sum() + run.trace["squared_distance"].mean()

    theta, value = np.array([1.2, 0.01]), jax.jit(final)
    differences = [(value(theta + h) - value(theta - h)) / 2e-7 for h in 1e-7 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.grad(final))(theta), differences, rtol=1e-5)


def test_gradients_through_discrete_draws_are_refused():
    def coin_flips(p):
        flips = jg.Reparameterized(lambda _, i, x, key: jax.random.bernoulli(key, p).astype(float))
        return jg.Game(lambda _, i, x, z: (x[i] - z) ** 2, flips, x0=[0])

    for make in (lambda p: biased_coin(mu=p), coin_flips):
        with pytest.raises(TypeError, match="draws that are not differentiable"):
            jax.grad(lambda p, make=make: jg.solve(make(p), jg.stochastic_gradient(0.1), KEY, steps=3).x[0])(0.1)


def test_statuses():
    def status(step_size):
        return jg.solve(duopoly(), jg.stochastic_gradient(step_size), KEY, steps=200).status

    assert jax.vmap(status)(jnp.array([0.1, 5.0, -0.1])).tolist() == [
        jg.Status.OK,
        jg.Status.DIVERGED,
        jg.Status.INVALID,
    ]
    steep = jg.Game(lambda p, i, x, z: jnp.sqrt(x[i]), x0=[0], feasible=jg.sets.Box(0, 1))
    for algorithm in (
        jg.stochastic_gradient(0.1),
        jg.stochastic_gradient(),
        jg.stochastic_gradient(optimizer=optax.sign_sgd(0.1)),
    ):
        assert jg.solve(steep, algorithm, KEY, steps=2).status == jg.Status.DIVERGED
    assert jg.Status(status(0.1)) is jg.Status.OK


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a whole number of at least 1, got 0"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": 10**12}, "steps must be at most"),
        ({"steps": None}, "exactly one of steps and observations"),
        ({"observations": 5}, "exactly one of steps and observations"),
        ({"record": [0, 11]}, "record must be between 0 and the 10 steps"),
        ({"record": 0}, "record must be a whole number"),
        ({"reference": np.zeros(2)}, r"reference must have the shape of x0, \(2, 2\), got \(2,\)"),
        ({"key": 0}, "key must be one JAX key"),
        ({"game": jg.stochastic_gradient()}, "game must be a jg.Game"),
        ({"metrics": {"m": lambda game, at: "text"}}, "metric 'm' must return an array"),
        ({"metrics": {"m": lambda game, at: at.x[5]}}, "a metric indexes an array"),
        ({"state": np.zeros(2)}, "state must be the `state` of an earlier Run"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        jg.solve(**{"game": market(), "algorithm": jg.stochastic_gradient(0.1), "key": KEY, "steps": 10} | options)


def test_a_state_of_another_algorithm_is_refused():
    state = jg.solve(market(), jg.stochastic_gradient(0.1), KEY, steps=1).state
    with pytest.raises(ValueError, match="same kind of game and algorithm"):
        jg.solve(market(), jg.stochastic_gradient(), KEY, steps=1, state=state)

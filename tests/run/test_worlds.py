"""Runs in worlds with a state, and runs without noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgames as jg
from tests.problem.test_long_run import KEY, remembering, slow

MIXING = np.array([[0.5, 0.2, 0], [-0.3, 0.6, 0.1], [0, 0.2, 0.4]])
INPUT = np.random.default_rng(0).normal(size=(3, 4)) / 2
START = np.array([[0.3, -0.2], [0.5, 0.1]])


def bending(noise=0.0):
    """Two players with two numbers each, a curved memory, and a clock that the loss reads."""

    def dynamics(params, x, step, key):
        moved = jnp.tanh(MIXING @ params["s"] + INPUT @ x.ravel()) + noise * jax.random.normal(key, (3,))
        return {"s": moved, "clock": params["clock"] + 1}

    def loss(params, i, x, z):
        return jnp.sum((x[i] - z) ** 2) / 2 + jnp.cos(params["clock"]) * params["s"][2] * x[i, 0]

    data = jg.Reparameterized(lambda params, i, x, key: params["s"][:2] + noise * jax.random.normal(key, (2,)))
    return jg.Game(loss, data, x0=START, params={"s": np.zeros(3), "clock": 0.0}, dynamics=dynamics)


def by_numpy(steps, looks_ahead=(True, True)):
    x, s, slope = START, np.zeros(3), np.zeros((3, 4))
    for t in range(steps):
        direct = x - s[:2] + [np.cos(t) * s[2], 0]
        through = [np.r_[s[:2] - x[i], np.cos(t) * x[i, 0]] @ slope[:, 2 * i : 2 * i + 2] for i in range(2)]
        s = np.tanh(MIXING @ s + INPUT @ x.ravel())
        slope = (1 - s**2)[:, None] * (MIXING @ slope + INPUT)
        x = x - 0.2 * (direct + np.array(looks_ahead)[:, None] * through)
    return x


@pytest.mark.parametrize("batch_size", [1, pytest.param(3, marks=slow), "exact"])
def test_w_through_the_state_equals_numpy(batch_size):
    run = jg.solve(bending(), jg.stochastic_gradient(0.2, batch_size=batch_size), KEY, steps=5)
    assert_allclose(run.x, by_numpy(5), atol=1e-6)
    assert np.abs(by_numpy(5) - by_numpy(5, (False, False))).max() > 0.01


def entry_by_entry(players, hidden=False):
    """Two memories, of which each entry answers one entry of the actions. `hidden` keeps that from being seen."""

    def dynamics(state, x, step, key):
        x = x[::-1][::-1] if hidden else x
        return {"fast": jnp.tanh(state["fast"] / 2 + x), "slow": 0.8 * state["slow"] + state["fast"] * x}

    def loss(state, i, x, z):
        return jnp.sum((z - 1) ** 2 + x[i] ** 2) + state["fast"][i, 0] * state["slow"][i - 1, 1]

    data = jg.Reparameterized(lambda state, i, x, key: state["slow"][i, ::-1] + jax.random.normal(key, (2,)))
    x0 = np.random.default_rng(0).normal(size=(players, 2))
    return jg.Game(loss, data, x0=x0, params={"fast": 0 * x0, "slow": 0 * x0}, dynamics=dynamics)


@slow
def test_a_memory_for_each_entry_needs_only_the_diagonal_of_its_slope():
    method = jg.stochastic_gradient(0.02)
    diagonal, whole = (jg.solve(entry_by_entry(3, hidden), method, KEY, steps=20) for hidden in (False, True))
    assert (diagonal.state.sensitivity.shape, whole.state.sensitivity.shape) == ((12,), (6, 12))
    assert_allclose(diagonal.x, whole.x, atol=1e-5)
    # An array over all pairs of these players would take 13 GB.
    assert jg.solve(entry_by_entry(20_000), method, KEY, steps=3).status == jg.Status.OK


@slow
def test_one_player_can_be_myopic_beside_another():
    methods = jg.stochastic_gradient(0.2, myopic=True), jg.stochastic_gradient(0.2)
    assert_allclose(jg.solve(bending(), methods, KEY, steps=5).x, by_numpy(5, (False, True)), atol=1e-6)


def test_the_defaults_reach_the_long_run_optimum_and_a_myopic_player_stays_at_zero():
    assert_allclose(jg.solve(remembering(), jg.stochastic_gradient(), KEY, steps=100_000).x, 1.24856, atol=0.01)
    assert jg.solve(remembering(), jg.stochastic_gradient(myopic=True), KEY, steps=100_000).x == 0


@slow
def test_a_sweep_measures_the_distance_to_the_long_run_optimum():
    result = jg.sweep(remembering, jg.stochastic_gradient(), KEY, seeds=32, steps=100_000, grid={"rate": [0.9, 0.99]})
    assert_allclose(result.x.mean(1), 1.24856, atol=0.002)
    distance = result.mean["squared_distance"]
    assert_allclose(distance.sel(step=0), 1.24856**2, rtol=1e-4)
    assert distance.isel(step=-1).max() < 1e-4


@slow
@pytest.mark.parametrize("backend", ["lanes", "unrolled", "fused"])
def test_each_back_end_and_each_seed_and_a_continued_run_agree(backend):
    game, method = bending(0.1), jg.stochastic_gradient(0.05)
    swept, plain = (jg.sweep(game, method, KEY, seeds=3, steps=40, backend=each) for each in (backend, "plain"))
    assert_allclose(swept.x, plain.x, atol=1e-5)
    key = jax.random.fold_in(KEY, 2)
    first = jg.solve(game, method, key, steps=15)
    assert_allclose(jg.solve(game, method, key, steps=25, state=first.state).x, swept.x[2], atol=1e-5)


@slow
def test_a_total_is_played_as_it_stands_beside_a_memory_that_is_not():
    def game(kept):
        def dynamics(s, x, step, key):
            return jnp.array([kept, 0.5]) * s + x[0]

        return jg.Game(lambda s, i, x, z: s.sum(), x0=[0], params=np.zeros(2), dynamics=dynamics)

    def third_step(kept):
        return jg.solve(game(kept), jg.stochastic_gradient(1.0), KEY, steps=3).x[0]

    # The gradients are the sums of S = 0, 1 and 1 + λ over the entries that settle.
    assert_allclose([third_step(1.0), third_step(0.9)], [-2.5, -5.4], rtol=1e-6)
    assert_allclose(jax.vmap(third_step)(jnp.array([1.0, 0.9])), [-2.5, -5.4], rtol=1e-6)


JUMPS = {
    "only steps": lambda x, key: jax.random.bernoulli(key, jax.nn.sigmoid(x[0])),
    "partly steps": lambda x, key: x[0] * jax.random.bernoulli(key, jax.nn.sigmoid(3 * x[0])),
}


@slow
@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_on_the_way_through_the_state_is_refused_unless_the_method_is_myopic(name):
    options = {"x0": [0.5], "params": 0.0, "dynamics": lambda s, x, t, key: 0.5 * s + JUMPS[name](x, key)}
    game = jg.Game(lambda s, i, x, z: (x[i] - 1) ** 2 + s, **options)
    with pytest.raises(ValueError, match="myopic=True"):
        jg.solve(game, jg.stochastic_gradient(0.1), KEY, steps=100)
    assert_allclose(jg.solve(game, jg.stochastic_gradient(0.1, myopic=True), KEY, steps=100).x, 1, rtol=1e-5)


def test_a_jump_of_the_dynamics_at_a_fixed_action_is_refused_only_if_it_misleads():
    def end(threshold):
        def dynamics(s, x, step, key):
            return 0.5 * s + 0.5 * (x[0] + 10.0 * (x[0] > threshold))

        game = jg.Game(lambda s, i, x, z: (x[i] - 3) ** 2 + s, x0=np.zeros(1), params=0.0, dynamics=dynamics)
        return jg.solve(game, jg.stochastic_gradient(0.05), KEY, steps=500).x

    # Gradient play ends at 2.5, and a threshold of 2 is far better.
    with pytest.raises(ValueError, match="myopic=True"):
        end(2.0)
    assert_allclose(end(4.0), 2.5, rtol=1e-4)


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.slow
def test_dynamics_with_a_custom_vjp_count_as_any_others(in_a_loop):
    @jax.custom_vjp
    def mixed(s, x, count):
        return (s + x**2) / count, count

    mixed.defvjp(lambda s, x, n: (mixed(s, x, n), (x, n)), lambda at, g: (g[0] / at[1], 2 * at[0] * g[0] / at[1], None))

    def dynamics(s, x, step, key):
        if in_a_loop:
            return jax.lax.fori_loop(0, 2, lambda _, s: mixed(s, x[0], jnp.int32(2))[0], s)
        return mixed(s, x[0], jnp.int32(2))[0]

    # The state settles at x², so the loss is least at 1/2. Without the state it would be at 1.
    game = jg.Game(lambda s, i, x, z: (x[i] - 1) ** 2 + s, x0=[0], params=0.0, dynamics=dynamics)
    assert_allclose(jg.solve(game, jg.stochastic_gradient(0.05), KEY, steps=300).x, 0.5, rtol=1e-4)
    swept = jg.sweep(game, jg.stochastic_gradient(0.05), KEY, seeds=4, steps=300)
    assert_allclose(swept.x, 0.5, rtol=1e-4)
    assert swept.mean["squared_distance"][-1] < 1e-7


def test_dynamics_in_python_are_played_as_they_stand_with_a_warning():
    def dynamics(s, x, step, key):
        return jax.pure_callback(lambda s, x: (s + x) / 2, s, s, x[0], vmap_method="sequential")

    game = jg.Game(lambda s, i, x, z: (x[i] - 1) ** 2 + s, x0=[0], params=0.0, dynamics=dynamics)
    with pytest.warns(UserWarning, match="leaves out the effect through the state"):
        assert_allclose(jg.solve(game, jg.stochastic_gradient(0.1), KEY, steps=100).x, 1, rtol=1e-5)


def curved(draw):
    data = jg.Reparameterized(lambda params, i, x, key: 1 + 0.5 * x[i] + draw(key))
    return jg.Game(lambda params, i, x, z: (x[i] - 1) ** 2 + x[i] * z**2 / 4, data, x0=np.ones(2))


@pytest.mark.parametrize(
    ("draw", "tolerance"),
    [
        (lambda key: 2 * jax.random.normal(key), 1e-6),
        pytest.param(lambda key: jnp.array([-2.0, 2.0])[jax.random.randint(key, (), 0, 2)], 1e-6, marks=slow),
        pytest.param(lambda key: 12**0.5 * jax.random.uniform(key, (), float, -1, 1), 5e-3, marks=slow),
    ],
    ids=["normal", "rows", "sampled"],
)
def test_an_exact_step_uses_the_expected_gradient(draw, tolerance):
    # At x = 1 the data has mean 1.5 and variance 4.
    static, through_data = (1.5**2 + 4) / 4, 2 * 1.5 * 0.5 / 4
    for method, slope in (jg.stochastic_gradient, static + through_data), (jg.repeated_gradient, static):
        run = jg.solve(curved(draw), method(0.1, batch_size="exact"), KEY, steps=1)
        assert_allclose(run.x, 1 - 0.1 * slope, atol=tolerance)


@slow
def test_a_state_that_counts_successes_leaves_a_derivative_free_sweep_without_a_reference():
    options = {"x0": [0.5], "params": 0.0, "dynamics": lambda s, x, t, key: 0.5 * s + JUMPS["only steps"](x, key)}
    game = jg.Game(lambda s, i, x, z: (x[i] - 1) ** 2 + s, **options)
    result = jg.sweep(game, jg.derivative_free(0.001, 0.3), KEY, seeds=2, steps=10)
    assert "squared_distance" not in result.mean and not result.diverged.any()

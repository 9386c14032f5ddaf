"""What runs is what the user wrote, as it stood when the cell was built or the call was made."""

import tracemalloc
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxgames as jg
from jaxgames.run import stepping
from tests.examples import KEY, duopoly

TWO = np.zeros(2)
NOISE = jg.Reparameterized(lambda p, i, x, key: jax.random.normal(key))


def aiming_at(target, distribution=None, **options):
    """One step of size 1/2 takes each player to `target(params, i, z)`."""
    return jg.Game(lambda p, i, x, z: (x[i] - target(p, i, z)) ** 2, distribution, **{"x0": TWO} | options)


def one_step(game, **options):
    return jg.solve(game, jg.stochastic_gradient(0.5), KEY, **{"steps": 1} | options)


@pytest.mark.parametrize("setter", ["game", "algorithm"])
@pytest.mark.parametrize("order", [("level", "on"), ("on", "level")])
def test_each_cell_keeps_the_settings_that_it_was_built_with(setter, order):
    config, table = types.SimpleNamespace(), np.zeros(1)

    def configure(level, on):
        config.level = table[0] = level * on

    def game():
        return aiming_at(jax.jit(lambda p, i, z: config.level + (table * jnp.ones(1)).sum() + p[0]), params=table)

    def method():
        return jg.stochastic_gradient(lambda t: 0.1 * (1 + config.level))

    makers = {"game": game, "algorithm": method}
    makers[setter] = lambda level, on, make=makers[setter]: configure(level, on) or make()
    values = {"level": [0.0, 1.0, 2.0], "on": [True, False]}
    options = {"reference": lambda game: TWO + config.level, "metrics": {"seen": lambda game, at: config.level}}
    result = jg.sweep(*makers.values(), KEY, seeds=1, steps=1, grid={name: values[name] for name in order}, **options)
    levels = np.outer(*(values[name] for name in order))
    assert_allclose(result.x[..., 0, 0], 0.2 * (1 + levels) * 3 * levels, rtol=1e-5)
    assert_allclose(result.mean["seen"][..., -1], levels)
    assert_allclose(result.mean["squared_distance"][..., 0], 2 * levels**2)


def through_custom_rule(kind):
    def wrap(f):
        inner = jax.jit(f)
        custom = kind(lambda y: inner(y))
        if kind is jax.custom_jvp:
            custom.defjvp(lambda primals, tangents: jax.jvp(inner, primals, tangents))
        else:
            custom.defvjp(lambda y: (inner(y), y), lambda y, pull: (pull * jax.grad(inner)(y),))
        return custom

    return wrap


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: jax.jit(f, inline=True),
        lambda f: lambda y: jnp.piecewise(y, [y < 0], [f, f]),
        lambda f: lambda y, inner=jax.jit(f): lax.map(inner, y[None])[0],  # noqa: B008
        through_custom_rule(jax.custom_jvp),
        through_custom_rule(jax.custom_vjp),
    ],
    ids=["direct", "inline jit", "piecewise", "jit in a loop", "custom_jvp", "custom_vjp"],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_that_changes_in_place_between_calls_is_seen(wrap, dtype):
    targets = np.ones(3, dtype)
    cost = wrap(lambda y: jnp.mean((y - targets) ** 2))
    game = jg.Game(lambda p, i, x, z: cost(x[i]), x0=TWO)
    # The user's own JAX code makes JAX hold on to a float32 copy.
    held = jax.make_jaxpr(lambda: targets * jnp.ones(3))()
    for targets[:] in (1.0, 3.0):
        assert_allclose(one_step(game).x, targets[0], rtol=1e-6)
    assert held.consts


@pytest.mark.parametrize(
    "target",
    [
        lambda p, i, z: p.get(f"cost{i}", 1.0),
        lambda p, i, z: p.get("cost%s" % (i + 0), 1.0),
        lambda p, i, z: getattr(types.SimpleNamespace(**p), "cost" + str(i), 1.0),
        lambda p, i, z: p["cost0"] if repr(i) == "0" else p["cost1"],
    ],
)
def test_a_name_made_from_the_player(target):
    params = {"cost0": 2.0, "cost1": 5.0}
    assert_allclose(one_step(aiming_at(target, params=params)).x, [2, 5])
    with pytest.raises(TypeError, match=r"value of `i`(.|\n)*more than 64"):
        one_step(aiming_at(target, params=params, x0=np.zeros(65)))


def test_an_error_about_the_player_that_the_user_catches():
    def target(params, i, z):
        try:
            return [2.0, 5.0][i]
        except TypeError:
            return 1.0

    assert_allclose(one_step(aiming_at(target)).x, [2, 5])


LARGE = np.array([3 * 10**9, 10**9])


def test_integers_that_do_not_fit():
    for game in (
        aiming_at(lambda p, i, z: p["people"][i] / 1e9, params={"people": LARGE}),
        aiming_at(lambda p, i, z: jnp.asarray(LARGE)[i] / 1e9),
        aiming_at(lambda p, i, z: jnp.float32(1e-9) * LARGE[0]),
    ):
        with pytest.raises(ValueError, match="the integer 3000000000, which does not fit"):
            one_step(game)
    with pytest.raises(IndexError, match="multiplies integers beyond"):
        one_step(aiming_at(lambda p, i, z: p[i] * p[i] / 1e10, params=np.array([10, 10**5])))
    assert_allclose(one_step(aiming_at(lambda p, i, z: jnp.asarray(LARGE / 1e9)[i], params={"ids": LARGE})).x, [3, 1])
    with jax.enable_x64(True):
        assert_allclose(one_step(aiming_at(lambda p, i, z: p[i] / 1e9, params=LARGE)).x, [3, 1])
    metrics = {"squared": lambda game, at: at.step**2}
    run = one_step(aiming_at(lambda *_: 1), steps=50_000, record=[100, 50_000], metrics=metrics)
    assert_allclose(run.trace["squared"], [1e4, np.nan])


@pytest.mark.parametrize(
    "season", [lambda t: t % 2, lambda t: jnp.cos(np.pi * t), lambda t: (-1.0) ** t, lambda t: t == 2**24 + 1]
)
def test_a_step_count_that_floats_cannot_hold_is_refused_where_it_matters(season):
    game = aiming_at(lambda p, i, z: p, params=0.0, dynamics=lambda p, x, t, key: jnp.float32(season(t)))
    for run in (jg.solve, lambda *arguments, **options: jg.sweep(*arguments, seeds=1, **options)):
        with pytest.raises(ValueError, match=r"at most 16,777,216 here.*float64"):
            run(game, jg.stochastic_gradient(0.1), KEY, steps=2**24 + 9)
    with pytest.raises(ValueError, match="at most 16,777,216"):
        jg.solve(duopoly(), jg.stochastic_gradient(lambda t: 0.1 + 0.01 * season(t)), KEY, steps=2**24 + 9)


def test_a_long_run_that_needs_no_exact_step_is_taken():
    game = aiming_at(lambda p, i, z: p, params=0.0, dynamics=lambda p, x, t, key: jnp.where(t < 99, 0, t / 2**24))
    method = jg.optimistic_gradient(jg.schedules.halving(0.1, 2**23))
    late = jg.solve(game, method, KEY, steps=1).state.replace(step=np.int32(2**25))
    assert_allclose(jg.solve(game, method, KEY, steps=999, state=late).x, 2, rtol=1e-3)


@pytest.mark.parametrize("reference", [lambda game: TWO + game.params, jg.nash])
def test_a_reference_moves_with_the_game(reference):
    game = aiming_at(lambda p, i, z: p, params=0.0, dynamics=lambda p, x, t, key: p + 0.01)
    options = {
        "steps": 100,
        "record": [0, 50, 100],
        "reference": reference,
        "metrics": {"at": lambda game, at: at.reference[0]},
    }
    swept = jg.sweep(game, jg.stochastic_gradient(0.5), KEY, seeds=2, **options).mean
    for trace in (one_step(game, **options).trace, swept):
        assert_allclose(trace["squared_distance"], [0, 2e-4, 2e-4], rtol=1e-3)
        assert_allclose(trace["at"], [0, 0.5, 1], atol=1e-5)
    with pytest.raises(TypeError, match="written with JAX"):
        one_step(game, reference=lambda game: np.full(2, float(game.params)))


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg", "philox4x32"])
def test_a_seed_is_its_solve_with_any_generator(generator):
    game, key = aiming_at(lambda p, i, z: z, NOISE), jax.random.key(0, impl=generator)
    swept = jg.sweep(game, jg.stochastic_gradient(0.5), key, seeds=4, steps=1, reference=None)
    assert_allclose(
        swept.x[2], jg.solve(game, jg.stochastic_gradient(0.5), jax.random.fold_in(key, 2), steps=1).x, 1e-5
    )


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_error_bar_of_a_mean_of_zero(size):
    metrics = {"profit": lambda game, at: size * jax.random.randint(at.key, (), -1, 2)}
    options = {"seeds": 4, "steps": 30, "metrics": metrics, "keep_runs": True, "reference": None}
    result = jg.sweep(duopoly(), jg.stochastic_gradient(0.1), KEY, **options)
    runs = result.runs["profit"].values.astype(float)
    assert (runs.sum(0) == 0).any()
    assert_allclose(result.stderr["profit"], runs.std(0, ddof=1) / 2, rtol=1e-4, atol=1e-6 * size)


def test_a_differential_equation():
    def loss(params, i, x, z):
        return (odeint(lambda y, t: -y, x[i], jnp.array([0.0, 1.0]), rtol=1e-5, atol=1e-5)[-1] - 1) ** 2

    result = jg.sweep(jg.Game(loss, x0=TWO), jg.stochastic_gradient(np.e**2 / 2), KEY, seeds=2, steps=2, reference=None)
    assert_allclose(result.x, np.e, rtol=1e-3)


@pytest.mark.parametrize("backend", ["plain", "lanes", "unrolled"])
def test_a_simulator_is_called_once_for_each_draw(backend):
    calls = []

    def sample(params, i, x, key):
        def simulate(noise):
            calls.append(noise)
            return np.float32(noise)

        return jax.pure_callback(simulate, x[i], jax.random.normal(key), vmap_method="sequential")

    game, method = aiming_at(lambda p, i, z: z, jg.BlackBox(sample)), jg.repeated_gradient(0.1)
    jax.block_until_ready(jg.solve(game, method, KEY, steps=3, backend=backend))
    assert len(calls) == 2 * 3
    jg.sweep(game, method, KEY, seeds=13, steps=3, backend=backend)
    assert len(calls) == 2 * 3 * (1 + 13)


def test_equal_data_is_held_once():
    rows = np.random.default_rng(0).normal(size=(2, 500_000))

    def game(shift, which):
        return aiming_at(lambda p, i, z: p["rows"][7] + p["shift"], params={"rows": rows[which], "shift": shift})

    def sweep(shifts):
        grid = {"shift": np.arange(shifts) + 0.0, "which": [0, 1]}
        return jg.sweep(game, jg.stochastic_gradient(0.5), KEY, seeds=1, steps=1, grid=grid, reference=None)

    tracemalloc.start()
    result, peak = sweep(150), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(result.x[..., 0, 0], np.arange(150)[:, None] + rows[:, 7], atol=1e-5)
    # A copy for each cell would take 600 MB.
    assert peak < 300e6


class Plainly(jg.Algorithm):
    step_size: float

    def tell(self, game, state, turn, feedback):
        return state - self.step_size * feedback[0].gradient


@pytest.mark.parametrize(
    "options",
    [
        lambda rate: {"algorithm": jg.stochastic_gradient(lambda t: rate / (1 + t))},
        lambda rate: {"algorithm": jg.stochastic_gradient(0.1), "metrics": {"m": lambda game, at: rate * at.x.sum()}},
        lambda rate: {"algorithm": Plainly(rate)},
    ],
    ids=["schedule", "metric", "method"],
)
def test_a_new_number_in_the_users_code_does_not_trace_the_step_again(options, monkeypatch, compilations):
    traces = []
    monkeypatch.setattr(
        stepping, "advance", lambda *given, advance=stepping.advance: traces.append(1) or advance(*given)
    )
    jg.clear_caches()
    first = jg.solve(duopoly(), key=KEY, steps=2, **options(0.1))
    assert len(traces) == 1 and compilations
    compilations.clear()
    second = jg.solve(duopoly(), key=KEY, steps=2, **options(0.2))
    assert len(traces) == 1 and not compilations
    chex.assert_trees_all_equal_structs(first, second)
    assert not np.allclose(*(run.trace.get("m", run.x)[-1] for run in (first, second)))

"""Games of a grid share their traces only where that changes nothing."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from jaxgames.compiler import kernel
from jaxgames.sweeps import cells
from tests.examples import KEY

SHIFT = [0.0]


def loss(params, i, x, z):
    return 0.5 * (x[i] - params["level"] - SHIFT[0]) ** 2


def look_up(params, i, x, z):
    return 0.5 * (x[i] - jnp.arange(3.0)[params["level"].astype(int)]) ** 2


def by_params(value):
    return jg.Game(loss, x0=np.zeros(2), params={"level": value})


def by_set(value):
    return by_params(9.0).replace(feasible=jg.sets.Box(0, value))


def by_global(value):
    SHIFT[0] = value
    return by_params(0.0)


def by_closure(value):
    return jg.Game(lambda params, i, x, z: 0.5 * (x[i] - value) ** 2, x0=np.zeros(2))


def by_index(value):
    return jg.Game(look_up, x0=np.zeros(2), params={"level": np.asarray(value)})


def sweep(make, values, **options):
    return jg.sweep(make, jg.stochastic_gradient(1.0), KEY, seeds=1, steps=2, grid={"value": values}, **options)


@pytest.mark.parametrize(
    ("make", "prepared"), [(by_params, 1), (by_set, 1), (by_global, 3), (by_closure, 3), (by_index, 3)]
)
def test_each_cell_plays_its_own_game(make, prepared, monkeypatch):
    calls, prepare = [], cells.prepare
    monkeypatch.setattr(cells, "prepare", lambda game: calls.append(0) or prepare(game))
    jg.clear_caches()
    try:
        result = sweep(make, [0.0, 1.0, 2.0], reference=None)
    finally:
        SHIFT[0] = 0.0
    assert result.x[:, 0, 0].tolist() == [0, 1, 2] and len(calls) == prepared


@pytest.mark.parametrize("values", [[0.0, 3.0], [0, 3]])
def test_a_later_game_is_checked_too(values):
    with pytest.raises(IndexError, match="out of range"):
        sweep(by_index, values, reference=None)


def test_integers_in_params_share_one_solver_and_reach_the_metrics():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        listener := lambda event, seconds, **about: compiled.append(about.get("fun_name")) if "backend" in event else 0
    )
    try:
        result = sweep(by_params, [1, 2, 3], metrics={"level": lambda game, at: 1.0 * game.params["level"]})
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert result.mean["level"].values[:, 0].tolist() == [1, 2, 3]
    np.testing.assert_allclose(result.mean["squared_distance"].values[:, 0], [2, 8, 18])
    assert sum("_model" in name for name in compiled) <= 1


def test_the_next_sweep_sees_what_has_changed_since_the_last():
    def end(game, **options):
        return jg.sweep(game, jg.stochastic_gradient(1.0), KEY, seeds=1, steps=2, **{"reference": None} | options)

    game = by_params(np.array(1.0))
    assert end(game).x[0, 0] == 1
    game.params["level"][...] = 2
    assert end(game).x[0, 0] == 2
    SHIFT[0] = 1.0
    try:
        assert end(game).x[0, 0] == 3
    finally:
        SHIFT[0] = 0.0
    assert end(game).x[0, 0] == 2 and end(game, reference=np.zeros(2)).mean["squared_distance"][-1] == 8
    game.params["level"][...] = np.nan
    with pytest.raises(ValueError, match="free of NaN"):
        end(game)


def test_a_method_is_checked_again_for_a_game_with_another_set_and_for_other_numbers():
    def loss(params, i, x, z):
        return (x[i] - params) ** 2

    def game(level=0.0, width=2.0):
        return jg.Game(loss, x0=np.zeros(2), feasible=jg.sets.Box(-width, width), params=level)

    def method(level=0.0, radius=1.0):
        return jg.derivative_free(0.01, radius + level)

    for grid in ({"width": [2.0, 3.0, 0.5]}, {"level": [0.0, 0.5, 1.5]}):
        with pytest.raises(ValueError, match="radius must be less than"):
            jg.sweep(game, method, KEY, seeds=2, steps=2, grid=grid, reference=None)


def test_a_first_sweep_finds_its_reference_while_its_one_kernel_compiles():
    game, thresholds = jg.games.cournot(3, slope=0.5, noise=0.0), gc.get_threshold()
    jg.clear_caches()
    result = jg.sweep(game, jg.stochastic_gradient, KEY, seeds=2, steps=1, grid={"step_size": [0.1, 0.2]})
    # Each firm makes 90 / (1 + 4 · 0.5), and the first step is 90 step sizes.
    np.testing.assert_allclose(result.mean["squared_distance"], 3 * (30 - np.array([[0, 9], [0, 18]])) ** 2, rtol=1e-5)
    assert len(kernel._kernels) == 1 and gc.get_threshold() == thresholds

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxgames as jg
from jaxgames.sweeps import settling
from tests.examples import KEY, market

SIZES = [0.05, 0.25, 0.5, 1.0, 1.9, 1e6]


@pytest.fixture(scope="module")
def bowls():
    """From 0, the distance after t steps is (1 − step_size · curvature)^2t."""

    def bowl(curvature):
        return jg.Game(lambda c, i, x, z: c / 2 * (x[i] - 1) ** 2, x0=np.zeros(2), params=curvature)

    metrics = {"profit": lambda game, at: -((at.x[0] - 1) ** 2), "own": lambda game, at: (at.x - 1) ** 2}
    grid = {"step_size": SIZES, "curvature": [1.0, 2.0, 4.0]}
    return jg.sweep(bowl, jg.stochastic_gradient, KEY, seeds=2, steps=5, grid=grid, metrics=metrics, keep_runs=True)


def test_the_best_of_a_metric_to_maximise(bowls):
    one = bowls.sel(curvature=2.0)
    assert one.best("profit", maximize=True) == one.sel(player=1).best("own") == {"step_size": 0.5}
    with pytest.raises(ValueError, match=r"sel\(player=0\)"):
        one.best("own")


def test_tuning_keeps_the_best_value_of_each_cell(bowls, tmp_path):
    tuned = bowls.tuned("step_size")
    assert tuned.axes == ("curvature",) and tuned.mean["step_size"].values.tolist() == [1.0, 0.5, 0.25]
    np.testing.assert_allclose(tuned.x, np.ones((3, 2, 2)))
    assert tuned.runs["own"].dims == ("curvature", "seed", "step", "player")
    assert tuned == bowls.tuned(["step_size"], metric="profit", maximize=True)
    assert tuned.to_dataframe().query("curvature == 4")["step_size"].unique().tolist() == [0.25]
    tuned.save(tmp_path / "tuned.nc")
    assert jg.load(tmp_path / "tuned.nc") == tuned
    with pytest.raises(ValueError, match="only within one game"):
        bowls.tuned("curvature")
    with pytest.warns(UserWarning, match="step_size in 2 of 3 cells, 0.5, is on the edge"):
        bowls.sel(step_size=[0.05, 0.25, 0.5]).tuned("step_size")


def test_a_data_array_selects_pointwise(bowls):
    last = bowls.mean["squared_distance"].isel(step=-1)
    assert bowls.sel(step_size=last.idxmin("step_size")) == bowls.tuned("step_size")
    points = {"step_size": xr.DataArray([0.05, 1.9], dims="point"), "curvature": xr.DataArray([4.0, 1.0], dims="point")}
    picked = bowls.sel(**points)
    assert picked.mean.equals(bowls.mean.sel(points))
    np.testing.assert_allclose(picked.x[:, 0, 0], [1 - 0.8**5, 1 + 0.9**5], rtol=1e-5)
    with pytest.raises(ValueError, match="on one game"):
        picked.best()


def test_distances_to_different_targets_are_not_ranked():
    methods = {"informed": jg.stochastic_gradient, "naive": jg.repeated_gradient}
    grid = {"method": methods, "step_size": [1e-3, 0.1, 1.3]}
    result = jg.sweep(market(), lambda method, step_size: method(step_size), KEY, seeds=4, steps=50, grid=grid)
    for rank in (result.best, result.tuned("step_size").best, functools.partial(result.tuned, "method")):
        with pytest.raises(ValueError, match="got distances to nash and stable_point"):
            rank()
    naive = result.sel(method="naive")
    assert (naive.reference, naive.best()) == ("stable_point", {"step_size": 0.1})


def two_wells(noise, start):
    """Equilibria at ±1, of which a run from `start` with a long first step finds the other."""
    return jg.Game(
        lambda p, i, x, z: (x[i] ** 2 - 1) ** 2 / 4 + p * z * x[i],
        jg.Reparameterized(lambda p, i, x, key: jax.random.normal(key)),
        x0=np.array([start]),
        params=noise,
    )


def test_runs_that_settle_at_another_equilibrium_are_reported_and_not_ranked(tmp_path):
    def method(first_step):
        return jg.stochastic_gradient(lambda t: jnp.where(t < 1, first_step, 0.05))

    result = jg.sweep(two_wells(0.05, 2.0), method, KEY, seeds=16, steps=200, grid={"first_step": [0.1, 0.45]})
    result.save(tmp_path / "wells.nc")
    for each in (result, jg.load(tmp_path / "wells.nc")):
        assert each.settled_elsewhere.values.tolist() == [False, True]
        assert "1 of 2 cells settled at another equilibrium" in repr(each)
        for rank in (each.best, functools.partial(each.tuned, "first_step")):
            with pytest.raises(ValueError, match="settled at another equilibrium"):
                rank()


def test_slow_biased_and_noisy_runs_have_not_settled_elsewhere(monkeypatch):
    grid = {"step_size": [0.0, 1e-6, 1e-3, 0.05, 0.9]}
    at_a_bound = jg.sweep(
        market(limit=0.3), functools.partial(jg.derivative_free, radius=0.25), KEY, seeds=16, steps=2000, grid=grid
    )
    assert not at_a_bound.settled_elsewhere.any()
    # Ordinary curves do not even call the solver.
    monkeypatch.delattr(settling, "_is_at_an_equilibrium")
    ordinary = jg.sweep(market(), jg.stochastic_gradient, KEY, seeds=16, steps=200, grid={"step_size": SIZES[:3]})
    assert not ordinary.settled_elsewhere.any()

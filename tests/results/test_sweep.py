import collections

import h5py
import numpy as np
import pytest

import jaxgames as jg
from tests.examples import KEY

Action = collections.namedtuple("Action", "level unused")


def bowl(target=1.0):
    x0 = {"a": Action(np.zeros(1), np.zeros((1, 2)))}
    return jg.Game(lambda target, i, x, z: 0.5 * (x["a"].level[i] - target) ** 2, x0=x0, params=target)


@pytest.fixture(scope="module")
def result():
    def reference(game):
        return {"a": Action([game.params], np.zeros((1, 2)))}

    grid = {"step_size": [0.1, 0.1 + 0.2, 0.5, 1e4], "target": {"=low/1": 1.0, "$high$": 2.0}}
    options = {
        "reference": reference,
        "metrics": {"pair/x": lambda game, at: at.x["a"].unused[0] + 1},
        "keep_runs": True,
    }
    return jg.sweep(bowl, jg.stochastic_gradient, KEY, seeds=2, steps=10, grid=grid, **options)


def test_selecting(result):
    cell = result.sel(step_size=0.3, target="$high$")
    np.testing.assert_allclose(cell.x["a"].level, np.full((2, 1), 2 * (1 - 0.7**10)), rtol=1e-6)
    assert result.sel(step_size=[0.5, np.float32(0.1)]).mean["step_size"].values.tolist() == [0.5, 0.1]
    with pytest.raises(ValueError, match=r"grid's values \(0.1, 0.3, 0.5, 10000\), got 0.31"):
        result.sel(step_size=0.31)
    with pytest.raises(ValueError, match="names of the grid"):
        result.sel(seed=0)


def test_best(result):
    with pytest.raises(ValueError, match=r"sel\(target="):
        result.best()
    assert result.sel(target="=low/1").best() == {"step_size": 0.5}
    with pytest.warns(UserWarning, match="edge of the grid"):
        assert result.sel(target="=low/1", step_size=[0.1, 0.3]).best() == {"step_size": 0.1 + 0.2}
    with pytest.raises(ValueError, match="diverged"):
        result.sel(target="=low/1", step_size=[1e4]).best()


def test_time_to_an_error_and_quantiles(result):
    np.testing.assert_array_equal(result.time_to(0.01).sel(target="=low/1", seed=0), [np.inf, 7, 4, np.inf])
    np.testing.assert_allclose(result.quantile(0.5)["squared_distance"][2, 0], 0.25 ** np.arange(11))


def test_a_dataframe_has_a_row_for_each_cell_and_record(result):
    frame = result.to_dataframe()
    assert len(frame) == 4 * 2 * 11
    row = frame.query("step_size == 0.5 and target == '$high$' and step == 2").iloc[0]
    assert row[["squared_distance", "pair/x[1]", "observations", "diverged_runs"]].tolist() == [0.25, 1, 2, 0]


def test_a_saved_result_loads_equal(result, tmp_path):
    for original in (result, result.sel(target="$high$"), result.sel(target="$high$", step_size=0.5)):
        original.save(tmp_path / "result.nc")
        loaded = jg.load(tmp_path / "result.nc")
        assert loaded == original and repr(loaded) == repr(original)
        np.testing.assert_array_equal(loaded.x["a"].level, original.x["a"].level)
    assert loaded != result
    assert {"jax", "jaxgames", "key", "grid", "precision", "device"} <= loaded.info.keys()


def test_files_that_cannot_be_loaded(result, tmp_path):
    path = tmp_path / "result.nc"
    with pytest.raises(FileNotFoundError, match="not a file"):
        jg.load(path)
    result.save(path)
    whole = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        jg.load(path)
    for length in (0, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            jg.load(path)

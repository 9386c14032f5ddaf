"""Merged sweeps against one sweep of the whole, and paired differences against NumPy."""

import functools
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgames as jg
from jaxgames.sweeps import tiling
from tests.examples import KEY, market, market_point

SIZES = [0.01, 0.03, 0.1]


@pytest.fixture(autouse=True)
def one_shape_of_tile(monkeypatch):
    """So that each new number of seeds or cells does not compile again."""
    monkeypatch.setattr(tiling, "choose_shape", lambda *arguments: tiling.TileShape(3, 4, 21))


def sweep(seeds=4, sizes=SIZES, game=None, method=jg.stochastic_gradient, key=KEY, **options):
    metrics = {"x": lambda game, at: at.x}
    options = {"steps": 20, "grid": {"step_size": sizes}, "keep_runs": True, "metrics": metrics} | options
    return jg.sweep(game or market(), method, key, seeds=seeds, **options)


def reloaded(result, folder):
    result.save(folder / "part.nc")
    return jg.load(folder / "part.nc")


def assert_same(a, b):
    for name in ("mean", "stderr", "runs")[: 2 + b.info["keep_runs"]]:
        for metric, values in getattr(b, name).items():
            np.testing.assert_allclose(getattr(a, name)[metric], values, rtol=2e-5, atol=1e-6)
            assert getattr(a, name)[metric].coords.to_dataset().equals(values.coords.to_dataset())
    np.testing.assert_allclose(a.x, b.x, atol=1e-6)
    assert a.status.equals(b.status) and a.info == b.info and repr(a) == repr(b)


@pytest.mark.parametrize("keep_runs", [False, True])
def test_sixteen_seeds_and_the_next_sixteen_are_thirty_two(keep_runs, tmp_path):
    first, more, whole = (sweep(seeds, keep_runs=keep_runs) for seeds in (16, range(16, 32), 32))
    assert more.status["seed"].values.tolist() == list(range(16, 32))
    assert_same(jg.merge(first, more), whole)
    assert_same(reloaded(jg.merge(more, reloaded(first, tmp_path)), tmp_path), whole)
    assert_same(jg.merge(pickle.loads(pickle.dumps(first)), more), whole)


def test_single_and_scattered_seeds_of_random_games():
    def game(key, spread=0.1):
        return jg.Game(lambda p, i, x, z: (x[i] - p) ** 2, x0=[0], params=spread * jax.random.uniform(key))

    run = functools.partial(sweep, sizes=[0.01], game=game, reference=lambda game: game.params[None])
    assert_same(jg.merge(run([3, 0, 2]), run([1])), run(4))
    with pytest.raises(ValueError, match="another game"):
        jg.merge(run([3, 0, 2]), run([1], game=functools.partial(game, spread=0.2)))


def test_more_values_of_an_axis_and_more_seeds_at_once(tmp_path):
    parts = [sweep(seeds, sizes) for sizes in ([0.1, 0.01], [0.03]) for seeds in (range(2, 4), 2)]
    assert_same(jg.merge(*parts[:3], reloaded(parts[3], tmp_path)), sweep())
    assert_same(jg.merge(*(sweep(sizes=[size]) for size in SIZES)), sweep())
    assert_same(jg.merge(jg.merge(parts[0], parts[2]), sweep(2)), sweep())


def test_another_method_joins_a_comparison():
    methods = {"gradient": jg.stochastic_gradient(0.1), "two points": jg.extragradient(0.1)}

    def run(*names):
        return sweep(method=lambda method: method, grid={"method": {name: methods[name] for name in names}})

    assert_same(jg.merge(run("gradient"), run("two points")), run(*methods))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": range(3, 7)}, "seeds that do not overlap, got seed 3"),
        ({"seeds": 4, "sizes": [0.1, 0.2, 0.3]}, "values of step_size that do not overlap"),
        ({"sizes": [0.2, 0.3, 0.4]}, "same seeds for every value"),
        ({"key": jax.random.key(1)}, "another key"),
        ({"steps": 21}, "another budget"),
        ({"record": 5}, "another record"),
        ({"game": market(noise=0.4)}, "another game"),
        ({"game": market(noise=0.4), "seeds": 4, "sizes": [0.2, 0.3, 0.4]}, "another game"),
        ({"method": lambda step_size: jg.stochastic_gradient(2 * step_size)}, "another algorithm"),
        ({"method": jg.repeated_gradient, "seeds": 4, "sizes": [0.2, 0.3, 0.4]}, "another algorithm"),
        ({"reference": market_point()}, "another kind of reference"),
        ({"metrics": {"x": lambda game, at: 2 * at.x}}, "another method, optimiser or metric"),
        ({"metrics": None}, "another set of metrics"),
    ],
)
def test_overlaps_and_other_work_are_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jg.merge(reloaded(sweep(), tmp_path), sweep(**{"seeds": range(4, 8)} | change))


def test_a_setting_that_the_axis_does_not_explain_is_refused_unless_trusted():
    def run(sizes, radius=0.5, shift=0.0):
        method = functools.partial(jg.derivative_free, radius=radius)
        return sweep(sizes=sizes, method=method, reference=market_point() + shift)

    first = run([0.01, 0.02])
    assert jg.merge(first, run([0.03, 0.04], shift=1e-7)).x.shape[0] == 4
    with pytest.raises(ValueError, match="another reference"):
        jg.merge(first, run([0.03, 0.04], shift=0.01))
    with pytest.raises(ValueError, match="another algorithm"):
        jg.merge(first, other := run([0.03, 0.04], radius=0.6))
    assert jg.merge(first, other, check=False).x.shape[0] == 4


def test_a_file_of_the_first_release_merges_with_a_warning():
    old = jg.load(Path(__file__).parents[1] / "released/sweep.nc")
    sizes = old.mean["step_size"].values.tolist()
    with pytest.warns(UserWarning, match="cannot check"):
        again = jg.merge(old.sel(step_size=sizes[1:]), old.sel(step_size=sizes[:1]))
    np.testing.assert_array_equal(again.x, old.x)
    assert again.mean.equals(old.mean)


def test_a_paired_difference(tmp_path):
    result = sweep()
    gap = reloaded(jg.compare(result, sweep([3, 2, 1, 0], [0.03]).sel(step_size=0.03)), tmp_path)
    for name, runs in result.runs.items():
        expected = runs.values - runs.values[1]
        np.testing.assert_allclose(gap.mean[name], expected.mean(1), atol=1e-5)
        np.testing.assert_allclose(gap.stderr[name], expected.std(1, ddof=1) / 2, atol=1e-5)
    np.testing.assert_allclose(gap.x, result.x - result.x[1], atol=1e-6)
    assert gap.axes == ("step_size",) and "paired differences" in repr(gap)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keep_runs": False}, "keep_runs=True"),
        ({"key": jax.random.key(1)}, "one key"),
        ({"seeds": range(4, 8)}, "same values of seed"),
        ({"record": 5}, "same records"),
        ({"sizes": [0.2, 0.3, 0.4]}, "same values of step_size"),
    ],
)
def test_runs_that_are_not_pairs_are_not_compared(change, message):
    with pytest.raises(ValueError, match=message):
        jg.compare(sweep(), sweep(**change))

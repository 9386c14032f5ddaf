"""The files beside this one were written by release 0.1.0, from the calls below."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgames as jg
from jaxgames.results import archive
from jaxgames.sweeps import checkpoint, jobs

HERE, KEY = Path(__file__).parent, jax.random.key(7)
EXPECTED = dict(np.load(HERE / "expected.npz"))


def pricing(penalty=1.0, has_data=True):
    def loss(params, i, x, z):
        return params["penalty"] / 2 * x[i] @ x[i] - z @ x[i]

    demand = jg.Reparameterized(lambda params, i, x, key: 10 + jax.random.normal(key, (3,)) - 2 * x[i] + x[1 - i])
    options = {"x0": jnp.zeros((2, 3)), "feasible": jg.sets.Box(0, 10), "params": {"penalty": penalty}}
    return jg.Game(loss, demand if has_data else None, **options)


def resume(path, game=None, method=jg.stochastic_gradient, **options):
    options = {"seeds": 1500, "steps": 150_000, "record": 50_000, "grid": {"step_size": [1e-4, 1e-3, 1e-2]}} | options
    return jg.sweep(game or pricing(), method, KEY, checkpoint=path, **options)


def test_a_saved_sweep_opens_whole():
    result = jg.load(HERE / "sweep.nc")
    np.testing.assert_array_equal(result.mean["squared_distance"], EXPECTED["mean"])
    np.testing.assert_array_equal(result.x, EXPECTED["x"])
    assert result.runs.sizes["seed"] == 4 and result.info["jaxgames"] == "0.1.0"


@pytest.mark.parametrize("name", ["certainty_equivalent", "adaptive_gradient"])
def test_a_saved_learner_goes_on(name):
    learner = jg.Learner.load(HERE / f"{name}.npz", pricing(has_data=False), getattr(jg, name)())
    np.testing.assert_array_equal(learner.ask(), EXPECTED[f"{name} asked"])
    np.testing.assert_allclose(learner.x, EXPECTED[f"{name} x"], rtol=1e-6)
    generator = np.random.default_rng(0)
    for _ in range(300):
        x = learner.ask()
        learner.tell(10 + generator.normal(size=x.shape) - 2 * x + x[:, ::-1])
    assert learner.step == 600
    np.testing.assert_allclose(learner.x, 2.5, atol=0.15)


def test_a_checkpoint_keeps_its_finished_work_and_its_work_under_way(tmp_path, monkeypatch):
    path, run, started = shutil.copy(HERE / "checkpoint.npz", tmp_path), jobs.Worker.run, {}
    saved = archive.read(path, checkpoint.KIND, 1)

    def watched(worker, tile, progress, *rest):
        if len(tile.seeds) > 1:
            started[tile.seeds.start // 304] = progress and progress.step
        return run(worker, tile, progress, *rest)

    monkeypatch.setattr(jobs.Worker, "run", watched)
    result = resume(path)
    assert saved["done"] == 1 and started == {job[0]: job[1] for job in saved["under_way"]}
    np.testing.assert_array_equal(result.x[:, :304], saved["arrays"][0][3][:, :304])
    np.testing.assert_allclose(result.mean["squared_distance"], EXPECTED["long"], rtol=1e-3)
    assert resume(path) == result


@pytest.mark.parametrize(
    "change",
    [
        {"game": pricing(1.05)},
        {"method": lambda step_size: jg.stochastic_gradient(2 * step_size)},
        {"reference": np.full((2, 3), 2.6)},
        {"seeds": 1499},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_checkpoint_of_another_sweep_is_refused_and_kept(change, tmp_path):
    path = Path(shutil.copy(HERE / "checkpoint.npz", tmp_path))
    with pytest.raises(ValueError, match="from a sweep with another"):
        resume(path, **change)
    assert path.read_bytes() == (HERE / "checkpoint.npz").read_bytes()

"""What differs from one device to the next."""

import gc
import threading
import types

import jax
import numpy as np
import pytest

import jaxgames as jg
from jaxgames import compiler
from jaxgames.compiler import kernel
from jaxgames.compiler.backends import lanes
from jaxgames.run.budget import make_budget
from jaxgames.sweeps import cells, grid, memory, plans, tiling
from jaxgames.sweeps.cluster import Hardware
from jaxgames.tracing import arrays
from tests.compiler.programs import assert_same, game_of
from tests.examples import KEY, market, market_point


def sweep(game=None, **options):
    options = {"seeds": 5, "steps": 20, "grid": {"step_size": [0.01, 0.1]}, "reference": market_point()} | options
    return jg.sweep(game or market(), jg.stochastic_gradient, KEY, **options)


def test_an_option_that_xla_has_dropped_falls_back_to_the_plain_back_end(monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = sweep(reference="auto")
        jg.clear_caches()
        monkeypatch.setitem(lanes.CPU_OPTIONS, "xla_cpu_no_such_option", True)
        monkeypatch.setitem(kernel._QUICK_OPTIONS, "xla_cpu_no_such_option", True)
        result = sweep(reference="auto")
        assert (expected.info["backend"], result.info["backend"]) == ("lanes", "plain")
        assert_same(result, expected)
        with pytest.raises(ValueError, match=r"'lanes' cannot run.*xla_cpu_no_such_option"):
            sweep(backend="lanes")
    jg.clear_caches()


@pytest.mark.any_device
@pytest.mark.parametrize("backend", ["plain", "unrolled", "fused"])
def test_new_numbers_of_steps_and_records_compile_nothing(backend, compilations):
    sweep(seeds=6, backend=backend)
    assert compilations
    compilations.clear()
    for options in ({"steps": 3}, {"steps": 300}, {"steps": 1500, "record": 1}):
        assert sweep(seeds=6, backend=backend, **options).mean["step"][-1] == options["steps"]
    assert compilations == []


@pytest.mark.parametrize("stats", [None, {}, {"bytes_in_use": 5}])
def test_a_card_that_does_not_report_its_memory_gets_a_modest_plan(stats):
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    assert Hardware((card,), memory.device_bytes([card])).planned_bytes == memory.ASSUMED_DEVICE_BYTES


@pytest.mark.parametrize("axis", ["cell", "seed"])
def test_the_plan_counts_the_inputs_of_each_cell_and_seed(axis):
    def game(level=0.0, key=KEY):
        table = level + jax.random.uniform(key, (100_000,))
        return jg.Game(lambda p, i, x, z: (x[i] - p[7]) ** 2, x0=[0], params=table)

    maker, levels, seeds = (lambda level: game(level), np.arange(64.0), 1) if axis == "cell" else (game, [0.0], 64)
    method = jg.stochastic_gradient(0.1)
    arguments = grid.Grid({"level": levels}, maker, method), KEY, range(seeds), make_budget(9, None, None)
    (group,) = cells.build_cells(cells.Request(maker, method, *arguments, None, None, False)).groups
    (backend,) = compiler.backends_for("unrolled", types.SimpleNamespace(platform="gpu"), memory=2**24)
    assert 1 < tiling.choose_shape(group, backend, seeds, 1).runs * 400_000 < 2**24 / 2


@pytest.mark.any_device
def test_a_cached_kernel_holds_no_state_on_the_device():
    def held():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    before = held()
    assert sweep(seeds=20_000, steps=2, backend="unrolled").x.nbytes > 500_000
    assert held() - before < 50_000


def test_only_the_records_that_are_due_come_to_the_host(monkeypatch):
    fetched, device_get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.extend(jax.tree.leaves(x)) or device_get(x))
    result = sweep(seeds=1000, record=[20], keep_runs=True, backend="unrolled")
    assert result.runs["squared_distance"].nbytes < sum(np.size(array) * 4 for array in fetched) < 2**20


def test_devices_and_groups_compile_side_by_side():
    both = threading.Barrier(2, timeout=60)
    with jax.enable_x64(True):
        assert plans.side_by_side(lambda item: (both.wait() >= 0, item, jax.enable_x64.value), "ab") == [
            (True, "a", True),
            (True, "b", True),
        ]


def test_the_device_that_the_user_chose_decides_and_not_the_default_platform(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(jax.devices("cpu")[0]):
        assert arrays.is_on_cpu() and Hardware.here().is_cpu
        assert compiler.backends_for("auto", Hardware.here().devices[0])[0].style.on_cpu


@pytest.mark.gpu
@pytest.mark.parametrize("in_loss", ["products", "solve"])
def test_a_gpu_agrees_with_the_cpu_of_the_same_machine(in_loss):
    def results():
        game = game_of(in_loss, "functions")()
        swept = sweep(game, seeds=100, steps=200, keep_runs=True, reference=game.x0)
        return swept, jg.solve(game, jg.stochastic_gradient(0.01), KEY, steps=200).x, jg.nash(market()).x

    on_gpu = results()
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = results()
    assert on_cpu[0].info["backend"] == "lanes" != on_gpu[0].info["backend"]
    assert_same(on_gpu[0], on_cpu[0])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), on_gpu[1:], on_cpu[1:])

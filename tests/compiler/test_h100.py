"""What XLA makes of the sweeps for an H100. It needs no card, only the packages of the extra `h100`."""

import importlib.util

import jax
import numpy as np
import pytest

import jaxgames as jg
from benchmarks.games import GAMES
from benchmarks.gpu import boston, counts, h100
from tests.compiler import test_fused

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no compiler for GPUs")


@pytest.mark.parametrize("method", boston.NAMES)
@pytest.mark.slow
def test_unrolled_never_waits_in_a_block_and_takes_a_third_of_the_launches(method):
    for record in (1, None):
        ours, steps, _ = boston.count(method, "unrolled", record)
        theirs, their_steps, _ = boston.count(method, "by hand", record)
        assert ours.waits == 0 and steps >= 64
        assert 0 < ours.launches / steps <= theirs.launches / their_steps / 3


def test_the_count_sees_the_waits_of_the_back_end_for_cpus():
    options = {"seeds": 128, "steps": 1000, "step_size": [0.01, 0.1]}
    compiled = h100.compile_sweep(jg.games.cournot(), jg.stochastic_gradient, backend="lanes", **options)
    assert counts.Module(compiled.hlo).block_cost().waits > 0


@pytest.mark.parametrize("method", boston.NAMES)
@pytest.mark.slow
def test_fused_is_one_kernel_a_block(method):
    for record in (1, None):
        cost, steps, compiled = boston.count(method, "fused", record)
        assert (cost.fused, cost.waits) == (1, 0) and cost.launches < 20 and steps >= boston.STEPS
        # The adaptive method's estimate does not fit in the registers, which shows that spills are seen.
        assert (compiled.spills > 0) == (method == "adaptive_gradient")


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.slow
def test_the_games_of_the_benchmark_compile(name):
    game = GAMES[name]().make()
    options = {"seeds": 100, "steps": 100, "reference": jax.tree.map(np.zeros_like, game.x0), "step_size": [1e-3, 1e-2]}
    # Fusing the dense game takes twenty seconds to compile, and shows nothing that the others do not.
    for backend in ("unrolled", "fused")[: 1 if name == "dense" else 2]:
        compiled = h100.compile_sweep(game, jg.stochastic_gradient, backend=backend, **options)
        cost, _ = counts.Module(compiled.hlo).block()
        assert (cost.waits, cost.fused) == (0, backend == "fused")


@pytest.mark.parametrize("function", [test_fused.floats, test_fused.integers])
def test_all_of_the_fused_arithmetic_compiles(function):
    """The interpreter accepts what Mosaic GPU does not."""
    game, method, options = test_fused.evaluation(function)
    compiled = h100.compile_sweep(game, method, backend="fused", seeds=1, steps=1, k=range(2), **options)
    assert counts.Module(compiled.hlo).block()[0].fused == 1

"""Every fast back end, with each pass on and off, against the plain one. On a GPU the same tests check the card."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgames as jg
from jaxgames import compiler
from jaxgames.compiler.backends.fused import Fused
from jaxgames.compiler.backends.lanes import Lanes
from jaxgames.compiler.backends.unrolled import Unrolled
from jaxgames.sweeps import jobs, tiling
from tests.compiler.programs import GENERAL, NOISES, SIMPLE, assert_same, game_of
from tests.examples import KEY, biased_coin, market

pytestmark = pytest.mark.any_device
FAST = ("lanes", "unrolled", "fused")
METHODS = {
    "stochastic_gradient": lambda step_size: jg.stochastic_gradient(jg.schedules.power(step_size, 0.3), average=True),
    "default step": lambda step_size: jg.stochastic_gradient(),
    "derivative_free": lambda step_size: jg.derivative_free(step_size / 9, 0.5, feedback="baseline"),
    "adaptive_gradient": lambda step_size: jg.adaptive_gradient(step_size, structure="diagonal"),
    "certainty_equivalent": lambda step_size: jg.certainty_equivalent(step_size, structure="diagonal"),
    "repeated_gradient": lambda step_size: jg.repeated_gradient(step_size, optimizer=optax.adam),
    "repeated_retraining": lambda step_size: jg.repeated_retraining(3),
    "extragradient": jg.extragradient,
    "optimistic_gradient": lambda step_size: jg.optimistic_gradient(lambda t: step_size / (1 + t / 9), batch_size=2),
    "mixed": lambda step_size: (
        jg.repeated_gradient(step_size),
        jg.derivative_free(step_size, 0.5, feedback="two_point"),
    ),
}


def sweep(game, method, backend, **options):
    grid = {"step_size": [0.02, 0.05]} | ({"weight": [0.1, 0.2]} if callable(game) else {})
    start = (game() if callable(game) else game).x0
    defaults = {"seeds": 3, "steps": 11, "record": 4, "grid": grid, "reference": start, "keep_runs": True}
    return jg.sweep(game, method, KEY, backend=backend, **defaults | options)


@pytest.mark.parametrize("name", METHODS)
def test_every_method(name):
    oracle = sweep(market(), METHODS[name], "plain")
    for backend in FAST[:2] if name == "repeated_retraining" else FAST:
        result = sweep(market(), METHODS[name], backend)
        assert result.info["backend"] == backend
        assert_same(result, oracle)


def cases():
    """Half of the functions in losses and half in samplers, with methods, noises and sets drawn from a fixed seed."""
    generator = np.random.default_rng(0)
    methods = itertools.cycle(name for name in METHODS if name not in ("mixed", "repeated_retraining"))
    for names, backends in ((list(SIMPLE), FAST), (list(GENERAL), FAST[:2])):
        for number, (in_loss, in_sample) in enumerate(zip(names[::2], names[1::2], strict=True)):
            method = next(methods)
            feasible = [None, jg.sets.Ball(1.5), jg.sets.Simplex()][
                generator.integers(2 + (method != "derivative_free"))
            ]
            game = game_of(in_loss, in_sample, generator.choice(list(NOISES)), feasible, number % 3 == 1)
            yield pytest.param(game, method, backends, id=f"{in_loss}, {in_sample}, {method}")


@pytest.mark.parametrize(("game", "method", "backends"), list(cases()))
@pytest.mark.slow
def test_a_wide_range_of_operations(game, method, backends):
    oracle = sweep(game, METHODS[method], "plain")
    for backend in backends:
        assert_same(sweep(game, METHODS[method], backend), oracle)


@pytest.mark.slow
def test_gamma_draws_in_lanes_are_jaxs_own():
    game = game_of("arithmetic", "joins", "gamma")
    assert_same(*(sweep(game, jg.stochastic_gradient, backend) for backend in ("lanes", "plain")))


@functools.cache
def with_all_passes_off():
    game = game_of("products", "tables", "rows")
    return game, sweep(game, jg.stochastic_gradient, "plain")


@pytest.mark.parametrize("alone", [False, True], ids=["off", "alone"])
@pytest.mark.parametrize("name", compiler.Passes._fields)
@pytest.mark.slow
def test_each_pass(name, alone):
    passes = compiler.Passes(*((other == name) == alone for other in compiler.Passes._fields))
    game, oracle = with_all_passes_off()
    kind = Unrolled if alone and name in ("draws_ahead", "lane_rules", "simplify") else Lanes
    assert_same(sweep(game, jg.stochastic_gradient, kind(passes=passes)), oracle)


@pytest.mark.parametrize("backend", [Lanes, Unrolled, Fused])
@pytest.mark.slow
def test_at_the_level_of_optimisation_that_users_get(backend):
    @dataclasses.dataclass(frozen=True)
    class Optimised(backend):
        def options(self, runs):
            return {"xla_backend_optimization_level": 3} | super().options(runs)

    game, oracle = with_all_passes_off()
    assert_same(sweep(game, jg.stochastic_gradient, Optimised()), oracle)


def costly(game, at):
    return jax.lax.while_loop(lambda y: y < 99, lambda y: 2 * y, 1 + jnp.zeros_like(at.x[0, 0])) * jnp.sin(at.x).sum()


METRICS = {
    "x": lambda game, at: at.x,
    "drawn": lambda game, at: jax.random.normal(at.key) + at.step + at.deployed.sum(),
}


@pytest.mark.parametrize(
    ("cells", "seeds", "options"),
    [
        (1, 1, {"steps": 300, "record": None}),
        (130, 1, {"record": [5, 6, 11]}),
        (2, 131, {"steps": 40, "record": 1, "metrics": METRICS}),
        (3, 2, {"steps": 70, "record": [0, 1, 32, 33, 70], "metrics": {"costly": costly}}),
        (1, 4, {"reference": None, "keep_runs": False}),
    ],
    ids=["one run", "cells alone", "metrics", "a costly metric", "no records"],
)
@pytest.mark.slow
def test_any_numbers_of_cells_and_seeds_and_any_records(cells, seeds, options):
    options = {"grid": {"step_size": np.linspace(0.01, 0.1, cells)}, "seeds": seeds} | options
    oracle = sweep(market(), jg.stochastic_gradient, "plain", **options)
    for backend in FAST:
        assert_same(sweep(market(), jg.stochastic_gradient, backend, **options), oracle)


@pytest.mark.parametrize("backend", ["plain", "unrolled", "fused"])
@pytest.mark.slow
def test_ragged_tiles_and_short_calls_with_a_game_for_each_seed(backend, monkeypatch):
    def game(key, weight=0.2):
        return biased_coin(mu=weight * jax.random.uniform(key))

    def run(backend):
        grid = {"step_size": [0.01, 0.02, 0.03], "weight": [0.1, 0.2]}
        options = {"seeds": 7, "steps": 50, "record": 3, "reference": [0], "keep_runs": True, "backend": backend}
        return jg.sweep(game, jg.stochastic_gradient, KEY, grid=grid, **options)

    whole = run("lanes")
    monkeypatch.setattr(tiling, "choose_shape", lambda *arguments: compiler.TileShape(4, 3, 5))
    monkeypatch.setattr(jobs, "CALL_SECONDS", 1e-4)
    assert_same(run(backend), whole)


@pytest.mark.parametrize("backend", ["plain", *FAST])
def test_a_diverged_run_reads_the_same(backend):
    game, grid = market(feasible=None), {"step_size": [0.1, 30.0]}
    result = sweep(game, jg.stochastic_gradient, backend, steps=60, grid=grid, metrics={"one": lambda game, at: 1})
    assert result.diverged.values.tolist() == [0, 3]
    for name in ("one", "squared_distance"):
        assert np.isnan(result.mean[name].values[:, [0, -1]]).tolist() == [[False, False], [False, True]]


@pytest.mark.parametrize("backend", ["auto", "unrolled"])
@pytest.mark.slow
def test_one_run_and_its_derivative(backend):
    def error(step_size, backend, metrics=None):
        options = {"steps": 37, "record": 9, "reference": np.zeros((2, 2)), "metrics": metrics, "backend": backend}
        run = jg.solve(market(), jg.stochastic_gradient(step_size), KEY, **options)
        return run.x.sum() + sum(values.sum() for values in run.trace.values())

    metrics = {"looped": lambda game, at: jax.lax.map(jnp.sin, at.x).sum()}
    expected = jax.value_and_grad(error)(0.05, "plain", metrics)
    np.testing.assert_allclose(jax.value_and_grad(error)(0.05, backend, metrics), expected, rtol=1e-4)
    np.testing.assert_allclose(error(0.05, backend, metrics), expected[0], rtol=1e-5)
    np.testing.assert_allclose(error(0.05, backend), error(0.05, "plain"), rtol=1e-5)

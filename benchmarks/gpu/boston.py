"""The sweeps that `make gpu` is about: the poster's three methods on Boston's days, over 32 step sizes."""

import functools

import jax
import numpy as np

import jaxgames as jg
from benchmarks import poster
from benchmarks.gpu import counts, h100
from benchmarks.table import METHODS

NAMES, STEPS = list(METHODS)[:3], poster.STEPS


def _algorithm(method):
    return functools.partial(METHODS[method], radius=5.0)


def _days():
    return np.float32(poster.boston().distribution.base.rows)


def sweep(method, seeds, backend, record=1):
    """A function that runs the sweep, until its mean and standard error are on the host."""
    game, algorithm, key, grid = (
        poster.boston(),
        _algorithm(method),
        jax.random.key(0),
        {"step_size": poster.STEP_SIZES},
    )

    def run():
        result = jg.sweep(game, algorithm, key, seeds=seeds, steps=STEPS, record=record, grid=grid, backend=backend)
        return result.mean["squared_distance"].values, result.stderr["squared_distance"].values, result

    return run


def by_hand(method, seeds, baseline=None, record=1):
    """The hand-written program, and its arguments."""
    return poster.hand_written(method, _days(), baseline, seeds, record)


def count(method, backend, record, seeds=poster.SEEDS):
    """The cost of a block, its steps, and the `h100.Compiled`. By hand, the block is the whole run."""
    if backend == "by hand":
        # A hand-written loop cannot space its records for a log axis, so it takes as many at even distances.
        compiled = h100.compile_function(*by_hand(method, seeds, record=record or 5))
        return counts.Module(compiled.hlo).cost(), STEPS, compiled
    options = {"seeds": seeds, "steps": STEPS, "record": record, "step_size": poster.STEP_SIZES}
    compiled = h100.compile_sweep(poster.boston(), _algorithm(method), backend=backend, **options)
    return *counts.Module(compiled.hlo).block(), compiled

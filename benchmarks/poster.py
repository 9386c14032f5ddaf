"""The poster's three methods on Boston: 32 step sizes x 128 seeds x 1,000 steps, recording every step.

Uses the real days if JAXGAMES_DATA is set, and otherwise 14 generated ones. Each row runs in a process of its own.
"""

import argparse
import functools
import importlib.util
import runpy

import jax
import jax.numpy as jnp
import numpy as np

import jaxgames as jg
from benchmarks import by_hand
from benchmarks.games import ByHand, pricing_loss
from benchmarks.table import METHODS
from benchmarks.timing import curves_agree, in_fresh_process, machine, print_table, real_days, side_by_side

STEP_SIZES, SEEDS, STEPS = np.geomspace(1e-5, 1e-2, 32), 128, 1000
RUN_STEPS = len(STEP_SIZES) * SEEDS * STEPS


def boston():
    if real_days():
        return jg.games.rideshare(real_days())
    normal = jg.games.rideshare().distribution.base
    return jg.games.rideshare(
        np.random.default_rng(0).normal(normal.mean, normal.std, (14, 2, 11)).swapaxes(0, 1).clip(0)
    )


def as_a_user_writes_it(days):
    days, mean = jnp.asarray(days), jnp.asarray(days.mean(1))

    def loss(params, i, x, z):
        return -0.5 * z @ x[i] + 0.5 * x[i] @ x[i]

    def demand(params, i, x, key):
        return days[i, jax.random.randint(key, (), 0, 14)] + mean[i] * (0.075 * x[1 - i] - 0.15 * x[i])

    return jg.Game(loss, jg.Reparameterized(demand), x0=jnp.zeros((2, 11)), feasible=jg.sets.Box(-10, 10))


def nash_of(days):
    mean = days.mean(1).T
    jacobian = np.eye(2) + mean[..., None] * np.array([[0.15, -0.0375], [-0.0375, 0.15]])
    return np.linalg.solve(jacobian, mean[..., None] / 2)[..., 0].T


def hand_written(method, days, baseline, seeds=SEEDS, record=1, options=None):
    """The jitted program, then its arguments, which are already on the device."""
    arguments = jnp.asarray(STEP_SIZES), jax.random.split(jax.random.key(0), seeds)
    if baseline:
        module = runpy.run_path(baseline)
        return lambda sizes, keys: module["sweep"](module[method], sizes, keys, STEPS, record), *arguments

    def data(key, own, x):
        day = jnp.asarray(days)[jnp.arange(2), jax.random.randint(key, (2,), 0, 14)]
        return day + days.mean(1) * (0.075 * x[::-1] - 0.15 * own)

    game = ByHand(np.zeros((2, 11), np.float32), -10, 10, data, pricing_loss)
    sweep = by_hand.sweep(getattr(by_hand, method), game, 5.0, nash_of(days), STEPS, record)
    return jax.jit(lambda sizes, keys: sweep(sizes, 1.0, keys), compiler_options=options), *arguments


def with_numba(days):
    """The stochastic gradient method with its gradient worked out by hand."""
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def sweep(days, mean, nash, step_sizes):
        total, squares = np.zeros((2, len(step_sizes), STEPS))
        for cell in numba.prange(len(step_sizes)):
            for _ in range(SEEDS):
                x, moved = np.zeros((2, 2, 11), np.float32)
                for t in range(STEPS):
                    error = np.float32(0)
                    for i in range(2):
                        day = np.random.randint(14)
                        for k in range(11):
                            shift = mean[i, k] * (np.float32(0.15) * x[i, k] - np.float32(0.0375) * x[1 - i, k])
                            slope = x[i, k] - np.float32(0.5) * days[i, day, k] + shift
                            moved[i, k] = min(max(x[i, k] - step_sizes[cell] * slope, np.float32(-10)), np.float32(10))
                            error += (moved[i, k] - nash[i, k]) ** 2
                    x, moved = moved, x
                    total[cell, t] += error
                    squares[cell, t] += error * error
        return total / SEEDS, np.sqrt(np.maximum(squares / SEEDS - (total / SEEDS) ** 2, 0))

    return functools.partial(
        sweep, *(np.ascontiguousarray(a, np.float32) for a in (days, days.mean(1), nash_of(days), STEP_SIZES))
    )


def measure(method, form, against, baseline):
    game = boston()
    days = np.float32(game.distribution.base.rows)
    game = game if form == "built in" else as_a_user_writes_it(days)
    theirs = (
        with_numba(days)
        if against == "numba"
        else functools.partial(*hand_written(method, days, baseline, options=by_hand.best_options()))
    )
    algorithm, key = functools.partial(METHODS[method], radius=5.0), jax.random.key(0)

    def ours():
        result = jg.sweep(game, algorithm, key, seeds=SEEDS, steps=STEPS, record=1, grid={"step_size": STEP_SIZES})
        return result.mean["squared_distance"].values[:, 1:], result.stderr["squared_distance"].values[:, 1:]

    mine, other = side_by_side(ours, lambda: jax.device_get(theirs()))
    assert curves_agree(*mine.result, other.result[0], other.result[1] / np.sqrt(SEEDS - 1))
    return RUN_STEPS / mine.warm / 1e6, RUN_STEPS / other.warm / 1e6, other.warm / mine.warm, mine.first, other.first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline",
        metavar="FILE",
        help="another hand-written program, which defines the three methods and sweep(method, step_sizes, keys, steps)",
    )
    baseline = parser.parse_args().baseline
    cases = [(method, form, "JAX") for method in list(METHODS)[:3] for form in ("built in", "user's own")]
    cases += [("stochastic_gradient", "built in", "numba")] * bool(importlib.util.find_spec("numba"))
    print(f"{machine()}; {'real' if real_days() else 'generated'} days. Rates in million run-steps a second.")
    header = "method", "game", "against", "ours", "theirs", "ratio", "first call (s)", "theirs (s)", "peak GiB, both"
    results = ((case, in_fresh_process("benchmarks.poster", "measure", *case, baseline)) for case in cases)
    print_table(header, ([*case, *figures, peak] for case, (figures, peak) in results))


if __name__ == "__main__":
    main()

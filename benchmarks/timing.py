"""Side-by-side timing: both programs in one process, alternating, best of five."""

import json
import os
import platform
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats


class Timing(NamedTuple):
    first: float
    warm: float
    result: object


def seconds(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def side_by_side(*functions, repeats=5, warm=False):
    """With `warm`, the functions have run before, and only their warm times are wanted."""
    firsts = [(None, None) if warm else seconds(function) for function in functions]
    rounds = [[seconds(function)[0] for function in functions] for _ in range(repeats)]
    return [
        Timing(first, min(times), result)
        for (first, result), times in zip(firsts, zip(*rounds, strict=True), strict=True)
    ]


def curves_agree(mean_a, error_a, mean_b, error_b, seeds=1000):
    """Whether two sets of seed-averaged curves differ by no more than their sampling error nearly everywhere."""
    # With few seeds the standard errors are unsure themselves.
    width = max(5, stats.t.isf(1e-4, max(1, seeds - 1)))
    allowed = width * np.hypot(error_a, error_b) + 1e-3 * np.abs(mean_b) + 1e-9
    return np.mean(np.abs(mean_a - mean_b) <= allowed) > 0.95


def machine():
    device = jax.devices()[0]
    return f"JAX {jax.__version__}, Python {platform.python_version()}, {device.device_kind}, {os.cpu_count()} cores"


def best_of(function, repeats=5):
    function()
    return min(seconds(function)[0] for _ in range(repeats))


def in_fresh_process(module, function, *arguments, python=sys.executable):
    """`module.function(*arguments)` where nothing is compiled yet; its result, and the process's peak GiB."""
    code = (
        f"import json, {module} as m; result = m.{function}(*{arguments!r}); "
        "peak = int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]); "
        "print(json.dumps([result, peak / 2**20]))"
    )
    printed = subprocess.run([python, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)


def real_days():
    """The path of the daily Boston counts, if JAXGAMES_DATA names their folder."""
    return os.environ.get("JAXGAMES_DATA") and os.path.join(os.environ["JAXGAMES_DATA"], "boston_daily_rides.csv")

"""`make gpu`. Counts what the Boston sweeps cost when compiled for an H100; on a card, also checks and times them."""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys

import jax
import numpy as np

from benchmarks.gpu import boston
from benchmarks.timing import curves_agree, machine, print_table, seconds, side_by_side
from jaxgames.compiler import Refusal

# With 32 step sizes, these make 4,096 runs and a million.
SEEDS = (128, 32_768)
# The slower back ends take seconds for a million runs, and vary little.
_ENOUGH_SECONDS = 1.0


def count_row(method, record, backend):
    cost, steps, compiled = boston.count(method, backend, record)
    each = cost * (1 / steps)
    block = "" if backend == "by hand" else steps
    figures = [each.launches, float(each.waits), each.bytes / 1e6, block, compiled.registers, compiled.spills]
    return [method, "every step" if record else "default", backend, *figures]


def _count_apart(case):
    """In a process of its own and on the CPU, so that the rows compile side by side and leave the card alone."""
    code = f"import json; from benchmarks.gpu.__main__ import count_row; print(json.dumps(count_row(*{case!r})))"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"compiling {case} for an H100 failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def print_counts(methods):
    print("Compiled for an H100: 4,096 runs, per step. Registers are the most of any kernel, or the fused kernel's.")
    header = "method", "records", "program", "launches", "waits", "MB", "steps in a block", "registers", "spilled bytes"
    cases = [
        (method, record, backend)
        for method in methods
        for record in (1, None)
        for backend in ("by hand", "unrolled", "fused")
    ]
    with concurrent.futures.ThreadPoolExecutor(min(len(cases), os.cpu_count())) as pool:
        print_table(header, pool.map(_count_apart, cases))


def _difference(result, oracle):
    """Typical relative differences, of which this is the largest: early in each cell, in all curves, and in x.

    At the largest step sizes, rounding errors grow from step to step, so the late records of those cells say nothing.
    """
    curves = np.abs(result[0] - oracle[0]) / np.abs(oracle[0])
    actions = np.abs(result[2].x[:, :128] - oracle[2].x[:, :128]) / np.abs(oracle[2].x[:, :128]).max()
    return float(max(np.median(curves[:, :100], axis=1).max(), np.median(curves), np.median(actions)))


def time_rows(method, seeds, baseline, failures):
    function, *arguments = boston.by_hand(method, seeds, baseline)

    def by_hand():
        return jax.device_get(function(*arguments))

    first_by_hand, (mean, deviation) = seconds(by_hand)
    oracle, timed = None, set()
    for backend in ("plain", "auto", "fused", "unrolled", "lanes"):
        if backend in timed:
            continue
        ours = boston.sweep(method, seeds, backend)
        try:
            first, result = seconds(ours)
        except Refusal as refusal:
            print(refusal, flush=True)
            continue
        oracle, name = oracle or result, result[2].info["backend"]
        timed.add(name)
        is_slow = seconds(ours)[0] + seconds(by_hand)[0] > _ENOUGH_SECONDS
        mine, theirs = side_by_side(ours, by_hand, repeats=1 if is_slow and backend != "auto" else 5, warm=True)
        difference = _difference(result, oracle)
        if not (
            difference < 1e-3 and curves_agree(result[0][:, 1:], result[1][:, 1:], mean, deviation / np.sqrt(seeds - 1))
        ):
            failures.append(f"{method}, {seeds} seeds, {name}")
        label = f"auto: {name}" if backend == "auto" else name
        times = [1e3 * mine.warm, 1e3 * theirs.warm, theirs.warm / mine.warm, first, first_by_hand]
        yield [method, f"{32 * seeds:,}", label, *times, difference]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=boston.NAMES, choices=boston.NAMES)
    parser.add_argument("--baseline", metavar="FILE", help="another hand-written program, as in benchmarks.poster")
    arguments = parser.parse_args()
    print(machine(), flush=True)
    print_counts(arguments.methods)
    if jax.devices()[0].platform != "gpu":
        print("\nThere is no card, so nothing was timed.")
        return
    print("\nOn the card: 1,000 steps, all recorded, through jg.sweep. The difference is that from the plain back end.")
    header = "method", "runs", "back end", "ms", "by hand", "ratio", "first call (s)", "by hand", "difference"
    failures, cases = [], [(method, seeds) for seeds in SEEDS for method in arguments.methods]
    print_table(header, (row for case in cases for row in time_rows(*case, arguments.baseline, failures)))
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    print(f"\nPeak memory on the card: {peak / 2**30:.1f} GiB")
    if failures:
        sys.exit(f"These differ from the plain back end or from the hand-written program: {'; '.join(failures)}")


if __name__ == "__main__":
    main()

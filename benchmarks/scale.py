"""Time and peak memory as the seeds, steps, grid and tables grow. Each row runs in a process of its own."""

import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxgames as jg
from benchmarks.timing import in_fresh_process, machine, print_table, seconds


def sweep(cells, seeds, steps):
    game, grid = jg.games.rideshare(), {"step_size": np.geomspace(1e-5, 1e-2, cells)}
    times = [
        seconds(lambda: jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=seeds, steps=steps, grid=grid))[
            0
        ]
    ]
    if times[0] < 15:
        times.append(
            seconds(
                lambda: jg.sweep(game, jg.stochastic_gradient, jax.random.key(0), seeds=seeds, steps=steps, grid=grid)
            )[0]
        )
    return times[-1]


def write_quotes(path, rows):
    generator = np.random.default_rng(0)
    with open(path, "w") as file:
        file.write("distance,cab_type,time_stamp,destination,source,price,surge_multiplier,id,product_id,name\n")
        for start in range(0, rows, 100_000):
            draws = generator.integers(
                [0, 1_543_200_000_000, 0, 6], [2, 1_545_100_000_000, 12, 80], (100_000, 4)
            ).tolist()
            file.writelines(
                f"0.44,{('Lyft', 'Uber')[firm]},{time},North Station,Place {place},{half / 2},1,"
                f"{start + k:036x},lyft_line,Shared\n"
                for k, (firm, time, place, half) in enumerate(draws)
            )


def read(path):
    with warnings.catch_warnings(action="ignore"):
        return seconds(lambda: jg.games.rideshare(path))[0]


def rows():
    for size in [
        (32, 1024, 1000),
        (320, 1024, 1000),
        (32, 10_240, 1000),
        (32, 1024, 10_000),
        (32, 31_250, 1000),
        (1, 10**6, 1000),
    ]:
        yield (
            "Boston sweep, {:,} step sizes x {:,} seeds x {:,} steps".format(*size),
            *in_fresh_process("benchmarks.scale", "sweep", *size),
        )
    with tempfile.TemporaryDirectory() as folder:
        for count in (10**5, 10**6, 10**7):
            write_quotes(path := str(Path(folder) / "quotes.csv"), count)
            yield f"reading {count:,} raw quotes", *in_fresh_process("benchmarks.scale", "read", path)


if __name__ == "__main__":
    print(f"{machine()}. A sweep is timed warm, unless its first call took over 15 s.")
    print_table(("work", "seconds", "peak GiB"), rows())

"""How often the intervals of `jaxgames fit` hold the true price, and how long the command takes.

python -m benchmarks.price_tables coverage [LOGS]
python -m benchmarks.price_tables borrowed FOLDER
python -m benchmarks.price_tables time FOLDER

FOLDER holds avocado.csv.gz (Hass Avocado Board) and orange_juice.csv.gz (Dominick's, from the R package bayesm).
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxgames as jg
from jaxgames.data.fitted_pricing import equilibrium_prices

SLOPES, COST, TRUE_PRICE = np.array([[-10.0, 4.0], [4.0, -10.0]]), 2.0, 7.5
AVOCADO = {"company": "type", "location": "region", "price": "AveragePrice", "demand": "Total_Volume"}
CASES = {
    "independent noise": {},
    "noise correlated at 0.8": {"carry": 0.8},
    "noise and prices correlated at 0.8": {"carry": 0.8, "price_carry": 0.8},
    "instruments": {"answer": 0.8},
    "instruments, all correlated at 0.8": {"answer": 0.8, "carry": 0.8, "price_carry": 0.8},
    "more noise at low prices": {"uneven": True},
    "ten times the noise": {"size": 30.0},
}


def series(generator, periods, carry):
    """Two series of variance 1, each correlated at `carry` with its last value."""
    values = generator.normal(size=(periods, 2))
    for t in range(1, periods):
        values[t] = carry * values[t - 1] + np.sqrt(1 - carry**2) * values[t]
    return values


def simulate(seed, periods=100, carry=0.0, price_carry=0.0, answer=0.0, uneven=False, size=3.0):
    """Two companies with demand 100 − 10 own + 4 rival. With `answer`, prices follow the noise, and costs move them."""
    generator = np.random.default_rng(seed)
    moves, noise = series(generator, periods, price_carry), series(generator, periods, carry)
    noise = noise @ np.linalg.cholesky([[1, 0.4], [0.4, 1]]).T
    prices = 6.5 + 1.4 * moves + answer * (noise + 0.5 * generator.normal(size=noise.shape))
    demand = 100 + prices @ SLOPES + size * noise * (np.exp(-0.7 * moves) / 1.6 if uneven else 1)
    instruments = moves[..., None] if answer else None
    return jg.data.PriceLog(prices[..., None], demand[..., None], ("A", "B"), ("all",), instruments=instruments)


def coverage(logs, **case):
    """The shares of the price intervals, and of the slopes ± 1.96 standard errors, that hold the true value."""
    prices, slopes = [], []
    for seed in range(logs):
        table = equilibrium_prices(simulate(seed, **case), COST, seed=seed).dropna(subset="price")
        prices += list((table["lower"] < TRUE_PRICE) & (table["upper"] > TRUE_PRICE))
        slopes += list(abs(table["slope"] - SLOPES[0, 0]) < 1.96 * table["slope_stderr"])
    return np.mean(prices), np.mean(slopes)


def print_coverage(logs="500"):
    lengths = 20, 50, 100, 200
    print(f"Coverage of prices (and slopes) over {logs} logs, with {lengths} periods")
    for name, case in CASES.items():
        shares = (coverage(int(logs), periods=periods, **case) for periods in lengths)
        print(f"{name:36}", *(f"{prices:.1%} ({slopes:.1%})" for prices, slopes in shares), sep="  ", flush=True)


def print_borrowed(folder, logs=1000):
    """Known demand, with one region's real prices and another's real residuals, shifted in time."""
    log = jg.data.read_price_log(Path(folder) / "avocado.csv.gz", columns=AVOCADO)
    whole = ~np.isnan(log.prices).any((0, 1))
    prices, demand = (np.moveaxis(values[..., whole], 2, 0) for values in (log.prices, log.demand))
    generator, held = np.random.default_rng(0), []
    for first, second in generator.integers(len(prices), size=(logs, 2)):
        design = np.column_stack([np.ones(prices.shape[1]), prices[second]])
        noise = demand[second] - design @ np.linalg.lstsq(design, demand[second])[0]
        noise = np.roll(np.vstack([noise, noise[::-1]]), generator.integers(2 * len(noise)), 0)[: len(noise)]
        past = 6.5 + 1.4 * (prices[first] - prices[first].mean(0)) / prices[first].std(0)
        sold = 100 + past @ SLOPES + 3 * noise / noise.std(0)
        table = equilibrium_prices(jg.data.PriceLog(past[..., None], sold[..., None], ("A", "B"), ("all",)), COST)
        held += list((table["lower"] < TRUE_PRICE) & (table["upper"] > TRUE_PRICE))
    print(f"Coverage of prices over {logs} logs with real prices and residuals: {np.mean(held):.1%}")


def print_times(folder):
    tables = {"avocado.csv.gz": (AVOCADO, 0.5), "orange_juice.csv.gz": ({"location": "location"}, 1)}
    for name, (columns, cost) in tables.items():
        options = [f"--{role}={column}" for role, column in columns.items()]
        frame, place = pd.read_csv(Path(folder) / name), columns["location"]
        with tempfile.TemporaryDirectory() as scratch:
            copies = (frame.assign(**{place: frame[place].astype(str) + f" copy {k}"}) for k in range(10))
            pd.concat(copies).to_csv(larger := Path(scratch) / name, index=False)
            for path, label in ((Path(folder) / name, name), (larger, "  ten times the locations")):
                line = ["fit", str(path), *options, f"--cost={cost}", f"--out={scratch}/out", "--force"]
                start, cpu = time.perf_counter(), sum(os.times()[2:4])
                subprocess.run([sys.executable, "-m", "jaxgames", *line], check=True, capture_output=True)
                print(f"{label:28}{time.perf_counter() - start:6.1f} s, CPU {sum(os.times()[2:4]) - cpu:.1f} s")


if __name__ == "__main__":
    parts = {"coverage": print_coverage, "borrowed": print_borrowed, "time": print_times}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])

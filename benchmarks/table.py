"""Every algorithm on five games in four shapes, as a ratio to hand-written JAX.

python -m benchmarks.table [--games boston crowd] [--methods extragradient] [--shapes seeds]
"""

import argparse
import functools

import jax
import numpy as np

import jaxgames as jg
from benchmarks import by_hand
from benchmarks.games import GAMES
from benchmarks.timing import curves_agree, machine, seconds, side_by_side

METHODS = {
    "stochastic_gradient": lambda step_size, radius: jg.stochastic_gradient(step_size),
    "derivative_free": lambda step_size, radius: jg.derivative_free(step_size, radius),
    "adaptive_gradient": lambda step_size, radius: jg.adaptive_gradient(step_size, 1.0, by_hand.ESTIMATOR_STEP),
    "certainty_equivalent": lambda step_size, radius: jg.certainty_equivalent(step_size),
    "repeated_gradient": lambda step_size, radius: jg.repeated_gradient(step_size),
    "repeated_retraining": lambda step_size, radius: jg.repeated_retraining(by_hand.RETRAINING_BATCH),
    "extragradient": lambda step_size, radius: jg.extragradient(step_size),
    "optimistic_gradient": lambda step_size, radius: jg.optimistic_gradient(step_size),
}
# The first three go through `sweep`; one long run goes through both.
SHAPES = ("step sizes", "seeds", "parameters", "long sweep", "long solve")
CELLS, RECORD, SECONDS = 32, 10, 0.3


def work(case, method, shape, scale):
    """Seeds and steps that should keep the hand-written program busy for about `scale` times `SECONDS`."""
    size, cost = case.by_hand.x0.size, case.cost
    cost += {"adaptive_gradient": 0.5, "certainty_equivalent": 0.8, "repeated_retraining": 10}.get(method, 0) * size**2
    cost += (shape in ("seeds", "long sweep")) * 15 * size + (shape == "long sweep") * 500
    run_steps, cells = scale * SECONDS * 1e9 / cost, CELLS if shape in ("step sizes", "parameters") else 1
    if shape == "long sweep":
        return 1, int(max(1, run_steps // 100) * 100)
    steps = int(np.clip(run_steps / 2048 // 100 * 100, 10 if method == "repeated_retraining" else 100, 1000))
    return int(max(4, 32 / cells, 2 ** np.round(np.log2(run_steps / steps / cells)))), steps


def compare(case, method, shape, scale, repeats, corrections=2):
    """Hand-written time over ours, for `sweep` and on a long run also for `solve`."""
    seeds, steps = work(case, method, shape, scale)
    record, key, game = 100 if shape == "long sweep" else RECORD, jax.random.key(0), case.make()
    eta, penalty, grid = case.step_size / (20 if method == "derivative_free" else 1), 1.0, {}
    if shape == "step sizes":
        eta = grid["step_size"] = np.geomspace(eta / 100, eta, CELLS)
    elif shape == "parameters":
        penalty = grid["penalty"] = np.linspace(1, 2, CELLS)
    algorithm = functools.partial(METHODS[method], step_size=eta, radius=case.radius)
    reference = jax.tree.map(np.zeros_like, game.x0)
    theirs = by_hand.sweep(getattr(by_hand, method), case.by_hand, case.radius, 0.0, steps, record)
    theirs = jax.jit(theirs, compiler_options=by_hand.best_options())
    keys = jax.random.split(key, seeds) if seeds > 1 else key
    options = {"steps": steps, "record": record, "reference": reference}

    def sweep():
        result = jg.sweep(case.make, algorithm, key, seeds=seeds, grid=grid, **options)
        return result.mean["squared_distance"].values[..., 1:], result.stderr["squared_distance"].values[..., 1:]

    def solve():
        return np.asarray(jg.solve(game, algorithm(), key, **options).trace["squared_distance"])

    programs = [lambda: jax.device_get(theirs(eta, penalty, keys)), sweep, *([solve] if seeds == 1 else [])]
    programs[0]()
    # A poor guess of the work is corrected from the hand-written time alone.
    if corrections and (taken := seconds(programs[0])[0]) < 0.4 * scale * SECONDS:
        return compare(case, method, shape, scale * scale * SECONDS / taken, repeats, corrections - 1)
    hand, *ours = side_by_side(*programs, repeats=repeats)
    agree = seeds == 1 or curves_agree(*ours[0].result, hand.result[0], hand.result[1] / np.sqrt(seeds - 1))
    return [hand.warm / timing.warm for timing in ours], agree, f"{seeds} x {steps}, {hand.warm:.2f} s by hand"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=list(GAMES), choices=GAMES)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--shapes", nargs="+", default=SHAPES[:4], choices=SHAPES[:4])
    parser.add_argument("--scale", type=float, default=1, help="times the default amount of work; raise it on a GPU")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--verbose", action="store_true", help="show seeds x steps and the hand-written time")
    arguments = parser.parse_args()
    columns = [*arguments.shapes, *(SHAPES[4:] if "long sweep" in arguments.shapes else [])]
    print(f"{machine()}. Hand-written time over ours; ! marks curves that disagree.\n")
    print(f"| game | method | {' | '.join(columns)} |\n|---|---|{'---|' * len(columns)}")
    sweeps, everything = [], []
    for name in arguments.games:
        case = GAMES[name]()
        for method in arguments.methods:
            entries = []
            for shape in arguments.shapes:
                if (method, shape) == ("repeated_retraining", "step sizes"):
                    entries.append("no step size")
                    continue
                ratios, agree, size = compare(case, method, shape, arguments.scale, arguments.repeats)
                entries += [f"{ratio:.1f}{'' if agree else '!'}{f' ({size})' * arguments.verbose}" for ratio in ratios]
                sweeps += ratios if shape != "long sweep" else []
                everything += ratios
            print(f"| {name} | {method} | {' | '.join(entries)} |", flush=True)
    if sweeps:
        print(f"\nGeometric mean of the sweeps over many runs: {np.exp(np.mean(np.log(sweeps))):.1f}")
    print(f"Lowest cell: {min(everything):.2f}; cells below 1: {sum(r < 1 for r in everything)} of {len(everything)}")


if __name__ == "__main__":
    main()

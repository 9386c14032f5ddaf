"""Solve random games in random units, and compare with answers from SciPy and closed forms."""

import argparse

import numpy as np

from benchmarks.equilibria import fresh, known
from benchmarks.equilibria.family import TOLERANCE, errors
from benchmarks.timing import print_table


def rows(games, traced):
    totals = np.zeros(3, int)
    for name, family in (known.FAMILIES | fresh.FAMILIES).items():
        for dtype, tolerance in TOLERANCE.items():
            found = errors(family, range(games), dtype, traced=traced)
            counts = [games, np.sum(found > tolerance), np.isnan(found).sum()]
            totals += counts
            yield [name, dtype.__name__, *counts, float(np.nanmax(found))]
    yield ["all", "", *totals, ""]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--games", type=int, default=100, help="of each family, in each precision")
parser.add_argument("--jit", action="store_true", help="solve under jax.jit")
arguments = parser.parse_args()
print_table(["family", "precision", "games", "wrong", "refused", "largest error"], rows(arguments.games, arguments.jit))

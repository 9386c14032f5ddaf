"""How long a run is, and at which points it is recorded."""

from typing import NamedTuple

import numpy as np

from jaxgames.problem import checks
from jaxgames.types import Numbers

# Every so many steps, the steps themselves, or None for the default.
type Record = Numbers
DEFAULT_RECORDS = 200
# Steps and observations are counted in int32.
LONGEST = 2**31 - 2**20
MOST_RECORDS = 10**8


class Budget(NamedTuple):
    """`amount` of a `unit`, "steps" or "observations", recorded at `points` in that unit."""

    unit: str
    amount: int
    points: np.ndarray

    def steps(self, observations_per_step: int, already: int = 0) -> tuple[int, np.ndarray, np.ndarray]:
        """The steps to take, the distinct ones to record, and which of these is the last not to pass each point."""
        per_step = observations_per_step if self.unit == "observations" else 1
        expected = f"at least the {observations_per_step} that one step of this algorithm takes"
        checks.require(self.amount >= per_step, self.unit, expected, self.amount)
        steps = self.amount // per_step
        total = already + steps * observations_per_step
        checks.require(total <= LONGEST, "the number of observations in a run", f"at most {LONGEST:,}", total)
        if per_step == 1:
            return steps, self.points.astype(np.int32), np.arange(len(self.points), dtype=np.int32)
        recorded, repeats = np.unique(self.points // per_step, return_inverse=True)
        return steps, recorded.astype(np.int32), repeats.astype(np.int32)


def make_budget(steps: int | None, observations: int | None, record: Record) -> Budget:
    if (steps is None) == (observations is None):
        raise TypeError(
            f"give exactly one of steps and observations, got steps={steps} and observations={observations}"
        )
    unit = "steps" if observations is None else "observations"
    amount = checks.count(steps if observations is None else observations, unit)
    checks.require(amount <= LONGEST, unit, f"at most {LONGEST:,}", amount)
    return Budget(unit, amount, _points(record, amount, unit))


def _points(record: Record, amount: int, unit: str) -> np.ndarray:
    if record is None:
        if amount < DEFAULT_RECORDS:
            return np.arange(amount + 1)
        # Every step until the logarithmic spacing grows past one. Always as many points, so one compilation.
        spaced = np.rint(np.geomspace(1, amount, DEFAULT_RECORDS - 1)).astype(np.int64)
        return np.maximum(np.arange(DEFAULT_RECORDS), np.concatenate([[0], spaced]))
    if np.ndim(record) == 0:
        every = checks.count(record, "record")
        checks.require(amount // every <= MOST_RECORDS, "record", f"large enough for {MOST_RECORDS:,} records", every)
        return np.append(np.arange(0, amount, every), amount)
    points = np.asarray(record)
    if points.ndim != 1 or points.size == 0 or points.dtype.kind not in "iuf":
        raise ValueError(f"record must be a number or a non-empty sequence of numbers, got {checks.describe(record)}")
    whole = np.rint(points)
    checks.require(np.isclose(points, whole, rtol=1e-9), "record", "whole numbers", points)
    checks.require(
        (whole >= 0) & (whole <= amount), "record", f"between 0 and the {amount} {unit} of this call", points
    )
    return np.unique(whole.astype(np.int64))

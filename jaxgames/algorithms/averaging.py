"""Iterate averaging, and confidence intervals from the path of the average."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks
from jaxgames.tracing.caches import cached
from jaxgames.tracing.node import Node
from jaxgames.types import JointAction, Numbers, PyTree


def _rates(step: Numbers) -> tuple[Any, Any]:
    """Running means with these rates weigh step t by t and by t⁴."""
    return 2 / (step + 2), 5 / (step + 5)


class Average(Node):
    """The mean x̄_t of the iterates with weights proportional to t, which forgets the start quickly.

    Attributes:
        mean: x̄_t.
        rounding: what float addition has lost from `mean`; without it a long run's average stalls.
        lag: the mean of the earlier x̄_s, with weights s⁴, minus x̄_t.
        variance: their variance under those weights.
    """

    mean: PyTree
    rounding: PyTree
    lag: PyTree
    variance: Numbers

    @staticmethod
    def start(x: JointAction) -> "Average":
        zeros = jax.tree.map(jnp.zeros_like, x)
        return Average(x, zeros, zeros, zeros)

    def add(self, x: JointAction, step: Numbers) -> "Average":
        rate, path_rate = _rates(step)

        def add_leaf(value: PyTree, mean: PyTree, rounding: PyTree, lag: PyTree, variance: Numbers) -> list[Any]:
            change = rate * (value - mean - rounding)
            new = mean + (change + rounding)
            gap = change - lag
            kept = 1 - path_rate
            return [new, change + rounding - (new - mean), -kept * gap, kept * (variance + path_rate * gap * gap)]

        updated = jax.tree.map(add_leaf, x, self.mean, self.rounding, self.lag, self.variance)
        return Average(*jax.tree.transpose(jax.tree.structure(x), jax.tree.structure([0] * 4), updated))


@cached
def _pivots() -> np.ndarray:
    """Draws of |x̄ − x*| / sqrt(variance + lag²), whose limit law is the same in every game."""
    generator = np.random.default_rng(0)
    mean, lag, variance = np.zeros((3, 50_000))
    for step in range(200):
        rate, path_rate = _rates(step)
        change = rate * (generator.standard_normal(mean.shape) - mean)
        mean, gap = mean + change, change - lag
        lag, variance = -(1 - path_rate) * gap, (1 - path_rate) * (variance + path_rate * gap**2)
    return np.abs(mean) / np.sqrt(variance + lag**2)


def confidence_interval(run: Any, level: float = 0.95) -> tuple[Any, Any]:
    """Lower and upper bounds for each coordinate of the equilibrium, from one averaged run.

    The width comes from how much the running average has wandered (random scaling), so it needs no model of the
    noise. It is asymptotic: it holds at an interior equilibrium, once the run has forgotten its start.

    Args:
        run: a `Run` or `Learner` of an averaging `stochastic_gradient`, or of `repeated_gradient` for the stable point.
        level: the share of runs in which a coordinate's interval holds the truth.
    """
    checks.require(0.5 <= level <= 0.999, "level", "between 0.5 and 0.999", level)
    state = getattr(run, "state", None)
    average = getattr(state, "average", None)
    if average is None or not getattr(state, "unbiased", False):
        raise ValueError(
            "run must be a Run or Learner of stochastic_gradient or repeated_gradient with averaging "
            f"(no step_size, or average=True), got {checks.describe(run)} without it"
        )
    critical = float(np.quantile(_pivots(), level))
    width = jax.tree.map(lambda lag, variance: critical * jnp.sqrt(variance + lag**2), average.lag, average.variance)
    return jax.tree.map(jnp.subtract, average.mean, width), jax.tree.map(jnp.add, average.mean, width)

"""Metrics that add up over all steps, whichever of them are recorded.

A metric calls `cumulative(f)` or `regret` like any other function. While it is traced, a `Tally` hands each such
call its running sum, in the order of the calls. A run whose metrics make no such call has no sums, and the same step.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxgames.equilibria.welfare import expected_loss
from jaxgames.problem import checks
from jaxgames.problem.players import row
from jaxgames.problem.prepared import PreparedGame
from jaxgames.types import JointAction, PyTree

if TYPE_CHECKING:
    from jaxgames.run.metrics import At, Metric

# A game without its dynamics, and its reference point.
Scene = tuple[PreparedGame, JointAction | None]
REGRET_SAMPLES = 1024


class Sum(NamedTuple):
    """`excess` is what rounding has added to `total`, and `inner` are the sums that its terms call on."""

    total: PyTree
    excess: PyTree
    inner: list["Sum"]


@dataclasses.dataclass
class Tally:
    """The sums of one metric, during one call of it.

    Attributes:
        before: the sums so far, or None at the start of a run.
        played: if a step is to be added, what gives the game and the reference as they stood when it was taken.
        after: the sums as the calls so far have left them.
    """

    before: list[Sum] | None
    played: Callable[[], Scene] | None = None
    after: list[Sum] = dataclasses.field(default_factory=list)

    def during[Result](self, function: Callable[[], Result]) -> Result:
        token = _tally.set(self)
        try:
            return function()
        finally:
            _tally.reset(token)

    def next_sum(self, term: Callable[[], PyTree]) -> PyTree:
        if self.before is None:
            first = Tally(None)
            shapes, inner = jax.eval_shape(lambda: (_as_floats(first.during(term)), first.after))
            found = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), Sum(shapes, shapes, inner))
        elif self.played is None:
            found = self.before[len(self.after)]
        else:
            old = self.before[len(self.after)]
            nested = Tally(old.inner, self.played)
            found = _added(old, _as_floats(nested.during(term)))._replace(inner=nested.after)
        self.after.append(found)
        return found.total


_tally = contextvars.ContextVar[Tally]("tally")


def _current(name: str) -> Tally:
    if (tally := _tally.get(None)) is None:
        raise TypeError(f"{name} adds up over a run, so it must be one of its metrics, as in metrics={{'name': ...}}")
    return tally


def _as_floats(value: PyTree) -> PyTree:
    """At least float32, since a shorter float cannot count past a few hundred."""
    leaves = jax.tree.leaves(value)
    if not leaves or not all(isinstance(leaf, (int, float)) or hasattr(leaf, "shape") for leaf in leaves):
        raise TypeError(f"cumulative's function must return an array or a pytree of them, got {checks.describe(value)}")
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, jnp.float32)), value)


def _added(old: Sum, term: PyTree) -> Sum:
    """Kahan's summation. A plain float32 sum would lose its late, small terms."""

    def excess(new: jax.Array, before: jax.Array, added: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(new) < jnp.inf, (new - before) - added, 0)

    corrected = jax.tree.map(jnp.subtract, term, old.excess)
    total = jax.tree.map(jnp.add, old.total, corrected)
    return Sum(total, jax.tree.map(excess, total, old.total, corrected), old.inner)


def cumulative(f: "Metric") -> "Metric":
    """A metric: the sum of `f(game, at)` after each step so far, whichever steps are recorded. It is 0 at step 0.

    Other metrics may call it, as in `lambda game, at: total(game, at) / at.step` for a running mean.

    Example:
        >>> metrics = {"steps so far": jg.cumulative(lambda game, at: 1.0)}
        >>> game, method = jg.games.cournot(), jg.stochastic_gradient(0.01)
        >>> run = jg.solve(game, method, jax.random.key(0), steps=100, record=50, metrics=metrics)
        >>> run.trace["steps so far"].tolist()
        [0.0, 50.0, 100.0]
    """
    checks.function(f, "cumulative's argument", "(game, at) -> array")

    def total(game: PreparedGame, at: "At") -> PyTree:
        return _current("cumulative").next_sum(lambda: f(game, at))

    return total


def regret(game: PreparedGame, at: "At", *, samples: int = REGRET_SAMPLES) -> jax.Array:
    """A metric: each player's expected loss at all that was deployed so far, less that at the reference.

    It is Σ L_i(y) − L_i(x*) over every joint action y that was deployed, probes included, and does not depend on
    `record`. Under dynamics, each term is taken in the game as it stood at that step. A player's regret is negative if
    its rivals' play has favoured it.

    Args:
        game: given by the run, as to every metric.
        at: likewise.
        samples: where the expected loss cannot be computed exactly, the new draws that estimate it in each step. Both
            losses share them, and their errors average out over the steps. Set it with `functools.partial`.

    Example:
        >>> game, method = jg.games.cournot(), jg.stochastic_gradient(0.01)
        >>> result = jg.sweep(game, method, jax.random.key(0), seeds=8, steps=100, metrics={"regret": jg.regret})
        >>> result.mean["regret"].dims
        ('step', 'player')
    """
    tally = _current("regret")
    if at.reference is None:
        raise ValueError("regret needs a reference point, got none; pass one, as in reference=jg.nash")

    def term() -> jax.Array:
        played, reference = tally.played() if tally.played else (game, at.reference)

        def loss(x: JointAction) -> jax.Array:
            return expected_loss(played, x, key=at.key, samples=samples)

        least, deployments = loss(reference), len(jax.tree.leaves(at.deployed)[0])
        first, *others = (loss(row(at.deployed, k)) - least for k in range(deployments))
        return sum(others, first)

    return tally.next_sum(term)

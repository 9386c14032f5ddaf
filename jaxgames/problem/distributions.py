"""How each player's data depends on the joint action, and the gradient estimate w that follows."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxgames.problem import checks
from jaxgames.problem.checks import Validity
from jaxgames.problem.players import row
from jaxgames.tracing.node import Node
from jaxgames.tracing.traced import is_float

Loss = Callable[[Any, Any], jax.Array]
Objective = Callable[[Any], jax.Array]
SAMPLE_SIGNATURE = "(params, i, x, key) -> observation"


class Draw(NamedTuple):
    """Player `i` saw `z` when `x` was deployed. `key` is None for data that came from outside."""

    params: Any
    i: Any
    x: Any
    z: Any
    key: Any
    baseline: Any


def batch_mean(function: Callable[..., jax.Array], *batches: Any) -> jax.Array:
    """The mean of `function` over the first axis of its arguments."""
    leaves = jax.tree.leaves(batches)
    if not leaves or len(leaves[0]) == 1:
        return function(*row(batches, 0))
    return jax.vmap(function)(*batches).mean(0)


def updated_baseline(baseline: jax.Array, loss: jax.Array, step: jax.Array) -> jax.Array:
    """A running mean of about the last twenty losses: recent enough to follow x, and adding 3% of variance."""
    return baseline + (loss - baseline) * jnp.maximum(1 / (step + 1), 0.05)


class Distribution(Node):
    """Players draw independently, unless `shared` gives them all one key."""

    shared: bool = dataclasses.field(default=False, kw_only=True)
    # Whether autodiff may pass through a draw.
    smooth: ClassVar[bool] = True

    if TYPE_CHECKING:

        @property
        def sample(self) -> Callable[..., Any]: ...

    def objective(self, loss: Loss, draw: Draw) -> Objective:
        """A function of the joint action whose gradient in player i's action, at `draw.x`, is w_i."""
        raise NotImplementedError

    def check(self) -> Validity:
        return True

    def check_fits(self, x0: Any) -> None:
        """Raise if the distribution's arrays do not fit this joint action."""


class NoData(Distribution):
    def sample(self, params: Any, i: Any, x: Any, key: Any) -> None:
        return None

    def objective(self, loss: Loss, draw: Draw) -> Objective:
        return lambda y: loss(y, draw.z)


class Sampler(Distribution):
    """A distribution given by the user's function."""

    sample: Callable[..., Any]

    def __post_init__(self) -> None:
        checks.function(self.sample, f"{type(self).__name__}'s sample", SAMPLE_SIGNATURE)


class Reparameterized(Sampler):
    """`sample(params, i, x, key)` draws player i's observation and is differentiable in `x`."""

    def objective(self, loss: Loss, draw: Draw) -> Objective:
        def sample(y: Any, key: jax.Array) -> Any:
            return self.sample(draw.params, draw.i, y, key)

        if draw.key is not None:
            return lambda y: loss(y, sample(y, draw.key))

        # The noise behind outside data is unknown; where it is additive, any key gives the same shift.
        def shifted(y: Any) -> Any:
            there, here = (sample(at, jax.random.key(0)) for at in (y, draw.x))
            return jax.tree.map(lambda z, a, b: z + (a - b) if is_float(z) else z, draw.z, there, here)

        return lambda y: loss(y, shifted(y))


class ScoreFunction(Sampler):
    """Discrete or otherwise non-differentiable draws, with their log density `log_prob(params, i, x, z)`.

    w_i = ∇ℓ_i + (ℓ_i − b) ∇ log p_i, where the baseline b is a running mean of the player's earlier losses.
    """

    log_prob: Callable[..., Any]
    smooth: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.function(self.log_prob, "ScoreFunction's log_prob", "(params, i, x, z) -> scalar")

    def objective(self, loss: Loss, draw: Draw) -> Objective:
        advantage = loss(draw.x, draw.z) - draw.baseline
        return lambda y: loss(y, draw.z) + advantage * self.log_prob(draw.params, draw.i, y, draw.z)


class BlackBox(Sampler):
    """Draws only: `sample(params, i, x, key)`. For the methods that need no derivative of the distribution."""

    smooth: ClassVar[bool] = False

"""How each player's data depends on the joint action, and the gradient estimate w that follows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks
from jaxgames.problem.players import row
from jaxgames.tracing.arrays import is_float
from jaxgames.tracing.hashes import SharedKey, drawn
from jaxgames.tracing.node import Node
from jaxgames.types import JointAction, Key, Numbers, Observation, Params, Player, PyTree, Shapes, Validity

Loss = Callable[[JointAction, Observation], jax.Array]
Objective = Callable[[JointAction], jax.Array]
PlayerFunction = Callable[[Params, Player, JointAction, PyTree], PyTree]
SAMPLE_SIGNATURE = "(params, i, x, key) -> observation"


class Draw(NamedTuple):
    """Player `i` saw `z` when `x` was deployed. `key` is None for data that came from outside."""

    params: Params
    i: Player
    x: JointAction
    z: Observation
    key: Key | SharedKey | None
    baseline: Numbers


def batch_mean(function: Callable[..., jax.Array], *batches: PyTree) -> jax.Array:
    """The mean of `function` over the first axis of its arguments."""
    leaves = jax.tree.leaves(batches)
    if not leaves or len(leaves[0]) == 1:
        return function(*row(batches, 0))
    return jax.vmap(function)(*batches).mean(0)


def updated_baseline(baseline: jax.Array, loss: jax.Array, step: jax.Array) -> jax.Array:
    """A running mean of about the last twenty losses: recent enough to follow x, and adding 3% of variance."""
    return baseline + (loss - baseline) * jnp.maximum(1 / (step + 1), 0.05)


class Distribution(Node):
    """Subclass this, declare the numbers as annotated fields, and write `sample(self, params, i, x, key)`.

    By default w comes from autodiff through `sample`. For draws that are not differentiable in `x`, also write
    `log_prob(self, params, i, x, z)`, or set `differentiable = False` if you can only draw.

    Attributes:
        shared: whether all players get one key. Otherwise they draw independently.

    Example:
        >>> class Demand(jg.Distribution):
        ...     slope: float
        ...     def sample(self, params, i, x, key):
        ...         return 10 - self.slope * x[i] + jax.random.normal(key)
        >>> jg.Game(lambda params, i, x, z: -z * x[i], Demand(2.0), x0=np.zeros(2)).has_gradient
        True
    """

    shared: bool = dataclasses.field(default=False, kw_only=True)
    differentiable: ClassVar[bool] = True

    if TYPE_CHECKING:

        @property
        def sample(self) -> PlayerFunction: ...
        @property
        def log_prob(self) -> PlayerFunction | None: ...
        @property
        def is_checked(self) -> bool: ...
    else:
        log_prob, is_checked = None, True

    @property
    def smooth(self) -> bool:
        """Whether autodiff may pass through a draw."""
        return self.differentiable and self.log_prob is None

    @property
    def has_gradient(self) -> bool:
        return self.differentiable or self.log_prob is not None

    @property
    def lists_players(self) -> bool:
        """Whether `i` must be a Python int, because each player has an entry of its own."""
        return False

    def observation_shape(self, i: int, dtype: np.dtype) -> Shapes:
        """The shapes of one draw, if the library's own code says all about it. Otherwise None, and it is traced."""
        return None

    def with_functions(self, change: Callable[[PlayerFunction, str], PlayerFunction]) -> "Distribution":
        """A distribution of the same kind, made of `change(function, its name)` for `sample` and any `log_prob`."""
        sample = change(self.sample, "sample")
        if self.log_prob is not None:
            return ScoreFunction(sample, change(self.log_prob, "log_prob"), shared=self.shared)
        if self.differentiable:
            return Reparameterized(sample, shared=self.shared, check=self.is_checked)
        return BlackBox(sample, shared=self.shared)

    def moved(self, params: Params, i: Player, x: JointAction, z: Observation) -> Observation:
        """For a draw with a density: `z`, with any part that follows x smoothly computed at this x."""
        return z

    def objective(self, loss: Loss, draw: Draw) -> Objective:
        """A function of the joint action whose gradient in player i's action, at `draw.x`, is w_i."""
        if (log_prob := self.log_prob) is not None:
            params, i, advantage = draw.params, draw.i, loss(draw.x, draw.z) - draw.baseline
            return lambda y: loss(y, self.moved(params, i, y, draw.z)) + advantage * log_prob(params, i, y, draw.z)
        if (key := draw.key) is not None:
            return lambda y: loss(y, drawn(functools.partial(self.sample, draw.params, draw.i, y), key))

        # The noise behind outside data is unknown; where it is additive, any key gives the same shift.
        def shifted(y: JointAction) -> Observation:
            there, here = (self.sample(draw.params, draw.i, at, jax.random.key(0)) for at in (y, draw.x))
            return jax.tree.map(lambda z, a, b: z + (a - b) if is_float(z) else z, draw.z, there, here)

        return lambda y: loss(y, shifted(y))

    def objective_in(self, params: Params, loss: Loss, moved_loss: Loss, draw: Draw) -> jax.Array:
        """A number whose gradient in `params`, at `draw.params`, is unbiased. `moved_loss` is `loss` with `params`."""
        if (log_prob := self.log_prob) is None:
            assert draw.key is not None
            return moved_loss(draw.x, drawn(functools.partial(self.sample, params, draw.i, draw.x), draw.key))
        advantage = loss(draw.x, draw.z) - draw.baseline
        return moved_loss(draw.x, draw.z) + advantage * log_prob(params, draw.i, draw.x, draw.z)

    @property
    def why_no_gradient(self) -> str:
        return "a BlackBox"

    def check(self) -> Validity:
        """Raise for a bad concrete number, and return whether the traced ones are good."""
        return True

    def check_fits(self, x0: JointAction) -> None:
        """Raise if the distribution does not fit this joint action."""
        checks.function(getattr(self, "sample", None), f"{type(self).__name__}'s sample", SAMPLE_SIGNATURE)


class NoData(Distribution):
    def sample(self, params: Params, i: Player, x: JointAction, key: Key) -> None:
        return None

    def objective(self, loss: Loss, draw: Draw) -> Objective:
        return lambda y: loss(y, draw.z)


class _FromFunction(Distribution):
    sample: PlayerFunction

    def __post_init__(self) -> None:
        checks.function(self.sample, f"{type(self).__name__}'s sample", SAMPLE_SIGNATURE)


class Reparameterized(_FromFunction):
    """`sample(params, i, x, key)` draws player i's observation and is differentiable in `x`.

    A method that uses w is refused if autodiff would miss a jump of the data or the loss. With `check=False` it runs
    all the same, on the biased gradient, as some published methods do.

    Example:
        >>> demand = jg.Reparameterized(lambda params, i, x, key: 10 - 2 * x[i] + jax.random.normal(key))
        >>> print(jg.expected_loss(jg.Game(lambda params, i, x, z: -z * x[i], demand, x0=[0]), [1.0]))
        [-8.]
    """

    is_checked: bool = dataclasses.field(default=True, kw_only=True)

    # Written out, because a field named `check` would hide the method of that name.
    def __init__(self, sample: PlayerFunction, *, shared: bool = False, check: bool = True) -> None:
        checks.instance(check, "Reparameterized's check", bool, "True or False")
        self._set(sample=sample, shared=shared, is_checked=check)
        self.__post_init__()


class ScoreFunction(_FromFunction):
    """Discrete or otherwise non-differentiable draws, with their log density `log_prob(params, i, x, z)`.

    w_i = ∇ℓ_i + (ℓ_i − b) ∇ log p_i, where the baseline b is a running mean of the player's earlier losses.

    Example:
        >>> visits = jg.ScoreFunction(
        ...     lambda params, i, x, key: jax.random.poisson(key, jnp.exp(-x[i])),
        ...     lambda params, i, x, z: jax.scipy.stats.poisson.logpmf(z, jnp.exp(-x[i])),
        ... )
        >>> jg.Game(lambda params, i, x, z: -z * x[i], visits, x0=np.zeros(2)).has_gradient
        True
    """

    log_prob: PlayerFunction

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.function(self.log_prob, "ScoreFunction's log_prob", "(params, i, x, z) -> scalar")


class PartlySmooth(ScoreFunction):
    """Draws with a density, beside a part that is a smooth function of x, as the state is in a long run."""

    moved: PlayerFunction = dataclasses.field(kw_only=True)  # type: ignore[assignment]

    def with_functions(self, change: Callable[[PlayerFunction, str], PlayerFunction]) -> "PartlySmooth":
        return self.unchecked(**{name: change(getattr(self, name), name) for name in ("sample", "log_prob", "moved")})


class BlackBox(_FromFunction):
    """Draws only: `sample(params, i, x, key)`. For the methods that need no derivative of the distribution.

    Example:
        >>> visits = jg.BlackBox(lambda params, i, x, key: jax.random.poisson(key, jnp.exp(-x[i])))
        >>> jg.Game(lambda params, i, x, z: -z * x[i], visits, x0=np.zeros(2)).has_gradient
        False
    """

    differentiable: ClassVar[bool] = False


class Stepwise(BlackBox):
    """A sampler that was given as `Reparameterized`, but whose result at `path` depends on x only through a step."""

    path: str

    @property
    def why_no_gradient(self) -> str:
        return (
            f"a Reparameterized sample that is not differentiable in x: z{self.path} depends on x only through a step "
            "(a Bernoulli, Poisson or categorical draw, or rounding), so autodiff would find the wrong point. Use "
            "jg.ScoreFunction(sample, log_prob), or Reparameterized(sample, check=False) to accept the bias"
        )

"""Feasible sets. Each describes one player's action, which may be any pytree."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks
from jaxgames.problem.players import add_scaled, squared_norm, subtract, unvector, vector
from jaxgames.tracing.node import Node
from jaxgames.types import Action, Numbers, Player, PyTree, Validity

__all__ = ["Ball", "Box", "Projection", "Set", "Simplex"]
# Up to so many entries, comparing all pairs is faster than sorting.
_MOST_COMPARED = 64


def float_tree(value: PyTree, name: str) -> PyTree:
    """A number, an array (a list of numbers is one) or a pytree of them."""

    def is_array(part: PyTree) -> bool:
        return type(part) in (list, tuple) and all(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(part))

    if value is None:
        raise TypeError(f"{name} must be a number or an array, got None; an open side is jnp.inf or -jnp.inf")
    if type(value) in (int, float, np.ndarray):
        return checks.floats(value, name)
    return jax.tree.map(lambda part: checks.floats(part, name), value, is_leaf=is_array)


def like_action(value: PyTree, action: Action, name: str) -> Action:
    """`value` with the structure and shapes of `action`."""

    def fit(part: PyTree, leaf: Numbers) -> Any:
        return checks.numpy_for(part).broadcast_to(part, np.shape(leaf))

    try:
        return jax.tree.map(lambda part, branch: jax.tree.map(lambda leaf: fit(part, leaf), branch), value, action)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must fit one player's action, of shape {checks.shapes(action)}, got {checks.shapes(value)}; "
            "wrap a set or penalty whose arrays have a player axis in jg.per_player"
        ) from error


def no_interior(kind: str) -> ValueError:
    return ValueError(
        f"derivative-free play explores a ball around each action, and cannot form the inner set of a {kind}; use a "
        "Box, a Ball or a set with `shrunk` and `inradius`, or another method"
    )


class Set(Node):
    """A closed convex set. Subclass this, declare the numbers as annotated fields, and write `nearest`.

    Derivative-free play also needs `shrunk` and `inradius`.

    Attributes:
        separable: whether each coordinate is projected alone, which lets the solver scale them apart.
        is_everything, is_nonnegative: whether the set is known to hold all actions, or none with a negative entry.
        simplex_total: what the entries add up to, if the set is a simplex; else None.

    Example:
        >>> class Positive(jg.sets.Set):
        ...     def nearest(self, action):
        ...         return jnp.maximum(action, 0)
        >>> print(Positive().project(jnp.array([-1.0, 2.0])))
        [0. 2.]
    """

    separable: ClassVar[bool] = False
    is_everything: ClassVar[bool] = False
    is_nonnegative: ClassVar[bool] = False

    @property
    def simplex_total(self) -> Numbers:
        return None

    def project(self, action: Action) -> Action:
        """The nearest point of the set. A non-finite action stays non-finite, so that divergence shows."""
        return jax.tree.map(lambda inside, given: inside + 0 * given, self.nearest(action), action)

    def nearest(self, action: Action) -> Action:
        """The point of the set that is nearest to one player's action."""
        raise NotImplementedError(f"{type(self).__name__} must define nearest(self, action)")

    def of_player(self, i: Player) -> "Set":
        return self

    def along(self, gradient: Action) -> Action:
        """The gradient, without any part that the projection would always take away."""
        return gradient

    def scatter(self, around: Action, offsets: jax.Array) -> jax.Array:
        """A flat point for each vector of `offsets` in [−1, 1]: across the set if that is known to be bounded."""
        return vector(around) + (1 + jnp.abs(vector(around))) * offsets

    @property
    def has_interior(self) -> bool:
        return type(self).inradius is not Set.inradius and type(self).shrunk is not Set.shrunk

    def shrunk(self, margin: Numbers) -> "Set":
        """The points whose whole ball of radius `margin` lies in the set."""
        raise NotImplementedError

    def inradius(self) -> Numbers:
        """The radius of the largest ball that fits inside."""
        raise no_interior(type(self).__name__)

    def check(self) -> Validity:
        return True

    def check_fits(self, action: Action) -> None:
        """Raise if the set's arrays do not fit this action."""


class Box(Set):
    """lower ≤ x ≤ upper. A bound is a number, an array or a pytree like the action, and may be infinite.

    Example:
        >>> print(jg.sets.Box(0, 1).project(jnp.array([0.5, 2.0])))
        [0.5 1. ]
    """

    lower: PyTree
    upper: PyTree
    separable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set(lower=float_tree(self.lower, "Box's lower"), upper=float_tree(self.upper, "Box's upper"))
        self.check()

    def _bounds(self) -> list[tuple[Any, Any]]:
        if type(self.lower) is type(self.upper) is np.ndarray and self.lower.shape == self.upper.shape:
            return [(self.lower, self.upper)]
        lower, upper = jax.tree.leaves(self.lower), jax.tree.leaves(self.upper)
        try:
            if len(lower) < len(upper):
                lower = jax.tree.leaves(jax.tree.broadcast(self.lower, self.upper))
            elif len(upper) < len(lower):
                upper = jax.tree.leaves(jax.tree.broadcast(self.upper, self.lower))
            return [checks.numpy_for(pair).broadcast_arrays(*pair) for pair in zip(lower, upper, strict=True)]
        except ValueError as error:
            got = f"{checks.shapes(self.lower)} and {checks.shapes(self.upper)}"
            raise ValueError(f"Box's lower and upper must have matching shapes, got {got}") from error

    def check(self) -> Validity:
        valid: Validity = True
        for lower, upper in self._bounds():
            holds = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
            valid &= checks.require(holds, "Box's lower", "at most its upper, or the box is empty", lower)
        return valid

    def check_fits(self, action: Action) -> None:
        for name, bound in (("Box's lower", self.lower), ("Box's upper", self.upper)):
            if getattr(bound, "shape", None) != ():
                like_action(bound, action, name)

    def nearest(self, action: Action) -> Action:
        # Faster than jnp.clip on a CPU, and its derivative on the boundary is that of the inside.
        def clip(x: Numbers, lower: PyTree, upper: PyTree) -> Numbers:
            x = jnp.where(x < lower, lower, x)
            return jnp.where(x > upper, upper, x)

        return jax.tree.map(
            clip, action, like_action(self.lower, action, "lower"), like_action(self.upper, action, "upper")
        )

    def scatter(self, around: Action, offsets: jax.Array) -> jax.Array:
        lower, upper = (vector(like_action(bound, around, "bound")) for bound in (self.lower, self.upper))
        across = (lower + upper) / 2 + (upper - lower) / 2 * offsets
        return jnp.where(jnp.isfinite(across), across, super().scatter(around, offsets))

    def shrunk(self, margin: Numbers) -> "Box":
        lower = jax.tree.map(lambda bound: bound + margin, self.lower)
        return self.unchecked(lower=lower, upper=jax.tree.map(lambda bound: bound - margin, self.upper))

    def inradius(self) -> Numbers:
        halves = [(upper - lower).min() / 2 for lower, upper in self._bounds()]
        return functools.reduce(checks.numpy_for(*halves).minimum, halves)


class Ball(Set):
    """‖x − center‖ ≤ radius, in the Euclidean norm over all leaves of the action.

    Example:
        >>> print(jg.sets.Ball(5).project(jnp.array([6.0, 8.0])).round(2))
        [3. 4.]
    """

    radius: Numbers
    center: PyTree = 0.0

    def __post_init__(self) -> None:
        self._set(radius=checks.floats(self.radius, "Ball's radius"), center=float_tree(self.center, "Ball's center"))
        self.check()

    def check(self) -> Validity:
        valid = checks.require(self.radius >= 0, "Ball's radius", "zero or more", self.radius)
        for leaf in jax.tree.leaves(self.center):
            valid &= checks.finite(leaf, "Ball's center")
        return valid

    def check_fits(self, action: Action) -> None:
        checks.scalar(self.radius, "Ball's radius (use jg.per_player for one each)")
        like_action(self.center, action, "Ball's center")

    def nearest(self, action: Action) -> Action:
        center = like_action(self.center, action, "center")
        offset = subtract(action, center)
        # In units of the largest entry, the squares neither overflow nor vanish.
        unit = jax.lax.stop_gradient(jnp.max(jnp.abs(vector(offset))))
        unit = jnp.clip(unit, jnp.finfo(unit.dtype).tiny, 1 / jnp.finfo(unit.dtype).tiny / 4)
        squared = squared_norm(jax.tree.map(lambda leaf: leaf / unit, offset))
        outside = jnp.sqrt(jax.lax.stop_gradient(squared)) * unit > self.radius
        scale = jnp.where(outside, self.radius, 0) * jax.lax.rsqrt(jnp.where(outside, squared, 1))
        boundary = add_scaled(center, scale, jax.tree.map(lambda leaf: leaf / unit, offset))
        return jax.tree.map(lambda edge, inside: jnp.where(outside, edge, inside), boundary, action)

    def scatter(self, around: Action, offsets: jax.Array) -> jax.Array:
        across = vector(like_action(self.center, around, "center")) + self.radius * offsets
        return jnp.where(jnp.isfinite(across), across, super().scatter(around, offsets))

    def shrunk(self, margin: Numbers) -> "Ball":
        return self.unchecked(radius=self.radius - margin)

    def inradius(self) -> Numbers:
        return self.radius


def _simplex_threshold(values: jax.Array, total: Numbers) -> jax.Array:
    """The largest (sum of the k largest values − total) / k."""
    if len(values) > _MOST_COMPARED:
        counts = jnp.arange(1, len(values) + 1, dtype=values.dtype)
        return jnp.max((jnp.cumsum(-jnp.sort(-values)) - total) / counts)
    # Written apart, the two sums need no stored table of comparisons.
    excess = jnp.maximum(values[:, None] - values[None], 0).sum(0)
    counts = jnp.where(values[:, None] >= values[None], jnp.ones((), values.dtype), 0).sum(0)
    return jnp.max(values + (excess - total) / counts)


class Simplex(Set):
    """x ≥ 0 with entries that add up to `total`.

    Example:
        >>> print(jg.sets.Simplex().project(jnp.array([1.0, 0.5, -1.0])))
        [0.75 0.25 0.  ]
    """

    total: Numbers = 1.0

    @property
    def simplex_total(self) -> Numbers:
        return self.total

    is_nonnegative: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set(total=checks.floats(self.total, "Simplex's total"))
        self.check()

    def check(self) -> Validity:
        return checks.positive(self.total, "Simplex's total")

    def check_fits(self, action: Action) -> None:
        checks.scalar(self.total, "Simplex's total (use jg.per_player for one each)")

    def along(self, gradient: Action) -> Action:
        mean = vector(gradient).mean()
        return jax.tree.map(lambda leaf: leaf - mean, gradient)

    def nearest(self, action: Action) -> Action:
        flat = vector(action)
        # The answer ignores a common shift, and large entries would swallow `total` in rounding.
        flat -= jax.lax.stop_gradient(jnp.max(flat))
        threshold = _simplex_threshold(jax.lax.stop_gradient(flat), self.total)
        support = flat >= threshold
        shift = (jnp.sum(jnp.where(support, flat, 0)) - self.total) / jnp.sum(support, dtype=flat.dtype)
        return unvector(jnp.where(support & (flat >= shift), flat - shift, 0), action)


class Projection(Set):
    """A set given by `function(action)`, which returns the nearest feasible action.

    Example:
        >>> print(jg.sets.Projection(jax.nn.relu).project(jnp.array([-1.0, 2.0])))
        [0. 2.]
    """

    function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        checks.function(self.function, "Projection's function", "(action) -> action")

    def nearest(self, action: Action) -> Action:
        return self.function(action)


class Everywhere(Set):
    """No constraint."""

    separable: ClassVar[bool] = True
    is_everything: ClassVar[bool] = True

    def nearest(self, action: Action) -> Action:
        return action

    project = nearest

    def shrunk(self, margin: Numbers) -> "Everywhere":
        return self

    def inradius(self) -> Numbers:
        return np.inf

"""The slopes of a sampled field with kinks. It is a staircase, so autodiff sees only the flat treads."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgames.equilibria.expectation import GROUPS, Group
from jaxgames.equilibria.inequality import finite_or_zero, first_positive
from jaxgames.equilibria.linearization import in_batches

# field(x, group), on vectors.
GroupField = Callable[[jax.Array, Group], jax.Array]
# The widths are tuned in so many rounds, each on a few groups of draws.
_ROUNDS, _TUNING_GROUPS = 7, 4


def by_group(field: GroupField, x: jax.Array, first: int = 0, count: int = GROUPS) -> jax.Array:
    # Recomputing a group is cheaper than keeping every group's intermediates for a derivative.
    return jax.lax.map(jax.checkpoint(lambda group: field(x, group)), first + jnp.arange(count, dtype=jnp.int32))


def secant_slopes(field: GroupField, x: jax.Array, rise: jax.Array) -> jax.Array:
    """The Jacobian of the trend, from secants over which each coordinate's own field changes by about `rise`."""
    index = jnp.arange(len(x), dtype=jnp.int32)

    def changes(widths: jax.Array, groups: jax.Array) -> jax.Array:
        """Half of F(x + w) − F(x − w), with a row for each coordinate that moves."""

        def add_group(group: jax.Array, total: jax.Array) -> jax.Array:
            def moved(k: jax.Array) -> jax.Array:
                return field(x + jnp.where(index == k // 2, jnp.where(k % 2 == 0, widths, -widths), 0), group)

            ends = in_batches(moved, jnp.arange(2 * len(x), dtype=jnp.int32), 64)
            return total + (ends[::2] - ends[1::2]) / 2

        zero = jnp.zeros((len(x), len(x)), x.dtype)
        return jax.lax.fori_loop(jnp.int32(0), groups, add_group, zero) / groups.astype(x.dtype)

    first = 0.03 * first_positive(jnp.abs(x), jnp.abs(x).max())

    def tune(number: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        widths, is_last = now[0], number == _ROUNDS
        rows = changes(widths, jnp.where(is_last, GROUPS, _TUNING_GROUPS).astype(jnp.int32))
        own = jnp.abs(jnp.diag(rows))
        tuned = widths * jnp.where(jnp.isfinite(rows).all(1), jnp.clip(rise / own, 1 / 8, 8), 1 / 8)
        # Without noise or a slope of its own, a coordinate has nothing to tune by.
        is_blind = (rise == 0) | ((own == 0) & (number == _ROUNDS - 1))
        return jnp.where(is_blind, first, tuned), finite_or_zero(rows / widths[:, None]).T

    return jax.lax.fori_loop(0, _ROUNDS + 1, tune, (first, jnp.zeros((len(x), len(x)), x.dtype)))[1]

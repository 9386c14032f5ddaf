"""Cheap attempts at a solution, for a solver that runs in every step of a loop. Each says whether it succeeded."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgames.equilibria.inequality import Inequality
from jaxgames.equilibria.linearization import Linearization

# Up to this size, multiplying by an inverse costs less than a few evaluations of the field.
_LARGEST_INVERSE = 32
_MOST_DESCENTS = 60


class _Descent(NamedTuple):
    x: jax.Array
    value: jax.Array
    length: jax.Array
    steps: jax.Array


def _solves(local: Linearization, x: jax.Array, value: jax.Array, start: jax.Array, leeway: float = 1) -> jax.Array:
    residual = local.problem.residual(x, value / local.stiffness)
    return local.problem.is_negligible(residual / leeway, local.scale(jnp.abs(x) + jnp.abs(start)))


def _by_inverse(problem: Inequality, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One projected Newton step. When the same Jacobian recurs in a loop, its inverse is computed only once."""
    local = Linearization(problem, start)
    x = problem.project(start - jnp.linalg.inv(local.matrix) @ local.value)
    return x, _solves(local, x, problem.field(x), start) & ~local.concave.any()


def _by_descent(problem: Inequality, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Projected gradient steps of the Barzilai-Borwein length, which need no Jacobian."""
    local = Linearization(problem, start, dense=False)

    def is_going(now: _Descent) -> jax.Array:
        return ~_solves(local, now.x, now.value, start) & (now.length > 0) & (now.steps < _MOST_DESCENTS)

    def descend(now: _Descent) -> _Descent:
        x = problem.project(now.x - now.length * now.value / local.stiffness)
        value = problem.field(x)
        change = value - now.value
        # What a bound holds still says nothing about the length.
        curvature = jnp.where(x == now.x, 0, change) @ (change / local.stiffness)
        length = (x - now.x) @ change / curvature
        return _Descent(x, value, jnp.where(length < 0, 1, length), now.steps + 1)

    first = descend(_Descent(start, local.value, jnp.ones((), start.dtype), jnp.int32(0)))
    found = jax.lax.while_loop(is_going, descend, first)
    # The curvature may be another here than at the start, so the verdict rests on a new measurement.
    there = local if problem.is_affine else Linearization(problem, found.x, dense=False)
    return found.x, _solves(there, found.x, found.value, start, leeway=10)


def guess(problem: Inequality, start: jax.Array) -> tuple[jax.Array, Any]:
    """Arguments for `find_root`: a solution and True, or `start` and False."""
    attempt = _by_inverse if len(start) <= _LARGEST_INVERSE and problem.is_affine else _by_descent
    x, solved = attempt(*jax.lax.stop_gradient((problem, start)))
    return jnp.where(solved, x, start), solved

"""Tell a minimum from a maximum, a saddle or an inflection."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.linearization import finite_or_zero, matrix_of

Function = Callable[[jax.Array], jax.Array]
_LARGEST_DENSE, _KRYLOV_SIZE = 256, 48


def _lowest_mode(linear: Function, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues of a symmetric operator, on a Krylov subspace if it is large, and the lowest one's vector."""
    if len(like) <= _LARGEST_DENSE:
        values, vectors = jnp.linalg.eigh(matrix_of(linear, like))
        return values, vectors[:, 0]

    def extend(carry: tuple[jax.Array, jax.Array], k: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        basis, v = carry
        for _ in range(2):
            v = v - (basis @ v) @ basis
            v = finite_or_zero(v / jnp.linalg.norm(v))
        image = linear(v)
        return (basis.at[k].set(v), image), image

    first = jnp.asarray(np.random.default_rng(0).normal(size=len(like)), like.dtype)
    empty = jnp.zeros((_KRYLOV_SIZE, len(like)), like.dtype)
    (basis, _), images = jax.lax.scan(extend, (empty, first), jnp.arange(_KRYLOV_SIZE))
    values, vectors = jnp.linalg.eigh(basis @ images.T)
    return values, vectors[:, 0] @ basis


def is_minimum(gradient: Function, project: Function, x: jax.Array, step: jax.Array, quadratic: bool) -> jax.Array:
    """Whether a stationary point is a local minimum on the feasible set. `step` is the solver's natural step size."""
    slope, hessian = jax.linearize(gradient, x)
    _, free = jax.linearize(project, x - step * slope)
    unit, eps = jnp.sqrt(step), float(jnp.finfo(x.dtype).eps)

    def curvature(v: jax.Array) -> jax.Array:
        # The Hessian along the directions that the constraints leave free, plus the curvature of the boundary.
        v = free(v)
        return free(unit * finite_or_zero(hessian(unit * v))) + v - free(v)

    values, direction = _lowest_mode(curvature, x)
    convex = values[0] >= -(eps**0.5) * (1 + jnp.abs(values).max())
    if quadratic:
        return convex

    # Second derivatives miss x³ and −x⁴ at zero, so also look whether the loss keeps falling on one side.
    direction = unit * direction
    direction = finite_or_zero(direction / jnp.abs(direction).max()) * (1 + jnp.abs(x).max())

    def falls(distance: jax.Array) -> jax.Array:
        move = project(x + distance * direction) - x
        there = gradient(x + move)
        rounding = 100 * eps * (jnp.abs(there) + jnp.abs(slope) + jnp.abs(x) / step) @ jnp.abs(move)
        return (there @ move < -rounding) & ((there - slope) @ move < -rounding)

    downhill = jax.vmap(falls)(jnp.array([1e-3, 1e-2, -1e-3, -1e-2], x.dtype)).reshape(2, 2)
    return convex & ~downhill.all(1).any()

"""The least eigenvalue of a symmetric matrix whose rows are in very different units."""

import jax
import jax.numpy as jnp

from jaxgames.equilibria.inequality import epsilon, first_positive

_BISECTIONS = 24


def least_eigenvalue(matrix: jax.Array, sizes: jax.Array) -> jax.Array:
    """Of the matrix's symmetric part. It is zero if rounding errors in a diagonal of these `sizes` could make it so.

    `eigvalsh` errs by a rounding of the largest eigenvalue. A Cholesky factorisation does not mind units, so where that
    error matters, it is asked which shifts leave the matrix positive definite.
    """
    symmetric, eps = (matrix + matrix.T) / 2, epsilon(matrix)
    rough = jnp.linalg.eigvalsh(symmetric)
    fixed, sizes, error = jax.lax.stop_gradient((symmetric, sizes, 1000 * eps * jnp.abs(rough).max()))
    is_unsure = jnp.abs(rough[0]) < 10 * error

    def is_definite(shift: jax.Array) -> jax.Array:
        unit = jax.lax.rsqrt(first_positive(sizes, sizes.max()))
        return jnp.isfinite(jnp.linalg.cholesky(unit[:, None] * (fixed - jnp.diag(shift)) * unit[None])).all()

    def refined() -> jax.Array:
        noise = 30 * eps * first_positive(sizes, sizes.max())
        is_positive, is_not_negative = jax.lax.map(is_definite, jnp.stack([noise, -noise]))
        sign = jnp.where(is_positive, 1, -1).astype(matrix.dtype)

        def bisect(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = jnp.sqrt(bounds[0]) * jnp.sqrt(bounds[1])
            is_larger = is_definite(jnp.full_like(sizes, sign * middle)) == is_positive
            return jnp.where(is_larger, middle, bounds[0]), jnp.where(is_larger, bounds[1], middle)

        size = jax.lax.fori_loop(0, _BISECTIONS, bisect, (noise.min() / 100, 11 * error))[0]
        return jnp.where(is_positive | ~is_not_negative, sign * size, 0)

    return jax.lax.cond(is_unsure, refined, lambda: rough[0])

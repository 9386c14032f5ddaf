"""Least squares: all at once, and recursively."""

import functools

import jax
import jax.numpy as jnp

from jaxgames.types import Numbers


def least_squares(regressors: jax.Array, responses: jax.Array, resolution: Numbers = 0) -> jax.Array:
    """regressors⁺ responses, both with a row for each observation.

    A ridge stands in for the pseudo-inverse, whose SVD cannot run for many runs at once. It drops the directions that
    rounding cannot resolve, and those in which the regressors vary by less than `resolution`.
    """
    is_tall, limits = len(regressors) >= regressors.shape[1], jnp.finfo(regressors.dtype)
    # Accelerators would otherwise multiply in a precision that is coarser than the ridge.
    product = functools.partial(jnp.matmul, precision="highest")
    gram = product(regressors.T, regressors) if is_tall else product(regressors, regressors.T)
    ridge = limits.eps ** (2 / 3) * jnp.diagonal(gram).max() + resolution**2 + limits.tiny**0.5
    factor = jnp.linalg.cholesky(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype), symmetrize_input=False), True
    if is_tall:
        return jax.scipy.linalg.cho_solve(factor, product(regressors.T, responses))
    return product(regressors.T, jax.scipy.linalg.cho_solve(factor, responses))


def regression(regressors: jax.Array, responses: jax.Array) -> jax.Array:
    """The slopes of `least_squares` with an intercept, whatever the units of each regressor."""

    def centred(rows: jax.Array) -> jax.Array:
        # From the first row, so that a constant column becomes exactly zero.
        return (rows - rows[:1]) - (rows - rows[:1]).mean(0, keepdims=True)

    regressors = centred(regressors)
    squares = jnp.sum(regressors**2, 0)
    units = jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))
    return units[:, None] * least_squares(regressors * units[None], centred(responses))


def update_root(
    root: jax.Array, prior: jax.Array, centered: jax.Array, weight: Numbers, discount: Numbers
) -> list[jax.Array]:
    """Add one centred regressor to the scatter matrix, by Potter's update, in which float32 stays positive definite.

    Args:
        root: S, with S Sᵀ the inverse of the scatter matrix so far.
        prior: the norm that each row of S started with.
        centered: the new regressor minus the mean of the earlier ones.
        weight: its weight in the scatter matrix.
        discount: the weight that the earlier ones keep, or None for all of it.

    Returns:
        The new root, and the gain by which the prediction error enters the coefficients.
    """
    if discount is not None:
        # Where nothing varies, forgetting would blow the root up; it stops at the prior.
        growth = jnp.minimum(jax.lax.rsqrt(discount), prior / jnp.linalg.norm(root, axis=1))
        root = root * growth[:, None]
    whitened = centered @ root
    direction = root @ whitened
    share = 1 / (1 + weight * whitened @ whitened)
    gain = weight * share * direction
    return [root - jnp.outer(gain / (1 + jnp.sqrt(share)), whitened), gain]

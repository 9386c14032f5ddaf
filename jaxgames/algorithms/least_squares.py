"""Recursive least squares with an intercept, in square-root form so that float32 stays positive definite."""

import jax
import jax.numpy as jnp

from jaxgames.types import Numbers


def update_root(
    root: jax.Array, prior: jax.Array, centered: jax.Array, weight: Numbers, discount: Numbers
) -> list[jax.Array]:
    """Add one centred regressor to the scatter matrix, by Potter's update.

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

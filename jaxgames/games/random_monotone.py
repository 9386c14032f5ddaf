"""Random affine games with chosen constants and a known equilibrium."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgames as jg
from jaxgames import checks
from jaxgames.types import Params, Player


def _loss(params: Params, i: Player, x: jax.Array, z: jax.Array) -> jax.Array:
    own = x[i]
    return own @ (0.5 * params["curvature"][i] @ own + jnp.einsum("jab,jb->a", params["coupling"][i], x) + z)


def _matrix(blocks: jax.Array) -> jax.Array:
    players, _, dimension, _ = blocks.shape
    return blocks.swapaxes(1, 2).reshape(players * dimension, -1)


def random_monotone(
    key: jax.Array,
    players: int = 2,
    dimension: int = 3,
    *,
    rho: float = 0.25,
    condition: float = 4.0,
    noise: float = 1.0,
    rotation: float = 0.5,
) -> jg.Game:
    """An unconstrained game with ℓ_i = ½ x_iᵀQ_i x_i + x_iᵀ Σ_j C_ij x_j + x_iᵀz_i, where z_i is a location family.

    α = 1, and for `rho` < 1/2 the modulus is at least 1 − 2 `rho`. The Nash point is `game.params["equilibrium"]`, with
    standard normal entries.

    Args:
        rho: the ρ of Theorem 1.
        condition: the largest eigenvalue of any Q_i; the smallest is 1.
        noise: the standard deviation of each entry of z_i.
        rotation: the spectral norm of C, which is skew-symmetric and so makes the players circle.

    Example:
        >>> game = jg.games.random_monotone(jax.random.key(0), players=2, dimension=3)
        >>> game.params["equilibrium"].shape
        (2, 3)
    """
    n, d = checks.count(players, "players"), checks.count(dimension, "dimension")
    numbers = {"rho": rho, "condition": condition, "noise": noise, "rotation": rotation}
    rho, condition, noise, rotation = (checks.scalar(value, name) for name, value in numbers.items())
    for name in numbers:
        checks.positive(numbers[name], name, or_zero=True)
    checks.require(condition >= 1, "condition", "at least 1", condition)
    shapes = (n, d, d), (n, n, d, d), (n, n, d, d), (n, d), (n * d,)
    draws = map(jax.random.normal, jax.random.split(key, len(shapes)), shapes)
    axes, coupling, effects, equilibrium, order = draws

    with jax.default_matmul_precision("highest"):
        axes = jnp.linalg.qr(axes)[0]
        spectrum = (condition ** jnp.linspace(0, 1, n * d))[jnp.argsort(order)].reshape(n, d)
        curvature = jnp.einsum("iak,ik,ibk->iab", axes, spectrum, axes)
        coupling = (coupling - coupling.transpose(1, 0, 3, 2)) * jnp.asarray(1 - np.eye(n))[..., None, None]
        coupling *= rotation / (jnp.linalg.norm(_matrix(coupling), 2) if n > 1 else 1)
        gamma = jax.lax.map(lambda rows: jnp.linalg.norm(rows, 2), _matrix(effects).reshape(n, d, -1))
        effects *= (rho / n**0.5 / gamma)[:, None, None, None]
        # The mean that makes the expected gradient vanish at the chosen point.
        own = curvature + jnp.einsum("iiab->iba", effects)
        mean = -jnp.einsum("iab,ib->ia", own, equilibrium) - jnp.einsum("ijab,jb->ia", coupling + effects, equilibrium)
    params = {"curvature": curvature, "coupling": coupling, "equilibrium": equilibrium}
    return jg.Game(_loss, jg.LocationFamily(jg.Normal(mean, noise), effects), x0=np.zeros((n, d)), params=params)

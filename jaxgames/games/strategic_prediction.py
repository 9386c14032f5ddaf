"""Forecasters whose forecasts move the outcomes."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgames as jg
from jaxgames import checks
from jaxgames.types import Observation, Params, Player


def _loss(params: Params, i: Player, x: jax.Array, z: Observation) -> jax.Array:
    features, outcomes = z
    return 0.5 * jnp.sum((outcomes - x[i] @ features) ** 2) + 0.5 * params["regularization"] * x[i] @ x[i]


def _sample(params: Params, i: Player, x: jax.Array, key: jax.Array) -> Observation:
    effects = params["effects"][i]
    draws = jax.random.normal(key, (x.shape[1] + 1, effects.shape[1]), x.dtype)
    features = params["feature_mean"] + draws[:-1]
    return features, params["truth"] @ features + jnp.einsum("jmd,jd->m", effects, x) + params["noise"] * draws[-1]


def strategic_prediction(
    players: int = 2,
    dimension: int = 2,
    outcomes: int = 10,
    *,
    own_effect: float = 0.5,
    rival_effect: float = 0.25,
    noise: float = 0.5,
    regularization: float = 1.0,
    feature_mean: float = 0.5,
    instance: int = 0,
) -> jg.Game:
    """Player i fits x_i to predict outcomes y_i from features θ, at loss ½‖y_i − θᵀx_i‖² + (λ/2)‖x_i‖².

    θ is (dimension, outcomes), with independent N(feature_mean, 1) entries; y_i = θᵀb + Σ_j A_ij x_j + noise · N(0, I);
    and z_i = (θ, y_i). b and the directions of the A_ij are random, fixed by `instance`.

    Args:
        own_effect: the spectral norm of A_ii.
        rival_effect: that of each other A_ij, times the number of rivals.
        regularization: λ.

    Example:
        >>> jg.games.strategic_prediction(players=3, dimension=2).x0.shape
        (3, 2)
    """
    sizes = {"players": players, "dimension": dimension, "outcomes": outcomes}
    players, dimension, outcomes = (checks.count(value, name) for name, value in sizes.items())
    generator = np.random.default_rng(checks.count(instance, "instance", 0))
    directions = generator.normal(size=(players, players, outcomes, dimension))
    directions /= np.linalg.norm(directions, 2, axis=(2, 3), keepdims=True)
    is_own = np.eye(players)[..., None, None]
    own, rival = (
        checks.scalar(own_effect, "own_effect"),
        checks.scalar(rival_effect, "rival_effect") / max(1, players - 1),
    )
    params = {
        "effects": directions * is_own * own + directions * (1 - is_own) * rival,
        "truth": generator.normal(size=dimension),
        "feature_mean": checks.scalar(feature_mean, "feature_mean"),
    }
    for name, value in {"noise": noise, "regularization": regularization}.items():
        params[name] = checks.scalar(value, name)
        checks.positive(params[name], name, or_zero=True)
    return jg.Game(_loss, jg.Reparameterized(_sample), x0=np.zeros((players, dimension)), params=params)

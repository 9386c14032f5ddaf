"""Users' starts, actions and parameters, in whatever form they come, as arrays."""

from typing import Any

import jax
import numpy as np

from jaxgames.problem import checks
from jaxgames.problem.players import entries, is_tuple, size
from jaxgames.tracing.traced import is_float


def clean_like(value: Any, like: Any, name: str, like_name: str) -> Any:
    structure = jax.tree.structure(like)
    try:
        given = structure.flatten_up_to(tuple(value) if is_tuple(like) and type(value) is not dict else value)
    except (ValueError, TypeError):
        given = None
    leaves = [checks.floats(leaf, name) for leaf in given or ()]
    expected = jax.tree.leaves(like)
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in expected]:
        got = checks.shapes(structure.unflatten(leaves) if given else value)
        raise ValueError(f"{name} must have the shape of {like_name}, {checks.shapes(like)}, got {got}")
    for leaf in leaves:
        checks.finite(leaf, name)
    return structure.unflatten([leaf.astype(want.dtype) for leaf, want in zip(leaves, expected, strict=True)])


def clean_parameter(leaf: Any) -> Any:
    if isinstance(leaf, (np.integer, np.bool_)):
        return leaf.item()
    return np.asarray(leaf) if hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array) else leaf


def clean_start(x0: Any) -> Any:
    def is_number_list(part: Any) -> bool:
        return type(part) is list and all(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(part))

    if type(x0) is list and not is_number_list(x0) and len({str(checks.shapes(entry)) for entry in x0}) == 1:
        raise TypeError(
            "x0 must be a tuple for one entry per player, or an array with the players on its first axis, "
            "got a list of arrays; use tuple(x0) or jnp.stack(x0)"
        )
    leaves, structure = jax.tree.flatten(x0, is_leaf=is_number_list)
    typed = [leaf.dtype for leaf in leaves if is_float(leaf) and hasattr(leaf, "dtype")]
    dtype = jax.dtypes.canonicalize_dtype(max(typed, key=lambda dtype: dtype.itemsize, default=float))
    arrays = [leaf if isinstance(leaf, jax.Array) else checks.floats(leaf, "x0") for leaf in leaves]
    x0 = structure.unflatten([array if array.dtype == dtype else array.astype(dtype) for array in arrays])
    if not all(map(size, entries(x0))) or not leaves:
        raise ValueError(f"x0 must give every player at least one number, got shape {checks.shapes(x0)}")
    if not is_tuple(x0) and (len({array.shape[:1] for array in arrays}) > 1 or arrays[0].ndim == 0):
        raise ValueError(
            "x0 must hold the players on the first axis of every array, or be a tuple with one entry per player, "
            f"got shape {checks.shapes(x0)}"
        )
    return x0

"""A pytree as a JSON outline and a list of arrays, for saving without pickle."""

import collections
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.tracing.arrays import is_key
from jaxgames.types import PyTree


def is_short_float(dtype: np.dtype) -> bool:
    """Whether this is bfloat16 or the like, which files hold as float32."""
    return dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)


def encode(tree: PyTree, arrays: list[np.ndarray]) -> PyTree:
    """The outline of `tree`; its arrays are appended to `arrays`. A custom node becomes a dict of its children."""
    if tree is None or isinstance(tree, (bool, int, float, str)):
        return tree
    if is_key(tree):
        return {"key": encode(jax.random.key_data(tree), arrays), "generator": str(jax.random.key_impl(tree))}
    if hasattr(tree, "dtype"):
        if is_short_float(tree.dtype):
            return encode(np.asarray(tree).astype(np.float32), arrays) | {"precision": tree.dtype.name}
        arrays.append(np.asarray(tree))
        return {"array": len(arrays) - 1}
    if isinstance(tree, Mapping):
        return {"dict": [[encode(key, arrays), encode(value, arrays)] for key, value in tree.items()]}
    if isinstance(tree, (list, tuple)):
        items = [encode(item, arrays) for item in tree]
        if hasattr(tree, "_fields"):
            return {"named": type(tree).__name__, "fields": list(tree._fields), "items": items}
        return items if isinstance(tree, list) else {"tuple": items}
    children = jax.tree.leaves_with_path(tree)
    if len(children) == 1 and children[0][1] is tree:
        raise TypeError(f"only arrays, numbers, strings and containers of them can be saved, got {type(tree).__name__}")
    return encode({jax.tree_util.keystr(path, simple=True, separator="."): child for path, child in children}, arrays)


def decode(outline: PyTree, arrays: Sequence[np.ndarray]) -> PyTree:
    if isinstance(outline, list):
        return [decode(item, arrays) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "array" in outline:
        array = arrays[outline["array"]]
        return array.astype(jnp.dtype(outline["precision"])) if "precision" in outline else array
    if "key" in outline:
        return jax.random.wrap_key_data(decode(outline["key"], arrays), impl=outline["generator"])
    if "dict" in outline:
        return dict(decode(outline["dict"], arrays))
    if "named" in outline:
        return collections.namedtuple(outline["named"], outline["fields"])(*decode(outline["items"], arrays))
    return tuple(decode(outline["tuple"], arrays))


def as_loaded(tree: PyTree) -> PyTree:
    """The tree as it would come back from a file."""
    arrays: list[np.ndarray] = []
    return decode(encode(tree, arrays), arrays)

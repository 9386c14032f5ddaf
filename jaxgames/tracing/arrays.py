"""Small questions about arrays, and about where they will be computed."""

import contextlib
from types import NoneType

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.tracing.caches import cached
from jaxgames.types import Numbers, PyTree

_CONCRETE = np.ndarray, np.generic, int, float, NoneType


def shape_of(value: Numbers) -> jax.ShapeDtypeStruct:
    value = value if hasattr(value, "dtype") else np.asarray(value)
    return _shape(value.shape, value.dtype, jax.enable_x64.value)


@cached
def _shape(shape: tuple[int, ...], dtype: np.dtype, x64: bool) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))


def signature(leaves: list[Numbers]) -> tuple[object, ...]:
    """The shapes and dtypes of some arrays, for the key of a cache. Quicker than `shape_of`."""
    return tuple([(leaf.shape, leaf.dtype) for leaf in leaves])


def is_traced(*trees: PyTree) -> bool:
    # Checks ask this of every number in every cell of a sweep, so the usual case skips the flattening.
    for tree in trees:
        if not isinstance(tree, _CONCRETE):
            for leaf in jax.tree.leaves(tree):
                if isinstance(leaf, jax.core.Tracer):
                    return True
    return False


def is_float(value: object) -> bool:
    if (dtype := getattr(value, "dtype", None)) is None:
        return isinstance(value, float)
    # To NumPy, bfloat16 and its like are of kind "V".
    return isinstance(dtype, np.dtype) and (
        dtype.kind == "f" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating))
    )


def is_integer(value: object) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind in "iu"


def is_key(value: object) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def local_devices() -> list[jax.Device]:
    """All local devices of the default platform, or just those that `jax.default_device` names."""
    chosen = jax.default_device.value
    if chosen is None:
        return jax.local_devices()
    return jax.local_devices(backend=chosen) if isinstance(chosen, str) else [chosen]


def is_on_cpu() -> bool:
    """`jax.default_backend()` would ignore `jax.default_device`."""
    return local_devices()[0].platform == "cpu"


def full_precision() -> contextlib.AbstractContextManager[None]:
    """GPUs multiply matrices in TF32 unless asked. CPUs never do, and there asking picks a kernel ten times slower."""
    return jax.default_matmul_precision(None if is_on_cpu() else "highest")


def settings() -> tuple[object, ...]:
    """The settings of JAX that change what a trace gives, for the key of a cache."""
    return (
        jax.enable_x64.value,
        jax.default_device.value,
        jax.numpy_dtype_promotion.value,
        jax.numpy_rank_promotion.value,
        jax.default_prng_impl.value,
        jax.threefry_partitionable.value,
    )

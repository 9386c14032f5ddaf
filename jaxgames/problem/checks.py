"""Argument checks. Each names the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.tracing.arrays import is_float, is_traced
from jaxgames.types import Numbers, PyTree, Validity

__all__ = ["count", "each", "finite", "floats", "positive", "require", "scalar"]


def describe(value: Numbers) -> str:
    if isinstance(value, (np.ndarray, np.generic, jax.Array, jax.ShapeDtypeStruct)):
        if isinstance(value, jax.ShapeDtypeStruct) or is_traced(value) or value.size > 6:
            return f"an array of shape {value.shape}"
        return " ".join(str(value).split())
    text = repr(value)
    return text if len(text) <= 60 else f"a value of type {type(value).__name__}"


def shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(np.shape, tree)


def same_shapes(a: PyTree, b: PyTree) -> bool:
    (mine, my_structure), (theirs, their_structure) = jax.tree.flatten(a), jax.tree.flatten(b)
    return my_structure == their_structure and list(map(np.shape, mine)) == list(map(np.shape, theirs))


def numpy_for(*values: PyTree) -> Any:
    """NumPy where the values are concrete, so that a check can raise even inside the user's `jit`."""
    return jnp if is_traced(*values) else np


def require(holds: Numbers, name: str, expected: str, got: Numbers) -> Validity:
    """Raise if `holds` is concretely false. If it is traced, return it for the run's status.

    Example:
        >>> jg.checks.require(0.5 < 0.2, "share", "below 0.2", 0.5)
        Traceback (most recent call last):
        ValueError: share must be below 0.2, got 0.5
    """
    if holds is np.True_ or holds is True:
        return True
    # A sweep checks every game of its grid, and counting is NumPy's quickest way to say "all".
    if type(holds) is np.ndarray and np.count_nonzero(holds) == holds.size:
        return True
    if is_traced(holds):
        return jnp.all(holds)
    if not np.asarray(holds).all():
        if np.size(holds) > 6 and np.shape(holds) == np.shape(got):
            index = tuple(map(int, np.argwhere(~np.asarray(holds))[0]))
            raise ValueError(f"{name} must be {expected}, got {np.asarray(got)[index]} at index {index}")
        raise ValueError(f"{name} must be {expected}, got {describe(got)}")
    return True


def finite(value: Numbers, name: str) -> Validity:
    """Raise unless every entry is finite. A traced value passes, and the answer is then a traced boolean.

    Example:
        >>> jg.checks.finite(np.inf, "cost")
        Traceback (most recent call last):
        ValueError: cost must be finite, got inf
    """
    return require(numpy_for(value).isfinite(value), name, "finite", value)


def positive(value: Numbers, name: str, *, or_zero: bool = False) -> Validity:
    """Raise unless every entry is finite and positive, or with `or_zero` not negative. A traced value passes.

    Example:
        >>> jg.checks.positive(-1.0, "noise", or_zero=True)
        Traceback (most recent call last):
        ValueError: noise must be finite and not negative, got -1.0
    """
    # A sweep checks single numbers in every cell, and Python compares them far faster than NumPy does.
    if type(value) is np.ndarray and not value.ndim and 0 < value.item() < math.inf:
        return True
    value = value if is_traced(value) else np.asarray(value)
    holds = (value < np.inf) & (value >= 0 if or_zero else value > 0)
    return require(holds, name, "finite and not negative" if or_zero else "finite and positive", value)


def floats(value: Numbers, name: str) -> Numbers:
    """`value` as a floating array: NumPy unless it is traced.

    Example:
        >>> jg.checks.floats([1, 2], "costs").tolist()
        [1.0, 2.0]
    """
    if type(value) is float or (type(value) is np.ndarray and value.dtype.kind == "f"):
        return np.asarray(value)
    try:
        array = numpy_for(value).asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers, got {describe(value)}") from error
    if is_float(array):
        return array
    if array.dtype.kind not in "iub":
        raise TypeError(f"{name} must be a number or an array of numbers, got {describe(value)}")
    return array.astype(float)


def scalar(value: Numbers, name: str) -> Numbers:
    """One number, as a floating array without axes.

    Example:
        >>> jg.checks.scalar(2, "cost").item()
        2.0
    """
    array = floats(value, name)
    if array.ndim:
        raise ValueError(f"{name} must be one number, got an array of shape {array.shape}")
    return array


def each(value: Numbers, name: str, players: int) -> Numbers:
    """One number for each player, from one for all or one each.

    Example:
        >>> jg.checks.each(2, "cost", players=3).tolist()
        [2.0, 2.0, 2.0]
    """
    array = floats(value, name)
    if array.shape not in ((), (players,)):
        raise ValueError(f"{name} must be one number or {players}, got an array of shape {array.shape}")
    return numpy_for(array).broadcast_to(array, (players,))


def count(value: Numbers, name: str, minimum: int = 1) -> int:
    """A whole number; 1e4 is one.

    Example:
        >>> jg.checks.count(1e4, "firms")
        10000
    """
    if type(value) is int and value >= minimum:
        return value
    if is_traced(value):
        raise TypeError(f"{name} sets the shape of the work, so it must be a Python int, got a traced value")
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {describe(value)}")
    if not float(number).is_integer() or float(number) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {number}")
    return int(float(number))


def one_of(value: Numbers, name: str, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {describe(value)}")


def instance(value: Numbers, name: str, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {expected}, got {describe(value)}")


def function(value: Numbers, name: str, signature: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {signature}, got {describe(value)}")

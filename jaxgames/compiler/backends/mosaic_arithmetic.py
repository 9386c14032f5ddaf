"""The arithmetic that Mosaic GPU compiles in every supported JAX, and the rest written in terms of it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.compiler.passes.scalars import Arithmetic
from jaxgames.tracing.graph import Value

_ONE, _ZERO, _INF, _NAN = np.float32(1), np.float32(0), np.float32(np.inf), np.float32(np.nan)
# From here on, every float32 is a whole number.
_WHOLE = np.float32(2**23)


def _like(x: jax.Array, value: float) -> Value:
    return x.dtype.type(value)


def _ne(x: jax.Array, y: jax.Array) -> jax.Array:
    """Mosaic GPU's own is false for NaN."""
    return lax.bitwise_not(lax.eq(x, y))


def _sign(x: jax.Array) -> jax.Array:
    positive = lax.select(lax.gt(x, _like(x, 0)), _like(x, 1), x)
    return positive if x.dtype.kind == "u" else lax.select(lax.lt(x, _like(x, 0)), _like(x, -1), positive)


def _truncated(x: jax.Array) -> jax.Array:
    whole = lax.convert_element_type(lax.convert_element_type(x, np.int32), np.float32)
    return lax.select(lax.lt(lax.abs(x), _WHOLE), whole, x)


def _floor(x: jax.Array) -> jax.Array:
    whole = _truncated(x)
    return lax.select(lax.gt(whole, x), lax.sub(whole, _ONE), whole)


def _is_odd(x: jax.Array) -> jax.Array:
    return lax.eq(lax.abs(lax.sub(x, lax.mul(np.float32(2), _truncated(lax.mul(x, np.float32(0.5)))))), _ONE)


def _round(x: jax.Array, rounding_method: lax.RoundingMethod) -> jax.Array:
    whole = _truncated(x)
    rest, half = lax.abs(lax.sub(x, whole)), np.float32(0.5)
    away = lax.ge(rest, half)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        away = lax.select(lax.eq(rest, half), _is_odd(whole), away)
    return lax.select(away, lax.add(whole, _sign(x)), whole)


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    if y < 0:
        return lax.div(_like(x, 1), _integer_pow(x, -y))
    if y <= 1:
        return x if y else jnp.ones_like(x)
    half = _integer_pow(x, y // 2)
    return lax.mul(lax.mul(half, half), x) if y % 2 else lax.mul(half, half)


def _pow(x: jax.Array, y: jax.Array) -> jax.Array:
    if isinstance(y, np.generic) and float(y).is_integer() and abs(y) <= 16:
        return _integer_pow(x, int(y))
    y = lax.convert_element_type(y, np.float32)
    size = lax.exp(lax.mul(y, lax.log(lax.abs(x))))
    size = lax.select(lax.bitwise_or(lax.eq(y, _ZERO), lax.eq(lax.abs(x), _ONE)), _ONE, size)
    negative = lax.select(
        lax.eq(_truncated(y), y), lax.select(_is_odd(y), lax.neg(size), size), lax.select(lax.eq(x, -_INF), size, _NAN)
    )
    return lax.select(lax.lt(x, _ZERO), negative, size)


def _log1p(x: jax.Array, **_: object) -> jax.Array:
    """Near zero, 1 + x would lose digits, so this sums the series of 2 atanh(x / (2 + x))."""
    ratio = lax.div(x, lax.add(x, np.float32(2)))
    squared = lax.mul(ratio, ratio)
    series: Value = np.float32(2 / 9)
    for power in (7, 5, 3, 1):
        series = lax.add(lax.mul(series, squared), np.float32(2 / power))
    return lax.select(lax.lt(lax.abs(x), np.float32(0.25)), lax.mul(ratio, series), lax.log(lax.add(x, _ONE)))


def _expm1(x: jax.Array, **_: object) -> jax.Array:
    near_zero = lax.mul(lax.tanh(lax.mul(x, np.float32(0.5))), lax.add(lax.exp(x), _ONE))
    return lax.select(lax.lt(lax.abs(x), _ONE), near_zero, lax.sub(lax.exp(x), _ONE))


def _convert(x: jax.Array, new_dtype: np.dtype, **_: object) -> jax.Array:
    if new_dtype == np.bool_:
        return _ne(x, _like(x, 0))
    if x.dtype == bool:
        return lax.select(x, new_dtype.type(1), new_dtype.type(0))
    return lax.convert_element_type(x, new_dtype)


ARITHMETIC: Arithmetic = {
    **dict.fromkeys(
        """abs add add_any and copy cos div eq erf exp ge gt le log lt max min mul neg not or rem rsqrt select_n
        shift_left shift_right_logical sin sqrt stop_gradient sub tanh xor""".split()
    ),
    "ceil": lambda x: lax.neg(_floor(lax.neg(x))),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "convert_element_type": _convert,
    "cosh": lambda x: lax.mul(lax.add(lax.exp(x), lax.exp(lax.neg(x))), np.float32(0.5)),
    "exp2": lambda x, **_: lax.exp(lax.mul(x, np.float32(np.log(2)))),
    "expm1": _expm1,
    "floor": _floor,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: lax.lt(lax.abs(x), _INF),
    "log1p": _log1p,
    "log2": lambda x, **_: lax.div(lax.log(x), np.float32(np.log(2))),
    "logistic": lambda x, **_: lax.div(_ONE, lax.add(_ONE, lax.exp(lax.neg(x)))),
    "ne": _ne,
    "one_minus_square": lambda x: lax.mul(lax.add(_ONE, x), lax.sub(_ONE, x)),
    "pow": _pow,
    "round": _round,
    "sign": _sign,
    "sinh": lambda x: lax.mul(lax.sub(_expm1(x), _expm1(lax.neg(x))), np.float32(0.5)),
    "square": lambda x: lax.mul(x, x),
    "tan": lambda x, **_: lax.div(lax.sin(x), lax.cos(x)),
}

"""Factorisations, solves and sorts of a few numbers, as plain arithmetic that can run for many runs at once.

A CPU would otherwise call a library for each run. Each function takes its arrays with any axes in front.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.tracing.graph import Op

LARGEST_MATRIX, LONGEST_SORT = 10, 16


def _lu(op: Op, matrix: jax.Array) -> list[jax.Array]:
    """Gaussian elimination with partial pivoting."""
    size, batch = matrix.shape[-1], matrix.shape[:-2]
    index = np.arange(size, dtype=np.int32).reshape(*[1] * len(batch), size)
    order, pivots = jnp.broadcast_to(index, (*batch, size)), []
    for k in range(size):
        column = jnp.where(index >= k, jnp.abs(matrix[..., k]), -1)
        pivot = jnp.where(column == column.max(-1, keepdims=True), index, size - 1).min(-1, keepdims=True)
        is_pivot, is_top = index == pivot, index == k
        row = jnp.where(is_pivot[..., None], matrix, 0).sum(-2, keepdims=True)
        matrix = jnp.where(is_top[..., None], row, jnp.where(is_pivot[..., None], matrix[..., k : k + 1, :], matrix))
        moved = jnp.where(is_pivot, order, 0).sum(-1, keepdims=True, dtype=order.dtype)
        order = jnp.where(is_top, moved, jnp.where(is_pivot, order[..., k : k + 1], order))
        lead = row[..., k : k + 1]
        factors = matrix[..., k : k + 1] * (1 / jnp.where(lead == 0, 1, lead))
        below = jnp.where((index == k)[..., None, :], factors, matrix - factors * row)
        matrix = jnp.where((index > k)[..., None] & (index >= k)[..., None, :], below, matrix)
        pivots.append(pivot)
    return [matrix, jnp.concatenate(pivots, -1), order]


def _cholesky(op: Op, matrix: jax.Array) -> list[jax.Array]:
    size = matrix.shape[-1]
    index, columns = np.arange(size).reshape(*[1] * (matrix.ndim - 2), size), list[jax.Array]()
    for k in range(size):
        column = functools.reduce(lambda rest, done, k=k: rest - done * done[..., k : k + 1], columns, matrix[..., k])  # type: ignore[misc]
        lead = column[..., k : k + 1]
        columns.append(jnp.where(index >= k, column * jax.lax.rsqrt(jnp.where(lead > 0, lead, jnp.nan)), 0))
    # Any failure reaches the last entry, and spoils the whole factor, as it does in LAPACK.
    return [jnp.stack(columns, -1) + 0 * columns[-1][..., None, -1:]]


def _triangular_solve(op: Op, matrix: jax.Array, right: jax.Array) -> list[jax.Array]:
    is_left, size = op.params["left_side"], matrix.shape[-1]
    flips = op.params["transpose_a"] == is_left
    matrix, right = matrix.mT if flips else matrix, right if is_left else right.mT
    rows: dict[int, jax.Array] = {}
    for k in range(size) if op.params["lower"] != flips else reversed(range(size)):
        row = right[..., k, :]
        for j, known in rows.items():
            row -= matrix[..., k, j : j + 1] * known
        rows[k] = row if op.params["unit_diagonal"] else row / matrix[..., k, k : k + 1]
    return [jnp.stack([rows[k] for k in range(size)], -2 if is_left else -1)]


def _sort(op: Op, *operands: jax.Array) -> list[jax.Array]:
    """Each entry goes to the place that counts the entries before it."""
    keys, *_ = operands = tuple(jnp.moveaxis(operand, op.params["dimension"], -1) for operand in operands)
    index = np.arange(keys.shape[-1], dtype=np.int32).reshape(*[1] * (keys.ndim - 1), -1)
    own, other, is_earlier = keys[..., None], keys[..., None, :], index[..., None, :] < index[..., None]
    # NaN goes last.
    is_before = jnp.where(is_earlier, (other <= own) | (own != own), (other < own) | ((own != own) & (other == other)))
    goes_here = is_before.sum(-1, dtype=np.int32)[..., None, :] == index[..., None]
    placed = (jnp.where(goes_here, operand[..., None, :], 0).sum(-1, dtype=operand.dtype) for operand in operands)
    return [jnp.moveaxis(operand, -1, op.params["dimension"]) for operand in placed]


def arithmetic_for(op: Op) -> Callable[..., list[jax.Array]] | None:
    """The function of (op, *operands) that stands for this operation, if there is one."""
    rule = {"lu": _lu, "cholesky": _cholesky, "triangular_solve": _triangular_solve, "sort": _sort}.get(op.name)
    if rule is None or not all(
        slot.aval.size and slot.aval.dtype in ("float32", "float64", "int32") for slot in op.inputs
    ):
        return None
    shape = op.inputs[0].aval.shape
    if op.name == "sort":
        return rule if op.params["num_keys"] == 1 and shape[op.params["dimension"]] <= LONGEST_SORT else None  # type: ignore[return-value]
    return rule if shape[-1] == shape[-2] <= LARGEST_MATRIX else None  # type: ignore[return-value]

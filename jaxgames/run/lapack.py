"""On a CPU, a LAPACK call on a batch of matrices waits for XLA's thread pool from inside it.

Tiles that make such calls side by side fill the pool and deadlock. A call on one matrix does not use the pool.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxgames.run.lane_rules import Shape, vmapped
from jaxgames.tracing.graph import Graph, Op
from jaxgames.tracing.traced import CACHE_SIZE

_PRIMITIVES = frozenset(
    [
        "cholesky", "eig", "eigh", "fft", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "qr", "schur",
        "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
    ]
)  # fmt: skip


def _calls(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Iterator[bool]:
    """For each call, also in loops and branches, whether it needs the pool even in one run."""
    if primitive.name in _PRIMITIVES:
        yield primitive.name in ("fft", "tridiagonal_solve") or operands[0].aval.ndim > 2
    for jaxpr in jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            yield from _calls(eqn.primitive, eqn.invars, eqn.params)


def is_called_by(op: Op) -> bool:
    return jax.default_backend() == "cpu" and any(True for _ in _calls(op.primitive, op.inputs, op.params))


@functools.lru_cache(4 * CACHE_SIZE)
def needs_the_pool(graph: Graph) -> bool:
    return any(op.has_effects or batched for op in graph.ops for batched in _calls(op.primitive, op.inputs, op.params))


def lane_by_lane(op: Op, operands: Sequence[Any], lanes: Shape) -> list[Any]:
    return vmapped(op, operands, lanes, jax.custom_batching.sequential_vmap(op.bind))

"""Compile the call that advances one tile of runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import make_single_device_sharding

from jaxgames.run import lanes
from jaxgames.run.lane_rules import fold
from jaxgames.run.loop import Loop, Pace
from jaxgames.run.program import Code
from jaxgames.run.tiling import TileShape, essential
from jaxgames.tracing.traced import CACHE_SIZE, full_precision

# XLA's debug options, which apply to one compilation only. The results do not depend on them.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # Calling a kernel library costs more than the small arrays of a step gain from it.
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_LANE_OPTIONS = {
    # Keep the barriers of `fusion` (which XLA's whole-loop kernels cannot hold), and do not split a tile's small loops
    # over the cores that other tiles are using.
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting,cpu-parallel-task-assigner",
    # At level 3, LLVM unrolls a short loop over lanes into scalar code before it can vectorise it.
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
}


class Leg(NamedTuple):
    """What one call gives.

    Attributes:
        mean: for each metric, (records, *its shape, cells).
        spread: the root of the sum of squared deviations from that mean.
        runs: for each metric, (records, *its shape, cells, seeds), if runs are kept.
        answer: the leaves of x and whether it is sound, each (cells, seeds, *its shape).
    """

    state: list[Any]
    mean: list[Any]
    spread: list[Any]
    runs: list[Any]
    answer: list[Any]


class Kernel(NamedTuple):
    """`call(inputs, seed count, state, first step, steps, records)` gives a `Leg`. It starts afresh from step 0."""

    call: Callable[..., Leg]
    blank_state: list[Any]


def _moments(values: jax.Array, count: jax.Array, seed_axis: int) -> list[jax.Array]:
    """The mean and spread over the first `count` seeds; the others are padding."""
    seed_axis += values.ndim
    real = lax.broadcasted_iota(jnp.int32, values.shape, seed_axis) < count

    def total(terms: jax.Array) -> jax.Array:
        return lax.optimization_barrier(jnp.expand_dims(fold(lax.add, jnp.where(real, terms, 0), seed_axis), seed_axis))

    mean = total(values * (1 / count.astype(values.dtype)))
    # Relative to the mean, squares stay in range for values that are very large or very small.
    unit = jnp.clip(jnp.abs(mean), 1e-15 if values.dtype.itemsize >= 4 else 1e-2, None)
    unit = lax.optimization_barrier(1 / unit)
    spread = jnp.sqrt(total(((values - mean) * unit) ** 2)) / unit
    return [jnp.squeeze(mean, seed_axis), jnp.squeeze(spread, seed_axis)]


def _loop(code: Code, shape: TileShape, inputs: list[Any]) -> Loop:
    if shape.runs == 1:
        # Even lanes of size 1 make XLA pick layouts that it must copy between in every step.
        return Loop(code, [value.reshape(value.shape[:-2]) for value in inputs], rank=0)
    return Loop(code, [_lane_order(value, shape) for value in inputs], rank=2)


def _lane_order(value: jax.Array, shape: TileShape) -> jax.Array:
    """Between (…, cells, seeds) and the order of the tile's lanes."""
    return jnp.swapaxes(value, -1, -2) if shape.cells_last else value


def _advance_tile(code: Code, shape: TileShape, keep_runs: bool, pace: Pace, *arguments: Any) -> Leg:
    inputs, count, state, first, steps, records = arguments
    loop = _loop(code, shape, inputs)
    state = lax.cond(first == 0, loop.start, lambda: state)
    state, trace = loop.run(state, first, steps, records, pace)
    tile = (shape.seeds, shape.cells) if shape.cells_last else (shape.cells, shape.seeds)

    def filled(value: jax.Array) -> jax.Array:
        value = lanes.with_lanes(value, 2 - loop.rank)
        return jnp.broadcast_to(value, (*value.shape[:-2], *tile))

    moments = [_moments(filled(values), count, -2 if shape.cells_last else -1) for values in trace]
    return Leg(
        state,
        [mean for mean, _ in moments],
        [spread for _, spread in moments],
        [_lane_order(filled(values), shape) for values in trace if keep_runs],
        [jnp.moveaxis(_lane_order(filled(value), shape), (-2, -1), (0, 1)) for value in loop.answer(state)],
    )


@functools.lru_cache(CACHE_SIZE)
def compile_kernel(
    structure: Any, inputs: tuple[Any, ...], shape: TileShape, keep_runs: bool, pace: Pace, device: Any, x64: bool
) -> Kernel:
    """Compile for one device. Tiles need nothing of each other, and JAX 0.10 cannot partition Philox draws."""
    code, sharding = essential(structure)[0], make_single_device_sharding(device)
    state = jax.eval_shape(lambda inputs: _loop(code, shape, inputs).start(), list(inputs))
    counter, records = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((shape.records,), np.int32)
    options = _CPU_OPTIONS | (_LANE_OPTIONS if shape.runs > 1 else {}) if device.platform == "cpu" else None
    function = functools.partial(_advance_tile, code, shape, keep_runs, pace)
    jitted = jax.jit(function, in_shardings=sharding, out_shardings=sharding, compiler_options=options)
    with full_precision():
        call = jitted.lower(list(inputs), counter, state, counter, counter, records).compile()
    blank = [(np if isinstance(leaf.dtype, np.dtype) else jnp).zeros(leaf.shape, leaf.dtype) for leaf in state]
    return Kernel(call, jax.device_put(blank, sharding))

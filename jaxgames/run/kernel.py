"""Compile the call that advances one tile of runs on each device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgames.run import lanes
from jaxgames.run.loop import Loop
from jaxgames.run.program import Code
from jaxgames.run.tiling import TileShape, essential
from jaxgames.tracing.traced import CACHE_SIZE

_CPU_OPTIONS = {
    # Keep the barriers of `fusion`, and do not split a tile's small loops over the cores that other tiles are using.
    "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
    # At level 3, LLVM unrolls a short loop over lanes into scalar code before it can vectorise it.
    "xla_backend_optimization_level": 2,
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,
}
import os, json
_CPU_OPTIONS.update(json.loads(os.environ.get("OPT","{}")))
_TILES = PartitionSpec("tiles")


class Leg(NamedTuple):
    """What one call gives, each with the devices on a first axis.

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
    """`call(shared, own, seed counts, state, (first step, steps, records))` gives a `Leg`."""

    call: Callable[..., Leg]
    blank_state: list[Any]
    share: Callable[[Any], Any]


def _as_one_kernel(inner: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA to compile a loop whole, without its runtime between the operations. The attribute is undocumented."""
    return lambda *arguments: set_xla_metadata(jax.jit(inner)(*arguments), xla_cpu_small_call="true", inlineable="false")


def _moments(values: jax.Array, count: jax.Array, seed_axis: int) -> list[jax.Array]:
    """The mean and spread over the first `count` seeds; the others are padding."""
    seed_axis += values.ndim
    real = lax.broadcasted_iota(jnp.int32, values.shape, seed_axis) < count

    def total(terms: jax.Array) -> jax.Array:
        return lax.optimization_barrier(jnp.expand_dims(lanes.fold(lax.add, jnp.where(real, terms, 0), seed_axis), seed_axis))

    mean = total(values * (1 / count.astype(values.dtype)))
    # Relative to the mean, squares stay in range for values that are very large or very small.
    unit = jnp.clip(jnp.abs(mean), 1e-15 if values.dtype.itemsize >= 4 else 1e-2, None)
    unit = lax.optimization_barrier(1 / unit)
    spread = jnp.sqrt(total(((values - mean) * unit) ** 2)) / unit
    return [jnp.squeeze(mean, seed_axis), jnp.squeeze(spread, seed_axis)]


def _advance_tile(code: Code, shape: TileShape, keep_runs: bool, fuse: bool, *arguments: Any) -> Leg:
    shared, own, count, state, (first, steps, records) = arguments
    own, count, state = jax.tree.map(lambda leaf: leaf[0], (own, count, state))

    def lane_order(value: jax.Array) -> jax.Array:
        return jnp.swapaxes(value, -1, -2) if shape.cells_last else value

    loop = Loop(code, [lane_order(a if b is None else b) for a, b in zip(shared, own, strict=True)], rank=2)
    state = loop.start() if state is None else lax.cond(first == 0, loop.start, lambda: state)
    state, trace = loop.run(state, first, steps, records, _as_one_kernel if fuse else lambda inner: inner)
    tile = (shape.seeds, shape.cells) if shape.cells_last else (shape.cells, shape.seeds)

    def filled(value: jax.Array) -> jax.Array:
        return jnp.broadcast_to(value, (*value.shape[:-2], *tile))

    moments = [_moments(filled(values), count, -2 if shape.cells_last else -1) for values in trace]
    leg = Leg(
        state,
        [mean for mean, _ in moments],
        [spread for _, spread in moments],
        [lane_order(filled(values)) for values in trace if keep_runs],
        [jnp.moveaxis(lane_order(filled(value)), (-2, -1), (0, 1)) for value in loop.answer(state)],
    )
    return jax.tree.map(lambda leaf: leaf[None], leg)


def _gains_from_fusing(code: Code) -> bool:
    """Only plain array arithmetic is known to compile as one kernel."""
    stepping = code.advance.dependents(code.state_slots(code.advance))
    ops = [op for op in code.advance.ops if not stepping.isdisjoint(op.inputs)] + list(code.measure.ops)
    return all(op.name in lanes.RULES or op.name in ("slice", "pad", "iota") for op in ops)


@functools.lru_cache(CACHE_SIZE)
def compile_kernel(
    structure: Any, inputs: tuple[Any, ...], shape: TileShape, keep_runs: bool, devices: tuple[Any, ...], x64: bool
) -> Kernel:
    """`inputs` has, for each fixed input, its shape within a tile and whether tiles differ in it."""
    code, on_cpu, count = essential(structure)[0], devices[0].platform == "cpu", len(devices)
    mesh = Mesh(np.array(devices), ("tiles",))
    everywhere, by_tile = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, _TILES)

    def spec(shape: Any, dtype: Any, per_tile: bool) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *shape) if per_tile else shape, dtype, sharding=by_tile if per_tile else everywhere)

    shared = [None if differs else spec(value.shape, value.dtype, False) for value, differs in inputs]
    own = [spec(value.shape, value.dtype, True) if differs else None for value, differs in inputs]
    swap = (lambda s: (*s[:-2], s[-1], s[-2])) if shape.cells_last else (lambda s: s)
    fixed = [jax.ShapeDtypeStruct(swap(value.shape), value.dtype) for value, _ in inputs]
    state = [spec(s.shape, s.dtype, True) for s in jax.eval_shape(lambda fixed: Loop(code, fixed, 2).start(), fixed)]
    counters = spec((), np.int32, False), spec((), np.int32, False), spec((shape.records,), np.int32, False)

    def build(fuse: bool) -> Any:
        function = functools.partial(_advance_tile, code, shape, keep_runs, fuse)
        if count > 1:
            specs = PartitionSpec(), _TILES, _TILES, _TILES, PartitionSpec()
            function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=_TILES, check_vma=False)
        jitted = jax.jit(function, out_shardings=by_tile, compiler_options=_CPU_OPTIONS if on_cpu else None)
        with jax.default_matmul_precision("highest"):
            return jitted.lower(shared, own, spec((), np.int32, True), state, counters).compile()

    try:
        call = build(fuse=on_cpu and bool(os.environ.get("FUSE")) and _gains_from_fusing(code))
    except jax.errors.JaxRuntimeError:
        call = build(fuse=False)
    blank = [jax.device_put(_zeros(s), by_tile) for s in state]
    return Kernel(call, blank, lambda values: jax.device_put(values, everywhere))


def _zeros(shape: jax.ShapeDtypeStruct) -> Any:
    return (np if isinstance(shape.dtype, np.dtype) else jnp).zeros(shape.shape, shape.dtype)

"""A block of steps as one Mosaic GPU kernel. Each thread is one run, and keeps its state in registers.

The step is rewritten as code on single numbers. In the kernel, each of those is a vector over the 128 threads of a
warpgroup. XLA makes the draws beforehand, since drawing inside the kernel would cost several times the step itself.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgames.compiler.backends.blocks import Block, InBlocks
from jaxgames.compiler.backends.interface import Refusal
from jaxgames.compiler.backends.mosaic_arithmetic import ARITHMETIC
from jaxgames.compiler.lanes.evaluation import evaluate, with_lanes
from jaxgames.compiler.passes.scalars import obstacle, scalarised
from jaxgames.tracing.graph import Graph, Op, Slot, Value

THREADS = 128
# Other cards and versions may abort the process while compiling, so they are refused before that.
CARDS, OLDEST_JAX, NEWEST_JAX = ("9.0",), (0, 11), (0, 12)
# A thread has 255 registers. Some must be left for what the step computes on the way.
_SPARE_REGISTERS = 170


def _padded(length: int) -> int:
    return -(-length // THREADS) * THREADS


@dataclasses.dataclass(frozen=True)
class Fused(InBlocks):
    """On a CPU the kernel is interpreted, which is for tests.

    Attributes:
        most_operations: the longest step to take, in operations on single numbers. Compiling takes seconds for each
            thousand.
        most_state: the largest state to take, in numbers.
    """

    name = "fused"
    block_lengths = tuple(2**k for k in range(11))
    # Mosaic GPU is young, and raises whatever it likes for what it lacks.
    refusals = (Exception,)
    most_operations: int = 20_000
    most_state: int = 4096

    def check(self, device: jax.Device) -> None:
        if not OLDEST_JAX <= jax.__version_info__[:2] <= NEWEST_JAX:
            raise Refusal(f"it is written for JAX {OLDEST_JAX} to {NEWEST_JAX}, got {jax.__version__}")
        if device.platform != "cpu" and getattr(device, "compute_capability", None) not in CARDS:
            raise Refusal(
                f"it needs an NVIDIA card of compute capability 9.0, such as an H100, got {device.device_kind}"
            )

    def cells_last(self, cells: int, seeds: int) -> bool:
        return _padded(cells) * seeds < _padded(seeds) * cells

    def can_run(self, op: Op) -> bool:
        return obstacle(op, ARITHMETIC) is None

    def most_steps(self, each: Graph, runs: int) -> int:
        return 32 if self.platform == "cpu" else self.block_lengths[-1]

    def run_block(self, block: Block, state: list[Value]) -> tuple[list[Value], list[Value]]:
        if isinstance(block.real_steps, int):
            raise Refusal(
                "its kernel has no derivative and no batching rule, so it cannot run inside jit, vmap or grad"
            )
        if (size := sum(slot.aval.size for slot in block.each.outputs[: len(state)])) > self.most_state:
            raise Refusal(f"the state of a run has {size:,} numbers, and it takes at most {self.most_state:,}")
        each, constants = block.each, block.constants
        scalar_step = scalarised(each, ARITHMETIC, self.most_operations)

        def one_step(draws: list[Value]) -> list[Value]:
            return evaluate(each, [*constants, *(rows[0] for rows in draws), *state], block.rank, self.style)

        watched = jax.eval_shape(one_step, block.draws)[len(state) :]
        groups = [with_lanes(x, 2 - block.rank) for x in (*constants, *block.draws, *state)]
        outer, inner = (max(x.shape[axis] for x in groups) for axis in (-2, -1))
        leading = [0] * len(constants) + [1] * len(block.draws) + [0] * len(state)
        arrays = list(map(_for_kernel, groups, leading))
        results = [
            jax.ShapeDtypeStruct((*steps, slot.aval.size, outer, _padded(inner)), _stored_dtype(slot))
            for k, slot in enumerate(each.outputs)
            for steps in [() if k < len(state) else (len(block.due),)]
        ]
        thread = _Thread(scalar_step, each, len(constants), len(block.draws), len(state), outer)
        schedule = jnp.append(block.due.astype(jnp.int32), block.real_steps)
        filled = self._launch(thread, outer * _padded(inner) // THREADS, [schedule, *arrays], results)

        def from_kernel(values: Value, like: Value, steps: tuple[int, ...]) -> Value:
            # A lane that the value does not vary along holds equal copies.
            rows, columns = (*like.shape[like.ndim - block.rank :], 1, 1)[:2]
            return values[..., :rows, :columns].astype(like.dtype).reshape(*steps, *like.shape)

        return (
            [from_kernel(values, like, ()) for values, like in zip(filled, state, strict=False)],
            [
                from_kernel(values, like, (len(block.due),))
                for values, like in zip(filled[len(state) :], watched, strict=True)
            ],
        )

    def _launch(self, thread: "_Thread", groups: int, arrays: list[Value], results: list[Value]) -> list[Value]:
        # Pallas takes a fifth of a second to import.
        from jax.experimental import pallas

        # A kernel cannot take an empty array.
        def filled(array: Value) -> Value:
            return jax.ShapeDtypeStruct([max(1, length) for length in array.shape], array.dtype)

        shapes = list(map(filled, results))
        arrays = [x if x.size else jnp.zeros_like(filled(x)) for x in arrays]
        if self.platform == "cpu":
            body = functools.partial(thread.run, lambda: pallas.program_id(0), lambda vector: vector)
            found = pallas.pallas_call(body, shapes, grid=(groups,), interpret=True)(*arrays)
        else:
            from jax.experimental.pallas import mosaic_gpu

            layout = mosaic_gpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
            body = functools.partial(
                thread.run, lambda: lax.axis_index("group"), lambda x: mosaic_gpu.layout_cast(x, layout)
            )
            # No thread reads what another writes, so none needs to wait.
            options = mosaic_gpu.CompilerParams(
                lowering_semantics=mosaic_gpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
            )
            kernel = mosaic_gpu.kernel(
                body, out_type=shapes, grid=(groups,), grid_names=("group",), compiler_params=options
            )
            found = kernel(*arrays)
        return [x if like.size else jnp.zeros_like(like) for x, like in zip(found, results, strict=True)]


def _stored_dtype(slot: Slot) -> np.dtype:
    return np.dtype(np.int32) if slot.aval.dtype == bool else slot.aval.dtype


def _for_kernel(array: Value, leading: int) -> Value:
    """As (*leading axes, elements, outer lane, inner lane), with whole warpgroups along the inner lane if it varies."""
    *own, outer, inner = array.shape
    array = array.reshape(*own[:leading], math.prod(own[leading:]), outer, inner)
    array = array.astype(np.int32) if array.dtype == bool else array
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, _padded(inner) - inner if inner > 1 else 0)])


@dataclasses.dataclass(frozen=True)
class _Thread:
    """The body of the kernel. `each` is the step on arrays, and `step` is the same on their elements."""

    step: Graph
    each: Graph
    constants: int
    draws: int
    state: int
    outer: int

    def run(self, group: Callable[[], Value], laid_out: Callable[[Value], Value], schedule: Any, *refs: Any) -> None:
        from jax.experimental import pallas

        # Warpgroups that run together differ in the outer lane, and so share their draws in the cache.
        row, columns = (
            lax.rem(group(), np.int32(self.outer)),
            pallas.ds(lax.div(group(), np.int32(self.outer)) * THREADS, THREADS),
        )
        places = [
            (ref, k)
            for ref, slot in zip(refs, (*self.each.inputs, *self.each.outputs), strict=True)
            for k in range(slot.aval.size)
        ]
        source = dict(zip(self.step.inputs, places, strict=False))
        targets = places[len(self.step.inputs) :]
        first_draw, first_state = (
            sum(s.aval.size for s in self.each.inputs[:k]) for k in (self.constants, self.constants + self.draws)
        )
        state, read = self.step.inputs[first_state:], self.step.reads()
        draws = [slot for slot in self.step.inputs[first_draw:first_state] if slot in read]
        moved, watched = self.step.outputs[: len(state)], self.step.outputs[len(state) :]

        def vector(value: Value) -> Value:
            return value if np.shape(value) else laid_out(lax.broadcast(value, (THREADS,)))

        def load(slot: Slot, *step: Value) -> Value:
            ref, k = source[slot]
            index = *step, k, row if ref.shape[-2] > 1 else 0
            value = laid_out(ref[(*index, columns)]) if ref.shape[-1] > 1 else vector(ref[(*index, 0)])
            return value != 0 if slot.aval.dtype == bool else value

        def store(places: Sequence[tuple[Any, int]], values: Sequence[Value], *step: Value) -> None:
            for (ref, k), value in zip(places, map(vector, values), strict=True):
                value = lax.select(value, vector(np.int32(1)), vector(np.int32(0))) if value.dtype == bool else value
                ref[(*step, k, row, columns)] = value

        def compute(outputs: Sequence[Slot], known: dict[Slot, Value], *step: Value) -> list[Value]:
            """Adds to `known`, and loads an input just before its first use."""

            def value(slot: Slot) -> Value:
                if slot.constant is not None:
                    return np.asarray(slot.constant, slot.aval.dtype)[()]
                if slot not in known:
                    known[slot] = load(slot, *step) if source[slot][0].ndim == 4 else load(slot)
                return known[slot]

            for op in self.step.between(known, outputs).ops:
                (known[op.outputs[0]],) = op.bind(*(vector(value(slot)) for slot in op.inputs))
            return [vector(value(slot)) for slot in outputs]

        # What is the same in every step, and the next step's draws, wait in registers if there is room.
        varying = self.step.dependents([*draws, *state])
        loop = Graph((), tuple(op for op in self.step.ops if op.outputs[0] in varying), self.step.outputs)
        invariant = [slot for slot in loop.reads() if slot not in varying and slot.constant is None]
        prefetched = draws if len(state) + 2 * len(draws) <= _SPARE_REGISTERS else []
        room = max(0, _SPARE_REGISTERS - len(state) - len(draws) - len(prefetched))
        hoisted = dict(zip(invariant[:room], compute(invariant[:room], {}), strict=True))
        length = schedule.shape[0] - 1

        def step(j: Value, carry: tuple[list[Value], list[Value], Value]) -> tuple[list[Value], list[Value], Value]:
            following = lax.min(j + 1, np.int32(length - 1))
            coming, is_due = [load(slot, following) for slot in prefetched], schedule[following]
            known = hoisted | dict(zip([*state, *prefetched], [*carry[0], *carry[1]], strict=True))
            after = compute(moved, known, j)
            if watched:
                pallas.when(carry[2] != 0)(lambda: store(targets[len(state) :], compute(watched, dict(known), j), j))
            return after, coming, is_due

        first = list(map(load, state)), [load(slot, 0) for slot in prefetched], schedule[0]
        store(targets[: len(state)], lax.fori_loop(np.int32(0), schedule[length], step, first)[0])

"""How many runs one compiled call takes, and whether a sweep fits in memory at all."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxgames.run.cells import Group
from jaxgames.run.program import Code
from jaxgames.tracing.graph import Graph
from jaxgames.tracing.traced import CACHE_SIZE

VECTOR = 8
# On a CPU, the working set of a tile should stay in a core's own cache.
CACHE_BYTES = 2**18
MOST_CPU_LANES = 1024
RECORD_BYTES = 10**7
# Below this many steps the cost of a call outweighs that of the cache.
SHORT_RUN = 100


class TileShape(NamedTuple):
    cells: int
    seeds: int
    records: int

    @property
    def runs(self) -> int:
        return self.cells * self.seeds

    @property
    def cells_last(self) -> bool:
        """Whether cells, not seeds, lie along the vector instructions."""
        return self.cells >= min(VECTOR, self.seeds)


class Tile(NamedTuple):
    """Ranges within a group. They may be shorter than the tile's shape."""

    cells: range
    seeds: range


def _largest(jaxpr: Any) -> int:
    own = (
        var.aval.size * var.aval.dtype.itemsize
        for eqn in jaxpr.eqns
        for var in eqn.outvars
        if hasattr(var.aval, "dtype")
    )
    return max([0, *own, *(_largest(inner) for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params))])


def _largest_value(graph: Graph, varying: Any) -> int:
    reached = graph.dependents(varying)
    ops = [op for op in graph.ops if not reached.isdisjoint(op.inputs)]
    inner = (_largest(jaxpr) for op in ops for jaxpr in jaxprs_in_params(op.params))
    return max([0, *inner, *(slot.bytes for op in ops for slot in op.outputs)])


class Footprint(NamedTuple):
    """The bytes of one run: its state, its draws in a step, what it works on in every step, and the most at once."""

    state: int
    drawn: int
    working: int
    peak: int


@functools.lru_cache(CACHE_SIZE)
def essential(structure: Any) -> tuple[Code, Footprint]:
    """The code that a sweep runs, and what one run of it needs."""
    code = structure.unflatten([]).essential()
    state = sum(slot.bytes for slot in code.advance.outputs)
    drawn = sum(op.outputs[0].bytes for op in code.advance.ops if op.name == "random_bits")
    step, measure = (_largest_value(g, g.inputs[-2 - code.state_size :]) for g in (code.advance, code.measure))
    return code, Footprint(state, drawn, state + step, 2 * state + 4 * max(step, measure))


def _even(total: int, most: int) -> int:
    """A width of at most about `most` that splits `total` evenly, in whole vectors where that wastes little."""
    width = -(-total // -(-total // max(1, most)))
    return width if width < VECTOR else -(-width // VECTOR) * VECTOR if width < total or width % VECTOR > 4 else width


def choose_shape(group: Group, seeds: int, run: Footprint, workers: int, device_bytes: int | None) -> TileShape:
    """`device_bytes` is the memory of an accelerator, or None on a CPU."""
    cells, records = len(group.cells), len(group.recorded)
    record = max(1, sum(slot.bytes for slot in group.code.measure.outputs))
    if device_bytes is None:
        lanes = int(np.clip(2 ** round(math.log2(CACHE_BYTES / run.working)), 4 * VECTOR, MOST_CPU_LANES))
        lanes = min(lanes * (8 if group.steps < SHORT_RUN else 1), max(1, 2**26 // run.peak))
        record_bytes = RECORD_BYTES
        # A run that fills the cache alone is faster alone, unless it has many draws to share.
        if run.state > max(CACHE_BYTES, 8 * run.drawn):
            lanes = 1
    else:
        # An accelerator is bound by kernel launches, so one call takes as many runs as fit.
        lanes, record_bytes = max(1, device_bytes // 4 // run.peak), device_bytes // 16
    lanes = min(lanes, -(-cells * seeds // workers))
    # Cells come first: they share their draws.
    width = _even(cells, lanes)
    depth = _even(seeds, lanes // width)
    if device_bytes is None and width * depth % 512 == 0:
        # Rows that lie a multiple of 2 KiB apart compete for the same few lines of the first cache.
        depth += VECTOR if width < VECTOR else depth >= 16
    legs = -(-records // max(2, record_bytes // (record * width * depth)))
    return TileShape(width, depth, max(2, -(-records // legs)))


def tiles(cells: int, seeds: int, shape: TileShape) -> Iterator[Tile]:
    for cell in range(0, cells, shape.cells):
        for seed in range(0, seeds, shape.seeds):
            yield Tile(range(cell, min(cell + shape.cells, cells)), range(seed, min(seed + shape.seeds, seeds)))


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def refuse_if_too_large(needs: dict[str, int], available: int, where: str) -> None:
    """`needs` maps what to change to the bytes that it costs."""
    if sum(needs.values()) > available:
        advice = max(needs, key=lambda name: needs[name])
        raise MemoryError(
            f"this sweep needs {_size(sum(needs.values()))} of {where} memory and {_size(available)} is available; "
            f"{_size(needs[advice])} of it goes to {advice}"
        )


def result_bytes(groups: list[Group], seeds: int, keep_runs: bool) -> dict[str, int]:
    def total(per_cell: Any) -> int:
        return sum(len(group.cells) * per_cell(group) for group in groups)

    def curve(group: Group) -> int:
        return len(group.repeats) * sum(slot.bytes for slot in group.code.measure.outputs)

    return {
        "the final actions: use fewer seeds or a smaller grid": 8 * seeds
        + seeds * total(lambda group: sum(slot.bytes for slot in group.code.answer.outputs)),
        "the mean curves: use a larger record or a smaller grid": 10 * total(curve),
        "the curves of all runs: use keep_runs=False, a larger record or fewer seeds": keep_runs * seeds * total(curve),
    }

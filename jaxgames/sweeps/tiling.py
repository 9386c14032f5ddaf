"""How many runs one compiled call takes, and whether a sweep fits in memory at all."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxgames.compiler import VECTOR, Backend, TileShape
from jaxgames.sweeps import memory
from jaxgames.sweeps.groups import Group

# On a CPU, the working set of a tile should stay in a core's own cache.
CACHE_BYTES = 2**19
MOST_CPU_LANES, MOST_CPU_BYTES = 1024, 2**26
RECORD_BYTES = 10**7
# The room for records in a call whose length is free.
MOST_RECORDS = 1024
# Below this many steps the cost of a call outweighs that of the cache.
SHORT_RUN = 100
# Large runs take turns in one call until it has this much work, which outweighs the call's own cost.
_ENOUGH_WORK, _MOST_TURNS = 2**29, 8


class Tile(NamedTuple):
    """Ranges within a group. They may be shorter than the tile's shape."""

    cells: range
    seeds: range


class _Inputs(NamedTuple):
    """The bytes of a tile's fixed values: for the whole tile, and for each of its cells, seeds and runs."""

    shared: int
    per_cell: int
    per_seed: int
    per_run: int

    @staticmethod
    def of(group: Group) -> "_Inputs":
        totals = [0] * 4
        for column in group.columns:
            totals[column.by_cell + 2 * column.by_seed] += column.bytes
        return _Inputs(*totals)


def _even(total: int, most: int, vector: int) -> int:
    """A width of at most about `most` that splits `total` evenly, in whole vectors where that wastes little."""
    width = -(-total // -(-total // max(1, most)))
    return width if width < vector else -(-width // vector) * vector if width < total or width % vector > 4 else width


def _divisor(total: int, most: int, vector: int) -> int:
    """A width that needs no padding."""
    return next(width for width in range(min(total, max(1, most)), 0, -1) if total % width == 0)


def _for_matrices(length: int) -> int:
    """The length of the last axis. LLVM writes a shorter loop out, and then updates a matrix one number at a time."""
    return VECTOR if VECTOR < length < 3 * VECTOR else length


def choose_shape(group: Group, backend: Backend, seeds: int, workers: int) -> TileShape:
    program, inputs, on_cpu = backend.for_tiles(group.run.program), _Inputs.of(group), backend.memory is None
    run, cells, records = program.footprint, len(group.cells), len(group.recorded)
    record = max(1, sum(slot.bytes for slot in program.measure.outputs))
    room = MOST_CPU_BYTES if backend.memory is None else max(0, backend.memory - inputs.shared) // 4
    # An accelerator is bound by kernel launches, so one call takes as many runs as fit.
    lanes = max(1, room // (run.peak + inputs.per_run))
    has_matrices = on_cpu and program.adds_to_matrices
    # A run that fills the cache alone is faster alone, unless it has many draws to share.
    is_large = on_cpu and (run.state > max(CACHE_BYTES // 2, 8 * run.drawn) or program.multiplies_own_matrices)
    if is_large:
        # With several calls for each worker, they all finish together.
        few = min(_ENOUGH_WORK // (program.costs[0] * group.steps), cells * seeds // (4 * workers))
        lanes = max(1, min(lanes, few, _MOST_TURNS))
    elif on_cpu:
        # A step with much arithmetic for its bytes is mostly matrix products, which gain from more columns.
        least = (16 if program.costs[0] > 16 * run.working else 8) * VECTOR
        if has_matrices and least * run.state >= 2 * CACHE_BYTES:
            least = 4 * VECTOR
        cached = min(max(2 ** round(math.log2(CACHE_BYTES / run.working)), least), MOST_CPU_LANES)
        lanes = min(lanes, cached * (8 if group.steps < SHORT_RUN else 1))
    lanes = min(lanes, -(-cells * seeds // workers))
    # The user can tell when a callback runs for padding.
    split, vector = _divisor if program.calls_python or is_large else _even, VECTOR if on_cpu else 1
    # Cells come first: they share their draws.
    width = split(cells, min(lanes, room // 2 // max(1, inputs.per_cell)), vector)
    if has_matrices and split is _even:
        width = _for_matrices(width)
    depth = split(seeds, min(lanes // width, room // 2 // max(1, inputs.per_seed)), vector)
    if has_matrices and split is _even and width < VECTOR:
        depth = _for_matrices(depth)
    if on_cpu and split is _even and width * depth % 512 == 0:
        # Rows that lie a multiple of 2 KiB apart compete for the same few lines of the first cache.
        depth += VECTOR if width < VECTOR else depth >= 16
    most_records = max(2, (RECORD_BYTES if on_cpu else room // 2) // (record * width * depth))
    fitted = (
        min(most_records, MOST_RECORDS) if backend.any_length else max(2, -(-records // -(-records // most_records)))
    )
    return TileShape(width, depth, fitted, in_turn=is_large and width * depth > 1)


def tiles(cells: int, seeds: int, shape: TileShape) -> Iterator[Tile]:
    for cell in range(0, cells, shape.cells):
        for seed in range(0, seeds, shape.seeds):
            yield Tile(range(cell, min(cell + shape.cells, cells)), range(seed, min(seed + shape.seeds, seeds)))


def check_fits(groups: list[Group], backend: Backend, seeds: int, keep_runs: bool, device: int | None) -> None:
    """Raise if the results do not fit on the host, or one run in the bytes of its `device`."""

    def total(per_cell: Callable[[Group], int]) -> int:
        return sum(len(group.cells) * per_cell(group) for group in groups)

    def curve(group: Group) -> int:
        return len(group.repeats) * sum(slot.bytes for slot in group.run.program.measure.outputs)

    peak = max(backend.for_tiles(group.run.program).footprint.peak for group in groups)
    one_run = {"one run's working memory: use a smaller batch_size or game": peak}
    results = {
        "the final actions: use fewer seeds or a smaller grid": 8 * seeds
        + seeds * total(lambda group: sum(slot.bytes for slot in group.run.program.answer.outputs)),
        "the mean curves: use a larger record or a smaller grid": 10 * total(curve),
        "the curves of all runs: use keep_runs=False, a larger record or fewer seeds": keep_runs * seeds * total(curve),
    }
    memory.check_host(results | one_run)
    if device is not None:
        arrays = {"the arrays of one game: use less data": max(sum(_Inputs.of(group)) for group in groups)}
        memory.refuse_if_too_large(one_run | arrays, device, "device")

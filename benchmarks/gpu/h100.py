"""Compile for an H100 with no card and no driver. Needs the packages of the extra `h100`."""

import dataclasses
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

from jaxgames import compiler
from jaxgames.run.budget import make_budget
from jaxgames.sweeps import cells, grid, plans, tiling

MEMORY = 60 * 2**30
_sweeps = {}
# From NVIDIA's data sheet. Without the three versions, XLA keeps loops out of CUDA graphs.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 85 * 10**9,
    **dict.fromkeys(["driver_version", "runtime_version", "compile_time_toolkit_version"], '"13.0.0"'),
}


def device():
    fields = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    capability = "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }"
    description = (
        f'gpu_device_info {{ {capability} {fields} }} platform_name: "CUDA" runtime_version {{ major: 13 }} '
        'device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    # Without the platform's name, JAX would look for a TPU.
    return topologies.get_topology_desc("h100", "cuda", target_config=description, topology="1x1x1").devices[0]


@dataclasses.dataclass(frozen=True)
class Compiled:
    """The optimised HLO, the most registers of a thread in any kernel, and the bytes that all kernels spill."""

    hlo: str
    registers: int
    spills: int


def _ptxas():
    packaged = Path(jax.__file__).parents[1] / "nvidia/cu13/bin/ptxas"
    return packaged if packaged.exists() else shutil.which("ptxas")


def _dump_options(folder):
    return {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}


def _with_resources(compile_into):
    """`compile_into(folder)` compiles, and leaves the PTX of the kernels that matter in the folder."""
    with tempfile.TemporaryDirectory() as folder:
        hlo, report = compile_into(folder).as_text(), ""
        for ptx in (path for path in Path(folder).glob("*.ptx") if ".entry" in path.read_text()):
            target = re.search(r"\.target (\w+)", ptx.read_text())[1]
            command = [_ptxas(), "-v", f"-arch={target}", ptx, "-o", ptx.with_suffix(".cubin")]
            report += subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers, spills = (
        list(map(int, re.findall(text, report))) for text in (r"Used (\d+) reg", r"(\d+) bytes spill st")
    )
    return Compiled(hlo, max(registers), sum(spills))


def compile_function(function, *arguments):
    sharding = jax.sharding.make_single_device_sharding(device())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    return _with_resources(lambda folder: jax.jit(function).lower(*shapes).compile(_dump_options(folder)))


def compile_sweep(game, algorithm, *, backend, seeds, steps, record=None, reference="auto", metrics=None, **axes):
    """What `jg.sweep` would run on an H100, for a grid of `axes`. Of a fused sweep, only the fused kernel is sized."""
    arguments = grid.Grid(axes, game, algorithm), jax.random.key(0), range(seeds), make_budget(steps, None, record)
    (group,) = cells.build_cells(cells.Request(game, algorithm, *arguments, reference, metrics, False)).groups
    card = device()
    (chosen,) = compiler.backends_for(backend, card, MEMORY)
    shape = tiling.choose_shape(group, chosen, seeds, 1)

    def compile_into(folder):
        class Dumping(type(chosen)):
            def options(self, runs):
                return super().options(runs) | ({} if backend == "fused" else _dump_options(folder))

        os.environ.update(MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1")
        try:
            dumping = Dumping(**vars(chosen))
            plan = plans.plan_group(group, np.zeros((2, seeds), np.uint32), shape, [dumping], False, [card])
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"], os.environ["MOSAIC_GPU_DUMP_PTX"]
        return plan.kernels[card].advance

    # Mosaic GPU dumps a kernel only the first time that it compiles it. Other records often give the same program.
    key = group.run.program, chosen.suited_to(group.steps, group.recorded), shape
    if key not in _sweeps:
        _sweeps[key] = _with_resources(compile_into)
    return _sweeps[key]

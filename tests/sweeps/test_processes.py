"""Sweeps across real processes on this machine, and the mishaps that befall them."""

import socket

import numpy as np
import pytest

import jaxgames as jg
from tests.examples import KEY, finish, market, market_point, start_python

OPTIONS = {"seeds": 64, "steps": 50, "reference": market_point(), "keep_runs": True}
# Both processes go through every mishap in turn, since starting them is the slow part.
SCRIPT = """
import os, sys, time, pytest, jax
address, me, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
local = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
jax.distributed.initialize(address, 2, me, **local)
import jaxgames as jg
from jaxgames.sweeps import cluster, executor, tiling
from tests.examples import KEY, market
from tests.sweeps.test_processes import OPTIONS
os.chdir(folder)
own_file = "progress" + ".1" * me

def sweep(step_size=0.1, **options):
    return jg.sweep(market(), jg.stochastic_gradient(step_size), KEY, **OPTIONS, **options)

def tile(seeds):
    tiling.choose_shape = lambda *arguments: tiling.TileShape(1, seeds, 51)

# JAX's first collective waits 30 seconds, and no setting shortens that.
jax.devices()
time.sleep(38 * me)
tile(16)
sweep(checkpoint="progress").save(f"fresh-{me}.nc")

for loser in (0, 1):
    if me == loser:
        os.remove(own_file)
    tile(32)
    sweep(checkpoint="progress").save(f"lost-{loser}-{me}.nc")

# Each process has a finished file, but from launches that were tiled differently.
sweep(checkpoint="other")
if me == 0:
    os.replace("other", own_file)
sweep(checkpoint="progress").save(f"mixed-{me}.nc")

if me == 0:
    os.remove(own_file)
with pytest.raises(ValueError, match="progress.1 is from a sweep with another algorithm"):
    sweep(0.2, checkpoint="progress")
assert os.path.exists(own_file) == (me == 1)
with pytest.raises(ValueError, match="another algorithm or schedule in process 1"):
    sweep(0.1 + me)

# Collectives give up after 30 minutes, so a process that finishes early must not enter one before the last has.
run_jobs, gather = executor._run_jobs, cluster.multihost_utils.process_allgather

def slowly(*arguments):
    run_jobs(*arguments)
    if me == 1:
        time.sleep(1)
        open("slowest is done", "w").close()
    cluster.multihost_utils.process_allgather = when_all_are_done

def when_all_are_done(array):
    assert os.path.exists("slowest is done")
    return gather(array)

executor._run_jobs = slowly
sweep().save(f"early-{me}.nc")
"""


@pytest.mark.slow
def test_two_processes_agree_with_one_through_every_mishap(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start_python(SCRIPT, address, me, tmp_path, JAX_PLATFORMS="cpu") for me in range(2)]
    try:
        for process in processes:
            finish(process)
    finally:
        for process in processes:
            process.kill()
    alone, files = jg.sweep(market(), jg.stochastic_gradient(0.1), KEY, **OPTIONS), sorted(tmp_path.glob("*.nc"))
    assert len(files) == 10
    for result in map(jg.load, files):
        assert result.info["device"] == "2 x cpu" and result.status.equals(alone.status)
        np.testing.assert_allclose(result.x, alone.x, atol=1e-5)
        for name in ("mean", "stderr", "runs"):
            ours, theirs = (getattr(each, name)["squared_distance"] for each in (result, alone))
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)

import os
from pathlib import Path

# Compiling takes most of the suite's time on a CPU. The lanes back end sets its own level, and some differential tests
# set the one that users get. So does `XLA_FLAGS=--xla_backend_optimization_level=3` for all tests, as on a GPU.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
os.environ["MPLBACKEND"] = "agg"

import jax
import pytest

from jaxgames.tracing import compiling


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def data():
    if "JAXGAMES_DATA" not in os.environ:
        pytest.skip("JAXGAMES_DATA does not name the folder of real data")
    return Path(os.environ["JAXGAMES_DATA"])


_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **details: _compiled.append(details.get("fun_name")) if "backend_compile" in event else None
)


@pytest.fixture
def compilations(monkeypatch):
    """The names of the programs that XLA compiles; clear it before the calls that must compile nothing."""
    # The positive control: if JAX renames the event, an empty list would prove nothing.
    _compiled.clear()
    jax.jit(lambda: jax.numpy.ones(2))()
    assert _compiled
    _compiled.clear()
    monkeypatch.setattr(compiling, "GENERATIONS_KEPT", 2**62)
    return _compiled


def pytest_itemcollected(item):
    if item.get_closest_marker("any_device"):
        item.add_marker("gpu")
    elif item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        item.add_marker(pytest.mark.skip(reason="no GPU"))

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgames.tracing.snapshot import remembered

SCALE, TABLE, SETTINGS, OBJECT = 1.0, np.ones(2), {"nested": [1.0]}, types.SimpleNamespace(value=1.0)


def helper(y):
    return SCALE * y


def reads_plain_values(y, offset=0.0):
    return jnp.sum(jnp.array([helper(y) for _ in range(2)])) + TABLE[0] + SETTINGS["nested"][0] + offset


def is_traced_again(function, arguments=None):
    marker = object()
    return remembered(function, "use", arguments, lambda: marker) is marker


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "SCALE", 1),
        lambda patch: patch.setitem(globals(), "helper", lambda y: y),
        lambda patch: patch.setitem(SETTINGS, "nested", [2.0]),
        lambda patch: patch.setattr(reads_plain_values, "__defaults__", (-0.0,)),
        lambda patch: np.add(TABLE, 1, out=TABLE),
    ],
)
def test_a_trace_is_reused_until_something_that_it_reads_changes(change, monkeypatch):
    is_traced_again(reads_plain_values)
    assert not is_traced_again(reads_plain_values)
    change(monkeypatch)
    assert is_traced_again(reads_plain_values) and not is_traced_again(reads_plain_values)
    assert is_traced_again(reads_plain_values, {"static": 3})
    with jax.enable_x64(True):
        assert is_traced_again(reads_plain_values, {"static": 3})


def imports(y):
    import os

    return y * float(os.environ["SCALE"])


@pytest.mark.parametrize(
    "function",
    [imports, lambda y: OBJECT.value, lambda y: np.random.rand(), lambda y: jnp.load("a.npy"), lambda y: globals()],
)
def test_a_function_that_can_read_anything_is_always_traced(function):
    assert is_traced_again(function) and is_traced_again(function)


def test_a_trace_goes_with_its_function():
    def closure(array):
        return lambda y: array * y

    function = closure(jnp.ones(3))
    array = weakref.ref(function.__closure__[0].cell_contents)
    assert is_traced_again(function) and not is_traced_again(function)
    del function
    gc.collect()
    assert array() is None

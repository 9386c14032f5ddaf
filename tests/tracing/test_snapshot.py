import abc
import dataclasses
import functools
import gc
import sys
import time
import types
import typing
import weakref

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgames as jg
from jaxgames.tracing import caches, compiling
from jaxgames.tracing.snapshot import snapshot

SCALE, TABLE, SETTINGS, OBJECT = 1.0, np.ones(2), {"nested": [1.0]}, types.SimpleNamespace(value=1.0)
THIS_MODULE, LATE = sys.modules[__name__], 1.0


@dataclasses.dataclass
class Model:
    weight: float = 1.0
    shared = 1.0

    @property
    def doubled(self):
        return 2 * self.weight * self.shared


MODEL, PARTIAL = Model(), functools.partial(jnp.add, np.ones(2))


@jax.jit
def helper(y):
    return SCALE * y


def reads_many_things(y, offset=0.0):
    plain = jnp.sum(jnp.array([helper(y) for _ in range(2)])) + TABLE[0] + SETTINGS["nested"][0] + offset
    return plain + np.sqrt(OBJECT.value) + MODEL.doubled + PARTIAL(y) + THIS_MODULE.LATE


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "SCALE", 1),
        lambda patch: patch.setitem(globals(), "LATE", 2.0),
        lambda patch: patch.setitem(globals(), "helper", lambda y: y),
        lambda patch: patch.setitem(SETTINGS, "nested", [2.0]),
        lambda patch: patch.setattr(reads_many_things, "__defaults__", (-0.0,)),
        lambda patch: patch.setattr(OBJECT, "value", 2.0),
        lambda patch: patch.setattr(MODEL, "weight", 2.0),
        lambda patch: patch.setattr(Model, "shared", 2.0),
        lambda patch: np.add(TABLE, 1, out=TABLE),
        lambda patch: np.add(PARTIAL.args[0], 1, out=PARTIAL.args[0]),
    ],
)
def test_a_snapshot_stays_equal_until_something_that_the_function_reads_changes(change, monkeypatch):
    before = snapshot(reads_many_things).key
    assert before is not None and snapshot(reads_many_things).key == before
    change(monkeypatch)
    after = snapshot(reads_many_things).key
    assert after not in (None, before)
    with jax.enable_x64(True):
        assert snapshot(reads_many_things).key != after


class Record(typing.NamedTuple):
    weight: float


class Holder[Item](abc.ABC):
    weight: Item

    def __init__(self, weight: Item):
        self.weight = weight


class Layer(equinox.Module):
    weight: float


class OwnSet(jg.sets.Set):
    weight: float


@pytest.mark.parametrize("kind", [Record, Holder, Layer, OwnSet, Model])
def test_a_class_with_annotations_does_not_cause_a_trace_in_every_call(kind):
    def reading(settings):
        def function(y: np.ndarray) -> jax.Array:
            return settings.weight * y

        return snapshot(function).key

    before = reading(kind(1.0))
    assert "weight" in kind.__annotations__
    assert before is not None and reading(kind(1.0)) == before != reading(kind(2.0))


def test_equal_things_that_are_built_again_have_one_snapshot():
    def build(rate):
        return lambda t: rate / (1 + t), optax.adam(rate), jg.sets.Box(0, rate)

    assert snapshot(build(0.5)).key == snapshot(build(0.5)).key != snapshot(build(0.25)).key


def imports(y):
    import os

    return y * float(os.environ["SCALE"])


@pytest.mark.parametrize(
    "function",
    [
        imports,
        lambda y: np.random.rand(),
        lambda y: np.random.default_rng().normal(),
        lambda y: jnp.load("a.npy"),
        lambda y: globals(),
        lambda y: time.time(),
        lambda y: getattr(THIS_MODULE, y),
        lambda y: helper.__globals__["SCALE"],
    ],
)
def test_a_function_that_can_read_anything_has_no_snapshot(function):
    assert snapshot(function).key is None


def test_a_cache_is_bounded_in_entries_and_in_bytes():
    cache = caches.Cache(most_entries=3)
    assert [cache.get(key, lambda key=key: object() and key) for key in "abcad"] == list("abcad")
    assert (len(cache), cache.get("a", str), cache.get("b", str)) == (3, "a", "")
    for key in "xyz":
        cache.get(key, lambda: "large", lambda value: caches.MOST_BYTES // 2)
    assert (len(cache), cache.get("y", str)) == (2, "large")


def test_clear_caches_frees_what_a_game_held_and_changes_no_result(compilations):
    def solve(array):
        game = jg.Game(lambda p, i, x, z: (x[i] - array[i]) ** 2, x0=np.zeros(2))
        return jg.sweep(game, jg.stochastic_gradient(0.25), jax.random.key(0), seeds=2, steps=1).x

    array = jnp.ones(2) + 1
    first, held = solve(array), weakref.ref(array)
    del array
    jg.clear_caches()
    gc.collect()
    assert held() is None
    again = jnp.ones(2) + 1
    compilations.clear()
    np.testing.assert_array_equal(solve(again), first)
    assert compilations


def test_what_new_traces_leave_in_jaxs_caches_is_dropped_in_time(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(1))
    for _ in range(2 * compiling.GENERATIONS_KEPT):
        compiling.past_jax_caches()
    assert len(cleared) == 2

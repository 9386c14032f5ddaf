"""Notice, while the user's function is traced, two things that leave no mark in a jaxpr.

One is that Python looked at a traced integer: `f"cost{i}"` gives a text without the number, and raises nothing. The
other is whether `x.at[k]` was given a `mode`, which tells an index that is meant to fall outside from a mistake. JAX
has no hook for either, so a few of its methods are wrapped for the duration. Other threads see no difference.
"""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxgames.tracing.caches import cached
from jaxgames.tracing.compiling import OWN_CALL
from jaxgames.tracing.snapshot import package_of
from jaxgames.types import PyTree

Method = Callable[..., PyTree]
_INSPECTIONS = ("__array__", "__bool__", "__index__", "__int__", "__repr__")
_WRITES = ("add", "apply", "divide", "max", "min", "mul", "multiply", "power", "set", "subtract")


@dataclasses.dataclass
class Watch:
    inspected_an_integer: bool = False


class _Watchers(threading.local):
    current: Watch | None = None


_thread, _lock = _Watchers(), threading.Lock()
_watching: list[Watch] = []


def _users_watch() -> Watch | None:
    """The thread's watch, unless JAX itself called the wrapped method."""
    return None if package_of(sys._getframe(2).f_globals.get("__name__")) in ("jax", "jaxgames") else _thread.current


def _inspection(method: Method) -> Method:
    def inspect(tracer: jax.Array, *arguments: object, **keywords: object) -> PyTree:
        if (watch := _users_watch()) and isinstance(tracer.dtype, np.dtype) and tracer.dtype.kind in "biu":
            watch.inspected_an_integer = True
        return method(tracer, *arguments, **keywords)

    return inspect


def _write(method: Method) -> Method:
    def write(*arguments: object, mode: object = None, **keywords: object) -> PyTree:
        # XLA drops a write that is out of range in either mode. This one marks the write as one to check.
        return method(*arguments, mode="promise_in_bounds" if mode is None and _users_watch() else mode, **keywords)

    return write


def _read(method: Method) -> Method:
    def read(*arguments: object, mode: object = None, **keywords: object) -> PyTree:
        call = functools.partial(method, *arguments, mode=mode, **keywords)
        if mode not in ("clip", jax.lax.GatherScatterMode.CLIP) or not _thread.current:
            return call()
        call.__name__ = OWN_CALL + "clipped"  # type: ignore[attr-defined]
        return jax.jit(call)()

    return read


@cached
def _targets() -> list[tuple[type, str, Callable[[Method], Method]]]:
    found: list[type] = []
    jax.eval_shape(lambda x: found.append(type(x.at[0])), np.zeros(1, np.float32))
    return [
        *((jax.core.Tracer, name, _inspection) for name in _INSPECTIONS),
        *((found[0], name, _write) for name in _WRITES),
        (found[0], "get", _read),
    ]


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    watch, outer = Watch(), _thread.current
    with _lock:
        if not _watching:
            for owner, name, wrap in _targets():
                setattr(owner, name, functools.wraps(getattr(owner, name))(wrap(getattr(owner, name))))
        _watching.append(watch)
    _thread.current = watch
    try:
        yield watch
    finally:
        _thread.current = outer
        with _lock:
            _watching.pop()
            if not _watching:
                for owner, name, _ in _targets():
                    setattr(owner, name, getattr(owner, name).__wrapped__)

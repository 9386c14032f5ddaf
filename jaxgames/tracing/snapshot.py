"""Everything that a function can read. While that stays the same, tracing it again would give the same program."""

import dis
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgames.tracing.fingerprint import array_digest
from jaxgames.tracing.traced import CACHE_SIZE, Traced, is_traced

_LIBRARIES = frozenset(["jax", "jax.lax", "jax.nn", "jax.numpy", "jax.random", "jaxgames", "math"])
# Through these attributes the libraries read files.
_READERS = frozenset(["data", "games", "load"])
_BUILTINS = frozenset(["abs", "dict", "enumerate", "float", "int", "len", "max", "min", "range", "sum", "tuple", "zip"])
# Beyond these, looking costs more than tracing, and a remembered trace would keep too much alive.
_MOST_VALUES, _MOST_BYTES = 1000, 2**20

_traces: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, Traced]]] = weakref.WeakKeyDictionary()


class _Opaque(Exception):
    """A value that could change without our seeing it."""


@functools.lru_cache(CACHE_SIZE)
def _global_names(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals that the code and its inner functions read, or None if it has other ways to reach outside."""
    instructions = list(dis.get_instructions(code))
    if any(step.opname in ("IMPORT_NAME", "LOAD_NAME") for step in instructions):
        return None
    if any(name.startswith("__") or name in _READERS for name in code.co_names):
        return None
    names = [step.argval for step in instructions if step.opname == "LOAD_GLOBAL"]
    for inner in (_global_names(value) for value in code.co_consts if isinstance(value, types.CodeType)):
        if inner is None:
            return None
        names += inner
    return tuple(dict.fromkeys(names))


def _contents(function: types.FunctionType) -> list[Any]:
    names, scope = _global_names(function.__code__), function.__globals__
    if names is None or vars(function) or not _BUILTINS.issuperset(set(names) - scope.keys()):
        raise _Opaque
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError as error:
        raise _Opaque from error
    return [function.__defaults__, function.__kwdefaults__, *cells, *map(scope.get, names)]


def _snapshot(root: Any) -> list[Any]:
    """A flat description, which holds on to what it names by id."""
    found, pending = list[Any](), [root]
    while pending:
        value = pending.pop()
        kind = type(value)
        if len(found) > _MOST_VALUES:
            raise _Opaque
        if value is None or kind in (bool, int, float, str) or isinstance(value, np.number):
            found.append((kind, repr(value)))
        elif kind is jax.ShapeDtypeStruct:
            found.append((kind, value.shape, value.dtype))
        elif kind in (tuple, list, dict):
            found.append((kind, len(value)))
            pending += [*value, *value.values()] if kind is dict else value
        elif kind is types.FunctionType:
            found.append((kind, value.__code__))
            pending += _contents(value)
        elif kind is types.ModuleType and value.__name__ in _LIBRARIES:
            found.append((kind, value))
        elif kind is np.ndarray and value.nbytes <= _MOST_BYTES and not value.dtype.hasobject:
            found.append((kind, id(value), value.dtype, array_digest(value), value))
        elif isinstance(value, jax.Array) and not is_traced(value) and value.nbytes <= _MOST_BYTES:
            found.append((kind, id(value), value))
        else:
            raise _Opaque
    return found


def remembered(function: Any, use: Any, arguments: Any, trace_it: Callable[[], Traced]) -> Traced:
    """`trace_it()`, or its last result for this `use` of the function if nothing that it can read has changed."""
    try:
        if type(function) is not types.FunctionType:
            raise _Opaque
        now = _snapshot([function, arguments]), jax.config.values
    except _Opaque:
        now = None
    if now is None:
        return trace_it()
    known = _traces.setdefault(function, {})
    before, traced = known.get(use, (None, None))
    if traced is None or before != now:
        traced = trace_it()
        known[use] = now, traced
    return traced

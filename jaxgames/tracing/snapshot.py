"""Everything that a function can read. While that stays the same, tracing it again would give the same graph."""

import builtins
import contextlib
import dis
import functools
import io
import pickle
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgames.tracing.arrays import is_traced, settings
from jaxgames.tracing.caches import cached
from jaxgames.tracing.fingerprint import array_digest
from jaxgames.tracing.graph import Graph
from jaxgames.tracing.node import Node

# Packages whose functions give the same result for the same arguments, except for the readers below.
_LIBRARIES = frozenset(
    """_abc _collections _functools _operator abc builtins chex collections copyreg dataclasses enum equinox flax
    functools itertools jax jaxgames jaxlib math ml_dtypes numpy operator optax types typing""".split()
)
_READING_MODULES = ("numpy.random", "jaxgames.data")
_READERS = frozenset(
    """__import__ admissions eval exec fromfile genfromtxt globals input load loadtxt locals memmap open
    rideshare""".split()
)
_HARMLESS_ATTRIBUTES = frozenset(["__call__", "__class__", "__init__", "__name__", "__post_init__", "__setattr__"])
# What Python and `dataclasses` put in a class. None of it changes what a method computes.
_BOOKKEEPING = frozenset(
    """__annotate_func__ __annotations__ __annotations_cache__ __classdictcell__ __dataclass_fields__
    __dataclass_params__ __delattr__ __dict__ __eq__ __hash__ __orig_bases__ __parameters__ __replace__ __repr__
    __setattr__ __slotnames__ __type_params__ __weakref__ _abc_impl""".split()
)
# Beyond these, looking costs more than tracing.
_MOST_OBJECTS, _MOST_TEXT_BYTES, _MOST_ARRAY_BYTES = 1000, 2**18, 2**26


class Snapshot(NamedTuple):
    """`key` is None if something could change unseen. `arrays` are the NumPy values that were found."""

    key: Hashable | None
    arrays: list[np.ndarray]
    bytes_held: int


class Same:
    """Equal only for the same object, which it keeps alive so that no other takes its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


@cached
def _outside_names(code: types.CodeType) -> tuple[tuple[tuple[bool, str, tuple[str, ...]], ...], bool]:
    """Each (is global, name, attributes) that the code reads, and whether it has other ways to reach outside."""
    chains: list[list[Any]] = []
    in_chain = has_other_ways = False
    for step in _instructions(code):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        has_other_ways |= step.opname in ("IMPORT_NAME", "LOAD_NAME")
        has_other_ways |= is_attribute and step.argval.startswith("__") and step.argval not in _HARMLESS_ATTRIBUTES
        if is_attribute and in_chain:
            chains[-1].append(step.argval)
            continue
        is_global = step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
        if in_chain := is_global or (step.opname == "LOAD_DEREF" and step.argval in code.co_freevars):
            chains.append([is_global, step.argval])
    return tuple(dict.fromkeys((chain[0], chain[1], tuple(chain[2:])) for chain in chains)), has_other_ways


class _Text(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() > _MOST_TEXT_BYTES:
            raise OverflowError
        return super().write(data)


class _Describer(pickle.Pickler):
    """Pickle knows the state of most objects. This adds functions and classes by content, and is never loaded."""

    def __init__(self) -> None:
        self.text = _Text()
        super().__init__(self.text, protocol=5)
        self.held: list[Hashable] = []
        self.arrays: list[np.ndarray] = []
        self.is_complete, self.objects, self.bytes_read, self.bytes_held = True, 0, 0, 0

    def reducer_override(self, value: Any) -> Any:
        if value is dict:
            return NotImplemented
        self.objects += 1
        if self.objects > _MOST_OBJECTS:
            raise OverflowError
        parts = self._parts(value)
        # As the state of an empty dict, the parts may lead back to the value.
        return NotImplemented if parts is None else (dict, (), parts)

    def _hold(self, value: Hashable) -> tuple[object, ...]:
        self.held.append(value)
        return (len(self.held),)

    def _unseen(self) -> tuple[object, ...]:
        self.is_complete = False
        return (None,)

    def _parts(self, value: Any) -> tuple[object, ...] | None:
        kind = type(value)
        if kind is jax.ShapeDtypeStruct:
            return self._hold((value.shape, value.dtype))
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, (np.ndarray, np.generic)):
            return self._array(value)
        if isinstance(value, jax.Array):
            if is_traced(value):
                return self._unseen()
            self.bytes_held += value.nbytes
            return self._hold(Same(value))
        if isinstance(value, Node):
            return kind, Node.__getstate__(value)
        if isinstance(value, (Graph, np.dtype, jax.tree_util.PyTreeDef)):
            return self._hold(value)
        if isinstance(value, type):
            return self._class(value)
        if kind is types.ModuleType:
            return (value.__name__,) if package_of(value.__name__) == "jax" else self._unseen()
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is property:
            return (value.fget,)
        if kind is functools.cached_property:
            return (value.func,)
        if kind in (staticmethod, classmethod):
            return (value.__func__,)
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, (types.ModuleType, type(None))):
            return self._library(value, value.__module__)
        if package_of(kind.__module__) not in _LIBRARIES:
            # A class with its own way of saving may leave something out.
            return None if kind.__getstate__ is object.__getstate__ else self._unseen()
        if _is_exported(value):
            return self._library(value, value.__module__)
        if package_of(kind.__module__) in ("jaxlib", "functools") and hasattr(value, "__wrapped__"):
            return *self._hold(Same(value)), value.__wrapped__
        return None

    def _array(self, value: np.ndarray | np.generic) -> tuple[object, ...]:
        self.bytes_read += value.nbytes
        if value.dtype.hasobject or np.ma.isMaskedArray(value):
            return self._unseen()
        self.arrays.append(np.asarray(value))
        if self.bytes_read > _MOST_ARRAY_BYTES:
            return self._unseen()
        return value.dtype.str, isinstance(value, np.ndarray), array_digest(value)

    def _library(self, value: object, module: object) -> tuple[object, ...]:
        reads = getattr(value, "__name__", None) in _READERS or str(module).startswith(_READING_MODULES)
        return self._hold(Same(value)) if package_of(module) in _LIBRARIES and not reads else self._unseen()

    def _class(self, kind: type) -> tuple[object, ...]:
        if package_of(kind.__module__) in _LIBRARIES:
            return self._library(kind, kind.__module__)
        members = {name: member for name, member in vars(kind).items() if name not in _BOOKKEEPING}
        if any(isinstance(member, types.MethodDescriptorType) for member in members.values()):
            return self._unseen()
        return *self._hold(kind), kind.__bases__, members

    def _function(self, function: types.FunctionType) -> tuple[object, ...]:
        code, scope = function.__code__, function.__globals__
        cells = _cells(function)
        if package_of(scope.get("__name__")) in _LIBRARIES:
            if _is_exported(function):
                return self._library(function, function.__module__)
            return *self._hold(Same(code)), function.__defaults__, function.__kwdefaults__, cells, vars(function)
        chains, has_other_ways = _outside_names(code)
        self.is_complete &= not has_other_ways
        read = [self._read(scope if is_global else cells, name, attributes) for is_global, name, attributes in chains]
        # A cell that is only assigned to has no chain.
        others = [value for value in cells.values() if not isinstance(value, types.ModuleType)]
        return *self._hold(code), function.__defaults__, function.__kwdefaults__, read, others, vars(function)

    def _read(self, scope: dict[str, object], name: str, attributes: tuple[str, ...]) -> object:
        module, value = _follow(scope, name, attributes)
        if package_of(module) in _LIBRARIES and not isinstance(value, types.ModuleType):
            return self._library(value, module)
        return value


def _cells(function: types.FunctionType) -> dict[str, object]:
    """The variables that a function closed over, without any that is not yet assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _follow(scope: dict[str, object], name: str, attributes: tuple[str, ...]) -> tuple[str | None, object]:
    """What `name.attribute.attribute` reads, as far as modules lead, after the name of the last of those modules."""
    module, value = None, scope.get(name, getattr(builtins, name, None))
    for attribute in attributes:
        if isinstance(value, types.ModuleType):
            module, value = value.__name__, getattr(value, attribute, None)
    return module, value


def _is_exported(value: object) -> bool:
    """Whether a library defines this very object. A wrapper around the user's data may have copied its name."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    is_library = isinstance(module, str) and isinstance(name, str) and package_of(module) in _LIBRARIES
    return is_library and getattr(sys.modules.get(str(module)), str(name), None) is value


def snapshot(value: object) -> Snapshot:
    describer = _Describer()
    try:
        describer.dump(value)
    except Exception:
        # The user's objects may refuse to be pickled in any way.
        describer.is_complete = False
    key = (describer.text.getvalue(), *describer.held, *settings()) if describer.is_complete else None
    return Snapshot(key, describer.arrays, describer.bytes_held)


def _reached(scope: dict[str, object], name: str, attributes: tuple[str, ...]) -> object:
    """What `name.attribute.attribute` reads, as far as modules and the stored fields of settings lead."""
    value = _follow(scope, name, ())[1]
    for attribute in attributes:
        kind = type(value)
        is_stored = not hasattr(kind, attribute) or isinstance(
            getattr(kind, attribute), (int, float, str, types.NoneType)
        )
        is_field = is_stored and attribute in getattr(value, "__dict__", ())
        if not (kind is types.ModuleType or is_field or attribute in getattr(kind, "_fields", ())):
            break
        value = getattr(value, attribute, None)
    return value


def is_inert(value: object, depth: int = 4) -> bool:
    """Whether calling this, or passing it to a call, certainly changes nothing that exists outside that call."""
    if value is None or isinstance(value, (float, int, str, np.generic, jax.Array)) or _is_exported(value):
        return True
    if type(value) is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif type(value) is types.FunctionType and not _writes_outside(value.__code__):
        chains, has_other_ways = _outside_names(value.__code__)
        cells = _cells(value)
        if has_other_ways:
            return False
        parts = [_reached(value.__globals__ if is_global else cells, name, rest) for is_global, name, rest in chains]
        parts += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    elif type(value) is tuple:
        parts = list(value)
    else:
        return False
    return depth > 0 and all(is_inert(part, depth - 1) for part in parts)


@cached
def _writes_outside(code: types.CodeType) -> bool:
    """Whether the code assigns to anything but its own variables, or calls what could."""
    return any(
        step.opname.startswith(("STORE_", "DELETE_"))
        and "FAST" not in step.opname
        and step.argval not in code.co_cellvars
        for step in _instructions(code)
    ) or not {"setattr", "globals", "exec", "eval", "vars"}.isdisjoint(code.co_names)


def is_library_code(value: object) -> bool:
    """Whether using this runs no Python of the user's, so that its pytree structure says all that it computes."""
    if isinstance(value, Node):
        own = package_of(type(value).__module__) == "jaxgames"
        return own and all(is_library_code(vars(value)[name]) for name in value._names)
    if type(value) in (tuple, list):
        return all(map(is_library_code, value))  # type: ignore[call-overload]
    return value is None or isinstance(value, _PLAIN)


_PLAIN = (np.ndarray, int, str, float, np.generic, Graph, jax.tree_util.PyTreeDef, jax.Array)

"""The base class that makes the library's objects immutable pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Self, dataclass_transform

import jax
import numpy as np

from jaxgames.types import Array, PyTree, Structure


def is_dynamic(leaf: object) -> bool:
    """Whether a value is traced under `jit`; ints, bools, strings and functions are not."""
    return type(leaf) not in (str, int, bool) and isinstance(leaf, (np.ndarray, Node, float, np.floating, jax.Array))


def dynamic_leaves(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_dynamic(leaf)]


def with_dynamic_leaves(tree: PyTree, leaves: Iterable[object]) -> PyTree:
    remaining = iter(leaves)
    return jax.tree.map(lambda leaf: next(remaining) if is_dynamic(leaf) else leaf, tree)


# The structure of a node's fields, which of its leaves are dynamic, and the other leaves with their types.
_Layout = tuple[Structure, tuple[bool, ...], tuple[tuple[type, object], ...]]


@dataclasses.dataclass(frozen=True)
class _NestedKey:
    """The key of a leaf inside a field, which prints as `.params['cost']`."""

    name: str
    path: tuple[object, ...]

    def __str__(self) -> str:
        return f".{self.name}{jax.tree_util.keystr(self.path)}"


def _key(path: tuple[PyTree, ...]) -> object:
    return _NestedKey(path[0].key, path[1:]) if path[1:] else jax.tree_util.GetAttrKey(path[0].key)


def _is_node(value: object) -> bool:
    return isinstance(value, Node)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Node:
    """A frozen dataclass whose arrays and floats are leaves and whose other values are static.

    `register_dataclass` cannot do this: it decides per field, whereas `params` mixes both kinds and a step size
    may be a number or a function. It would also rerun `__post_init__` on JAX's placeholders.
    """

    _names: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        cls._names = tuple(field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    def _flatten(self) -> tuple[list[PyTree], _Layout]:
        fields = {name: self.__dict__[name] for name in self._names}
        if "_split" in self.__dict__:
            # JAX puts ints and None where leaves were; they must stay leaves.
            structure, dynamic = self.__dict__["_split"]
            values = structure.flatten_up_to(fields)
        else:
            values, structure = jax.tree.flatten(fields, is_leaf=_is_node)
            dynamic = tuple(map(is_dynamic, values))
        static = tuple((type(value), value) for value, keep in zip(values, dynamic, strict=True) if not keep)
        return [value for value, keep in zip(values, dynamic, strict=True) if keep], (structure, dynamic, static)

    def _flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], _Layout]:
        children, layout = self._flatten()
        structure, dynamic, _ = layout
        paths = [path for path, _ in jax.tree.leaves_with_path(structure.unflatten(dynamic))]
        keys = [_key(path) for path, keep in zip(paths, dynamic, strict=True) if keep]
        return list(zip(keys, children, strict=True)), layout

    @classmethod
    def _unflatten(cls, layout: _Layout, children: Iterable[PyTree]) -> Self:
        structure, dynamic, static = layout
        leaves, others = iter(children), iter(static)
        node = object.__new__(cls)
        node.__dict__.update(structure.unflatten([next(leaves) if keep else next(others)[1] for keep in dynamic]))
        node.__dict__["_split"] = structure, dynamic
        return node

    def _set(self, **fields: object) -> None:
        """Store cleaned arguments from `__post_init__`."""
        self.__dict__.update(fields)

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed, cleaned and checked as by the constructor."""
        node = self.unchecked(**changes)
        if hasattr(node, "__post_init__"):
            node.__post_init__()
        return node

    def unchecked(self, **changes: object) -> Self:
        """`replace`, for values that are known to be good."""
        if unknown := changes.keys() - set(self._names):
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}; it has {', '.join(self._names)}")
        node = object.__new__(type(self))
        node.__dict__.update({name: self.__dict__[name] for name in self._names}, **changes)
        return node

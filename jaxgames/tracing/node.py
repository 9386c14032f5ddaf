"""The base class that makes the library's objects immutable pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import numpy as np


def is_dynamic(leaf: object) -> bool:
    """Whether a value is traced under `jit`; ints, bools, strings and functions are not."""
    return type(leaf) not in (str, int, bool) and isinstance(leaf, (np.ndarray, Node, float, np.floating, jax.Array))


def dynamic_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_dynamic(leaf)]


def with_dynamic_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return jax.tree.map(lambda leaf: next(remaining) if is_dynamic(leaf) else leaf, tree)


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
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], Any]:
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

    @classmethod
    def _unflatten(cls, layout: Any, children: Iterable[Any]) -> Self:
        structure, dynamic, static = layout
        leaves, others = iter(children), iter(static)
        node = object.__new__(cls)
        node.__dict__.update(structure.unflatten([next(leaves) if keep else next(others)[1] for keep in dynamic]))
        node.__dict__["_split"] = structure, dynamic
        return node

    def _set(self, **fields: Any) -> None:
        """Store cleaned arguments from `__post_init__`."""
        self.__dict__.update(fields)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, cleaned and checked as by the constructor."""
        node = self.unchecked(**changes)
        if hasattr(node, "__post_init__"):
            node.__post_init__()
        return node

    def unchecked(self, **changes: Any) -> Self:
        """`replace`, for values that are known to be good."""
        if unknown := changes.keys() - set(self._names):
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}; it has {', '.join(self._names)}")
        node = object.__new__(type(self))
        node.__dict__.update({name: self.__dict__[name] for name in self._names}, **changes)
        return node

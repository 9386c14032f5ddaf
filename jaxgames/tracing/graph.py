"""A jaxpr as a flat list of operations that is easy to cut up and to evaluate in other ways."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, Primitive

from jaxgames.tracing import fingerprint

# Primitives that compute each element of the result from the same element of their operands.
ELEMENTWISE = frozenset(
    [
        "abs",
        "acos",
        "acosh",
        "add",
        "add_any",
        "and",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "atanh",
        "cbrt",
        "ceil",
        "clamp",
        "convert_element_type",
        "copy",
        "cos",
        "cosh",
        "digamma",
        "div",
        "eq",
        "erf",
        "erf_inv",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "floor",
        "ge",
        "gt",
        "integer_pow",
        "is_finite",
        "le",
        "lgamma",
        "log",
        "log1p",
        "logistic",
        "lt",
        "max",
        "min",
        "mul",
        "ne",
        "neg",
        "not",
        "or",
        "pow",
        "rem",
        "round",
        "rsqrt",
        "select_n",
        "shift_left",
        "shift_right_arithmetic",
        "shift_right_logical",
        "sign",
        "sin",
        "sinh",
        "sqrt",
        "square",
        "stop_gradient",
        "sub",
        "tan",
        "tanh",
        "xor",
    ]
)
_LIBRARY = re.compile(r"[/\\](jax[/\\]_src|optax|jaxgames[/\\]problem)[/\\]")
_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class Slot:
    """One value of a graph: an input, the result of an operation, or a constant."""

    __slots__ = ("aval", "constant")

    def __init__(self, aval: Any, constant: Any = None) -> None:
        self.aval, self.constant = aval, constant

    @property
    def bytes(self) -> int:
        return int(self.aval.size * self.aval.dtype.itemsize)


class Op(NamedTuple):
    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    has_effects: bool

    @property
    def name(self) -> str:
        return str(self.primitive.name)

    @property
    def is_from_library(self) -> bool:
        """Whether this calls a jitted function of JAX, optax or this package, and not one of the user's."""
        source = self.params["jaxpr"].jaxpr.debug_info.func_filename if self.name == "jit" else None
        return bool(source and _LIBRARY.search(source))

    def bind(self, *arguments: Any, **changed_params: Any) -> list[Any]:
        params = self.primitive.get_bind_params({**self.params, **changed_params})
        result = self.primitive.bind(*arguments, **params)
        return list(result) if self.primitive.multiple_results else [result]


def is_jit(op: Op) -> bool:
    return op.name == "jit"


def is_call(op: Op) -> bool:
    """Also calls with a custom derivative, which inlining discards."""
    return op.name in _BODIES


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Graphs are equal when they compute the same thing in the same way, whichever function they came from."""

    inputs: tuple[Slot, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Slot, ...]

    @staticmethod
    def of(closed_jaxpr: Any, inputs: Sequence[Slot] | None = None) -> "Graph":
        jaxpr = closed_jaxpr.jaxpr
        inputs = [Slot(var.aval) for var in jaxpr.invars] if inputs is None else inputs
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots |= {var: Slot(var.aval, value) for var, value in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True)}

        def read(atoms: Iterable[Any]) -> tuple[Slot, ...]:
            return tuple(Slot(atom.aval, atom.val) if isinstance(atom, Literal) else slots[atom] for atom in atoms)

        ops = []
        for eqn in jaxpr.eqns:
            outputs = tuple(Slot(var.aval) for var in eqn.outvars)
            ops.append(Op(eqn.primitive, eqn.params, read(eqn.invars), outputs, bool(eqn.effects)))
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return Graph(tuple(inputs), tuple(ops), read(jaxpr.outvars))

    @functools.cached_property
    def text(self) -> str:
        return fingerprint.describe(self, Graph.of)

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        """The names of all operations, also those inside loops and calls."""
        return frozenset(re.findall(r"(?:^|=|,|\()([\w-]+)\[", self.text, re.MULTILINE))

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.text == other.text

    def __repr__(self) -> str:
        return f"Graph({fingerprint.portable_digest(self.text)})"

    def inlined(self, should_inline: Callable[[Op], bool] = is_jit) -> "Graph":
        renamed: dict[Slot, Slot] = {}
        ops: list[Op] = []
        for op in self.ops:
            inputs = tuple(renamed.get(slot, slot) for slot in op.inputs)
            if should_inline(op):
                body = Graph.of(op.params[_BODIES[op.name]], inputs).inlined(should_inline)
                ops += body.ops
                renamed.update(zip(op.outputs, body.outputs, strict=True))
            else:
                ops.append(op._replace(inputs=inputs))
        return Graph(self.inputs, tuple(ops), tuple(renamed.get(slot, slot) for slot in self.outputs))

    def dependents(self, slots: Iterable[Slot]) -> set[Slot]:
        """The given slots and all that are computed from them."""
        found = set(slots)
        for op in self.ops:
            if not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return found

    def between(self, inputs: Iterable[Slot], outputs: Iterable[Slot], *, effects: bool = False) -> "Graph":
        """The part that computes `outputs` from `inputs`; either may be slots from the middle of this graph."""
        inputs, outputs = tuple(inputs), tuple(outputs)
        given, ops = set(inputs), []
        needed = set(outputs) - given
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs) or (effects and op.has_effects):
                ops.append(op)
                needed.update(slot for slot in op.inputs if slot not in given)
        return Graph(inputs, tuple(reversed(ops)), outputs)

    def reads(self) -> Collection[Slot]:
        """Every slot that is an operand or an output, in order of first use."""
        return dict.fromkeys([*(slot for op in self.ops for slot in op.inputs), *self.outputs])

    def __call__(
        self,
        arguments: Iterable[Any],
        apply: Callable[..., list[Any]] = Op.bind,
        constant: Callable[[Slot], Any] = lambda slot: slot.constant,
    ) -> list[Any]:
        """Evaluate, with `apply(op, *operands)` for each operation and `constant(slot)` for each constant."""
        values = dict(zip(self.inputs, arguments, strict=True))

        def read(slot: Slot) -> Any:
            return values[slot] if slot.constant is None or slot in values else constant(slot)

        for op in self.ops:
            values.update(zip(op.outputs, apply(op, *map(read, op.inputs)), strict=True))
        return list(map(read, self.outputs))

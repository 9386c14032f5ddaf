"""A jaxpr as a flat list of operations that is easy to cut up and to evaluate in other ways."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

from jaxgames.tracing import fingerprint
from jaxgames.tracing.primitives import TRAITS, Trait

# What a graph is evaluated on: arrays, or whatever a pass puts in their place.
type Value = Any


class Slot:
    """One value of a graph: an input, the result of an operation, or a constant. `aval` is its JAX type."""

    __slots__ = ("aval", "constant")

    def __init__(self, aval: Any, constant: Value = None) -> None:
        self.aval, self.constant = aval, constant

    @property
    def bytes(self) -> int:
        return int(self.aval.size * self.aval.dtype.itemsize)


@dataclasses.dataclass(eq=False)
class Op:
    """One primitive applied to some slots."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    has_effects: bool

    @property
    def name(self) -> str:
        return self.primitive.name

    def has(self, traits: Trait) -> bool:
        """Whether the primitive has any of these traits."""
        return bool(TRAITS.get(self.primitive.name, 0) & traits._value_)

    @functools.cached_property
    def bodies(self) -> dict[str, list["Graph"]]:
        """The graphs inside a call, loop or branch, by the parameter that holds them."""
        found = {name: list(_jaxprs(value)) for name, value in self.params.items()}
        return {name: list(map(Graph.of, jaxprs)) for name, jaxprs in found.items() if jaxprs}

    @property
    def body(self) -> "Graph":
        """The graph that a call or a loop runs."""
        return next(self.bodies[name][0] for name in ("body_jaxpr", "call_jaxpr", "jaxpr") if name in self.bodies)

    def walk(self) -> Iterator["Op"]:
        """This operation, and all inside it at any depth."""
        yield self
        for graphs in self.bodies.values():
            for graph in graphs:
                yield from graph.walk()

    def contains(self, traits: Trait) -> bool:
        return any(op.has(traits) for op in self.walk())

    @property
    def must_run(self) -> bool:
        """Whether the user can tell how often this runs, so that it may be neither repeated nor shared."""
        return self.has_effects or self.contains(Trait.CALLBACK)

    @property
    def only_reshapes(self) -> bool:
        """Whether the result has the elements of the operand, in their order."""
        names = "broadcast_in_dim", "reshape", "slice", "squeeze"
        keeps_order = self.name in names and (self.name != "reshape" or self.params["dimensions"] is None)
        return keeps_order and self.outputs[0].aval.size == self.inputs[0].aval.size

    def bind(self, *arguments: Value, **changed_params: object) -> list[Value]:
        params = self.primitive.get_bind_params({**self.params, **changed_params})
        result = self.primitive.bind(*arguments, **params)
        return list(result) if self.primitive.multiple_results else [result]


def _jaxprs(parameter: object) -> Iterator[Jaxpr | ClosedJaxpr]:
    if isinstance(parameter, (Jaxpr, ClosedJaxpr)):
        yield parameter
    elif isinstance(parameter, (tuple, list)):
        for part in parameter:
            yield from _jaxprs(part)


def is_jit(op: Op) -> bool:
    return op.name == "jit"


def is_call(op: Op) -> bool:
    """Also calls with a custom derivative, which inlining discards."""
    return op.has(Trait.CALL)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Graphs are equal when they compute the same thing in the same way, whichever function they came from."""

    inputs: tuple[Slot, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Slot, ...]

    @staticmethod
    def of(traced: Jaxpr | ClosedJaxpr) -> "Graph":
        jaxpr, constants = (traced.jaxpr, traced.consts) if isinstance(traced, ClosedJaxpr) else (traced, [])
        slots = {var: Slot(var.aval, value) for var, value in zip(jaxpr.constvars, constants, strict=False)}
        given = [*jaxpr.constvars[len(constants) :], *jaxpr.invars]
        slots |= {var: Slot(var.aval) for var in given}

        def read(atoms: Iterable[Any]) -> tuple[Slot, ...]:
            return tuple(Slot(atom.aval, atom.val) if isinstance(atom, Literal) else slots[atom] for atom in atoms)

        ops = []
        for eqn in jaxpr.eqns:
            outputs = tuple(Slot(var.aval) for var in eqn.outvars)
            ops.append(Op(eqn.primitive, eqn.params, read(eqn.invars), outputs, bool(eqn.effects)))
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return Graph(read(given), tuple(ops), read(jaxpr.outvars))

    @functools.cached_property
    def text(self) -> str:
        return fingerprint.describe(self)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.text == other.text

    def __repr__(self) -> str:
        return f"Graph({fingerprint.portable_digest(self.text)})"

    def walk(self) -> Iterator[Op]:
        """Every operation, also those inside loops, branches and calls."""
        for op in self.ops:
            yield from op.walk()

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        return frozenset(op.name for op in self.walk())

    def contains(self, traits: Trait) -> bool:
        return any(TRAITS.get(name, 0) & traits._value_ for name in self.primitives)

    def inlined(self, should_inline: Callable[[Op], bool] = is_jit) -> "Graph":
        """The graph with the bodies of these calls in their place."""
        ops: list[Op] = []

        def add(graph: Graph, arguments: Sequence[Slot]) -> tuple[Slot, ...]:
            renamed = dict(zip(graph.inputs, arguments, strict=True))
            for op in graph.ops:
                inputs = tuple(renamed.get(slot, slot) for slot in op.inputs)
                if should_inline(op):
                    outputs = add(op.body, inputs)
                else:
                    # A body may be inlined more than once, so it gets slots of its own each time.
                    outputs = op.outputs if graph is self else tuple(Slot(slot.aval) for slot in op.outputs)
                    ops.append(Op(op.primitive, op.params, inputs, outputs, op.has_effects))
                renamed.update(zip(op.outputs, outputs, strict=True))
            return tuple(renamed.get(slot, slot) for slot in graph.outputs)

        outputs = add(self, self.inputs)
        return Graph(self.inputs, tuple(ops), outputs)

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

    def pruned(self) -> "Graph":
        """Without the operations that neither the outputs nor an effect need."""
        return self.between(self.inputs, self.outputs, effects=True)

    def reads(self) -> Collection[Slot]:
        """Every slot that is an operand or an output, in order of first use."""
        return dict.fromkeys([*(slot for op in self.ops for slot in op.inputs), *self.outputs])

    def is_complete(self) -> bool:
        """Whether the inputs and constants suffice, which they may not for a part cut out by `between`."""
        known = {*self.inputs, *(slot for op in self.ops for slot in op.outputs)}
        return all(slot in known or slot.constant is not None for slot in self.reads())

    def __call__(
        self,
        arguments: Iterable[Value],
        apply: Callable[..., Sequence[Value]] = Op.bind,
        constant: Callable[[Slot], Value] = lambda slot: slot.constant,
    ) -> list[Value]:
        """Evaluate, with `apply(op, *operands)` for each operation and `constant(slot)` for each constant."""
        values = dict(zip(self.inputs, arguments, strict=True))

        def read(slot: Slot) -> Value:
            return values[slot] if slot.constant is None or slot in values else constant(slot)

        for op in self.ops:
            values.update(zip(op.outputs, apply(op, *map(read, op.inputs)), strict=True))
        return list(map(read, self.outputs))

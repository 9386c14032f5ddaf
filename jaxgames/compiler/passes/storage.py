"""Decide which values of a step are stored. Left alone, XLA's CPU backend recomputes cheap ones many times over."""

import math

from jaxgames.tracing.graph import Graph, Op, Slot
from jaxgames.tracing.primitives import HASH, Trait
from jaxgames.tracing.work import terms

# XLA stops fusing a value into an expression that reads it at more than about this many places.
CHAIN = 12
_CHEAPER_THAN_A_COPY = frozenset("eq ge gt le lt ne neg not stop_gradient".split())
# Reading an array takes as long as so many simple operations, and writing one twice that.
_READ = 3
_SIMPLE = frozenset("abs add add_any and integer_pow max min mul or select_n square sub".split())


def products_of_picked_rows(graph: Graph) -> set[Op]:
    """The matrix products that are better cut into chains, since they then read rows in place and not from a copy."""
    picked = set[Slot]()
    for op in graph.ops:
        if op.name == "gather" or (op.has(Trait.FREE) and op.inputs[0] in picked):
            picked.update(op.outputs)
    products = [op for op in graph.ops if op.name == "dot_general" and terms(op) > CHAIN]
    return {op for op in products if any(slot in picked and not _rereads(op, slot) for slot in op.inputs)}


def _terms(op: Op) -> int:
    """`terms`, where a long reduction is cut into chains."""
    return terms(op) if op.name == "dot_general" else min(CHAIN, terms(op))


def _rereads(op: Op, operand: Slot) -> bool:
    """Whether the operation reads the elements of this operand more than once."""
    reads = max((slot.aval.size for slot in op.outputs), default=0) * _terms(op)
    return reads > operand.aval.size and op.name not in ("concatenate", "stack")


def _without_the_cheap(graph: Graph, stored: set[Slot], users: dict[Slot, int]) -> set[Slot]:
    """Of the values that are stored for so many `users`, drop those that each can compute faster than read."""
    # For each value that is not stored, the operations that lead to it and the stored values that these read.
    cones: dict[Slot, tuple[set[Op], set[Slot]]] = {}
    kept = set(stored)
    for op in graph.ops:
        is_free = op.has(Trait.FREE) or op.name in _CHEAPER_THAN_A_COPY
        parts = [cones.get(slot, (set(), {slot})) for slot in op.inputs]
        ops, reads = set[Op]().union(*(part[0] for part in parts)), set[Slot]().union(*(part[1] for part in parts))
        ops |= set() if is_free else {op}
        for slot in op.outputs:
            if slot in users and all(each.name in _SIMPLE for each in ops):
                cost = len(ops) + _READ * sum(2 * read.aval.size > slot.aval.size for read in reads)
                if (users[slot] - 1) * cost <= _READ * (users[slot] + 2):
                    kept.discard(slot)
            if slot not in kept:
                cones[slot] = ops, reads
    return kept


def worth_storing(graph: Graph) -> set[Slot]:
    """The computed values that would otherwise be computed more than once, or be cut off at a bad place."""
    variable = graph.dependents(graph.inputs)
    # For each value, the stored values that it goes into, and at how many places it is read on the way.
    feeds: dict[Slot, dict[Slot, float]] = {slot: {slot: 1} for slot in graph.outputs}
    stored, mixed_further = set(), {slot for op in graph.ops if op.name == "xor" for slot in op.inputs}
    hashed = {slot for op in graph.ops if op.name == HASH for slot in op.outputs}
    shared: dict[Slot, int] = {}
    in_chains = products_of_picked_rows(graph)
    for op in reversed(graph.ops):
        users = {user: places for slot in op.outputs for user, places in feeds.get(slot, {}).items()}
        crowded = max(users.values(), default=0) * (_terms(op) if op.name.startswith("reduce_") else 1) > CHAIN
        # LLVM gives up on vectorising a loop that holds several long chains.
        stands_alone = op.name.startswith(("random_", "scatter")) or _terms(op) > 4
        # A hash is one long chain too, and the processor overlaps less of it if more follows.
        stands_alone |= op.name in (HASH, "xor") and mixed_further.isdisjoint(op.outputs)
        # Nor is a long chain vectorised if it begins by choosing among the words of a hash, laid end to end.
        stands_alone |= op.name == "concatenate" and op.inputs[0] in hashed
        if not (op.has(Trait.FREE) or op.name in _CHEAPER_THAN_A_COPY) and (len(users) > 1 or crowded or stands_alone):
            stored.update(variable.intersection(filter(feeds.__contains__, op.outputs)))
            if not (crowded or stands_alone or op.outputs[0] in graph.outputs):
                shared[op.outputs[0]] = len(users)
            users = dict.fromkeys(op.outputs[:1], 1)
        for slot in op.inputs:
            known, reads = feeds.setdefault(slot, {}), CHAIN if op in in_chains else _terms(op)
            factor = math.inf if _rereads(op, slot) else reads
            known.update({user: max(known.get(user, 0), places * factor) for user, places in users.items()})
    return _without_the_cheap(graph, stored, shared)

"""Follow a fact about each value through a graph, into every loop, branch and call."""

import abc
from collections.abc import Sequence

from jaxgames.tracing.graph import Graph, Op, Slot, is_call

# A short loop is followed to its end. In a longer one, facts that still change after a few turns are given up.
_SHORT_LOOP, _FEW_TURNS = 64, 4


def loop_operands[Part](op: Op, operands: Sequence[Part]) -> tuple[list[Part], list[Part], list[Part]]:
    """The operands of a loop in three groups.

    For `scan` they are the body's constants, the carry, and what is scanned over. For `while` they are the test's
    constants, the body's constants, and the carry.
    """
    if op.name == "while":
        first, second = op.params["cond_nconsts"], op.params["body_nconsts"]
    elif "num_carry" in op.params:
        first, second = op.params["num_consts"], op.params["num_carry"]
    else:
        first, second, _ = map(len, op.params["ft_in"].unpack())
    return list(operands[:first]), list(operands[first : first + second]), list(operands[first + second :])


class Analysis[Fact](abc.ABC):
    """A subclass says what one operation does to its facts. Each fact holds for all elements of an array."""

    # What holds for any value.
    unknown: Fact

    @abc.abstractmethod
    def constant(self, slot: Slot) -> Fact:
        """The fact about a constant."""

    @abc.abstractmethod
    def apply(self, op: Op, facts: Sequence[Fact]) -> Fact:
        """The fact about all results of an operation that is not entered."""

    @abc.abstractmethod
    def either(self, a: Fact, b: Fact) -> Fact:
        """The fact about a value that is one of two."""

    def chosen(self, op: Op, deciding: Fact, fact: Fact) -> Fact:
        """The fact about a result of a `cond` or `while`, given that about the value which decides its course."""
        return fact

    def enters(self, op: Op) -> bool:
        return True

    def follow(self, graph: Graph, facts: Sequence[Fact]) -> list[Fact]:
        """The facts about the outputs, from those about the inputs."""
        return graph(facts, self._step, self.constant)

    def _step(self, op: Op, *facts: Fact) -> list[Fact]:
        if op.bodies and self.enters(op):
            if is_call(op):
                return self.follow(op.body, facts)
            if op.name == "cond":
                found, *others = (self.follow(branch, facts[1:]) for branch in op.bodies["branches"])
                for other in others:
                    found = list(map(self.either, found, other))
                return [self.chosen(op, facts[0], fact) for fact in found]
            if op.name == "scan":
                return self._loop(op.body, *loop_operands(op, facts), turns=op.params["length"])
            if op.name == "while":
                tested, fixed, carry = loop_operands(op, facts)
                carry = self._loop(op.body, fixed, carry, [], turns=None)
                (deciding,) = self.follow(op.bodies["cond_jaxpr"][0], [*tested, *carry])
                return [self.chosen(op, deciding, fact) for fact in carry]
        return [self.apply(op, facts)] * len(op.outputs)

    def _loop(
        self, body: Graph, fixed: list[Fact], carry: list[Fact], rest: list[Fact], turns: int | None
    ) -> list[Fact]:
        turn = 0
        while True:
            turn, found = turn + 1, self.follow(body, [*fixed, *carry, *rest])
            joined = list(map(self.either, carry, found))
            if joined == carry or turn == turns:
                return joined + found[len(carry) :]
            if turn >= _FEW_TURNS and (turns is None or turns > _SHORT_LOOP):
                joined = [old if new == old else self.unknown for old, new in zip(carry, joined, strict=True)]
            carry = joined

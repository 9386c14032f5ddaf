"""What a compiled GPU program costs, counted from its optimised HLO."""

import math
import re
from typing import NamedTuple

# These only name or regroup buffers.
_NO_LAUNCH = {
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}
_PARTIAL_READS = {"dynamic-slice", "gather", "slice"}


class Instruction(NamedTuple):
    bytes: int
    kind: str
    operands: list[str]
    attributes: str

    def called(self, role):
        return re.search(rf"\b{role}=%([\w.-]+)", self.attributes)[1]


class Cost(NamedTuple):
    """`waits` are the times that the host needs a value from the device. `fused` counts Mosaic GPU kernels."""

    launches: float = 0
    waits: float = 0
    bytes: float = 0
    fused: float = 0

    def __add__(self, other):
        return Cost(*map(sum, zip(self, other, strict=True)))

    def __mul__(self, times):
        return Cost(*(times * value for value in self))


def _bytes(shape):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)


class Module:
    def __init__(self, hlo):
        self.hlo, self.computations = hlo, {}
        for line in hlo.splitlines():
            if header := re.fullmatch(r"(ENTRY )?%([\w.-]+) .*\{", line):
                body = self.computations["entry" if header[1] else header[2]] = {}
            elif parts := re.match(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", line):
                body[parts[1]] = Instruction(_bytes(parts[2]), parts[3], re.findall(r"%([\w.-]+)", parts[4]), parts[5])

    def _traffic(self, home, instruction):
        """The bytes that a launch reads and writes. Of an array that is sliced or updated, only that part counts."""
        if instruction.kind != "fusion":
            return instruction.bytes + sum(home[name].bytes for name in instruction.operands)
        body = self.computations[instruction.called("calls")]

        def read(name):
            users = [(own, user) for own, user in body.items() if name in user.operands]
            parts = [
                read(own) if user.kind == "bitcast" else user.bytes if user.kind in _PARTIAL_READS else math.inf
                for own, user in users
                if (user.kind, user.operands[0]) != ("dynamic-update-slice", name)
            ]
            return min(body[name].bytes, sum(parts))

        updates = [each for each in body.values() if each.kind == "dynamic-update-slice"]
        written = instruction.bytes - sum(each.bytes - body[each.operands[1]].bytes for each in updates)
        return max(0, written) + sum(read(name) for name, each in body.items() if each.kind == "parameter")

    def cost(self, name="entry"):
        """Of one pass through a computation. A loop of unknown length counts one turn, and a branch its dearest arm."""
        home, total = self.computations[name], Cost()
        for instruction in home.values():
            if instruction.kind == "while":
                body = self.cost(instruction.called("body"))
                if turns := re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes):
                    total += body * int(turns[1])
                else:
                    total += body + self.cost(instruction.called("condition")) + Cost(waits=1)
            elif instruction.kind == "conditional":
                arms = re.findall(r"%([\w.-]+)", instruction.attributes.split("metadata")[0])
                total += max(self.cost(arm) for arm in arms if arm in self.computations) + Cost(waits=1)
            elif instruction.kind not in _NO_LAUNCH:
                total += Cost(
                    1, 0, self._traffic(home, instruction), "mosaic_gpu" in instruction.attributes.split("metadata")[0]
                )
        return total

    def block_cost(self):
        """For a sweep of jaxgames: the cost of one turn of its outermost loop."""
        (loop,) = [
            each
            for each in self.computations["entry"].values()
            if each.kind == "while" and "known_trip" not in each.attributes
        ]
        return self.cost(loop.called("body"))

    def block(self):
        """That cost, and how many steps it is for."""
        return self.block_cost(), int(re.search(r"block_of_(\d+)_steps", self.hlo)[1])

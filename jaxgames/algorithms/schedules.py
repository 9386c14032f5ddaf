"""Schedules: functions of the step, which starts at 0. These are pytrees, so their numbers can be swept."""

from typing import Any

from jaxgames.problem import checks
from jaxgames.tracing.node import Node

__all__ = ["halving", "inverse_time", "power"]


class InverseTime(Node):
    scale: Any
    offset: Any

    def __call__(self, step: Any) -> Any:
        return self.scale / (step + self.offset)


class Power(Node):
    scale: Any
    exponent: Any
    offset: Any

    def __call__(self, step: Any) -> Any:
        return self.scale / (step + self.offset) ** self.exponent


class Halving(Node):
    initial: Any
    period: Any

    def __call__(self, step: Any) -> Any:
        xp = checks.numpy_for(self, step)
        # The half step keeps rounding from moving the end of a period.
        return self.initial / 2 ** xp.floor(xp.log2(1 + (step + 0.5) / self.period))


def _number(value: Any, name: str, or_zero: bool = False) -> Any:
    value = checks.floats(value, name)
    checks.positive(value, name, or_zero=or_zero)
    return value


def inverse_time(scale: Any, offset: Any = 1.0) -> InverseTime:
    """scale / (t + offset)."""
    return InverseTime(_number(scale, "scale", True), _number(offset, "offset"))


def power(scale: Any, exponent: Any, offset: Any = 1.0) -> Power:
    """scale / (t + offset) ** exponent."""
    return Power(_number(scale, "scale", True), _number(exponent, "exponent", True), _number(offset, "offset"))


def halving(initial: Any, period: Any) -> Halving:
    """`initial` for `period` steps, then half of it for twice as long, and so on."""
    return Halving(_number(initial, "initial", True), _number(period, "period"))

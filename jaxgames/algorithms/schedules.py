"""Schedules: functions of the step, which starts at 0. These are pytrees, so their numbers can be swept."""

from typing import Any

from jaxgames.problem import checks
from jaxgames.tracing.node import Node
from jaxgames.types import Numbers, PyTree

__all__ = ["halving", "inverse_time", "power"]


class InverseTime(Node):
    scale: Numbers
    offset: Numbers

    def __call__(self, step: Numbers) -> Any:
        return self.scale / (step + self.offset)


class Power(Node):
    scale: Numbers
    exponent: Numbers
    offset: Numbers

    def __call__(self, step: Numbers) -> Any:
        return self.scale / (step + self.offset) ** self.exponent


class Halving(Node):
    initial: Numbers
    period: Numbers

    def __call__(self, step: Numbers) -> Any:
        xp = checks.numpy_for(self, step)
        # The half step keeps rounding from moving the end of a period.
        return self.initial / 2 ** xp.floor(xp.log2(1 + (step + 0.5) / self.period))


def _number(value: PyTree, name: str, or_zero: bool = False) -> Numbers:
    value = checks.floats(value, name)
    checks.positive(value, name, or_zero=or_zero)
    return value


def inverse_time(scale: Numbers, offset: Numbers = 1.0) -> InverseTime:
    """scale / (t + offset).

    Example:
        >>> print(jg.schedules.inverse_time(2.0, 5.0)(3))
        0.25
    """
    return InverseTime(_number(scale, "scale", True), _number(offset, "offset"))


def power(scale: Numbers, exponent: Numbers, offset: Numbers = 1.0) -> Power:
    """scale / (t + offset) ** exponent.

    Example:
        >>> print(jg.schedules.power(1.0, 0.5)(15))
        0.25
    """
    return Power(_number(scale, "scale", True), _number(exponent, "exponent", True), _number(offset, "offset"))


def halving(initial: Numbers, period: Numbers) -> Halving:
    """`initial` for `period` steps, then half of it for twice as long, and so on.

    Example:
        >>> print(jg.schedules.halving(1.0, 10)(np.array([9, 10, 30])))
        [1.   0.5  0.25]
    """
    return Halving(_number(initial, "initial", True), _number(period, "period"))

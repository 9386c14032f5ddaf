"""Which back ends to try for a program on a device. The choice never depends on a timing."""

import dataclasses

import jax

from jaxgames.compiler.backends.fused import Fused
from jaxgames.compiler.backends.interface import Backend
from jaxgames.compiler.backends.lanes import Lanes
from jaxgames.compiler.backends.plain import Plain
from jaxgames.compiler.backends.unrolled import Unrolled

_BY_NAME = {backend.name: backend for backend in (Plain(), Lanes(), Unrolled(), Fused())}
NAMES = ("auto", *_BY_NAME)
# One of the names, or a back end with some passes turned off.
Choice = str | Backend
# The compute capabilities and JAX versions on which `make gpu` has found the fused back end right and faster.
_PROVEN_FUSED: set[tuple[str, tuple[int, int]]] = set()
# The steps for which it is chosen unasked: longer ones take too long to compile, and larger states spill too much.
_AUTOMATIC_FUSED = Fused(most_operations=6000, most_state=600)


def _candidates(choice: Choice, device: jax.Device, is_tile: bool) -> list[Backend]:
    if choice != "auto":
        return [choice if isinstance(choice, Backend) else _BY_NAME[choice]]
    if device.platform == "cpu":
        return [Lanes(), Plain()]
    is_proven = (getattr(device, "compute_capability", None), jax.__version_info__[:2]) in _PROVEN_FUSED
    return [*([_AUTOMATIC_FUSED] if is_proven and is_tile else []), Unrolled(), Plain()]


def backends_for(
    choice: Choice, device: jax.Device, memory: int | None = None, *, is_tile: bool = True
) -> list[Backend]:
    """The back ends to try, best first. Each raises a `Refusal` if it cannot take the device or the program.

    Args:
        memory: the bytes of an accelerator.
        is_tile: whether there are many runs, as in a sweep.
    """
    return [
        dataclasses.replace(each, platform=device.platform, memory=memory)
        for each in _candidates(choice, device, is_tile)
    ]


def wants_whole_gradients(choice: Choice) -> bool:
    """Whether the step should be traced without the rewrite that picks one row of a gradient."""
    return choice != "auto" and not (choice if isinstance(choice, Backend) else _BY_NAME[choice]).passes.gradient_rows

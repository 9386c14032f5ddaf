"""A step's graph in, a function that advances a tile of runs out. Knows no game, method or grid.

Other packages import from this module alone. `backends_for` is the entry point: it says which back ends to try, and
each can then be traced into a larger program, or compiled for a tile by `compile_kernel`.
"""

from jaxgames.compiler.backends.interface import Backend, Passes, Refusal, Span
from jaxgames.compiler.choice import NAMES, Choice, backends_for, wants_whole_gradients
from jaxgames.compiler.kernel import Advanced, Kernel, TileShape, compile_kernel, compile_quickly
from jaxgames.compiler.lanes.rules import VECTOR
from jaxgames.compiler.program import Footprint, Program

__all__ = [
    "NAMES",
    "VECTOR",
    "Advanced",
    "Backend",
    "Choice",
    "Footprint",
    "Kernel",
    "Passes",
    "Program",
    "Refusal",
    "Span",
    "TileShape",
    "backends_for",
    "compile_kernel",
    "compile_quickly",
    "wants_whole_gradients",
]  # fmt: skip

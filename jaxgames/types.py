"""Names for the few things that the library passes around. Python's types cannot look inside a pytree."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

PyTree: TypeAlias = Any
# An array on a device or on the host. Checks run on NumPy where they can, and the same code is also traced.
Array: TypeAlias = jax.Array | np.ndarray
# What a user may give for numbers: a number, an array, or nested lists of them.
Numbers: TypeAlias = Any

# One player's action: an array, or any pytree of arrays.
Action: TypeAlias = PyTree
# All players' actions: a tuple of them, or one pytree with the players on the first axis of every array.
JointAction: TypeAlias = PyTree
# Likewise, one value of any other kind for each player.
ByPlayer: TypeAlias = PyTree
# One draw of one player's data.
Observation: TypeAlias = PyTree
# The game's `params`.
Params: TypeAlias = PyTree
# What a method remembers from step to step.
AlgorithmState: TypeAlias = PyTree
# A pytree with `jax.ShapeDtypeStruct` in place of arrays.
Shapes: TypeAlias = PyTree
# The `PyTreeDef` of a pytree, for which JAX 0.10 has no annotation.
Structure: TypeAlias = Any

# A player's index. It is traced where alike players share one trace.
Player: TypeAlias = int | jax.Array
# A step number, from 0.
Step: TypeAlias = jax.Array
Key: TypeAlias = jax.Array
Schedule: TypeAlias = Callable[[Step], Numbers]
# A step size, radius or probe scale: a number or a `Schedule`, or a tuple or `per_player` of them.
Rate: TypeAlias = Any
# An optax optimiser, a function that makes one from a step size, or None.
Optimizer: TypeAlias = Any
# True, or a traced boolean where a value could not be checked yet.
Validity: TypeAlias = bool | jax.Array

"""Names for the few things that the library passes around. Python's types cannot look inside a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

type PyTree = Any
# An array on a device or on the host. Checks run on NumPy where they can, and the same code is also traced.
type Array = jax.Array | np.ndarray
# What a user may give for numbers: a number, an array, or nested lists of them.
type Numbers = Any

# One player's action: an array, or any pytree of arrays.
type Action = PyTree
# All players' actions: a tuple of them, or one pytree with the players on the first axis of every array.
type JointAction = PyTree
# Likewise, one value of any other kind for each player.
type ByPlayer = PyTree
# One draw of one player's data.
type Observation = PyTree
# The game's `params`.
type Params = PyTree
# What a method remembers from step to step.
type AlgorithmState = PyTree
# A pytree with `jax.ShapeDtypeStruct` in place of arrays.
type Shapes = PyTree
# The `PyTreeDef` of a pytree.
type Structure = Any

# A player's index. It is traced where alike players share one trace.
type Player = int | jax.Array
# A step number, from 0.
type Step = jax.Array
type Key = jax.Array
type Schedule = Callable[[Step], Numbers]
# A step size, radius or probe scale: a number or a `Schedule`, or a tuple or `per_player` of them.
type Rate = Any
# An optax optimiser, a function that makes one from a step size, or None.
type Optimizer = Any
# True, or a traced boolean where a value could not be checked yet.
type Validity = bool | jax.Array

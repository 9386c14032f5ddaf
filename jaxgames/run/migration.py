"""Read the state of a learner of format version 1.

Its default step size was "distance_over_gradients", its average gave step t a weight of t, and it kept no evidence for
confidence intervals. The step size and the average go on from where they stood.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.algorithms.auto_step import AutoStep
from jaxgames.algorithms.descent import DescentState
from jaxgames.algorithms.distance_over_gradients import DistanceOverGradients
from jaxgames.problem.players import size
from jaxgames.problem.prepared import PreparedGame
from jaxgames.results.run import RunState
from jaxgames.types import Action, AlgorithmState, Array, Player


def _is_descent(part: object) -> bool:
    return isinstance(part, DescentState)


def _has_default_step(state: DescentState) -> bool:
    return any(isinstance(part, AutoStep) for part in jax.tree.leaves(state.stepper, lambda p: isinstance(p, AutoStep)))


def from_version_1(
    leaves: list[Array], fresh: RunState, game: PreparedGame, step: int, discounts: list[object]
) -> list[Array]:
    """The leaves of today's state, which is like `fresh`. If they belong to another method, they come back as they are.

    Args:
        discounts: that of each member of the method.
    """

    def as_saved(state: AlgorithmState, discount: object) -> AlgorithmState:
        if not _is_descent(state):
            return state
        if _has_default_step(state):
            state = state.replace(stepper=game.map(lambda i, own: DistanceOverGradients.start(own, discount), state.x))
        return state.replace(average=state.average and state.average.replace(window=None, evidence=None))

    def stepper(i: Player, own: Action, old: DistanceOverGradients, new: AutoStep) -> AutoStep:
        power = old.energy / (max(step, 1) * (size(own) if game.set_of(i).separable else 1))
        going_on = AutoStep.continuing(own, old.step_size, power, step)
        return jax.tree.map(lambda known, first: jnp.where(old.energy > 0, known, first), going_on, new)

    def as_today(old: AlgorithmState, new: AlgorithmState) -> AlgorithmState:
        if not _is_descent(old):
            return old
        if _has_default_step(new):
            old = old.replace(stepper=game.map(stepper, old.x, old.stepper, new.stepper))
        if not old.average:
            return old
        window = new.average.window and new.average.window.replace(count=np.array(1 + step / 2, game.dtype))
        return old.replace(average=old.average.replace(window=window, evidence=new.average.evidence))

    members = fresh.algorithm if len(discounts) > 1 else (fresh.algorithm,)
    layout = tuple(map(as_saved, members, discounts))
    template, structure = jax.tree.flatten(fresh.replace(algorithm=layout))
    if list(map(np.shape, template)) != list(map(np.shape, leaves)):
        return leaves
    saved = structure.unflatten(list(map(jnp.asarray, leaves)))
    return jax.tree.leaves(saved.replace(algorithm=tuple(map(as_today, saved.algorithm, members))))

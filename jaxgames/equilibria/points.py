"""The Nash equilibrium, the stable point and the social optimum."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.attempts import Finding, find
from jaxgames.equilibria.expectation import SAMPLES, Expectation, standing
from jaxgames.equilibria.goals import Competition, Goal, Minimum
from jaxgames.equilibria.implicit import as_solution
from jaxgames.equilibria.inequality import joint_blocks
from jaxgames.equilibria.jumps import checked_for_jumps
from jaxgames.equilibria.sampling_error import sampling_error
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import is_tuple, player, unvector
from jaxgames.problem.prepared import PreparedGame, refuse_derivative
from jaxgames.tracing.arrays import is_traced
from jaxgames.tracing.compiling import compiled
from jaxgames.tracing.node import Node
from jaxgames.types import JointAction, Key, Numbers, PyTree

Result = TypeVar("Result")


class Equilibrium(Node):
    """A solution, and how far to trust it.

    Attributes:
        x: the joint action.
        converged: whether it passed the verification: finite losses, `stationary`, and no player found to gain.
        residual: how far a projected gradient step, scaled by the curvature, would still move any coordinate.
        stderr: the sampling error of `x`, shaped like it; zero where expectations are exact.
        stationary: whether the first-order conditions hold.
        exact: whether no expectation had to be sampled.
        gain: the most that a player was found to gain by moving alone; zero at a solution.

    Example:
        >>> found = jg.nash(jg.games.cournot(2))
        >>> bool(found.converged), found.exact
        (True, True)
    """

    x: JointAction
    converged: Numbers
    residual: Numbers
    stderr: PyTree
    stationary: Numbers
    exact: bool
    gain: Numbers = 0.0
    finding: Numbers = dataclasses.field(default=None, repr=False)


class EquilibriumError(RuntimeError):
    """The solver found no point of the kind that was asked for.

    Example:
        >>> try:
        ...     jg.nash(jg.Game(lambda params, i, x, z: -x[i], x0=np.zeros(1)))
        ... except jg.EquilibriumError as error:
        ...     print(str(error).partition(":")[0])
        found no Nash equilibrium
    """


def ready(game: Game, purpose: str, **options: bool) -> PreparedGame:
    """The prepared game, if its expected gradient can be computed. The options are those of `checked_for_jumps`."""
    return checked_for_jumps(standing(game, purpose), **options)


def solved(
    pose: Callable[..., Goal], arguments: PyTree, *, local: bool, thorough: bool
) -> tuple[Equilibrium, jax.Array]:
    """The solution of the goal `pose(*arguments)`, and whether gradient play ran off to infinity."""
    goal = pose(*jax.lax.stop_gradient(arguments))
    found, ran_off = find(goal, local=local, thorough=thorough)
    converged = (found.finding == Finding.SOLUTION) & goal.expectation.game.check()
    stderr = (
        jnp.zeros_like(found.x) if goal.is_exact else sampling_error(goal.problem, goal.group_field, found.x, goal.work)
    )
    x = found.x
    # Only the thorough search is ever traced by the user.
    if thorough:
        x = as_solution(pose(*arguments).problem, found.x, converged & found.is_smooth)
        x = refuse_derivative(x) if goal.has_sampled_kinks else x
    stationary = found.finding <= Finding.LOSS_NOT_FINITE
    x, stderr = unvector(x, goal.like), unvector(stderr, goal.like)
    return Equilibrium(
        x, converged, found.residual, stderr, stationary, goal.is_exact, found.gain.max(), found.finding
    ), ran_off


def searched(
    function: Callable[..., Result],
    arguments: Sequence[PyTree],
    is_done: Callable[[Result], Numbers],
    **options: object,
) -> Result:
    """`function(*arguments, thorough=..., **options)`, compiled.

    Where its result can be looked at, the quick search goes first, since it mostly suffices.
    """
    if is_traced(arguments):
        return compiled(function)(*arguments, thorough=True, **options)
    with jax.core.eval_context():
        found = compiled(function, lightly=True)(*arguments, thorough=False, **options)
        return found if is_done(found) else compiled(function, lightly=True)(*arguments, thorough=True, **options)


def competition(game: PreparedGame, key: Key, target: str | tuple[str, ...], samples: int) -> Goal:
    """No player wants to move. `target` says for all players, or for each, whether it takes its data as given."""
    if is_tuple(target) and game.alike:
        game = game.unchecked(unrolled=True)
    return Competition(Expectation(game.without_offsets(), key, samples), target)


def equilibrium(
    game: PreparedGame, key: Key, *, target: str | tuple[str, ...], samples: int, local: bool, thorough: bool
) -> Equilibrium:
    return solved(lambda game: competition(game, key, target, samples), [game], local=local, thorough=thorough)[0]


def _social_optimum(game: PreparedGame, key: Key, *, samples: int, local: bool, thorough: bool) -> Equilibrium:
    def pose(game: PreparedGame) -> Goal:
        original = game.unconstrained()
        expectation = Expectation(original.without_offsets(), key, samples)
        constraint = game.origin and (lambda x: game.origin.constraint(game.params, x))
        functions = expectation.total_loss, expectation.total_gradient, original.project, constraint, lambda x: x
        return Minimum(expectation, *functions, game.players_only(game.x0), joint_blocks(original))

    def as_action(point: PyTree) -> JointAction:
        return (*(player(point[0], i) for i in range(game.players - 1)), point[1]) if game.origin else point[0]

    found = solved(pose, [game], local=local, thorough=thorough)[0]
    return found.replace(x=as_action(found.x), stderr=as_action(found.stderr))


def explain(found: Equilibrium, what: str) -> str:
    causes = {
        Finding.CAN_GAIN: (
            f"at the stationary point that was found, a player can still gain {float(found.gain):.3g} by moving alone: "
            "its loss has a maximum or a saddle there, a jump, or a better action far away, which local=True ignores"
        ),
        Finding.LOSS_NOT_FINITE: "some loss is not finite at the stationary point reached from x0",
        Finding.RAN_OFF: "the search ran off to infinity, or to where the gradient underflows",
        Finding.NOT_STATIONARY: f"no search came to rest; the first left a residual of {float(found.residual):.3g}",
        Finding.GRADIENT_NOT_FINITE: "the gradient is not finite at x0 or near it",
    }
    cause = causes.get(Finding(int(found.finding)), "some of the game's numbers are invalid")
    return (
        f"found no {what}: {cause}. It may not exist (is every loss bounded below on the feasible set, and convex in "
        "the player's own action?); if it does, try another x0. check=False returns the best point found."
    )


def checked(found: Equilibrium, what: str, check: bool) -> Equilibrium:
    """Raise for a concrete failure, and turn a traced one into NaN."""
    if not check:
        return found
    if is_traced(found.converged):
        # A product, and not a choice, so that the derivative is NaN too.
        factor = jnp.where(found.converged, np.float32(1), np.float32(np.nan))
        return found.replace(x=jax.tree.map(lambda leaf: leaf * factor.astype(leaf.dtype), found.x))
    if not found.converged:
        raise EquilibriumError(explain(found, what))
    return found


def _find(
    function: Callable[..., Equilibrium],
    what: str,
    game: Game,
    key: Key | None,
    samples: int,
    check: bool,
    **options: object,
) -> Equilibrium:
    game = ready(game, f"the {what}", frozen=options.get("target") == "stable_point", is_verified=True)
    arguments, samples = (game, keys.fixed_or(key)), checks.count(samples, "samples")
    found = searched(function, arguments, lambda found: found.converged, samples=samples, **options)
    return checked(found, what, check)


def nash(
    game: Game, *, key: Key | None = None, samples: int = SAMPLES, check: bool = True, local: bool = False
) -> Equilibrium:
    """The joint action at which no player can lower its expected loss alone.

    Of several, it prefers the one that gradient play reaches from `game.x0`. It works under `jit` and `vmap`, and is
    differentiable in the game's numbers.

    Args:
        key: for expectations that must be sampled. The default is a fixed key.
        samples: draws per player for those.
        check: whether a failure raises `EquilibriumError`, or under a trace gives NaN, instead of the best point found.
        local: whether a point counts even if a player has a better action far away, as with neural networks.

    Example:
        >>> print(jg.nash(jg.games.cournot(2)).x.round(2))
        [22.5 22.5]
    """
    return _find(equilibrium, "Nash equilibrium", game, key, samples, check, target="nash", local=local)


def stable_point(
    game: Game, *, key: Key | None = None, samples: int = SAMPLES, check: bool = True, local: bool = False
) -> Equilibrium:
    """The x that is a Nash equilibrium of its own static game, where retraining ends. Arguments as in `nash`.

    Example:
        >>> print(jg.stable_point(jg.games.cournot(2)).x.round(2))
        [30. 30.]
    """
    return _find(equilibrium, "stable point", game, key, samples, check, target="stable_point", local=local)


def social_optimum(
    game: Game, *, key: Key | None = None, samples: int = SAMPLES, check: bool = True, local: bool = False
) -> Equilibrium:
    """The feasible joint action with the least total expected loss. Arguments as in `nash`.

    Example:
        >>> print(jg.social_optimum(jg.games.cournot(2)).x.round(2))
        [18. 18.]
    """
    return _find(_social_optimum, "social optimum", game, key, samples, check, local=local)

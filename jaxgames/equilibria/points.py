"""The Nash equilibrium, the stable points, the social optimum, and where informed and naive players meet."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.attempts import Finding, find
from jaxgames.equilibria.expectation import SAMPLES, Expectation, standing
from jaxgames.equilibria.goals import Aims, Competition, Goal
from jaxgames.equilibria.implicit import as_solution
from jaxgames.equilibria.jumps import checked_for_jumps
from jaxgames.equilibria.minima import Consensus, Welfare
from jaxgames.equilibria.sampling_error import sampling_error
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.modules import restored
from jaxgames.problem.players import entries, is_tuple, setting, unvector
from jaxgames.problem.prepared import PreparedGame, refuse_derivative
from jaxgames.tracing.arrays import is_traced
from jaxgames.tracing.compiling import Compile, calls_python, compiled
from jaxgames.tracing.node import Node
from jaxgames.types import JointAction, Key, Numbers, PyTree

AIMS, CONSENSUS = ("nash", "stable_point"), "consensus_stable_point"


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


def takes_data_as_given(target: Aims) -> bool:
    return "nash" not in entries(target)


def has_field(game: PreparedGame, target: Aims) -> bool:
    """Whether the gradients that vanish at the target can be computed.

    A player who takes its data as given needs only draws, but too many to ask of the user's Python.
    """
    if game.has_gradient or calls_python(game):
        return game.has_gradient
    players = range(game.players if is_tuple(target) else len(game.distinct_players))
    return all(game.distribution_of(i).has_gradient or setting(target, i) != "nash" for i in players)


def ready(game: Game, purpose: str, target: Aims = "nash", *, is_verified: bool = False) -> PreparedGame:
    """The prepared game, if the target's gradients can be computed. `is_verified` is as in `checked_for_jumps`."""
    game = standing(game, purpose, derivative=False)
    if not has_field(game, target):
        game.require_gradient(purpose)
    return checked_for_jumps(game, frozen=takes_data_as_given(target), is_verified=is_verified)


def solved(
    pose: Callable[..., Goal], arguments: PyTree, *, local: bool, thorough: bool
) -> tuple[Equilibrium, jax.Array]:
    """The solution of the goal `pose(*arguments)`, and whether gradient play ran off to infinity."""
    goal = pose(*jax.lax.stop_gradient(arguments))
    found, ran_off = find(goal, local=local, thorough=thorough)
    converged = (found.finding == Finding.SOLUTION) & goal.expectation.game.check()
    stderr = jnp.zeros_like(found.x)
    if not goal.is_exact:
        stderr = sampling_error(goal.problem, goal.group_field, found.x, goal.groups, goal.work)
    x = found.x
    # Only the thorough search is ever traced by the user.
    if thorough:
        x = as_solution(pose(*arguments).problem, found.x, converged & found.is_smooth)
        x = refuse_derivative(x) if goal.has_sampled_kinks else x
    stationary = found.finding <= Finding.LOSS_NOT_FINITE
    x, stderr = (goal.answer(unvector(part, goal.like)) for part in (x, stderr))
    return Equilibrium(
        x, converged, found.residual, stderr, stationary, goal.is_exact, found.gain.max(), found.finding
    ), ran_off


def searched[Result](
    function: Callable[..., Result],
    arguments: Sequence[PyTree],
    is_done: Callable[[Result], Numbers],
    compile_quick: Compile | None = None,
    **options: object,
) -> Result:
    """`function(*arguments, thorough=..., **options)`, compiled.

    Where its result can be looked at, the quick search goes first, since it mostly suffices. `compile_quick` may
    choose how that is compiled.
    """
    if is_traced(arguments):
        return compiled(function)(*arguments, thorough=True, **options)
    with jax.core.eval_context():
        found = compiled(function, compile_quick, lightly=not compile_quick)(*arguments, thorough=False, **options)
        return found if is_done(found) else compiled(function, lightly=True)(*arguments, thorough=True, **options)


def goal_of(game: PreparedGame, key: Key, target: Aims, samples: int) -> Goal:
    """`target` is CONSENSUS, or one of AIMS for all players or for each."""
    expectation = Expectation(game.without_offsets(), key, samples)
    return Consensus(expectation) if target == CONSENSUS else Competition(expectation, target)


def _reach(game: PreparedGame, key: Key, *, target: Aims, samples: int, **options: bool) -> Equilibrium:
    return solved(lambda game: goal_of(game, key, target, samples), [game], **options)[0]


def _social_optimum(game: PreparedGame, key: Key, *, samples: int, **options: bool) -> Equilibrium:
    return solved(lambda game: Welfare(game, key, samples), [game], **options)[0]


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


def verified_point(
    function: Callable[..., Equilibrium],
    what: str,
    game: Game,
    key: Key | None,
    samples: int,
    check: bool,
    **options: Any,
) -> Equilibrium:
    """What a public solver returns, from `function(game, key, samples=..., thorough=..., **options)`."""
    game = ready(game, f"the {what}", options.get("target", "nash"), is_verified=True)
    arguments, samples = (game, keys.fixed_or(key)), checks.count(samples, "samples")
    found = searched(function, arguments, lambda found: found.converged, samples=samples, **options)
    found = checked(found, what, check)
    return found.replace(x=restored(found.x), stderr=restored(found.stderr))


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
    return verified_point(_reach, "Nash equilibrium", game, key, samples, check, target="nash", local=local)


def stable_point(
    game: Game,
    *,
    consensus: bool = False,
    key: Key | None = None,
    samples: int = SAMPLES,
    check: bool = True,
    local: bool = False,
) -> Equilibrium:
    """The x that is a Nash equilibrium of its own static game, where retraining ends. Other arguments as in `nash`.

    With `consensus`, all players share one action, at which their static gradients sum to zero. That is where `gossip`
    ends (Li, Yau and Wai, "Multi-agent Performative Prediction with Greedy Deployment and Consensus Seeking Agents").

    Example:
        >>> print(jg.stable_point(jg.games.cournot(2)).x.round(2))
        [30. 30.]
    """
    checks.instance(consensus, "consensus", (bool, np.bool_), "True or False")
    what, target = ("consensus stable point", CONSENSUS) if consensus else ("stable point", "stable_point")
    try:
        return verified_point(_reach, what, game, key, samples, check, target=target, local=local)
    except EquilibriumError as error:
        if consensus and game.feasible is not None:
            error.add_note("A consensus also needs an action that lies in every player's feasible set.")
        raise


def checked_aims(game: Game, aims: Sequence[str], name: str) -> tuple[str, ...]:
    checks.instance(game, "game", Game, "a jg.Game")
    expected = f'a sequence with "nash" or "stable_point" for each of the {game.unconstrained().players} players'
    checks.instance(aims, name, (tuple, list, np.ndarray), expected)
    if len(aims) not in (game.players, game.unconstrained().players):
        raise ValueError(f"{name} must be {expected}, got {len(aims)} entries")
    for i, aim in enumerate(aims):
        checks.one_of(aim, f"{name}[{i}]", AIMS)
    # The player who prices shared constraints has no data, so that its aim makes no difference.
    return tuple(map(str, [*aims, aims[0]][: game.players]))


def equilibrium(
    game: Game,
    aims: Sequence[str],
    *,
    key: Key | None = None,
    samples: int = SAMPLES,
    check: bool = True,
    local: bool = False,
) -> Equilibrium:
    """Where informed and naive players end up together. Other arguments as in `nash`.

    Args:
        aims: for each player, "nash" if it knows that its action moves its data, or "stable_point" if it takes its
            data as given.

    Example:
        >>> print(jg.equilibrium(jg.games.cournot(2), ["nash", "stable_point"]).x.round(2))
        [18. 36.]
    """
    target = checked_aims(game, aims, "aims")
    return verified_point(_reach, "equilibrium", game, key, samples, check, target=target, local=local)


def social_optimum(
    game: Game, *, key: Key | None = None, samples: int = SAMPLES, check: bool = True, local: bool = False
) -> Equilibrium:
    """The feasible joint action with the least total expected loss. Arguments as in `nash`.

    Example:
        >>> print(jg.social_optimum(jg.games.cournot(2)).x.round(2))
        [18. 18.]
    """
    return verified_point(_social_optimum, "social optimum", game, key, samples, check, local=local)

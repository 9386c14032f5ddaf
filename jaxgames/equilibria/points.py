"""The Nash equilibrium, the stable point and the social optimum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.curvature import is_minimum
from jaxgames.equilibria.expectation import GROUPS, SAMPLES, Expectation, Group, standing
from jaxgames.equilibria.gradient_check import checked_for_jumps
from jaxgames.equilibria.inequality import Inequality, flattened, joint_blocks
from jaxgames.equilibria.newton import MOST_STEPS, find_root, sampling_error
from jaxgames.equilibria.switches import has_switch, with_secant_slopes
from jaxgames.problem import checks, keys
from jaxgames.problem.game import Game
from jaxgames.problem.players import is_tuple, player, size, unvector, vector, with_player
from jaxgames.problem.prepared import PreparedGame, refuse_derivative
from jaxgames.tracing.arrays import is_traced
from jaxgames.tracing.compiling import compiled
from jaxgames.tracing.node import Node
from jaxgames.types import Action, JointAction, Key, Numbers, Player, PyTree, Step

# field(x, group): a gradient, over all draws or over one group of them.
Field = Callable[[Any, Any], Any]


class Equilibrium(Node):
    """A solution, and how far to trust it.

    Attributes:
        x: the joint action.
        converged: whether it is a stationary point at which everyone is at a minimum.
        residual: how far a projected gradient step, scaled by the curvature, would still move any coordinate.
        stderr: the sampling error of `x`, shaped like it; zero where expectations are exact.
        stationary: whether the first-order conditions hold.
        exact: whether no expectation had to be sampled.
    """

    x: JointAction
    converged: Numbers
    residual: Numbers
    stderr: PyTree
    stationary: Numbers
    exact: bool


class EquilibriumError(RuntimeError):
    """The solver found no point of the kind that was asked for."""


def ready(game: Game, purpose: str) -> PreparedGame:
    """The prepared game, if its expected gradient can be computed."""
    return checked_for_jumps(standing(game, purpose))


def player_batch(game: PreparedGame) -> int:
    """How many players may each hold their own copy of the joint action at once. A divisor leaves no second batch."""
    return next(n for n in range(max(1, min(game.players, 2**18 // size(game.x0))), 0, -1) if game.players % n == 0)


def find_stationary(
    expectation: Expectation,
    field: Field,
    project: Any,
    start: JointAction,
    blocks: np.ndarray,
    at_minimum: Callable[..., Any],
) -> Equilibrium:
    """Solve x = project(x − field(x)), then ask `at_minimum(x, step sizes, whether the field is affine)`."""

    def by_group(x: JointAction) -> jax.Array:
        return jax.lax.map(lambda group: vector(field(x, group)), jnp.arange(GROUPS, dtype=jnp.int32))

    def jumps(x: JointAction) -> jax.Array:
        # Discrete draws and kinks make the sampled field a staircase, with steps far below its sampling error.
        return 0.2 * by_group(x).std(0) / GROUPS**0.5

    problem = Inequality.of(lambda x: field(x, None), project, start, blocks)
    kinked = not expectation.exact and has_switch(expectation.game, in_gradient=True)
    if kinked or expectation.game.uses_scores:
        whole = with_secant_slopes(lambda x: field(x, None)) if kinked else lambda x: field(x, None)
        problem = Inequality.of(whole, project, start, blocks, jumps)
    root = find_root(problem, vector(start), False)
    root = root._replace(x=refuse_derivative(root.x)) if kinked else root
    found, step = (unvector(jax.lax.stop_gradient(part), start) for part in (root.x, root.step))
    stderr = jnp.zeros_like(root.x)
    if not expectation.exact:
        stderr = sampling_error(*jax.lax.stop_gradient((problem, root.x, by_group(found))))
    converged = root.converged & at_minimum(found, step, problem.is_affine) & expectation.game.check()
    return Equilibrium(
        unvector(root.x, start), converged, root.residual, unvector(stderr, start), root.converged, expectation.exact
    )


def is_minimum_of(gradient: PyTree, project: Any, x: JointAction, step: Step, quadratic: bool) -> jax.Array:
    """`is_minimum` for pytrees."""
    functions = jax.lax.stop_gradient((flattened(gradient, x), flattened(project, x)))
    return is_minimum(*functions, vector(x), vector(step), quadratic)


def minimize(
    expectation: Expectation, gradient: Field, project: Any, start: JointAction, blocks: np.ndarray, g: Any
) -> Equilibrium:
    """Minimise one function subject to `g(x) <= 0`, if given. The result's `x` is [the minimiser, the multipliers]."""
    dtype = expectation.game.dtype
    g = g or (lambda x: jnp.zeros(0, dtype))

    def field(point: JointAction, group: Group) -> PyTree:
        x, multipliers = point
        values, pull = jax.vjp(g, x)
        return [jax.tree.map(jnp.add, gradient(x, group), pull(multipliers)[0]), -values]

    def at_minimum(point: JointAction, step: Step, affine: bool) -> jax.Array:
        return is_minimum_of(lambda x: field([x, point[1]], None)[0], project, point[0], step[0], affine)

    def project_both(point: JointAction) -> PyTree:
        return [project(point[0]), jnp.where(point[1] < 0, 0, point[1])]

    multipliers = jnp.zeros_like(g(start))
    blocks = np.concatenate([blocks, blocks.max() + 1 + np.arange(len(multipliers))])
    return find_stationary(expectation, field, project_both, [start, multipliers], blocks, at_minimum)


def equilibrium(game: PreparedGame, key: jax.Array, *, target: Any, samples: int) -> Equilibrium:
    """Where no player wants to move. `target` says for all players, or for each, whether it takes its data as given."""
    if is_tuple(target) and game.alike:
        game = game.unchecked(unrolled=True)
    expectation = Expectation(game, key, samples)

    def gradient(i: Player, own_x: JointAction, x: JointAction, group: Group = None) -> Action:
        frozen = (target[i] if is_tuple(target) else target) == "stable_point"
        return expectation.gradient(i, own_x, x if frozen else None, group)

    def field(x: JointAction, group: Group) -> PyTree:
        return game.map_actions(lambda i: gradient(i, x, x, group))

    def at_minimum(x: JointAction, step: Step, affine: bool) -> jax.Array:
        def check(i: Player, own: Action, own_step: Action) -> jax.Array:
            def own_gradient(action: Action) -> Action:
                return gradient(i, with_player(x, i, action), x)

            return is_minimum_of(own_gradient, game.set_of(i).project, own, own_step, affine)

        return game.map_numbers(check, x, step, batch_size=player_batch(game)).all()

    return find_stationary(expectation, field, game.project, game.x0, joint_blocks(game), at_minimum)


def _social_optimum(game: PreparedGame, key: jax.Array, *, samples: int) -> Equilibrium:
    original = game.unconstrained()
    expectation = Expectation(original, key, samples)
    g = game.origin and (lambda x: game.origin.constraint(game.params, x))
    start = game.players_only(game.x0)
    found = minimize(expectation, expectation.total_gradient, original.project, start, joint_blocks(original), g)

    def as_action(point: JointAction) -> JointAction:
        return (*(player(point[0], i) for i in range(original.players)), point[1]) if g else point[0]

    return found.replace(x=as_action(found.x), stderr=as_action(found.stderr))


def checked(found: Equilibrium, what: str, check: bool) -> Equilibrium:
    """Raise for a concrete failure, and turn a traced one into NaN."""
    if not check:
        return found
    if is_traced(found.converged):
        return found.replace(x=jax.tree.map(lambda leaf: jnp.where(found.converged, leaf, jnp.nan), found.x))
    if found.converged:
        return found
    if found.stationary:
        cause = (
            "at the stationary point reached from x0, some loss has a maximum or a saddle in the player's own action"
        )
    elif not jnp.isfinite(found.residual + jnp.sum(vector(found.x) ** 2)):
        cause = "the gradient is not finite at x0, or the search ran off to infinity"
    else:
        cause = f"the residual is still {float(found.residual):.3g} after at most {MOST_STEPS} steps"
    raise EquilibriumError(
        f"found no {what}: {cause}. It may not exist (is every loss bounded below on the feasible set, and convex in "
        "the player's own action?); if it does, try another x0. check=False returns the last point."
    )


def _find(
    function: Any, what: str, game: Game, key: Key | None, samples: int, check: bool, **options: Any
) -> Equilibrium:
    arguments = ready(game, f"the {what}"), keys.fixed_or(key)
    return checked(compiled(function)(*arguments, samples=checks.count(samples, "samples"), **options), what, check)


def nash(game: Game, *, key: Key | None = None, samples: int = SAMPLES, check: bool = True) -> Equilibrium:
    """The joint action at which no player can lower its expected loss alone, searched from `game.x0`.

    Works under `jit` and `vmap`, and is differentiable in the game's numbers. Where a loss is not convex in the
    player's own action, the answer is a local equilibrium.

    Args:
        key: for expectations that must be sampled. The default is a fixed key.
        samples: draws per player for those.
        check: whether a failure raises `EquilibriumError`, or under a trace gives NaN, instead of the last point.
    """
    return _find(equilibrium, "Nash equilibrium", game, key, samples, check, target="nash")


def stable_point(game: Game, *, key: Key | None = None, samples: int = SAMPLES, check: bool = True) -> Equilibrium:
    """The x that is a Nash equilibrium of its own static game, where retraining ends. Arguments as in `nash`."""
    return _find(equilibrium, "stable point", game, key, samples, check, target="stable_point")


def social_optimum(game: Game, *, key: Key | None = None, samples: int = SAMPLES, check: bool = True) -> Equilibrium:
    """The feasible joint action with the least total expected loss. Arguments as in `nash`."""
    return _find(_social_optimum, "social optimum", game, key, samples, check)

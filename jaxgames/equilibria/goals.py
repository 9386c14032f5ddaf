"""What is to be solved: an equilibrium of the players, or the minimum of one loss under shared constraints.

A goal is built inside a trace. It gives the search a field, and the verification the players who might deviate.
"""

import abc
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.expectation import GROUPS, Expectation, Group
from jaxgames.equilibria.inequality import (
    Inequality,
    epsilon,
    finite_or_zero,
    flattened,
    joint_blocks,
    tied_or_none,
    traced_at,
)
from jaxgames.equilibria.linearization import LARGEST_DENSE
from jaxgames.equilibria.secants import by_group, secant_slopes
from jaxgames.equilibria.verification.deviations import FAR, MODERATE, NEAR, Decider, Deviation, Effort
from jaxgames.problem.players import is_tuple, player, size, unvector, vector, with_player
from jaxgames.tracing.degree import degree
from jaxgames.tracing.switches import has_open_loop, has_switch
from jaxgames.tracing.tables import tabulated
from jaxgames.tracing.traced import Traced, trace
from jaxgames.tracing.work import work, work_on
from jaxgames.types import Action, JointAction, Player, PyTree, Validity

# examine(decider, its action, its share of each further vector, effort=...)
Examine = Callable[..., Deviation]
# The slack of a staircase, in standard errors of the field.
_SLACK = 0.2
# A secant spans this share of the deviation of one draw's gradient: in a quantile problem, about 2.5% of the draws.
_RISE = 0.05
# Up to so many numbers, draws that do not depend on the actions are made once.
_MOST_KEPT = 2**22


class Goal(abc.ABC):
    """Subclasses work on pytrees like `start`; the search and the verification see their vectors."""

    def __init__(self, expectation: Expectation, start: PyTree, blocks: np.ndarray) -> None:
        self.expectation, self.like, self.start = expectation, start, vector(start)
        self._blocks, self.draws = tied_or_none(blocks), GROUPS * expectation.per_group

    @abc.abstractmethod
    def field(self, x: PyTree, group: Group) -> PyTree:
        """The gradients, over all draws or over one group of them."""

    @abc.abstractmethod
    def joint_action(self, x: PyTree) -> JointAction:
        """The actions of `expectation.game` at this point."""

    @abc.abstractmethod
    def project(self, x: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def deviations(
        self, examine: Examine, local: bool, x: jax.Array, flatness: jax.Array, *others: jax.Array
    ) -> Deviation:
        """What `examine` finds for the players, with a move and a gain for each coordinate.

        If not all can be examined, those with a large `flatness` come first.
        """

    @functools.cached_property
    def group_field(self) -> Traced:
        """`field` on vectors. An exact one ignores the group."""
        shape = jax.ShapeDtypeStruct(self.start.shape, self.start.dtype)
        return trace(
            lambda x, group: vector(self.field(unvector(x, self.like), group)), shape, np.int32(0), capture_floats=False
        )

    @functools.cached_property
    def is_exact(self) -> bool:
        return self.group_field.arguments[1] not in self.group_field.graph.reads() or self.expectation.exact

    @functools.cached_property
    def has_kinks(self) -> bool:
        return has_switch(self.group_field, slice(1))

    @functools.cached_property
    def has_sampled_kinks(self) -> bool:
        """Whether the draws help to decide where the kinks are, so that there is one for each draw."""
        return (
            not self.is_exact
            and not self.expectation.game.uses_scores
            and has_switch(self.group_field, slice(1), slice(1, 2))
        )

    @property
    def work(self) -> int:
        """Of one evaluation of the field."""
        return max(1, work(self.group_field.graph) * (1 if self.is_exact else GROUPS))

    @property
    def jacobian_work(self) -> int:
        """Of one Jacobian, or of the products that stand in for a large one. Its columns share their draws."""
        columns = min(len(self.start), LARGEST_DENSE)
        return self.work + columns * work_on(self.group_field, slice(1)) * (1 if self.is_exact else GROUPS)

    def _is_defined(self, x: jax.Array) -> Validity:
        """A gradient can be finite where its loss is not, as that of log x is below zero."""
        game, key = jax.lax.stop_gradient(self.expectation.game), self.expectation.key
        if not (game.loss_may_be_nan or (game.data_may_be_nan(by_noise=False) and not game.uses_scores)):
            return True
        joint = jax.lax.stop_gradient(self.joint_action(unvector(x, self.like)))
        return game.is_defined(joint, game.draw(joint, key))

    @functools.cached_property
    def problem(self) -> Inequality:
        field = self.group_field if self.is_exact else tabulated(self.group_field, GROUPS, _MOST_KEPT)

        def anywhere(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            if self.is_exact:
                return field(x, np.int32(0)), jnp.zeros_like(x)
            groups = by_group(field, x)
            if not (self.has_sampled_kinks or self.expectation.game.uses_scores):
                return groups.mean(0), jnp.zeros_like(x)
            return groups.mean(0), _SLACK * jax.lax.stop_gradient(groups).std(0) / GROUPS**0.5

        def estimate(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            value, slack = anywhere(x)
            return jnp.where(self._is_defined(jax.lax.stop_gradient(x)), value, jnp.nan), slack

        def slopes(x: jax.Array) -> jax.Array:
            return secant_slopes(field, x, anywhere(x)[1] / _SLACK * max(4, _RISE * self.draws**0.5))

        secants = traced_at(slopes, self.like) if self.has_sampled_kinks else None
        return Inequality(traced_at(estimate, self.like), flattened(self.project, self.like), self._blocks, secants)

    def effort(self, decider: Decider, own: jax.Array, players: int, local: bool) -> Effort:
        loss = trace(decider.loss, own, np.int32(0), capture_floats=False)
        reach = NEAR if local else MODERATE if has_open_loop(loss, slice(1)) else FAR
        is_sampled = loss.arguments[1] in loss.graph.reads()
        cost = work(loss.graph) + 10 * len(own)
        effort = Effort.within_budget(reach, players, len(own), cost, degree(loss, slice(1)) <= 2, is_sampled)
        # XLA compiles a loop, such as a rejection sampler's, once for each shape that it runs on.
        return effort._replace(at_once=1) if has_open_loop(loss, slice(None)) else effort


def _on_vectors(
    loss: Callable[[Action, Group], jax.Array],
    gradient: Callable[[Action], Action],
    project: Callable[[Action], Action],
    like: Action,
) -> Decider:
    return Decider(
        lambda own, group: loss(unvector(own, like), group),
        lambda own: vector(gradient(unvector(own, like))),
        lambda own: vector(project(unvector(own, like))),
    )


class Competition(Goal):
    """No player wants to move. `target` says for all players, or for each, whether it takes its data as given."""

    def __init__(self, expectation: Expectation, target: str | tuple[str, ...]) -> None:
        self.game, self.target = expectation.game, target
        super().__init__(expectation, self.game.x0, joint_blocks(self.game))

    def _frozen(self, i: Player, x: JointAction) -> JointAction | None:
        return x if (self.target[i] if is_tuple(self.target) else self.target) == "stable_point" else None

    def field(self, x: JointAction, group: Group) -> JointAction:
        return self.game.map_actions(lambda i: self.expectation.gradient(i, x, self._frozen(i, x), group))

    def joint_action(self, x: JointAction) -> JointAction:
        return x

    def project(self, x: JointAction) -> JointAction:
        return self.game.project(x)

    def _decider(self, i: Player, x: JointAction) -> Decider:
        frozen = self._frozen(i, x)

        def rounding() -> jax.Array:
            scaled = jax.tree.map(
                lambda leaf: leaf[None] * jnp.array([1, 1.001], leaf.dtype).reshape(2, *[1] * leaf.ndim), x
            )
            losses = jax.vmap(lambda y: self.expectation.loss(i, y, None, frozen))(scaled)
            return finite_or_zero(8e3 * epsilon(losses) * jnp.abs(losses[1] - losses[0]))

        return _on_vectors(
            lambda own, group: self.expectation.loss(i, with_player(x, i, own), group, frozen),
            lambda own: self.expectation.gradient(i, with_player(x, i, own), frozen, np.int32(0)),
            self.game.set_of(i).project,
            player(x, i),
        )._replace(rounding=rounding)

    def deviations(
        self, examine: Examine, local: bool, x: jax.Array, flatness: jax.Array, *others: jax.Array
    ) -> Deviation:
        game, (joint, flat, *trees) = self.game, (unvector(part, self.like) for part in (x, flatness, *others))

        def effort_for(i: Player) -> Effort:
            return self.effort(self._decider(i, joint), vector(player(joint, i)), game.players, local)

        def of_player(i: Player, effort: Effort) -> tuple[Action, Action, jax.Array]:
            found = examine(
                self._decider(i, joint), *(vector(player(tree, i)) for tree in (joint, *trees)), effort=effort
            )
            like = player(joint, i)
            return unvector(found.move, like), unvector(jnp.full_like(found.move, found.gain), like), found.is_finite

        if not game.shares_trace:
            moves, gains, finite = game.unzip(game.map(lambda i: list(of_player(i, effort_for(i)))))
            return Deviation(vector(game.joint(moves)), vector(game.joint(gains)), vector(finite).all())
        effort, chosen = effort_for(jnp.int32(0)), jnp.arange(game.players, dtype=jnp.int32)
        if effort.players < game.players:
            flattest = jax.lax.top_k(jax.vmap(lambda own: vector(own).max())(flat), effort.players // 2)[1]
            chosen = jnp.append(flattest, np.linspace(0, game.players - 1, effort.players // 2).astype(np.int32))
        together = next(
            n
            for n in range(max(1, min(len(chosen), effort.at_once // 1024 if effort.at_once > 1 else 8)), 0, -1)
            if len(chosen) % n == 0
        )
        effort = effort._replace(at_once=max(1, effort.at_once // together))
        *found, finite = jax.lax.map(
            lambda i: of_player(i, effort), chosen, batch_size=together if together > 1 else None
        )
        moves, gains = (
            jax.tree.map(lambda leaf, rows: jnp.zeros_like(leaf).at[chosen].set(rows), joint, part) for part in found
        )
        return Deviation(vector(moves), vector(gains), finite.all())


class Minimum(Goal):
    """The least of one loss subject to `constraint(action) <= 0`. A point is [the action, the multipliers].

    `embed` gives the joint action that an action stands for.
    """

    def __init__(
        self,
        expectation: Expectation,
        loss: Callable[[Action, Group], jax.Array],
        gradient: Callable[[Action, Group], Action],
        project: Callable[[Action], Action],
        constraint: Callable[[Action], jax.Array] | None,
        embed: Callable[[Action], JointAction],
        start: Action,
        blocks: np.ndarray,
    ) -> None:
        self.loss, self.gradient, self.project_action, self.embed = loss, gradient, project, embed
        self.constraint = constraint or (lambda action: jnp.zeros(0, expectation.game.dtype))
        multipliers = jnp.zeros_like(self.constraint(start))
        super().__init__(
            expectation, [start, multipliers], np.append(blocks, blocks.max() + 1 + np.arange(len(multipliers)))
        )

    def field(self, x: PyTree, group: Group) -> PyTree:
        action, multipliers = x
        values, pull = jax.vjp(self.constraint, action)
        return [jax.tree.map(jnp.add, self.gradient(action, group), pull(multipliers)[0]), -values]

    def joint_action(self, x: PyTree) -> JointAction:
        return self.embed(x[0])

    def project(self, x: PyTree) -> PyTree:
        return [self.project_action(x[0]), jnp.where(x[1] < 0, 0, x[1])]

    def deviations(
        self, examine: Examine, local: bool, x: jax.Array, flatness: jax.Array, *others: jax.Array
    ) -> Deviation:
        (action, multipliers), count = unvector(x, self.like), size(self.like[0])
        limits = jnp.maximum(self.constraint(action), 0)

        def loss(own: Action, group: Group) -> jax.Array:
            value = self.loss(own, group)
            is_allowed = (self.constraint(own) <= limits).all() | (vector(own) == x[:count]).all()
            return jnp.where(is_allowed, value, jnp.inf) if len(limits) else value

        decider = _on_vectors(
            loss, lambda own: self.field([own, multipliers], np.int32(0))[0], self.project_action, action
        )
        found = examine(
            decider, *(part[:count] for part in (x, *others)), effort=self.effort(decider, x[:count], 1, local)
        )
        return Deviation(jnp.pad(found.move, (0, len(multipliers))), jnp.full_like(x, found.gain), found.is_finite)

"""A game whose functions are traced and checked: a pytree of arrays, whose structure says what it computes."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import keys
from jaxgames.problem.distributions import Objective, batch_mean
from jaxgames.problem.game import Game
from jaxgames.problem.penalties import Penalty
from jaxgames.problem.players import is_tuple, player, row, setting, size, unvector, with_player
from jaxgames.problem.sets import Set, like_action, no_interior
from jaxgames.problem.world import Layout, World
from jaxgames.tracing import hashes
from jaxgames.tracing.arrays import is_key
from jaxgames.tracing.compiling import calls_python
from jaxgames.tracing.dependence import sources
from jaxgames.tracing.domains import may_give_nan
from jaxgames.tracing.guard import Guard
from jaxgames.tracing.node import Node, dynamic_leaves, with_dynamic_leaves
from jaxgames.tracing.offsets import without_offset
from jaxgames.tracing.rows import gradient_row
from jaxgames.tracing.switches import has_open_loop
from jaxgames.tracing.traced import Traced
from jaxgames.types import Action, Array, ByPlayer, JointAction, Key, Numbers, Params, Player, PyTree, Shapes, Step


class PreparedGame(Game):
    """What methods, metrics and solvers get. `prepare` makes one.

    Attributes:
        observation_shapes: the shapes of one observation of each distinct player.
        unrolled: whether alike players were traced one by one, because their functions need `i` as a Python int.
        controlled: the players that the method moves, or None for all.
        whole_gradients: whether `own_gradient` takes the gradient in the whole joint action and then picks its row, as
            the plain back end asks.
        hashes_every_draw: whether to draw as release 0.1.0 did, for a sweep that goes on from one of its checkpoints.
    """

    observation_shapes: tuple[Shapes, ...] = dataclasses.field(default=(), repr=False, init=False)
    unrolled: bool = dataclasses.field(default=False, repr=False, init=False)
    controlled: tuple[int, ...] | None = dataclasses.field(default=None, repr=False, init=False)
    whole_gradients: bool = dataclasses.field(default=False, repr=False, init=False)
    hashes_every_draw: bool = dataclasses.field(default=False, repr=False, init=False)
    _is_sealed = True

    @staticmethod
    def of(game: Game) -> "PreparedGame":
        """The same fields in this class, as yet untraced."""
        prepared = object.__new__(PreparedGame)
        prepared._set(
            **{name: getattr(game if name in Game._names else PreparedGame, name) for name in prepared._names}
        )
        return prepared

    def as_written(self) -> Game:
        game = object.__new__(Game)
        game._set(**{name: getattr(self, name) for name in Game._names})
        # Preparing it again finds the steps of its samplers again, by differentiating them.
        game._set(distribution=jax.tree.map(_without_refusals, self.distribution, is_leaf=_is_one_trace))
        return game

    @property
    def shares_trace(self) -> bool:
        return self.alike and not self.unrolled

    @property
    def has_data(self) -> bool:
        return bool(jax.tree.leaves(self.observation_shapes)) or super().has_data

    def observation_shape(self, i: Player) -> Shapes:
        return entry(self.observation_shapes, i)

    def traces_of(self, i: Player) -> Iterator[tuple[str, "TracedForPlayer"]]:
        """Those of player i's sample, log_prob and loss that are traced, by name."""
        distribution = self.distribution_of(i)
        functions = {"sample": distribution.sample, "log_prob": distribution.log_prob, "loss": setting(self.loss, i)}
        return ((name, entry(own.traces, i)) for name, own in functions.items() if isinstance(own, TracedFunction))

    def arrays_read(self, *names: str) -> set[int]:
        """The positions among the arrays of `params` that these functions, of `traces_of`, depend on."""
        traces = [own.traced for i in self.distinct_players for name, own in self.traces_of(i) if name in names]
        # The player's index is the first argument.
        read = {position - 1 for traced in traces for positions in sources(traced) for position in positions}
        return read.intersection(range(len(dynamic_leaves(self.params))))

    @property
    def world(self) -> World:
        """The state of a game with dynamics."""
        return World(self.dynamics.traced, self.dynamics.layout, dynamic_leaves(self.params))

    @property
    def remembers(self) -> bool:
        """Whether some of the state answers to the actions, and forgets them in time."""
        return self.dynamics is not None and self.dynamics.fades is not None

    def own_gradient(self, objective: Objective, x: JointAction, i: Player) -> Action:
        """The gradient in player i's action of a function of the joint action."""
        if is_tuple(x):
            return jax.grad(lambda own: objective(with_player(x, i, own)))(x[i])
        return row(jax.grad(objective)(x), i) if self.whole_gradients else gradient_row(objective, x, i, self)

    def static_gradient(self, x: JointAction, data: ByPlayer) -> JointAction:
        """Each player's ∇_{x_i} ℓ_i(x, z_i) with its data held fixed, averaged over the batch."""

        def gradient(i: Player, batch: PyTree) -> Action:
            return self.own_gradient(lambda y: batch_mean(lambda z: self.loss_of(i)(y, z), batch), x, i)

        return self.map_actions(gradient, data)

    def where_controlled(self, own: JointAction, others: JointAction) -> JointAction:
        """The joint action with `own` for the players that the method moves, and `others` for the rest."""
        if self.controlled is None:
            return own
        for i in self.controlled:
            others = with_player(others, i, player(own, i))
        return others

    def of_controlled(self, numbers: jax.Array) -> jax.Array:
        """Of one number for each player, those of the players that the method moves."""
        return numbers if self.controlled is None else numbers[np.array(self.controlled)]

    def without_offsets(self) -> "PreparedGame":
        """The game without the constant terms of its losses, whose size would hide their changes in rounding."""

        def stripped(loss: "TracedFunction", players: Sequence[int]) -> "TracedFunction":
            leaves = [len(jax.tree.leaves((self.x0, self.observation_shape(i)))) for i in players]
            return TracedFunction(
                tuple(
                    own.unchecked(traced=without_offset(own.traced, n))
                    for own, n in zip(loss.traces, leaves, strict=True)
                )
            )

        if is_tuple(self.loss):
            return self.unchecked(loss=tuple(stripped(loss, [i]) for i, loss in enumerate(self.loss)))
        return self.unchecked(loss=stripped(self.loss, range(len(self.loss.traces))))

    def _gives_nan(self, function: object, i: int, last: PyTree, *, by_last: bool) -> bool:
        """For a function of (params, i, x, last): as the actions vary, and the params under dynamics."""
        if not isinstance(function, TracedFunction):
            return False
        traced, count = entry(function.traces, i).traced, len(jax.tree.leaves(last))
        first = 1 if self.dynamics else len(traced.arguments) - count - len(jax.tree.leaves(self.x0))
        return may_give_nan(traced, range(first, len(traced.arguments) - (0 if by_last else count)))

    @property
    def loss_may_be_nan(self) -> bool:
        return any(
            self._gives_nan(setting(self.loss, i), i, self.observation_shape(i), by_last=True)
            for i in self.distinct_players
        )

    def data_may_be_nan(self, *, by_noise: bool) -> bool:
        """Through the actions, or `by_noise` also through the draws alone."""
        return any(
            self._gives_nan(self.distribution_of(i).sample, i, 0, by_last=by_noise) for i in self.distinct_players
        )

    def is_defined(self, x: JointAction, data: ByPlayer) -> jax.Array:
        """Whether all losses are finite at x, on one observation for each player."""
        return jnp.isfinite(self.of_controlled(self.map_numbers(lambda i, z: self.loss_of(i)(x, z), data))).all()

    @property
    def is_cheap_to_draw(self) -> bool:
        """Whether an extra draw needs neither a loop of unknown length nor a call of the user's Python."""
        samplers = [distribution.sample for distribution in self.distributions]
        traces = [own.traced for sample in samplers if isinstance(sample, TracedFunction) for own in sample.traces]
        is_costly = calls_python(traces) or any(has_open_loop(traced, slice(None)) for traced in traces)
        return bool(samplers) and not is_costly

    def draw(self, x: JointAction, key: Key) -> ByPlayer:
        """One observation for each player, all from one key."""
        return self.map(lambda i: self.distribution_of(i).sample(self.params, i, x, key))

    @property
    def shares_hashes(self) -> bool:
        """Whether steps can draw with a `SharedKey`. All players do or none, since their noise may be common."""
        samplers = [own for i in self.distinct_players for name, own in self.traces_of(i) if name == "sample"]
        return not self.hashes_every_draw and all(hashes.only_draws_bits(own.traced.graph) for own in samplers)

    def normal_like_action(self, key: jax.Array) -> JointAction:
        """Standard normal entries in the shapes of the joint action, from a turn's key."""
        count = size(self.x0)
        if self.hashes_every_draw:
            return unvector(jax.random.normal(key, (count,), self.dtype), self.x0)
        return unvector(hashes.normal_vector(key, count, self.dtype), self.x0)

    def key_of(self, i: Player, key_data: jax.Array, stream: int, step: Step) -> Key:
        """The key of player i's draw; see `keys.stream`."""
        return keys.stream(key_data, stream, step, 0 if self.distribution_of(i).shared else i + 1)


def entry(each: tuple[PyTree, ...], i: Player) -> PyTree:
    """Player i's entry, of one for each player or one for all."""
    return each[i if len(each) > 1 else 0]  # type: ignore[index]


@jax.custom_jvp
def refuse_derivative(value: Numbers) -> Numbers:
    return value


@refuse_derivative.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise TypeError(
        "cannot differentiate through draws that are not differentiable (a ScoreFunction, a BlackBox, or a discrete "
        "draw in a sampler): the result would miss how the distribution moves. Differentiate jg.nash or "
        "jg.expected_loss of a ScoreFunction game instead. A sampled equilibrium of a loss with a kink (min, max, abs) "
        "has no usable derivative either; smooth the kink, for instance with softplus"
    )


class TracedForPlayer(Node):
    """One trace of a `function(params, i, x, last)`, where `last` is an observation or a key.

    Attributes:
        guard: present if an index may leave its range during a run.
        stepwise: the positions of the inputs on which a draw depends only through a step.
    """

    traced: Traced
    guard: Guard | None
    stepwise: tuple[int, ...] = ()
    _is_sealed = True

    def inputs(self, params: Params, i: Player, x: JointAction, last: PyTree) -> list[Array]:
        return self.traced.inputs(i, dynamic_leaves(params), x, keys.convert(last) if is_key(last) else last)


def _is_one_trace(part: object) -> bool:
    return isinstance(part, TracedForPlayer)


def _without_refusals(part: PyTree) -> PyTree:
    return part.unchecked(stepwise=()) if _is_one_trace(part) else part


class TracedFunction(Node):
    """A loss, sampler or log density: one trace for alike players, or one for each."""

    traces: tuple[TracedForPlayer, ...]
    _is_sealed = True

    def __call__(self, params: Params, i: Player, x: JointAction, last: PyTree) -> PyTree:
        own = entry(self.traces, i)
        inputs = own.inputs(params, i, x, last)
        for position in own.stepwise:
            inputs[position] = refuse_derivative(inputs[position])
        return own.traced.out_tree.unflatten(own.traced.graph(inputs))


class TracedDynamics(Node):
    """`fades` says which entries of the memory forget an action. It is None if none is known to."""

    traced: Traced
    guard: Guard | None
    layout: Layout
    fades: Array | None = None

    def __call__(self, params: Params, deployed: JointAction, step: Step, key: Key) -> Params:
        return with_dynamic_leaves(params, self.traced(dynamic_leaves(params), deployed, step, key))


class TracedConstraint(Node):
    traced: Traced

    def __call__(self, params: Params, x: JointAction) -> jax.Array:
        return self.traced(dynamic_leaves(params), x)


class TracedPenalty(Penalty):
    """A penalty with code of the user's. Each tuple has one trace for alike players, or one for each.

    Attributes:
        values: (i, action) -> the penalty.
        proximal_maps: (i, action, step size) -> the action. A separable penalty takes a step size for each coordinate.
        player: set by `of_player`.
    """

    is_separable: bool
    values: tuple[Traced, ...]
    proximal_maps: tuple[Traced, ...]
    player: Player = 0
    _is_sealed = True

    @property
    def separable(self) -> bool:  # type: ignore[override]
        return self.is_separable

    def of_player(self, i: Player) -> "TracedPenalty":
        return self.unchecked(player=i)

    def value(self, action: Action) -> jax.Array:
        return entry(self.values, self.player)(self.player, action)

    def prox(self, action: Action, step_size: PyTree) -> Action:
        step_size = like_action(step_size, action, "step_size") if self.separable else step_size
        return entry(self.proximal_maps, self.player)(self.player, action, step_size)


class TracedSet(Set):
    """A set with code of the user's. Each tuple has one trace for alike players, or one for each.

    Attributes:
        kind: the name of its class.
        projections: (i, action) -> the nearest point.
        inner_projections: (i, action, margin) -> the same for the shrunk set; empty if the set cannot shrink.
        radii: (i) -> the inradius; likewise.
        player, margin: set by `of_player` and `shrunk`.
    """

    kind: str
    is_separable: bool
    projections: tuple[Traced, ...]
    inner_projections: tuple[Traced, ...]
    radii: tuple[Traced, ...]
    player: Player = 0
    margin: Numbers = None
    _is_sealed = True

    @property
    def separable(self) -> bool:  # type: ignore[override]
        return self.is_separable

    @property
    def has_interior(self) -> bool:
        return bool(self.radii)

    def of_player(self, i: Player) -> "TracedSet":
        return self.unchecked(player=i)

    def nearest(self, action: Action) -> Action:
        if self.margin is None:
            return entry(self.projections, self.player)(self.player, action)
        return entry(self.inner_projections, self.player)(self.player, action, self.margin)

    def shrunk(self, margin: Numbers) -> "TracedSet":
        return self.unchecked(margin=jnp.asarray(margin))

    def inradius(self) -> Numbers:
        if not self.radii:
            raise no_interior(self.kind)
        return entry(self.radii, self.player)(self.player)

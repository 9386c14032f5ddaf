"""Location families: a base distribution that the actions shift linearly."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.problem import checks
from jaxgames.problem.distributions import Distribution, Draw, Loss, Objective
from jaxgames.problem.players import count_players, entries, is_tuple, player, row, size, unvector, vector, vectors
from jaxgames.tracing.arrays import is_float
from jaxgames.tracing.node import Node
from jaxgames.tracing.snapshot import is_library_code
from jaxgames.types import ByPlayer, JointAction, Numbers, Observation, Params, Player, PyTree, Shapes, Validity

# Up to this many rows, one random word picks a row with a bias below one in a million.
_ROWS_PER_WORD = 4096


def _each(value: Numbers, name: str) -> PyTree:
    if is_tuple(value):
        return tuple(_each(entry, name) for entry in value)
    return None if value is None else checks.floats(value, name)


@jax.jit
def row_index(key: jax.Array, low: Numbers, high: Numbers) -> jax.Array:
    """`jax.random.randint` for short ranges, at half the hashing."""
    return (jax.random.bits(key, (), jnp.uint32) % jnp.uint32(high - low)).astype(jnp.int32) + low


class Empirical(Node):
    """Recorded observations, of shape (players, rows, m). Each player draws one whole row.

    Example:
        >>> base = jg.Empirical(np.array([[[8.0], [12.0]]]))
        >>> demand = jg.LocationFamily(base, effects=-np.ones((1, 1, 1)))  # one player, and z = ζ − x
        >>> game = jg.Game(lambda params, i, x, z: -x[i] @ z, demand, x0=np.zeros((1, 1)))
        >>> jg.expected_loss(game, [[2.0]]).tolist()
        [-16.0]
    """

    rows: Numbers

    def __post_init__(self) -> None:
        self._set(rows=_each(self.rows, "Empirical's rows"))
        self.check()

    def check(self) -> Validity:
        valid: Validity = True
        for rows in jax.tree.leaves(self.rows):
            if rows.ndim == 0 or rows.size == 0:
                raise ValueError(f"Empirical's rows must hold at least one row, got shape {rows.shape}")
            valid &= checks.finite(rows, "Empirical's rows")
        return valid

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.rows.shape[1:])

    def draw(self, key: jax.Array) -> jax.Array:
        count = len(self.rows)
        index = row_index(key, 0, count) if count <= _ROWS_PER_WORD else jax.random.randint(key, (), 0, count)
        return jax.lax.dynamic_index_in_dim(self.rows, index, keepdims=False, allow_negative_indices=False)


class Normal(Node):
    """Independent normal entries with this mean, of shape (players, m), and standard deviation.

    Example:
        >>> jg.Normal(np.array([[10.0], [12.0]]), std=2.0).std.tolist()
        [[2.0], [2.0]]
    """

    mean: PyTree
    std: Numbers

    def __post_init__(self) -> None:
        mean, std = _each(self.mean, "Normal's mean"), _each(self.std, "Normal's std")

        def fit(deviation: Numbers, center: Numbers) -> Numbers:
            fits = deviation.shape == center.shape
            return deviation if fits else checks.numpy_for(deviation).broadcast_to(deviation, center.shape)

        try:
            std = jax.tree.map(fit, jax.tree.broadcast(std, mean) if is_tuple(mean) else std, mean)
        except ValueError as error:
            expected, got = checks.shapes(mean), checks.shapes(std)
            raise ValueError(f"Normal's std must broadcast to its mean's shape {expected}, got {got}") from error
        self._set(mean=mean, std=std)
        self.check()

    def check(self) -> Validity:
        valid: Validity = True
        for mean, std in zip(jax.tree.leaves(self.mean), jax.tree.leaves(self.std), strict=True):
            valid &= checks.finite(mean, "Normal's mean") & checks.positive(std, "Normal's std", or_zero=True)
        return valid

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mean.shape)

    def draw(self, key: jax.Array) -> jax.Array:
        return self.mean + self.std * jax.random.normal(key, self.shape, self.mean.dtype)


def apply_block(block: Numbers, action: jax.Array) -> Numbers:
    """One block times one action vector. A block is a matrix, a diagonal or None."""
    if block is None:
        return 0.0
    if np.ndim(block) < 2:
        return block * action
    return block[:, 0] * action if block.shape[1] == 1 else block @ action


def respond(blocks: ByPlayer, actions: Any) -> Numbers:
    """Σ_j blocks[j] actions[j]: the shift in one player's data. Either argument is a tuple or stacked."""
    if is_tuple(blocks) or is_tuple(actions):
        return sum(apply_block(blocks[j], actions[j]) for j in range(len(actions)))
    if blocks.ndim == 3:
        # The blocks are laid side by side once, outside the loop, which leaves one matrix product.
        return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1) @ actions.ravel()
    return jnp.einsum("jd,jd->d", jnp.broadcast_to(blocks.reshape(len(blocks), -1), actions.shape), actions)


def data_vector(z: Observation) -> jax.Array:
    """The entries of an observation that can shift: its floats."""
    return vector([leaf for leaf in jax.tree.leaves(z) if is_float(leaf)])


def shift_data(z: Observation, shift: Numbers) -> Observation:
    leaves, structure = jax.tree.flatten(z)
    moved = iter(unvector(data_vector(z) + shift, [leaf for leaf in leaves if is_float(leaf)]))
    return structure.unflatten([next(moved) if is_float(leaf) else leaf for leaf in leaves])


def through_block(
    loss: Loss, x: JointAction, z: Observation, block: Numbers, regressor: Callable[[Any], jax.Array]
) -> Objective:
    """An objective whose gradient at x is that of the loss when z moves by `block` times `regressor(x)`."""
    if block is None:
        return lambda y: loss(y, z)
    by_data = jax.grad(lambda shift: loss(x, shift_data(z, shift)))(jnp.zeros_like(data_vector(z)))
    pull = apply_block(block.T, by_data)
    return lambda y: loss(y, z) + jnp.sum(pull * regressor(y))


def through_own_block(
    loss: Loss, x: JointAction, z: Observation, blocks: ByPlayer, i: Player, axis: int = 0
) -> Objective:
    """The objective with gradient ∇_{x_i} ℓ + A_iᵀ ∇_z ℓ, where A_i is player i's own block."""
    own = blocks[i] if is_tuple(blocks) else jax.lax.dynamic_index_in_dim(blocks, i, axis, keepdims=False)
    return through_block(loss, x, z, own, lambda y: vector(player(y, i)))


class LocationFamily(Distribution):
    """z_i = ζ_i + Σ_j effects[i][j] x_j, with ζ_i drawn from `base`.

    Args:
        base: `Empirical` or `Normal`; a tuple of them, without the player axis, when players differ.
        effects: (N, N, m, d), or (N, N, d) for diagonal blocks. When players differ, nested tuples of matrices,
            diagonals, and None for a zero block.

    Example:
        >>> base = jg.Normal(np.array([[10.0]]), std=2.0)
        >>> demand = jg.LocationFamily(base, effects=-np.ones((1, 1, 1)))  # one player, and z = ζ − x
        >>> game = jg.Game(lambda params, i, x, z: -x[i] @ z, demand, x0=np.zeros((1, 1)))
        >>> jg.expected_loss(game, [[2.0]]).tolist()
        [-16.0]
    """

    base: Any
    effects: ByPlayer

    def __post_init__(self) -> None:
        base = self.base
        for entry in entries(base):
            checks.instance(entry, "LocationFamily's base", (Empirical, Normal), "jg.Empirical or jg.Normal")
        if isinstance(base, Empirical) and is_tuple(base.rows):
            base = tuple(map(Empirical, base.rows))
        elif isinstance(base, Normal) and is_tuple(base.mean):
            base = tuple(map(Normal, base.mean, base.std))
        self._set(base=base, effects=_each(self.effects, "LocationFamily's effects"))
        self.check()

    @property
    def lists_players(self) -> bool:
        return is_tuple(self.base) or is_tuple(self.effects)

    def base_of(self, i: Player) -> Any:
        return self.base[i] if is_tuple(self.base) else row(self.base, i)

    def shape_of(self, i: int) -> tuple[int, ...]:
        """The shape of one observation of player i."""
        return self.base[i].shape if is_tuple(self.base) else self.base.shape[1:]

    def observation_shape(self, i: int, dtype: np.dtype) -> Shapes:
        return jax.ShapeDtypeStruct(self.shape_of(i), dtype) if is_library_code(self) else None

    def blocks_of(self, i: Player) -> PyTree:
        return self.effects[i] if is_tuple(self.effects) else row(self.effects, i)

    def sample(self, params: Params, i: Player, x: JointAction, key: jax.Array) -> jax.Array:
        return shift_data(self.base_of(i).draw(key), respond(self.blocks_of(i), vectors(x)))

    def objective(self, loss: Loss, draw: Draw) -> Objective:
        return through_own_block(loss, draw.x, draw.z, self.blocks_of(draw.i), draw.i)

    def check(self) -> Validity:
        valid: Validity = True
        for base in entries(self.base):
            valid &= base.check()
        for block in jax.tree.leaves(self.effects):
            valid &= checks.finite(block, "LocationFamily's effects")
        return valid

    def check_fits(self, x0: JointAction) -> None:
        players = count_players(x0)
        if not is_tuple(self.base):
            shape = jax.tree.leaves(self.base)[0].shape
            if shape[:1] != (players,) or (isinstance(self.base, Empirical) and len(shape) < 2):
                expected = f"({players}, rows, m)" if isinstance(self.base, Empirical) else f"({players}, m)"
                raise ValueError(f"LocationFamily's base must have shape {expected}, players first, got {shape}")
        elif len(self.base) != players:
            raise ValueError(
                f"LocationFamily's base needs an entry for each of {players} players, got {len(self.base)}"
            )

        def length(value: Numbers) -> int:
            return len(value) if is_tuple(value) or np.ndim(value) else 0

        distinct = range(players if self.lists_players or is_tuple(x0) else 1)
        if length(self.effects) != players or any(length(self.effects[i]) != players for i in distinct):
            got = checks.shapes(self.effects)
            raise ValueError(f"LocationFamily's effects must hold {players} x {players} blocks, got shape {got}")
        for i in distinct:
            for j in distinct:
                m, d = math.prod(self.shape_of(i)), size(x0[j]) if is_tuple(x0) else size(x0) // players
                block = self.effects[i][j]
                if block is not None and np.shape(block) not in ([(m, d), (d,), ()] if m == d else [(m, d)]):
                    raise ValueError(
                        f"LocationFamily's effects[{i}][{j}] maps {d} action entries to {m} data entries, so it must "
                        f"have shape {(m, d)}{f' or {(d,)}' if m == d else ''}, got {np.shape(block)}"
                    )

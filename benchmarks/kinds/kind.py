"""One kind of game, swept by jaxgames and by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgames as jg
from benchmarks.timing import curves_agree, side_by_side

RECORD, KEY = 10, jax.random.key(1)


class Kind(NamedTuple):
    """A game, and the size of its sweep.

    Attributes:
        loss, sample: as in `jg.Game`, without the params.
        all_losses: (own actions, others' actions, key) -> every player's loss, as someone who knows the game would
            vectorise it. Without it, the hand-written program maps over the players.
        shape: the numbers of step sizes, seeds and steps.
    """

    loss: Callable
    sample: Callable
    x0: Any
    shape: tuple[int, int, int]
    all_losses: Callable | None = None
    largest_step: float = 0.1
    feasible: Any = None
    project: Callable = lambda x: x
    batch_size: int = 1
    optimizer: Any = None


def numbers(shape, low=0.0, high=1.0):
    return jnp.asarray(np.random.default_rng(np.prod(shape)).uniform(low, high, shape), float)


def _gradient(kind, x, key):
    if kind.all_losses:
        return jax.grad(lambda own: kind.all_losses(own, x, key).sum())(x)

    def mean_loss(own, i, key):
        joint = jax.tree.map(lambda rows, row: rows.at[i].set(row), x, own)
        losses = jax.vmap(lambda key: kind.loss(i, joint, kind.sample(i, joint, key)))
        return losses(jax.random.split(key, kind.batch_size) if kind.batch_size > 1 else key[None]).mean()

    players = len(jax.tree.leaves(x)[0])
    return jax.vmap(jax.grad(mean_loss))(x, jnp.arange(players), jax.random.split(key, players))


def _by_hand(kind, step_sizes, keys):
    def curve(step_size, key):
        optimizer = (kind.optimizer or optax.sgd)(step_size)

        def step(now, key):
            update, memory = optimizer.update(_gradient(kind, now[0], key), now[1])
            return (kind.project(optax.apply_updates(now[0], update)), memory), None

        def stretch(now, keys):
            now, _ = jax.lax.scan(step, now, keys)
            return now, optax.tree.norm(optax.tree.sub(now[0], kind.x0), squared=True)

        keys = jax.random.split(key, (kind.shape[2] // RECORD, RECORD))
        return jax.lax.scan(stretch, (kind.x0, optimizer.init(kind.x0)), keys)[1]

    curves = jax.vmap(lambda step_size: jax.vmap(lambda key: curve(step_size, key))(keys))(step_sizes)
    return curves.mean(1), curves.std(1, ddof=1) / len(keys) ** 0.5


def ratios(kind, repeats):
    """The time by hand, with the better of two of XLA's settings, over ours: warm, and in the first call."""
    (cells, seeds, steps), keys = kind.shape, jax.random.split(KEY, kind.shape[1])
    sizes = np.geomspace(kind.largest_step / 100, kind.largest_step, cells, dtype=np.float32)
    data = jg.Reparameterized(lambda params, i, x, key: kind.sample(i, x, key))
    game = jg.Game(lambda params, i, x, z: kind.loss(i, x, z), data, x0=kind.x0, feasible=kind.feasible)

    def method(step_size):
        return jg.stochastic_gradient(step_size, batch_size=kind.batch_size, optimizer=kind.optimizer)

    def ours():
        options = {"seeds": seeds, "steps": steps, "record": RECORD, "reference": kind.x0}
        result = jg.sweep(game, method, KEY, grid={"step_size": sizes}, **options)
        return [part["squared_distance"].values[:, 1:] for part in (result.mean, result.stderr)]

    def theirs(options):
        program = jax.jit(lambda *arguments: _by_hand(kind, *arguments), compiler_options=options)
        return lambda: jax.device_get(program(sizes, keys))

    mine, *others = side_by_side(
        ours, theirs(None), theirs({"xla_cpu_experimental_ynn_fusion_type": ""}), repeats=repeats
    )
    assert curves_agree(*mine.result, *others[0].result, seeds)
    return min(each.warm for each in others) / mine.warm, min(each.first for each in others) / mine.first

"""An index out of range never gives a wrong number, and one that is clipped or masked on purpose stays legal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

import jaxgames as jg
from jaxgames.problem.prepare import prepare
from tests.examples import KEY

TABLE = jnp.array([1.0, 2.0, 3.0])
# The third day is one past the end of the table.
DAY = jg.Reparameterized(lambda p, i, x, key: jax.random.randint(key, (), 1, 4))
NEIGHBOURS, WEIGHTS = jnp.array([[1, 3], [0, 2], [1, 3]]), jnp.array([[1.0, 0], [1, 1], [1, 0]])


def game_of(target, distribution=DAY, **options):
    return jg.Game(lambda p, i, x, z: (x[i] - target(i, x, z)) ** 2, distribution, x0=np.ones(3), **options)


@pytest.mark.parametrize(
    "target",
    [
        lambda i, x, z: TABLE[z],
        lambda i, x, z: TABLE[-1 - z],
        lambda i, x, z: TABLE[jnp.stack([z, i])].sum(),
        lambda i, x, z: jnp.arange(3)[z] + 0.0,
        lambda i, x, z: jnp.outer(TABLE, TABLE)[i, z],
        lambda i, x, z: jnp.zeros(3).at[i + 1].set(1.0).sum(),
        lambda i, x, z: jnp.zeros(3).at[jnp.stack([0, z])].add(1.0).sum(),
        lambda i, x, z: lax.dynamic_update_slice(TABLE, jnp.ones(2), [i]).sum(),
        lambda i, x, z: lax.map(lambda weight: weight * x[i + 1], TABLE).sum(),
        lambda i, x, z: lax.fori_loop(0, 4, lambda k, total: total + TABLE[k], 0.0),
        lambda i, x, z: lax.while_loop(lambda c: c[0] <= z, lambda c: (c[0] + 1, c[1] + TABLE[c[0]]), (0, 0.0))[1],
        lambda i, x, z: lax.cond(i > 0, lambda: x[i + 1], lambda: 0.0),
        lambda i, x, z: jax.nn.relu(jax.checkpoint(lambda k: TABLE[k])(z)),
        lambda i, x, z: x[NEIGHBOURS[i]].sum(),
    ],
)
def test_an_index_out_of_range_is_refused(target):
    with pytest.raises(IndexError, match="out of range for player"):
        prepare(game_of(target))


@pytest.mark.parametrize(
    "target",
    [
        lambda i, x, z: TABLE[jnp.minimum(z, 2)] + TABLE[jnp.clip(i + 1, 0, 2)] + TABLE[z % 3] + TABLE[z - 1],
        lambda i, x, z: TABLE.at[z].get(mode="clip") + TABLE.at[z].get(mode="fill", fill_value=0),
        lambda i, x, z: jnp.take(TABLE, z, mode="wrap") + jnp.zeros(3).at[z].set(1.0, mode="drop").sum(),
        lambda i, x, z: x[i - 1] + x[(i - 2) % 3] + x[jnp.argmax(x)] + jnp.roll(TABLE, 1)[i // 2],
        lambda i, x, z: lax.fori_loop(0, 3, lambda k, total: total + TABLE[k], 0.0),
        lambda i, x, z: jax.ops.segment_sum(TABLE, jnp.stack([0, 1, z]), 3).sum() + jnp.bincount(z[None], length=3)[1],
    ],
)
def test_an_index_that_is_proved_right_or_has_a_mode_costs_nothing(target):
    assert [each.guard for each in prepare(game_of(target)).loss.traces] == [None]


@pytest.mark.parametrize(
    "target",
    [
        lambda i, x, z: jnp.where(z < 3, TABLE[z], 0) * x[i] / 9,
        lambda i, x, z: (z < 3) * TABLE[z] + jnp.where(i < 2, x[i + 1], 0) / 2,
        lambda i, x, z: lax.cond(i < 2, lambda: x[i + 1] / 2, lambda: 0.0),
        lambda i, x, z: x[NEIGHBOURS[i]] @ WEIGHTS[i] / 3,
        lambda i, x, z: jnp.zeros(3).at[z].add(jnp.where(z < 3, 1.0, 0)).sum(),
        lambda i, x, z: jnp.histogram(TABLE * z, jnp.arange(5.0))[0].sum() + jnp.searchsorted(TABLE, z + 0.5),
        lambda i, x, z: (sparse.BCOO.fromdense(jnp.eye(3), nse=5) @ TABLE)[i],
        lambda i, x, z: lax.fori_loop(0, 300, lambda k, total: total + TABLE[k // 100] / 300, 0.0),
    ],
)
def test_a_masked_or_unproved_index_gives_what_jax_gives(target):
    game, day = game_of(target), jg.Reparameterized(lambda p, i, x, key: jnp.int32(3))
    assert not jg.sweep(game, jg.stochastic_gradient(0.1), KEY, seeds=3, steps=20, reference=None).diverged
    slopes = [jax.grad(game.loss_of(i))(jnp.ones(3), jnp.int32(3))[i] for i in map(jnp.int32, range(3))]
    run = jg.solve(game_of(target, day), jg.stochastic_gradient(0.1), KEY, steps=1)
    np.testing.assert_allclose(run.x, 1 - 0.1 * np.array(slopes), rtol=1e-5)


def test_masking_leaves_an_equilibrium_exact():
    found = jg.nash(game_of(lambda i, x, z: jnp.where(z < 3, TABLE[z], 0) + (z < 3) * TABLE[z] * x[i - 1] / 5))
    assert found.exact
    np.testing.assert_allclose(found.x, 2.5, rtol=1e-5)


class Forgetful(jg.Algorithm):
    def tell(self, game, state, turn, feedback):
        return state - TABLE[turn.step.astype(int)] * feedback[0].gradient / 9


RARE = jg.Reparameterized(lambda p, i, x, key: 3 * jax.random.bernoulli(key, 1e-5).astype(int))


@pytest.mark.parametrize(
    ("game", "method", "steps"),
    [
        (game_of(lambda i, x, z: TABLE[z], RARE), jg.stochastic_gradient(0.1), 300_000),
        (game_of(lambda i, x, z: 1 + TABLE[lax.stop_gradient(x[i]).astype(int)], None), jg.stochastic_gradient(0.4), 9),
        (game_of(lambda i, x, z: 2, None), jg.stochastic_gradient(lambda t: jnp.asarray(TABLE)[jnp.int32(t)] / 9), 5),
        (game_of(lambda i, x, z: 2, None), Forgetful(), 5),
        (
            jg.Game(
                lambda p, i, x, z: (x[i] - p) ** 2,
                x0=[0],
                params=0.0,
                dynamics=lambda p, x, t, key: TABLE[t.astype(int)],
            ),
            jg.stochastic_gradient(0.1),
            6,
        ),
    ],
    ids=["a rare draw", "an action", "a schedule", "a method", "dynamics"],
)
def test_an_index_that_leaves_its_range_during_a_run_ends_it(game, method, steps):
    assert jg.solve(game, method, KEY, steps=2).status == jg.Status.OK
    assert jg.solve(game, method, KEY, steps=steps).status == jg.Status.DIVERGED


def test_an_index_from_outside_data_or_from_traced_params_is_checked():
    learner = jg.Learner(game_of(lambda i, x, z: TABLE[z - 1]), jg.repeated_gradient(0.1), KEY)
    with pytest.raises(FloatingPointError):
        learner.tell([[1, 2, 4]])

    def status(partner):
        game = jg.Game(lambda p, i, x, z: (x[i] - x[p[i]] / 2) ** 2, x0=np.ones(2), params=partner)
        return jg.solve(game, jg.stochastic_gradient(0.1), KEY, steps=1).status

    assert jax.vmap(status)(jnp.array([[1, 0], [1, 2]])).tolist() == [jg.Status.OK, jg.Status.DIVERGED]


def test_jax_is_left_as_it_was():
    before = jax.core.Tracer.__repr__, type(TABLE.at[0]).set
    with pytest.raises(ZeroDivisionError):
        prepare(game_of(lambda i, x, z: 1 / 0))
    assert (jax.core.Tracer.__repr__, type(TABLE.at[0]).set) == before

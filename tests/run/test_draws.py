"""Four steps in a row share their hashes. Nothing of that may show in what a run sees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxgames as jg
from jaxgames.sweeps import jobs
from jaxgames.tracing import hashes
from tests.examples import KEY


class LastSeen(jg.Algorithm):
    """Its answer is the data of the last step."""

    uses, target = "data", None

    def tell(self, game, state, turn, feedback):
        return game.map_actions(lambda i, batch: batch[0], feedback[0].data)


def game_of(sample, size=1, **options):
    distribution = tuple(jg.BlackBox(f, **options) for f in sample) if type(sample) is tuple else jg.BlackBox(sample)
    return jg.Game(lambda p, i, x, z: x[i] @ x[i], distribution, x0=np.zeros((2, size)))


def seen(game, steps, **options):
    run = jg.solve(game, LastSeen(), KEY, steps=steps, record=1, metrics={"z": lambda game, at: at.x}, **options)
    return np.asarray(run.trace["z"])[1:], run.state


def philox(key, counter):
    """Philox4x32-10, from Salmon and others, "Parallel Random Numbers: As Easy as 1, 2, 3"."""
    (k0, k1), (a, b, c, d) = key, counter
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ k0, second % 2**32, first >> 32 ^ d ^ k1, first % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def test_each_step_takes_its_own_word_of_the_hash():
    key = jax.random.wrap_key_data(np.uint32([11, 12]), impl="philox4x32")
    words = [hashes.drawn(lambda own: jax.random.bits(own, (3,)), hashes.SharedKey(key, np.int32(k))) for k in range(4)]
    assert np.transpose(words).tolist() == [philox((11, 12), (0, place, 0, 0)) for place in range(3)]


def of_splits(p, i, x, key):
    keys = jax.random.split(jax.random.fold_in(key, 7), (2, 2))
    return jax.vmap(jax.random.normal)(keys[:, 1])


def of_integers(p, i, x, key):
    return jax.scipy.special.ndtri((jax.random.randint(key, (2,), 0, 50_000) + 0.5) / 50_000)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("sample", [lambda p, i, x, key: jax.random.normal(key, (2,)), of_splits, of_integers])
def test_draws_are_independent_across_steps_players_and_entries(sample, x64):
    with jax.enable_x64(x64):
        # Each row is five steps, which span two hashes.
        rows = seen(game_of(sample, 2), 20_000)[0].reshape(4000, -1)
    assert stats.kstest(rows.ravel(), "norm").pvalue > 1e-3 and len(np.unique(rows, axis=0)) == len(rows)
    for values in (rows, rows**2):
        assert np.abs(np.corrcoef(values.T) - np.eye(20)).max() < 4.5 / np.sqrt(4000)


@pytest.mark.parametrize("size", [1, 6, 21])
def test_a_normal_vector_has_independent_entries(size):
    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), 4000)
    rows = np.asarray(jax.vmap(lambda key: hashes.normal_vector(key, size, np.float32))(keys))
    assert stats.kstest(rows.ravel(), "norm").pvalue > 1e-3
    assert np.abs(np.corrcoef(rows.T) - np.eye(size)).max() < 4.5 / np.sqrt(4000)


def test_one_key_gives_one_draw_wherever_it_is_used():
    def plainly(p, i, x, key):
        return jax.random.normal(key, (1,))

    def in_a_branch(p, i, x, key):
        return jax.lax.cond(x[i, 0] < 99, lambda: plainly(p, i, x, key), lambda: x[i])

    common = seen(game_of((plainly, in_a_branch), shared=True), 12)[0]
    np.testing.assert_allclose(common[:, 0], common[:, 1], rtol=1e-5)
    assert len(np.unique(common[:, 0])) == 12
    np.testing.assert_allclose(seen(game_of(lambda *all: plainly(*all) - in_a_branch(*all)), 12)[0], 0, atol=1e-5)


def test_noise_that_is_fixed_stays_fixed():
    def sample(p, i, x, key):
        return jnp.stack([jax.random.normal(jax.random.key(5, impl="philox4x32")), jax.random.normal(key)])

    data = seen(game_of(sample, 2), 8)[0][:, 0]
    np.testing.assert_allclose(data[:, 0], jax.random.normal(jax.random.key(5, impl="philox4x32")), rtol=1e-5)
    assert len(np.unique(data[:, 1])) == 8


@pytest.mark.parametrize("first", [1, 3, 6])
@pytest.mark.slow
def test_a_run_goes_on_from_within_a_group_of_steps(first):
    game = game_of(of_splits, 2)
    whole, state = seen(game, first + 300, backend="plain")[0], seen(game, first)[1]
    np.testing.assert_allclose(seen(game, 300, state=state)[0], whole[first:], atol=1e-5)
    traced = jax.jit(lambda state: jg.solve(game, LastSeen(), KEY, steps=300, state=state).x)
    np.testing.assert_allclose(traced(state), whole[-1], atol=1e-5)


@pytest.mark.parametrize(("seeds", "sizes", "record"), [(16, 1, 1), (3, 1, 7), (4, 16, 5)])
def test_a_sweeps_calls_may_begin_within_a_group_of_steps(seeds, sizes, record, monkeypatch):
    def curves(backend):
        options = {"seeds": seeds, "steps": 150, "record": record, "reference": np.zeros(5), "backend": backend}
        grid = {"step_size": np.linspace(0.05, 0.1, sizes)}
        return jg.sweep(jg.games.cournot(), jg.stochastic_gradient, KEY, grid=grid, **options).mean["squared_distance"]

    expected = curves("plain")
    monkeypatch.setattr(jobs, "_FIRST_CPU_WORK", 1)
    monkeypatch.setattr(jobs, "_paced", lambda steps, seconds: 1 + (steps * 5) % 71)
    np.testing.assert_allclose(curves("lanes"), expected, rtol=1e-4)

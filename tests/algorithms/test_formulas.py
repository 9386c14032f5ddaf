"""Each update rule against a NumPy transcription, on the very draws that the run made."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgames as jg
from tests.examples import CROSS, KEY, MEAN, OWN, market

START, LIMIT, STEPS, ETA = np.array([[0.3, -0.2], [0.9, 0.1]]), 1.0, 6, 0.4
pytestmark = pytest.mark.usefixtures("x64")


def play(algorithm, kind=jg.Reparameterized):
    """The run, and for each step what was deployed and the data seen there."""

    class Spy(jg.Algorithm):
        inner: jg.Algorithm
        uses = "gradient" if algorithm.uses == "gradient" else "data"
        batch_size, stages = algorithm.batch_size, algorithm.stages

        def init(self, game, key):
            return self.inner.init(game, key), jnp.zeros((self.stages, 2, 2, self.batch_size, 2))

        def ask(self, game, state, turn):
            return self.inner.ask(game, state[0], turn)

        def tell(self, game, state, turn, feedback):
            seen = state[1].at[turn.stage, : len(feedback)].set(jnp.stack([each.data for each in feedback]))
            return self.inner.tell(game, state[0], turn, feedback), seen

        def point(self, game, state):
            return self.inner.point(game, state[0])

    game = market(x0=START, limit=LIMIT, kind=kind)
    metrics = {"x": lambda g, at: at.x, "deployed": lambda g, at: at.deployed, "z": lambda g, at: at.state[1]}
    run = jg.solve(game, Spy(algorithm), KEY, steps=STEPS, metrics=metrics)
    log = {name: np.asarray(values) for name, values in run.trace.items()}
    seen = log["z"][1:, :, 0] if algorithm.stages > 1 else log["z"][1:, 0]
    assert np.abs(log["deployed"]).max() <= LIMIT
    return run.state.algorithm[0], log["x"], zip(range(STEPS), log["deployed"][1:], seen.mean(3), strict=True)


def clip(x, margin=0.0):
    return np.clip(x, margin - LIMIT, LIMIT - margin)


def w(x, z):
    return x - z - OWN * x


def loss(x, z):
    return (0.5 * x * x - z * x).sum(1, keepdims=True)


def follows(path, steps, update, start=START):
    x = start
    for t, deployed, z in steps:
        x = update(t, x, deployed, z)
        np.testing.assert_allclose(path[t + 1], x, atol=1e-12)
    return x


@pytest.mark.parametrize("batch_size", [1, 3])
def test_stochastic_gradient(batch_size):
    _, path, steps = play(jg.stochastic_gradient(jg.schedules.inverse_time(2.0, 3.0), batch_size=batch_size))
    follows(path, steps, lambda t, x, y, z: clip(x - 2 / (t + 3) * w(x, z[0])))
    assert (path == LIMIT).any()


def test_repeated_gradient():
    _, path, steps = play(jg.repeated_gradient(ETA), jg.BlackBox)
    follows(path, steps, lambda t, x, y, z: clip(x - ETA * (x - z[0])))


def test_repeated_retraining():
    _, path, steps = play(jg.repeated_retraining(5), jg.BlackBox)
    follows(path, steps, lambda t, x, y, z: clip(z[0]))


def test_extragradient():
    def update(t, x, y, z):
        np.testing.assert_allclose(y, [x, clip(x - ETA * w(x, z[0]))], atol=1e-12)
        return clip(x - ETA * w(y[1], z[1]))

    follows(*play(jg.extragradient(ETA))[1:], update)


def test_optimistic_gradient():
    seen = []

    def update(t, x, y, z):
        seen.append(w(x, z[0]))
        return clip(x - ETA * (2 * seen[-1] - seen[max(t - 1, 0)]))

    follows(*play(jg.optimistic_gradient(ETA))[1:], update)


@pytest.mark.parametrize("feedback", ["one_point", "baseline", "two_point"])
def test_derivative_free(feedback):
    earlier, directions = [], []

    def update(t, x, y, z):
        v, signal = (y[0] - x) / 0.25, loss(y[0], z[0])
        np.testing.assert_allclose(np.linalg.norm(v, axis=1), 1)
        directions.extend(v[:, 0])
        if feedback == "two_point":
            np.testing.assert_allclose(y[1], x - 0.25 * v, atol=1e-12)
            signal = (signal - loss(y[1], z[1])) / 2
        elif feedback == "baseline":
            earlier.append(signal)
            signal = signal - np.mean(earlier[:-1] or earlier, 0)
        return clip(x - 0.2 * 2 / 0.25 * signal * v, 0.25)

    follows(*play(jg.derivative_free(0.2, 0.25, feedback=feedback), jg.BlackBox)[1:], update, clip(START, 0.25))
    assert len(np.unique(np.round(directions, 9))) == 2 * STEPS


@pytest.mark.parametrize("structure", ["dense", "diagonal"])
@pytest.mark.parametrize("rate", [0.1, None])
def test_adaptive_gradient(structure, rate):
    estimate, passed = np.zeros((2, 2, 2, 2)), []

    def update(t, x, y, z):
        u = y[1] - x
        assert np.all(np.isclose(np.abs(u), 0.5) | (np.abs(y[1]) == LIMIT))
        moved = clip(x - ETA * (x - z[0] + np.einsum("iimd,im->id", estimate, -x)))
        passed.append(u**2)
        nu = rate or 2 / (np.maximum(np.mean(passed, 0), 1e-300) * (t + 2 * (4 + 2)))
        change = np.einsum("im,jd->ijmd", z[1] - z[0] - np.einsum("ijmd,jd->im", estimate, u), nu * u)
        estimate[...] += change * (np.eye(2) if structure == "diagonal" else 1)
        return moved

    state, path, steps = play(jg.adaptive_gradient(ETA, 0.5, rate, structure=structure), jg.BlackBox)
    follows(path, steps, update)
    expected = np.einsum("ijdd->ijd", estimate) if structure == "diagonal" else estimate
    np.testing.assert_allclose(state.estimate, expected, atol=1e-12)


@pytest.mark.parametrize("structure", ["dense", "diagonal"])
def test_certainty_equivalent_is_ridge_regression_then_a_step(structure):
    state, path, steps = play(jg.certainty_equivalent(ETA, 0.05, structure=structure), jg.BlackBox)
    played, seen = [], []

    def update(t, x, y, z):
        played.append(y[0].ravel())
        seen.append(z[0].ravel())
        dy, dz = played - np.mean(played, 0), seen - np.mean(seen, 0)
        allowed = np.tile(np.eye(2), (2, 2)) if structure == "diagonal" else np.ones((4, 4))
        slopes = np.linalg.solve(dy.T @ dy * allowed + 0.05**2 * np.eye(4), dy.T @ dz * allowed).T
        at_x = z[0] + (slopes @ (x - y[0]).ravel()).reshape(2, 2)
        return clip(x - ETA * (x - at_x + np.einsum("imid,im->id", slopes.reshape(2, 2, 2, 2), -x)))

    follows(path, steps, update)
    assert state.estimate.shape == ((2, 2, 2) if structure == "diagonal" else (2, 2, 2, 2))


def test_distance_over_gradients_and_its_average():
    reach, energy, iterates = 0.1 * (1 + np.linalg.norm(START, axis=1)), 0, [START]
    _, path, steps = play(jg.stochastic_gradient("distance_over_gradients"))
    for t, _, z in steps:
        x = iterates[-1]
        reach, energy = np.maximum(reach, np.linalg.norm(x - START, axis=1)), energy + (w(x, z[0]) ** 2).sum(1)
        iterates.append(clip(x - (reach / np.sqrt(energy))[:, None] * w(x, z[0])))
        np.testing.assert_allclose(path[t + 1], np.average(iterates, 0, np.arange(t + 2)), atol=1e-12)


def test_optimizers_built_and_as_factories():
    momentum = []

    def update(t, x, y, z):
        momentum.append(w(x, z[0]) + 0.5 * (momentum[-1] if t else 0))
        return clip(x - ETA * momentum[-1])

    follows(*play(jg.stochastic_gradient(optimizer=optax.sgd(ETA, 0.5)))[1:], update)
    follows(*play(jg.stochastic_gradient(ETA, optimizer=lambda rate: optax.sgd(rate, 0.5)))[1:], update)


def test_every_draw_of_a_step_is_fresh():
    _, _, steps = play(jg.adaptive_gradient(ETA, 0.5))
    noise = np.array([z - OWN * y - CROSS * y[:, ::-1] for _, y, z in steps])
    assert len(np.unique(noise.round(9))) == noise.size
    _, _, steps = play(jg.extragradient(ETA))
    noise = np.array([z - OWN * y - CROSS * y[:, ::-1] for _, y, z in steps])
    assert len(np.unique(noise.round(9))) == noise.size


def test_probes_and_the_draws_of_a_batch_are_fresh():
    _, _, steps = play(jg.adaptive_gradient(0.0, 0.05))
    assert len({tuple(np.sign(y[1] - y[0]).ravel()) for _, y, _ in steps}) > 2
    _, _, steps = play(jg.stochastic_gradient(ETA, batch_size=400))
    assert np.abs([z[0] - MEAN - OWN * y[0] - CROSS * y[0, ::-1] for _, y, z in steps]).max() < 4 * 0.3 / 20


def test_schedules():
    t = np.arange(8.0)
    np.testing.assert_allclose(jg.schedules.halving(8, 2)(t), [8, 8, 4, 4, 4, 4, 2, 2])
    np.testing.assert_allclose(jg.schedules.power(3, 0.5, 4)(t), 3 / np.sqrt(t + 4))

"""optax's optimisers, each against a loop that is written with optax alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import jaxgames as jg
from tests.examples import KEY

TARGETS, STEPS = np.array([[1.0, -2.0], [3.0, 0.5]], np.float32), 12


def own_loss(own, target):
    return jnp.sum((own - target) ** 2 * jnp.array([1.0, 0.3]))


GAME = jg.Game(lambda p, i, x, z: own_loss(x[i], p[i]), x0=np.zeros((2, 2)), params=TARGETS)


def by_hand(optimizer, target):
    @jax.jit
    def step(x, state):
        value, gradient = jax.value_and_grad(own_loss)(x, target)
        change, state = optax.with_extra_args_support(optimizer).update(gradient, state, x, value=value)
        return x + change, state

    x, state = jnp.zeros(2), optimizer.init(jnp.zeros(2))
    for _ in range(STEPS):
        x, state = step(x, state)
    return x, state


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.polyak_sgd(),
        contrib.momo(0.5),
        optax.chain(optax.sgd(0.9), contrib.reduce_on_plateau(0.5, patience=1, rtol=0.5)),
        optax.lbfgs(0.1, linesearch=None),
        optax.noisy_sgd(0.1, key=0),
        optax.MultiSteps(optax.adam(0.1), 3).gradient_transformation(),
    ],
    ids=["polyak", "momo", "plateau", "lbfgs", "noisy", "accumulating"],
)
def test_an_optimiser_gets_each_players_loss(optimizer):
    result = jg.sweep(GAME, jg.stochastic_gradient(optimizer=optimizer), KEY, seeds=2, steps=STEPS, reference=None)
    assert_allclose(result.x[1], [by_hand(optimizer, target)[0] for target in TARGETS], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "factory",
    [
        optax.inject_hyperparams(optax.adam),
        lambda rate: optax.chain(optax.clip(1), optax.inject_hyperparams(optax.sgd)(rate)),
    ],
)
def test_an_injected_step_size_follows_its_schedule(factory):
    def schedule(t):
        return 0.5 / (1 + t)

    run = jg.solve(GAME, jg.stochastic_gradient(schedule, optimizer=factory), KEY, steps=STEPS)
    assert_allclose(run.x[1], by_hand(factory(schedule), TARGETS[1])[0], rtol=1e-4)


def test_a_schedule_free_optimiser_answers_with_its_evaluation_point():
    optimizer = contrib.schedule_free_sgd(0.2)
    y, state = by_hand(optimizer, TARGETS[0])
    expected = contrib.schedule_free_eval_params(state, y)
    assert np.abs(expected - y).max() > 1e-3
    assert_allclose(jg.solve(GAME, jg.stochastic_gradient(optimizer=optimizer), KEY, steps=STEPS).x[0], expected, 1e-4)
    boxed = GAME.replace(feasible=jg.sets.Box(-1.5, 1.5))
    run = jg.solve(boxed, jg.stochastic_gradient(0.2, optimizer=contrib.schedule_free_adamw), KEY, steps=2000)
    assert_allclose(run.x, TARGETS.clip(-1.5, 1.5), atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optax.lbfgs()}, "line search.*linesearch=None"),
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 3, 0.5)}, "cannot take a step"),
        ({"step_size": lambda t: 1 / (1 + t), "optimizer": optax.rprop}, "reads its step size only at the start"),
    ],
)
def test_what_cannot_work_is_refused_with_a_reason(options, message):
    with pytest.raises(ValueError, match=message):
        jg.solve(GAME, jg.stochastic_gradient(**options), KEY, steps=1)

"""The fused kernel's own arithmetic and indexing against XLA's, on awkward values, and what it refuses."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgames as jg
from jaxgames.compiler import Refusal, backends_for, choice
from jaxgames.compiler.backends.fused import Fused
from tests.compiler.programs import game_of
from tests.examples import KEY, market

VALUES = np.float32([0, 1e-9, -1e-4, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 7.25, 40, -95, 3e7, np.inf, -np.inf, np.nan])


def floats(a, b):
    unary = """abs ceil cos cosh exp exp2 expm1 floor isfinite isnan log log1p log2 round sign sin sinh sqrt square tanh
        trunc"""
    binary = "add divide equal greater_equal less maximum minimum multiply not_equal power"
    special = jax.nn.sigmoid, jax.nn.softplus, jax.nn.relu, lax.erf, lax.rsqrt, lax.round
    return [
        *(getattr(jnp, name)(a) for name in unary.split()),
        *(getattr(jnp, name)(a, b) for name in binary.split()),
        *(function(a) for function in special),
        *(a**-3, a**5, a**0.5, jnp.tan(jnp.tanh(a)), lax.clamp(-1.0, a, 2.0), a.astype(bool)),
    ]


def integers(a, b):
    j, k = (jnp.clip(jnp.nan_to_num(value), -9, 9).astype(np.int32) for value in (a, b))
    table, divisor = jnp.stack([a, b, a + 1, 2 * b]), jnp.where(k == 0, 5, k)
    word = jnp.abs(j).astype(np.uint32)
    return [
        *(j // divisor, j % divisor, jnp.sign(j), -j, jnp.maximum(j, k), j ^ k, j & k, ~j, (word << 3) >> 1, word < 2),
        *(j > 0) ^ jnp.stack([k > 0, (j > 0) == (k > 0), (j > 0) != (k > 0)]),
        *(
            table.at[j].get(mode="clip"),
            table.at[j].get(mode="fill", fill_value=7),
            jnp.argmax(table),
            jnp.argmin(table),
        ),
        *table.at[j].set(5, mode="drop"),
        *table.at[jnp.stack([j, k])].add(1, mode="clip"),
        *jnp.sort(table),
        *jnp.argsort(table),
        lax.switch(j, [lambda: a, lambda: b, lambda: a - b]),
    ]


def evaluation(function):
    """A sweep over k that records `function` of the k-th pair of values."""
    pairs = np.array(list(itertools.product(VALUES, VALUES)))
    count = len(jax.eval_shape(function, 0.0, 0.0))

    class Evaluate(jg.Algorithm):
        pair: np.ndarray

        def init(self, game, key):
            return self.pair, jnp.zeros(count)

        def tell(self, game, state, turn, feedback):
            # Swapping keeps the pair in the state, so that nothing is computed ahead of the kernel.
            return state[0][::-1], jnp.stack([jnp.float32(value) for value in function(*state[0])])

        def point(self, game, state):
            return game.x0

    options = {"metrics": {"values": lambda game, at: at.state[1]}, "reference": None}
    return jg.Game(lambda p, i, x, z: x[i], x0=[0]), lambda k: Evaluate(pairs[k]), options


def evaluated(function, backend):
    (game, method, options), grid = evaluation(function), {"k": range(len(VALUES) ** 2)}
    result = jg.sweep(game, method, KEY, seeds=1, steps=1, grid=grid, keep_runs=True, backend=backend, **options)
    return result.runs["values"][:, 0, -1]


@pytest.mark.any_device
@pytest.mark.parametrize("function", [floats, integers])
@pytest.mark.slow
def test_arithmetic_and_indexing_on_awkward_values(function):
    found, expected = (evaluated(function, backend).values for backend in ("fused", "plain"))
    wrong = ~np.isclose(found, expected, rtol=3e-5, atol=1e-30, equal_nan=True)
    cases = [
        (k, *VALUES[list(divmod(pair, len(VALUES)))], found[pair, k], expected[pair, k])
        for pair, k in np.argwhere(wrong)
    ]
    assert cases == []


@pytest.mark.parametrize(
    ("game", "method", "cause"),
    [
        (game_of("iteration", "moves")(), jg.stochastic_gradient(0.1), "the operation 'while'"),
        (game_of("special", "moves")(), jg.stochastic_gradient(0.1), "the operation '(digamma|lgamma|atan2)'"),
        (jg.games.cournot(5000), jg.stochastic_gradient(0.1), "5,000 numbers"),
        (market(x0=np.zeros((2, 2), jnp.bfloat16)), jg.stochastic_gradient(0.1), "bfloat16"),
    ],
)
def test_a_refusal_names_its_cause(game, method, cause):
    with pytest.raises(ValueError, match=f"'fused' cannot run this sweep.*{cause}"):
        jg.sweep(game, method, KEY, seeds=2, steps=2, reference=None, backend="fused")


def card(capability, platform="gpu"):
    return types.SimpleNamespace(platform=platform, compute_capability=capability, device_kind="a card")


def test_other_cards_and_versions_are_refused_before_anything_is_compiled(monkeypatch):
    Fused().check(card("9.0"))
    for device in (card("8.9"), card("10.0"), card(None, "tpu")):
        with pytest.raises(Refusal, match=r"compute capability 9\.0"):
            Fused().check(device)
        assert [each.name for each in backends_for("auto", device)] == ["unrolled", "plain"]
    monkeypatch.setattr(choice, "_PROVEN_FUSED", {("9.0", (0, 11))})
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert [each.name for each in backends_for("auto", card("9.0"))] == ["fused", "unrolled", "plain"]
    monkeypatch.setattr(jax, "__version_info__", (0, 13, 0))
    assert backends_for("auto", card("9.0"))[0].name == "unrolled"
    with pytest.raises(Refusal, match="written for JAX"):
        Fused().check(card("9.0"))

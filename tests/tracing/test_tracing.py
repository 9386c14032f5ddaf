import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgames.tracing.degree import degree
from jaxgames.tracing.rows import gradient_row
from jaxgames.tracing.traced import trace

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def test_functions_that_differ_in_floats_share_a_graph_and_keep_their_values():
    a, b = (trace(lambda x, c=c: c * jnp.sin(x), X) for c in (2.5, 3.5))
    assert a.graph == b.graph != trace(lambda x: 2.5 * jnp.cos(x), X).graph
    np.testing.assert_allclose(b(X), 3.5 * np.sin(X), rtol=1e-6)


def test_numbers_inside_loops_and_custom_rules_tell_graphs_apart():
    def looping(c):
        return trace(lambda x: jax.lax.fori_loop(0, 3, lambda k, y: c * y, x), X).graph

    def with_rule(c):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda p, t: (p[0], c * t[0]))
        return trace(f, X).graph

    for graph in (looping, with_rule):
        assert graph(2.0) == graph(2.0) != graph(3.0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, i: x[i] @ x[(i + 1) % 4] + x.sum() ** 2 * x[i, 1],
        lambda x, i: jax.nn.logsumexp(x, 0) @ x[i] + x[0, 0] * x[:, 2].prod(),
        lambda x, i: jnp.sum((x @ x[i]) ** 2) + x[::-1][i].sum() + jnp.sum(x * x.mean(0, keepdims=True)),
        lambda x, i: jax.vmap(lambda z: z * x[i] @ x[i - 1] + z * x[i, 1] ** 2)(jnp.arange(3.0)).sum(),
    ],
)
def test_gradient_rows_equal_those_of_the_whole_gradient(loss):
    rows = jax.jit(jax.vmap(lambda i: gradient_row(lambda y: loss(y, i), X, i, ())))(jnp.arange(4))
    whole = jax.jit(jax.vmap(lambda i: jax.grad(loss)(X, i)[i]))(jnp.arange(4))
    np.testing.assert_allclose(rows, whole, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, c: jnp.exp(c), 0),
        (lambda x, c: x[1] / c + 2, 1),
        (lambda x, c: (x @ x.T).sum() + x[0, 0] ** 2, 2),
        (lambda x, c: jnp.where(c > 0, x**3, x), 3),
        (lambda x, c: c / x, math.inf),
        (lambda x, c: jnp.where(x > 0, x, 0), math.inf),
        (lambda x, c: jax.nn.relu(x), math.inf),
        (lambda x, c: jax.lax.scan(lambda y, row: (c * y + row, None), x[0], x)[0], 1),
        (lambda x, c: jax.lax.fori_loop(0, 1000, lambda k, y: y * x, x), math.inf),
        (lambda x, c: jax.lax.cond(c > 0, lambda: x * x, lambda: x), 2),
        (lambda x, c: jax.lax.cond(x[0, 0] > 0, lambda: 2 * x, lambda: x), math.inf),
        (lambda x, c: jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: 2 * y, x), math.inf),
    ],
)
def test_degree(function, expected):
    found = trace(function, X, 1.0)
    assert degree(found, slice(1)) == expected


def test_a_gradient_row_over_a_batch_never_forms_the_other_rows():
    def rows(x):
        def loss(y, i):
            return jax.vmap(lambda z: z * y[i] ** 2)(jnp.arange(3.0)).sum()

        return jax.vmap(lambda i: gradient_row(lambda y: loss(y, i), x, i, ()))(jnp.arange(100))

    graph = trace(rows, jnp.ones(100)).graph.inlined()
    assert max(slot.aval.size for op in graph.between(graph.inputs, graph.outputs).ops for slot in op.outputs) <= 300

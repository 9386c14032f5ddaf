import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxgames.sets import Ball, Box, Projection, Simplex

SETS = [Box(-1, 2), Box(0, np.inf), Ball(1.5, 0.5), Simplex(2), Projection(lambda x: jnp.maximum(x, 0))]
PROJECT = [jax.jit(each.project) for each in SETS]
VECTORS = st.lists(st.floats(-50, 50, width=32), min_size=4, max_size=4).map(np.float32)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(VECTORS, VECTORS)
def test_projections_are_nearest_points(x, other):
    for project in PROJECT:
        nearest, member = np.asarray(project(x)), np.asarray(project(other))
        np.testing.assert_allclose(project(nearest), nearest, atol=1e-5)
        assert (x - nearest) @ (member - nearest) <= 1e-3


def test_known_projections():
    np.testing.assert_allclose(Simplex().project(jnp.array([0.5, 0.9, -3.0])), [0.3, 0.7, 0], atol=1e-6)
    np.testing.assert_allclose(Simplex().project(jnp.array([1e9, 0.0])), [1, 0])
    np.testing.assert_allclose(Ball(1).project(jnp.array([3e20, 4e20])), [0.6, 0.8], rtol=1e-6)
    np.testing.assert_allclose(Ball(np.inf).project(jnp.array([3.0, 4.0])), [3, 4])
    tree = {"a": jnp.array([3.0]), "b": jnp.array(-4.0)}
    assert jax.tree.map(np.ravel, Box(-1, 1).project(tree)) == {"a": 1, "b": -1}
    assert jax.tree.map(np.ravel, Box({"a": 0, "b": -2}, 1).project(tree)) == {"a": 1, "b": -2}
    np.testing.assert_allclose(Ball(1).project(tree)["b"], -0.8, rtol=1e-6)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_projection_never_hides_a_non_finite_point(bad):
    assert not any(np.isfinite(project(np.float32([bad, 0, 1, 2]))).all() for project in PROJECT)


@pytest.mark.parametrize("radius", [1.0, np.inf])
def test_the_ball_has_a_derivative_at_its_center(radius):
    np.testing.assert_array_equal(jax.jit(jax.jacrev(Ball(radius).project))(jnp.zeros(2)), np.eye(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Box(1, 0), "lower must be at most its upper.*empty, got 1"),
        (lambda: Box(np.nan, 0), "lower"),
        (lambda: Box(None, 0), "jnp.inf"),
        (lambda: Box(np.zeros(2), np.ones(3)), r"matching shapes, got \(2,\) and \(3,\)"),
        (lambda: Ball(-1), "radius must be zero or more, got -1"),
        (lambda: Simplex(0), "total must be finite and positive, got 0"),
    ],
)
def test_bad_sets(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()

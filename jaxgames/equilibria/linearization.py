"""The Jacobian of a field at one point: a matrix for small problems, and products alone for large ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgames.equilibria.inequality import Inequality

LARGEST_DENSE = 1024
_PROBES = 8


def finite_or_zero(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def matrix_of(linear: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
    basis = jnp.eye(len(like), dtype=like.dtype)
    return (jax.vmap(linear)(basis) if len(like) <= 32 else jax.lax.map(linear, basis, batch_size=32)).T


def _first_positive(*candidates: jax.Array) -> jax.Array:
    chosen = jnp.ones_like(candidates[0])
    for candidate in reversed(candidates):
        chosen = jnp.where(candidate > 0, candidate, chosen)
    return chosen


class Linearization:
    """F and its Jacobian J at x. Infinite slopes, such as that of q**0.8 on the boundary, count as zero.

    Attributes:
        value: F(x).
        stiffness: D, a positive stand-in for the diagonal of J, which makes steps independent of units.
        magnitude: gives about |J||x|, the size of the terms whose rounding limits F.
        concave: where the diagonal of J is negative.
    """

    def __init__(self, problem: Inequality, x: jax.Array, *, dense: bool = True) -> None:
        self.problem, self.x = problem, x
        self.value, self.times = jax.linearize(problem.field, x)
        self.dense = dense and len(x) <= LARGEST_DENSE
        candidates = self._measure_matrix() if self.dense else self._measure_products()
        # Where F is flat, let a step be as long as x.
        stiffness = _first_positive(*candidates, jnp.abs(self.value) / (1 + jnp.abs(x)))
        self.stiffness = jax.lax.stop_gradient(problem.pooled(stiffness))

    def _measure_matrix(self) -> list[jax.Array]:
        self.matrix = matrix = finite_or_zero(matrix_of(self.times, self.x))
        self.times = lambda v: matrix @ v
        diagonal, mutual = jnp.diag(matrix), jnp.sqrt(jnp.abs(matrix)) * jnp.sqrt(jnp.abs(matrix.T))
        coupling = mutual.max(1)
        own = jnp.where(jnp.abs(diagonal) > jnp.finfo(matrix.dtype).eps * coupling, jnp.abs(diagonal), 0)
        self.concave = (diagonal < 0) & (own > 0)
        self.magnitude = lambda x: jnp.abs(matrix) @ jnp.abs(x)
        # A multiplier has no curvature of its own, and feels that of the variables that it prices.
        induced = (mutual * (mutual / _first_positive(own, coupling)[None])).sum(1)
        return [own, induced, jnp.abs(matrix).max(1)]

    def _measure_products(self) -> list[jax.Array]:
        signs = np.random.default_rng(0).choice(np.array([-1, 1], self.x.dtype), (_PROBES, len(self.x)))
        rows = jnp.abs(jax.lax.map(self.times, signs) if len(self.x) > LARGEST_DENSE else jax.vmap(self.times)(signs))
        finite, tangent = jnp.isfinite(rows[0]), self.times
        self.times = lambda v: jnp.where(finite, tangent(v), 0)
        row_norms, along_x = finite_or_zero(rows).mean(0), finite_or_zero(jnp.abs(tangent(self.x)))
        self.concave = jnp.zeros(len(self.x), bool)
        self.magnitude = lambda x: along_x + row_norms * jnp.abs(x)
        return [row_norms]

    def scale(self, x: jax.Array) -> jax.Array:
        """What the rounding error of each coordinate's residual is proportional to."""
        return self.problem.pooled(jnp.maximum(jnp.abs(x), self.magnitude(x) / self.stiffness))

    def solver(self, damping: jax.Array, accuracy: float) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """The step γ, and a solver for the derivative of y ↦ y − proj(y − γ (F(y) + damping D (y − x))) at x."""
        step = 1 / (self.stiffness * (1 + damping))
        _, through_set = jax.linearize(self.problem.project, self.x - step * self.value)
        unit = jax.lax.rsqrt(self.stiffness)

        def derivative(scaled: jax.Array) -> jax.Array:
            v = unit * scaled
            moved = step * self.times(v) + damping / (1 + damping) * v
            return (v - through_set(v) + through_set(moved)) / unit

        def solve(right: jax.Array) -> jax.Array:
            if self.dense:
                return unit * jnp.linalg.solve(matrix_of(derivative, self.x), right / unit)
            return unit * jax.lax.custom_linear_solve(derivative, right / unit, iterate, iterate)

        def iterate(linear: Callable[[jax.Array], jax.Array], right: jax.Array) -> jax.Array:
            # GMRES takes a vector shorter than the machine epsilon for zero.
            length = _first_positive(jnp.abs(right).max())
            options = {"tol": accuracy, "restart": 60, "maxiter": 20, "solve_method": "incremental"}
            return length * jax.scipy.sparse.linalg.gmres(linear, right / length, **options)[0]

        return step, solve

    def response(self, change_in_field: jax.Array) -> jax.Array:
        """How far the solution moves when F changes by this much."""
        step, solve = self.solver(jnp.zeros_like(self.x), 8 * float(jnp.finfo(self.x.dtype).eps))
        return -solve(jax.jvp(self.problem.project, [self.x - step * self.value], [step * change_in_field])[1])

"""The deterministic solver: semismooth Newton steps on a proximal point iteration, with implicit derivatives.

Each trial solves the linearisation of F(y) + μ D (y − x) on the feasible set. With μ near zero that is Newton's
method. When the linearisation proves poor, μ grows, and the step tends to a short proximal step, which makes progress
in any monotone game.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxgames.equilibria.inequality import Inequality, is_negligible
from jaxgames.equilibria.linearization import Linearization, finite_or_zero
from jaxgames.types import Numbers, PyTree

MOST_STEPS = 500
# With this much damping a step is short enough to trust even if the residual does not fall.
_SAFE_DAMPING = 1e-2
_PATIENCE = 6


class Root(NamedTuple):
    """`step` is the natural step size of each coordinate, and `residual` how far such a step would move x."""

    x: jax.Array
    converged: jax.Array
    residual: jax.Array
    step: jax.Array


class _Search(NamedTuple):
    root: Root
    trial: jax.Array
    damping: jax.Array
    best: jax.Array
    best_was_close: jax.Array
    stalled: jax.Array
    steps: jax.Array
    hopeless: jax.Array


def _norm(values: jax.Array) -> jax.Array:
    largest = jnp.abs(values).max()
    return largest * jnp.linalg.norm(values / jnp.where(largest > 0, largest, 1))


def _next_point(problem: Inequality, local: Linearization, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, eps = local.x, float(jnp.finfo(local.x.dtype).eps)
    # Newton's method would climb to a maximum; this much damping turns it downhill.
    each = problem.pooled(damping + jnp.where(local.concave, 2, 0).astype(x.dtype))
    step, solve = local.solver(each, 1e-4)
    before = problem.residual(x, step * local.value)
    trial = problem.project(x - solve(before))
    value = problem.field(trial)

    def shrinks_to(move: jax.Array) -> jax.Array:
        weight = jnp.sqrt(local.stiffness)
        return _norm(weight * problem.residual(trial, move)) / _norm(weight * before)

    accurate = shrinks_to(step * value + each / (1 + each) * (trial - x)) <= 0.7
    improves = shrinks_to(step * value) <= 0.9
    # Along a null direction, a barely damped step would run so far that rounding hides the residual.
    improves &= jnp.abs(trial - x).max() <= (jnp.abs(x).max() + jnp.abs(before).max()) / _SAFE_DAMPING
    accept = accurate & (improves | (damping >= _SAFE_DAMPING))
    relaxed = jnp.maximum(damping / 10, jnp.where(improves, 8 * eps, _SAFE_DAMPING))
    return jnp.where(accept, trial, x), jnp.where(accept, relaxed, jnp.clip(damping * 8, _SAFE_DAMPING / 10, 1e30))


def _iterate(problem: Inequality, search: _Search) -> _Search:
    x, limits = search.trial, jnp.finfo(search.trial.dtype)
    eps, local = float(limits.eps), Linearization(problem, x)
    step = 1 / local.stiffness
    residual = jnp.abs(problem.residual(x, step * local.value))
    scale = local.scale(x)
    slack = 0 if problem.slack is None else step * problem.slack(x)
    exact = is_negligible(residual, scale, 4, 0.1 * slack)
    # Rounding inside F can be larger than its Jacobian lets us see, so being close is enough once progress stops.
    close = jnp.all(residual <= 1000 * eps * scale + 100 * eps + slack)
    size = _norm(residual)
    progress = size < search.best / 2
    stalled = jnp.where(progress, 0, search.stalled + 1)
    best_was_close = jnp.where(progress, close, search.best_was_close)
    # A loss such as exp(−x) has no minimum, but its gradient would underflow to zero.
    fading = (local.value != 0) & (jnp.abs(local.value) < limits.tiny / eps) & (residual > eps**0.5 * (1 + jnp.abs(x)))
    hopeless = fading.any() | ~jnp.isfinite(size + x @ x) | (search.damping >= 1e30)
    converged = (exact | (close & best_was_close & (stalled >= _PATIENCE))) & ~hopeless
    return _Search(
        Root(x, converged, residual.max(), step),
        *_next_point(problem, local, search.damping),
        best=jnp.where(progress, size, search.best),
        best_was_close=best_was_close,
        stalled=stalled,
        steps=search.steps + 1,
        hopeless=hopeless,
    )


@jax.custom_jvp
def find_root(problem: Inequality, start: jax.Array, solved: Numbers) -> Root:
    """Solve the inequality, unless `start` is known to. Only `x` has a derivative: that of the exact solution."""
    start = problem.project(start)
    no, zero, infinity = jnp.array(False), jnp.int32(0), jnp.array(jnp.inf, start.dtype)
    damping = jnp.array(8 * jnp.finfo(start.dtype).eps, start.dtype)
    return jax.lax.while_loop(
        lambda search: ~search.root.converged & ~search.hopeless & (search.steps < MOST_STEPS),
        lambda search: _iterate(problem, search),
        _Search(Root(start, jnp.asarray(solved), infinity, start), start, damping, infinity, no, zero, zero, no),
    ).root


def _implicit_derivative(primals: PyTree, tangents: PyTree) -> tuple[Root, Root]:
    # lax.custom_root would also differentiate in inputs that do not vary, which discrete draws refuse.
    root = find_root(*primals)
    leaves, structure = jax.tree.flatten(primals[0])
    moving = {k: dot for k, dot in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(dot, SymbolicZero)}
    local = Linearization(primals[0], root.x)
    step, solve = local.solver(jnp.zeros_like(root.x), 8 * float(jnp.finfo(root.x.dtype).eps))

    def projected(changed: dict[int, Any]) -> jax.Array:
        problem = structure.unflatten([changed.get(k, leaf) for k, leaf in enumerate(leaves)])
        return problem.project(root.x - step * problem.field(root.x))

    change = jax.jvp(projected, [{k: jnp.asarray(leaves[k]) for k in moving}], [moving])[1]
    still = jax.tree.map(lambda part: SymbolicZero(jax.typeof(part).to_tangent_aval()), root)
    return root, still._replace(x=solve(change))


find_root.defjvp(_implicit_derivative, symbolic_zeros=True)


def sampling_error(problem: Inequality, x: jax.Array, group_fields: jax.Array) -> jax.Array:
    """The standard error of a solution, from F at it on each independent group of draws."""
    local = Linearization(problem, x)
    moves = jax.vmap(local.response)(finite_or_zero(group_fields - group_fields.mean(0, keepdims=True)))
    return moves.std(0, ddof=1) / len(moves) ** 0.5

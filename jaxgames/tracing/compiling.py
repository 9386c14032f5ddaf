"""Compile functions of pytrees by what those compute, and remember small results by their contents."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from typing import cast

import jax

from jaxgames.tracing.arrays import full_precision, is_on_cpu, settings, shape_of, signature
from jaxgames.tracing.caches import Cache, cached
from jaxgames.tracing.fingerprint import array_digest
from jaxgames.tracing.primitives import Trait
from jaxgames.tracing.traced import Traced
from jaxgames.types import PyTree, Shapes, Structure

Compile = Callable[[jax.stages.Lowered], jax.stages.Compiled]
# The names of the library's own jitted functions start with this. Checks of the user's code do not enter them.
OWN_CALL = "jaxgames."
GENERATIONS_KEPT = 4096
_LEVEL = "xla_backend_optimization_level"
# Part of the key of all JAX's own caches.
_generation, _generations = jax.make_user_context(0), itertools.count(1)


def past_jax_caches() -> contextlib.AbstractContextManager[None]:
    """JAX remembers the functions given to `jit`, `cond` and loops by identity, and so misses a changed global."""
    generation = next(_generations)
    if generation % GENERATIONS_KEPT == 0:
        # Each leaves some 50 kB in those caches, and JAX can drop them only all together.
        jax.clear_caches()
    return _generation(generation)


@cached
def _jitted(
    function: Callable[..., PyTree], structure: Structure, level: int | None, *options: tuple[str, object]
) -> jax.stages.Wrapped:
    def flat(*leaves: jax.Array) -> PyTree:
        with full_precision():
            return function(*structure.unflatten(leaves), **dict(options))

    flat.__name__ = OWN_CALL + function.__name__
    return jax.jit(flat, compiler_options=None if level is None else {_LEVEL: level})


@cached
def _compiled_by(
    compile_lowered: Compile, jitted: jax.stages.Wrapped, shapes: tuple[Shapes, ...], _: object
) -> jax.stages.Compiled:
    return compile_lowered(jitted.lower(*shapes))


def _light_level() -> int | None:
    return 1 if is_on_cpu() and _LEVEL not in os.environ.get("XLA_FLAGS", "") else None


def compiled[Function: Callable[..., object]](
    function: Function, compile_lowered: Compile | None = None, *, lightly: bool = False
) -> Function:
    """`jax.jit` for library code: positional arguments are pytrees, and keywords are static.

    With `compile_lowered`, which can choose XLA's options after seeing the program, the arguments must be concrete.
    So must they be `lightly`, which on a CPU halves the time to compile a long program of small operations.
    """

    @functools.wraps(function)
    def call(*arguments: PyTree, **options: object) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        jitted = _jitted(function, structure, _light_level() if lightly else None, *options.items())
        if compile_lowered:
            return _compiled_by(compile_lowered, jitted, tuple(map(shape_of, leaves)), settings())(*leaves)
        if not _generation.value:
            return jitted(*leaves)
        # All user code in the arguments is traced already, so JAX's caches are right again.
        with _generation(0):
            return jitted(*leaves)

    return cast(Function, call)


def calls_python(tree: PyTree) -> bool:
    """Whether a traced function in the pytree has a callback, which may read anything."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Traced))
    return any(isinstance(part, Traced) and part.graph.contains(Trait.CALLBACK) for part in parts)


def memoized[Function: Callable[..., object]](function: Function) -> Function:
    """For `function(concrete pytree, *hashable options)`, whose result is small and is never changed."""
    results = Cache[object]()

    @functools.wraps(function)
    def call(tree: PyTree, *options: object) -> object:
        leaves, structure = jax.tree.flatten(tree)
        key = structure, settings(), signature(leaves), *map(array_digest, leaves), *options
        return results.get(key, lambda: function(tree, *options), lambda _: None if calls_python(tree) else 0)

    return cast(Function, call)

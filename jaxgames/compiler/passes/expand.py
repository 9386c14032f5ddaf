"""Write out short loops and small solves, so that the other passes and the lane rules reach inside them."""

import dataclasses

import jax.numpy as jnp

from jaxgames.compiler.passes.small_algebra import arithmetic_for
from jaxgames.compiler.program import Program
from jaxgames.tracing.caches import cached
from jaxgames.tracing.graph import Graph, Op, Value, is_call
from jaxgames.tracing.traced import retraced
from jaxgames.tracing.unrolling import is_short_scan, unrolled


def _apply(op: Op, *operands: Value) -> list[Value]:
    if is_call(op):
        return op.body(operands, _apply)
    if op.name == "custom_linear_solve":
        # The operands are the constants of its four functions, of which the third solves, and then the right side.
        lengths = op.params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        return Graph.of(op.params["jaxprs"].solve)(
            [*operands[first : first + lengths.solve], *operands[sum(lengths) :]], _apply
        )
    if is_short_scan(op):
        return unrolled(op, operands, _apply)
    rule = arithmetic_for(op)
    return rule(op, *map(jnp.asarray, operands)) if rule else op.bind(*operands)


@cached
def expanded(program: Program) -> Program:
    """Custom derivatives are dropped: the result is for running, not for differentiating."""
    step = program.advance
    if not any(is_short_scan(op) or arithmetic_for(op) for op in step.walk()):
        return program
    written_out = retraced(step.inputs, lambda *inputs: step(inputs, _apply)).inlined(is_call).pruned()
    return dataclasses.replace(program, identity=(*program.identity, "expanded"), advance=written_out)

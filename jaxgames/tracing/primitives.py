"""The one table of what is known about JAX's primitives.

A primitive that is missing here has no traits, and every check and pass must then take its general path.
"""

import enum

from jax import lax


class Trait(enum.IntFlag):
    # Each element of the result comes from the same element of the operands.
    ELEMENTWISE = enum.auto()
    # The result holds elements of the operands, at places that are known while tracing.
    MOVES = enum.auto()
    # Reads or writes its first operand at indices that other operands give.
    READS = enum.auto()
    WRITES = enum.auto()
    # Linear in all its float operands together.
    LINEAR = enum.auto()
    # XLA computes it for nothing inside the operation that uses it.
    FREE = enum.auto()
    # Chooses between cases, so that what follows may jump as its operands move.
    SWITCHES = enum.auto()
    # The result can change wholly when the operand changes by one, however large that is.
    COUNTS = enum.auto()
    # On a CPU, calls a library that uses XLA's thread pool: for a batch of matrices, or always.
    LAPACK = enum.auto()
    USES_POOL = enum.auto()
    # Runs Python code while the program runs.
    CALLBACK = enum.auto()
    # Runs its one body once.
    CALL = enum.auto()
    # Has a derivative of its own, as a Python function.
    CUSTOM_RULE = enum.auto()
    # Runs its body many times.
    LOOP = enum.auto()
    # Continuous, with a slope that jumps.
    KINKS = enum.auto()
    # Gives no NaN for any finite operands. The inverse error function is here because normal draws stay in its range.
    TOTAL = enum.auto()


# The hash behind every draw, which JAX's generator is named after too, and how many words it gives.
HASH, HASH_WORDS = "philox4x32", 4
_COMPARISONS = "eq ge gt le lt ne"
_ROUNDINGS = "ceil floor round"
_SCATTERS = "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub"
_MOVES = "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose unstack"
_NAMES = {
    Trait.ELEMENTWISE: f"""{_COMPARISONS} {_ROUNDINGS} abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt
        clamp convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2 expm1 integer_pow is_finite
        lgamma log log1p log2 logistic max min mul neg not one_minus_square or pow rem rsqrt select_n shift_left
        shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""",
    Trait.MOVES: _MOVES,
    Trait.READS: "dynamic_slice gather",
    Trait.WRITES: f"{_SCATTERS} dynamic_update_slice",
    Trait.LINEAR: f"""{_MOVES} add add_any convert_element_type copy cumsum dynamic_slice dynamic_update_slice gather
        neg reduce_sum scatter scatter-add scatter-sub select_n sub""",
    Trait.FREE: "broadcast_in_dim convert_element_type dynamic_slice reshape rev slice squeeze transpose",
    Trait.SWITCHES: f"{_COMPARISONS} {_ROUNDINGS} argmax argmin rem sign sort top_k while",
    Trait.COUNTS: f"{_ROUNDINGS} cos eq ne rem sin tan",
    Trait.LAPACK: """cholesky eig eigh fft geqp3 geqrf hessenberg householder_product lu qr schur svd triangular_solve
        tridiagonal tridiagonal_solve""",
    Trait.USES_POOL: "fft tridiagonal_solve",
    Trait.CALLBACK: "debug_callback debug_print io_callback pure_callback",
    Trait.CALL: "checkpoint closed_call custom_jvp_call custom_vjp_call eval_jaxpr jit remat2",
    Trait.CUSTOM_RULE: "custom_jvp_call custom_vjp_call",
    Trait.LOOP: "scan while",
    Trait.KINKS: "abs clamp cummax cummin max min reduce_max reduce_min",
    Trait.TOTAL: f"""{_MOVES} {_ROUNDINGS} {_SCATTERS} abs add add_any asinh atan atan2 bitcast_convert_type cbrt clamp
        conv_general_dilated convert_element_type copy cos cosh cummax cummin cumprod cumsum dot_general dynamic_slice
        dynamic_update_slice erf erf_inv erfc exp exp2 expm1 gather integer_pow iota logistic max min mul neg
        one_minus_square reduce_max reduce_min reduce_prod reduce_sum select_n sign sin sinh sort square stop_gradient
        sub tan tanh top_k""",
}
TRAITS = {
    name: sum(trait.value for trait, names in _NAMES.items() if name in names.split())
    for name in " ".join(_NAMES.values()).split()
}
# The operation that each reduction, running total and scatter combines two elements with.
REDUCTIONS = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
    "reduce_sum": lax.add,
}
RUNNING_TOTALS = {"cummax": lax.max, "cummin": lax.min, "cumprod": lax.mul, "cumsum": lax.add}
UPDATES = {
    "scatter-add": lax.add,
    "scatter-max": lax.max,
    "scatter-min": lax.min,
    "scatter-mul": lax.mul,
    "scatter-sub": lax.sub,
}

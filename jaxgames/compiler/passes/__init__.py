"""Rewrites and analyses of a step's graph. None changes what it computes, beyond rounding."""

"""Equilibria, what deviating from them gains, and the constants of the theorems."""

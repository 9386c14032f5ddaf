"""`nash` beside the package nashopt, on the five-firm Cournot game.

nashopt needs an environment of its own: pip install nashopt "numpy<2.4" qpsolvers. Give that one's Python.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import best_of, in_fresh_process, machine, print_table

COST, BETA = np.array([10.0, 8, 6, 4, 2]), np.array([1.2, 1.1, 1, 0.9, 0.8])
jax.config.update("jax_enable_x64", True)


def loss(cost, i, q, z=None):
    b = jnp.asarray(BETA)[i]
    return cost[i] * q[i] + b / (b + 1) * 5 ** (-1 / b) * q[i] ** ((b + 1) / b) - q[i] * (5000 / q.sum()) ** (1 / 1.1)


def theirs():
    from nashopt import GNEP

    losses = [jax.jit(lambda q, i=i: loss(COST, i, q)) for i in range(5)]
    problem = GNEP([1] * 5, f=losses, lb=np.zeros(5), ub=np.full(5, np.inf))

    def solve():
        return problem.solve(np.full(5, 10.0), verbose=0).x.tolist()

    return best_of(solve), solve()


def main():
    import jaxgames as jg

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    (their_time, their_x), _ = in_fresh_process(
        "benchmarks.versus_nashopt", "theirs", python=parser.parse_args().python
    )

    def solve(cost):
        return jg.nash(jg.Game(loss, x0=np.full(5, 10.0), feasible=jg.sets.Box(0, np.inf), params=cost)).x

    costs, many = COST * np.linspace(0.5, 2, 1000)[:, None], jax.vmap(solve)
    assert np.isfinite(many(costs)).all()
    times = {
        "one solve": best_of(lambda: np.asarray(solve(COST))),
        "1,000 costs under `vmap`": best_of(lambda: np.asarray(many(costs))),
    }
    print(f"{machine()}. The answers differ by {np.abs(solve(COST) - np.array(their_x)).max():.1e}.")
    rows = [[name, 1e3 * taken, 1e3 * their_time, their_time / taken] for name, taken in times.items()]
    print_table(("ours", "ms", "nashopt's one solve, ms", "ratio"), rows)


if __name__ == "__main__":
    main()

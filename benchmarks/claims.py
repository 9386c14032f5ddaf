"""The poster's claims, measured by sweeps."""

import jax
import numpy as np

import jaxgames as jg
from benchmarks.timing import print_table

KEY = jax.random.key(0)


def random_game(dimension=3):
    return jg.games.random_monotone(jax.random.key(1), 2, dimension, condition=2.0).replace(feasible=jg.sets.Box(-5, 5))


def theorem_two():
    for name, game in {"Boston": jg.games.rideshare(), "random": random_game()}.items():
        certificate = jg.certify(game)
        sizes = jg.theory.step_size_limit(certificate) * np.geomspace(1e-3, 1, 16)
        result = jg.sweep(game, jg.stochastic_gradient, KEY, seeds=256, steps=10_000, grid={"step_size": sizes})
        curves = result.mean["squared_distance"]
        ratio = curves.values / jg.theory.bound(certificate, sizes[:, None], curves["step"].values, curves.values[0, 0])
        yield name, f"{ratio[:, 1:].max():.5f}", float(ratio[-1, -1])


def theorem_one():
    @jax.jit
    def margins(rho, keys):
        def margin(key):
            certificate = jg.certify(jg.games.random_monotone(key, 3, 2, rho=rho))
            return certificate.holds, certificate.modulus

        return jax.lax.map(margin, keys)

    for rho in (0.1, 0.25, 0.4, 0.49):
        holds, modulus = margins(rho, jax.random.split(KEY, 500))
        yield rho, f"{holds.sum()} of 500", 1 - 2 * rho, float(modulus.min())


def theory_methods(game):
    certificate = jg.certify(game)
    return {
        "stochastic gradient": jg.stochastic_gradient(jg.theory.inverse_time_schedule(certificate)),
        "adaptive gradient": jg.adaptive_gradient(**jg.theory.adaptive_schedules(certificate)),
        "derivative-free": jg.derivative_free(**jg.theory.derivative_free_schedules(certificate, radius=2.0)),
    }


def exponent(x, y):
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def rates():
    dimensions, record, curves = np.array([2, 4, 8, 16]), np.geomspace(10**4, 10**5, 8).round(), {}
    for dimension in dimensions:
        game = random_game(dimension)
        for name, algorithm in theory_methods(game).items():
            result = jg.sweep(game, algorithm, KEY, seeds=64, steps=10**5, record=record)
            curves.setdefault(name, []).append(result.mean["squared_distance"].values)
    for (name, each), promised in zip(curves.items(), (-1.0, -1.0, -0.5), strict=True):
        slopes = [exponent(record, curve) for curve in each]
        growth = exponent(dimensions, [curve[-1] for curve in each])
        yield (
            name,
            promised,
            ", ".join(f"{slope:.2f}" for slope in slopes),
            f"{growth:.2f}",
            f"{growth / -np.mean(slopes):.2f}",
        )


def comparable():
    game = jg.games.rideshare()
    for step_size, batch_size, probe_scale, structure in [
        (5e-5, 10, 6.0, "diagonal"),
        (1e-3, 20, 6.0, "diagonal"),
        (1e-3, 20, 6.0, "dense"),
        (1e-3, 20, 1.0, "diagonal"),
        (1e-3, 1, 6.0, "diagonal"),
        (1e-3, 1, 1.0, "dense"),
    ]:
        options = {"probe": "normal", "structure": structure, "batch_size": batch_size}
        methods = (
            jg.stochastic_gradient(step_size, batch_size=batch_size),
            jg.adaptive_gradient(step_size, probe_scale, **options),
        )
        known, learned = (
            float(jg.sweep(game, m, KEY, seeds=128, steps=1000).mean["squared_distance"][-1]) for m in methods
        )
        yield step_size, batch_size, probe_scale, structure, known, learned, learned / known


if __name__ == "__main__":
    print("Theorem 2: measured error over the bound, for 16 admissible step sizes.")
    print_table(("game", "largest, after step 0", "at the end, largest step size"), theorem_two())
    print("\nTheorem 1, on random games with α = 1.")
    print_table(("ρ", "conditions hold", "(1 − 2ρ)α", "least modulus"), theorem_one())
    print("\nExponents with the schedules of jg.theory, from step 10,000 to 100,000, for d = 4, 8, 16, 32.")
    print_table(
        ("method", "promised in t", "fitted in t", "of the error in d", "of the steps to a given error in d"), rates()
    )
    print("\nBoston after 1,000 steps, with normal probes.")
    print_table(("step size", "batch", "probe sd", "estimate", "stochastic", "adaptive", "ratio"), comparable())

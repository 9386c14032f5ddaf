"""Learning in stochastic monotone games with decision-dependent data, on JAX."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from jaxgames.algorithms import schedules
from jaxgames.algorithms.confidence import confidence_interval
from jaxgames.algorithms.protocol import Algorithm, Feedback, Turn
from jaxgames.algorithms.stochastic_gradient import stochastic_gradient
from jaxgames.equilibria.jumps import check_gradients
from jaxgames.equilibria.points import Equilibrium, EquilibriumError, equilibrium, nash, social_optimum, stable_point
from jaxgames.problem import checks, penalties, sets
from jaxgames.problem.derived import static_game, with_shared_constraints
from jaxgames.problem.distributions import BlackBox, Distribution, Reparameterized, ScoreFunction
from jaxgames.problem.game import Game
from jaxgames.problem.location import Empirical, LocationFamily, Normal
from jaxgames.problem.long_run import long_run
from jaxgames.problem.players import per_player, player
from jaxgames.results.run import Run, Status
from jaxgames.run.metrics import At
from jaxgames.run.solve import solve
from jaxgames.run.sums import cumulative, regret
from jaxgames.sweeps.sweep import sweep
from jaxgames.tracing.caches import clear_caches
from jaxgames.version import __version__

if TYPE_CHECKING:
    from jaxgames import data, games, plot, theory
    from jaxgames.algorithms.adaptive_gradient import adaptive_gradient
    from jaxgames.algorithms.asynchronous import asynchronous
    from jaxgames.algorithms.certainty_equivalent import certainty_equivalent
    from jaxgames.algorithms.delayed import delayed
    from jaxgames.algorithms.derivative_free import derivative_free
    from jaxgames.algorithms.extragradient import extragradient
    from jaxgames.algorithms.gossip import gossip
    from jaxgames.algorithms.hold import hold
    from jaxgames.algorithms.lazy import lazy
    from jaxgames.algorithms.optimistic_gradient import optimistic_gradient
    from jaxgames.algorithms.performative_gradient import performative_gradient
    from jaxgames.algorithms.repeated_gradient import repeated_gradient
    from jaxgames.algorithms.repeated_retraining import repeated_retraining
    from jaxgames.algorithms.two_stage import two_stage
    from jaxgames.data.fitting import fit_location_family
    from jaxgames.equilibria.certificate import Certificate, certify
    from jaxgames.equilibria.leader import stackelberg
    from jaxgames.equilibria.welfare import best_response, expected_loss, exploitability, price_of_anarchy
    from jaxgames.results.comparing import compare
    from jaxgames.results.merging import merge
    from jaxgames.results.sweep import Sweep, load
    from jaxgames.run.learner import Learner

# These wait for their first use. Some load pandas, xarray or matplotlib, and a script needs few of the others.
_LAZY = {
    "data": "data",
    "games": "games",
    "plot": "plot",
    "theory": "theory",
    "fit_location_family": "data.fitting",
    "Sweep": "results.sweep",
    "load": "results.sweep",
    "merge": "results.merging",
    "compare": "results.comparing",
    "adaptive_gradient": "algorithms.adaptive_gradient",
    "asynchronous": "algorithms.asynchronous",
    "certainty_equivalent": "algorithms.certainty_equivalent",
    "delayed": "algorithms.delayed",
    "derivative_free": "algorithms.derivative_free",
    "extragradient": "algorithms.extragradient",
    "gossip": "algorithms.gossip",
    "hold": "algorithms.hold",
    "lazy": "algorithms.lazy",
    "optimistic_gradient": "algorithms.optimistic_gradient",
    "performative_gradient": "algorithms.performative_gradient",
    "repeated_gradient": "algorithms.repeated_gradient",
    "repeated_retraining": "algorithms.repeated_retraining",
    "two_stage": "algorithms.two_stage",
    "Certificate": "equilibria.certificate",
    "certify": "equilibria.certificate",
    "stackelberg": "equilibria.leader",
    "best_response": "equilibria.welfare",
    "expected_loss": "equilibria.welfare",
    "exploitability": "equilibria.welfare",
    "price_of_anarchy": "equilibria.welfare",
    "Learner": "run.learner",
}
# So that `from jaxgames.sets import Box` works as well as `jg.sets.Box`.
sys.modules.update({f"jaxgames.{name}": globals()[name] for name in ("checks", "penalties", "schedules", "sets")})


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxgames' has no attribute {name!r}")
    module = importlib.import_module(f"jaxgames.{_LAZY[name]}")
    return module if _LAZY[name] == name else getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)


__all__ = [
    "Algorithm",
    "At",
    "BlackBox",
    "Certificate",
    "Distribution",
    "Empirical",
    "Equilibrium",
    "EquilibriumError",
    "Feedback",
    "Game",
    "Learner",
    "LocationFamily",
    "Normal",
    "Reparameterized",
    "Run",
    "ScoreFunction",
    "Status",
    "Sweep",
    "Turn",
    "__version__",
    "adaptive_gradient",
    "asynchronous",
    "best_response",
    "certainty_equivalent",
    "certify",
    "check_gradients",
    "checks",
    "clear_caches",
    "compare",
    "confidence_interval",
    "cumulative",
    "data",
    "delayed",
    "derivative_free",
    "equilibrium",
    "expected_loss",
    "exploitability",
    "extragradient",
    "fit_location_family",
    "games",
    "gossip",
    "hold",
    "lazy",
    "load",
    "long_run",
    "merge",
    "nash",
    "optimistic_gradient",
    "penalties",
    "per_player",
    "performative_gradient",
    "player",
    "plot",
    "price_of_anarchy",
    "regret",
    "repeated_gradient",
    "repeated_retraining",
    "schedules",
    "sets",
    "social_optimum",
    "solve",
    "stable_point",
    "stackelberg",
    "static_game",
    "stochastic_gradient",
    "sweep",
    "theory",
    "two_stage",
    "with_shared_constraints",
]  # fmt: skip

"""Ready-made games. Each is a pure function whose numbers can be swept."""

from jaxgames.games.admissions import accuracy, admissions
from jaxgames.games.cournot import cournot
from jaxgames.games.network import network
from jaxgames.games.random_monotone import random_monotone
from jaxgames.games.rideshare import revenue_change, rideshare
from jaxgames.games.strategic_prediction import strategic_prediction

__all__ = [
    "accuracy",
    "admissions",
    "cournot",
    "network",
    "random_monotone",
    "revenue_change",
    "rideshare",
    "strategic_prediction",
]

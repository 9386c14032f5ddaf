"""Ready-made games. Each is a pure function whose numbers can be swept."""

from jaxgames.games.rideshare import revenue_change, rideshare

__all__ = ["revenue_change", "rideshare"]

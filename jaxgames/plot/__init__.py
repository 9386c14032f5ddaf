"""Figures. Each function takes an optional matplotlib `ax`, and returns the `Axes` that it drew on."""

from jaxgames.plot.actions import revenue, trajectories
from jaxgames.plot.curves import convergence
from jaxgames.plot.tuning import final_error, heatmap

__all__ = ["convergence", "final_error", "heatmap", "revenue", "trajectories"]

"""Figures for print. Each function draws on `ax`, or on a new figure, and returns the matplotlib `Axes`.

Further keywords go to matplotlib: those of the axes (`xscale`, `ylim`, `title`, …) to `Axes.set`, `figsize` to a new
figure, and the rest to the lines, bars or image that are drawn.
"""

from jaxgames.plot.actions import revenue, trajectories
from jaxgames.plot.canvas import column
from jaxgames.plot.curves import convergence
from jaxgames.plot.tuning import final_error, heatmap

__all__ = ["column", "convergence", "final_error", "heatmap", "revenue", "trajectories"]

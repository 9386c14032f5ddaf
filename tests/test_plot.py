import io

import numpy as np
import pytest
from matplotlib import pyplot

import jaxgames as jg
from tests.examples import KEY, duopoly

AWKWARD = r"_from $5 to \x$"


@pytest.fixture(scope="module")
def result():
    grid = {"step_size": [0.01, 0.1, 5.0], "intercept": {AWKWARD: 3.0, "large": 6.0}}
    return jg.sweep(duopoly, jg.stochastic_gradient, KEY, seeds=2, steps=30, grid=grid)


def drawn(ax):
    """Render it, which fails if a name is read as mathematics, and return its legend's entries."""
    ax.figure.savefig(io.BytesIO(), format="png")
    pyplot.close(ax.figure)
    return [text.get_text().replace(r"\$", "$") for text in ax.get_legend().texts]


def test_convergence(result):
    given = pyplot.subplots()[1]
    ax = jg.plot.convergence(
        {AWKWARD: result.sel(step_size=0.1, intercept="large")}, ax=given, bound=lambda t: 9 / (t + 1)
    )
    assert ax is given and ax.get_ylabel() == "squared distance to Nash"
    np.testing.assert_allclose(ax.lines[0].get_xydata()[:5], np.c_[1:6, 8 * 0.49 ** np.arange(1, 6)], rtol=1e-4)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), 9 / np.arange(2, 32))
    assert drawn(ax) == [AWKWARD, "bound"]
    assert drawn(jg.plot.convergence(result, against="observations"))[-1] == "step size 5, large (diverged)"


def test_final_error_and_heatmap_mark_diverged_cells(result):
    ax = jg.plot.final_error(result)
    np.testing.assert_allclose(ax.lines[0].get_ydata().astype(float)[::2], [2 * 0.97**60, np.nan], rtol=1e-4)
    assert drawn(ax) == [AWKWARD, "large", "diverged"]
    ax = jg.plot.heatmap(result)
    assert ax.lines[1].get_xydata().tolist() == [[2, 0], [2, 1]]
    assert drawn(ax) == ["least", "diverged"]
    with pytest.raises(ValueError, match="two names"):
        jg.plot.heatmap(result.sel(step_size=0.1))


def test_trajectories_lie_over_the_direction_of_descent():
    run = jg.solve(duopoly(), jg.stochastic_gradient(0.1), KEY, steps=20, metrics={"x": lambda game, at: at.x})
    ax = jg.plot.trajectories(duopoly(), {"play": run})
    arrows = ax.collections[0]
    assert np.all(arrows.U * (16 - 2 * arrows.X - arrows.Y) > -1e-6) and arrows.U.any()
    np.testing.assert_allclose(ax.lines[0].get_xydata(), run.trace["x"])
    assert drawn(ax) == ["play", "Nash"]


def test_revenue():
    rides = jg.data.Rides(np.array([[[100.0]], [[200.0]]]), (AWKWARD, "=B"), ("day",), (AWKWARD,), 10.0)
    ax = jg.plot.revenue(jg.games.rideshare(rides), [[2], [0]])
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [12 * 70 - 1000, 10 * 30], rtol=1e-6)
    assert "surcharge" in ax.get_xlabel()
    assert drawn(ax) == [AWKWARD, "=B"]

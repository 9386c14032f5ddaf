import io

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import colors, pyplot

import jaxgames as jg
from tests.examples import KEY, duopoly, market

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


def test_on_a_simplex_the_arrows_follow_the_motion_and_vanish_at_nash():
    # Matching pennies with a penalty, and a cost that is the same for both actions and so moves no one.
    def loss(params, i, x, z):
        return (1 - 2 * i) * (x[0, 0] - x[0, 1]) * (x[1, 0] - x[1, 1]) + x[i] @ x[i] + 50 * x[i].sum()

    game = jg.Game(loss, x0=[[0.9, 0.1], [0.2, 0.8]], feasible=jg.sets.Simplex())
    ax = jg.plot.trajectories(game, [[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    arrows = ax.collections[0]
    p, q, found = 2 * arrows.X - 1, 2 * arrows.Y - 1, np.c_[arrows.U, arrows.V]
    inside = (np.maximum(abs(p), abs(q)) < 0.95) & (np.hypot(p, q) > 1e-3)
    motion, lengths = np.c_[-q - p, p - q][inside], np.linalg.norm(found, axis=1)
    np.testing.assert_allclose(found[inside] / lengths[inside, None], motion / np.hypot(*motion.T)[:, None], atol=0.02)
    assert lengths[np.argmin(np.hypot(p, q))] < lengths.max() / 50 and abs(np.r_[p, q]).max() < 1.01
    pyplot.close(ax.figure)


@pytest.fixture(scope="module")
def many():
    """Three methods with nine step sizes, of which one uses two observations in each step."""
    methods = {"one": jg.stochastic_gradient, "two": jg.extragradient, "optimistic": jg.optimistic_gradient}
    metrics = {
        "regret": jg.regret,
        "deployments": jg.cumulative(lambda game, at: len(at.deployed)),
        "accuracy": lambda game, at: 0.9 * at.step / (at.step + 50),
        "dip": lambda game, at: jnp.where(at.step == 5, 1e-16, 1 / (1 + at.step)),
    }
    grid = {"method": methods, "step_size": np.arange(1, 10) / 100}
    options = {"seeds": 4, "observations": 100, "grid": grid, "metrics": metrics, "keep_runs": True}
    return jg.sweep(market(), lambda method, step_size: method(step_size), KEY, **options)


@pytest.mark.parametrize("make_axes", [lambda: None, jg.plot.column, lambda: pyplot.subplots(figsize=(3.25, 2.4))[1]])
def test_the_legend_explains_every_curve_and_covers_none(many, make_axes):
    ax = jg.plot.convergence(many, ax=make_axes())
    assert {"one", "two", "optimistic", *(f"0.0{k}" for k in range(1, 10))} < set(drawn(ax))
    box, page = ax.get_legend().get_window_extent(), ax.figure.bbox
    assert not box.overlaps(ax.bbox) and page.contains(box.x0, box.y0) and page.contains(box.x1, box.y1)
    assert ax.bbox.height > 0.4 * page.height and ax.bbox.width > 0.6 * page.width
    hues = np.reshape([colors.rgb_to_hsv(colors.to_rgb(line.get_color()))[0] for line in ax.lines], (3, 9))
    dashes = np.reshape([line.get_linestyle() for line in ax.lines], (3, 9))
    assert np.ptp(hues, axis=1).max() < 0.02 < np.diff(np.sort(hues[:, 0])).min()
    assert (dashes == dashes[:, :1]).all() and len(set(dashes[:, 0])) == 3
    assert len({line.get_color() for line in ax.lines}) == 27


def test_axes_suit_the_metric_and_can_be_set(many):
    cell = many.sel(method="one", step_size=0.05)
    assert jg.plot.convergence(cell, metric="accuracy").get_yscale() == "linear"
    ax = jg.plot.convergence(cell, metric="dip")
    assert ax.get_yscale() == "log" and 1e-3 < ax.get_ylim()[0] < 1e-2
    ax = jg.plot.convergence(cell, xscale="linear", yscale="linear", ylim=(0, 2), title="mine", lw=3, c="red")
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_ylim(), ax.get_title()) == ("linear", "linear", (0, 2), "mine")
    assert (ax.lines[0].get_linewidth(), ax.lines[0].get_color(), ax.lines[0].get_xdata()[0]) == (3, "red", 0)
    ax = jg.plot.heatmap(many, cmap="gray", vmax=7)
    assert (ax.images[0].cmap.name, ax.images[0].norm.vmax) == ("gray", 7)
    pyplot.close("all")


def test_a_step_is_drawn_once_and_against_any_metric_for_each_player(many):
    cell = many.sel(method="two", step_size=0.05)
    np.testing.assert_array_equal(jg.plot.convergence(cell).lines[0].get_xdata(), np.arange(2, 101, 2))
    ax = jg.plot.convergence(cell, metric="regret", against="deployments", xscale="linear")
    expected = np.c_[np.arange(0, 101, 2), cell.mean["regret"][::2, 1]]
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), expected)
    assert drawn(ax) == ["player 0", "player 1"] and ax.get_xlabel() == "deployments"
    pyplot.close("all")


def test_a_paired_difference_is_drawn_around_zero(many):
    gap = jg.compare(*(many.sel(method="one", step_size=size) for size in (0.05, 0.01)))
    ax = jg.plot.convergence(gap)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), gap.mean["squared_distance"][1:])
    assert ax.get_ylim()[0] < gap.mean["squared_distance"].min() < 0 < ax.get_ylim()[1]
    assert ax.get_yscale() != "log" and ax.get_ylabel() == "difference in squared distance"
    pyplot.close(ax.figure)


def test_revenue():
    rides = jg.data.Rides(np.array([[[100.0]], [[200.0]]]), (AWKWARD, "=B"), ("day",), (AWKWARD,), 10.0)
    ax = jg.plot.revenue(jg.games.rideshare(rides), [[2], [0]])
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [12 * 70 - 1000, 10 * 30], rtol=1e-6)
    assert "surcharge" in ax.get_xlabel()
    assert drawn(ax) == [AWKWARD, "=B"]

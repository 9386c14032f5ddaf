import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from benchmarks.price_tables import simulate
from jaxgames.cli import main
from jaxgames.plot.prices import past_and_equilibrium

TABLES = Path(__file__).parent / "tables"


@pytest.fixture
def fit(capsys, tmp_path, monkeypatch):
    """Runs the command, and gives its exit status, all that it printed, and details.csv. Figures are left empty."""
    monkeypatch.chdir(tmp_path)

    def run(file, options="", draw=False):
        if isinstance(file, pd.DataFrame):
            file.to_csv("log.csv", index=False)
            file = "log.csv"
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
            if not draw:
                patch.setattr("jaxgames.cli.output.Output.figure", lambda *arguments: None)
            main(["fit", str(file), *shlex.split(options), "--out", "out", "--force"])
        table = None if stopped.value.code else pd.read_csv("out/details.csv", dtype={"note": str})
        return stopped.value.code, " ".join("".join(capsys.readouterr()).split()), table

    return run


def long_table(log, **more):
    periods = len(log.prices)
    columns = {"price": log.prices, "demand": log.demand, **more}
    labels = {"week": np.repeat(range(periods), 2), "company": ["A", "B"] * periods}
    return pd.DataFrame(labels | {name: np.ravel(values) for name, values in columns.items()})


def by_least_squares(rows, costs):
    """The Nash prices at one location, from the first-order conditions."""
    wide = rows.pivot(index="period", columns="company", values=["price", "demand"]).dropna()
    fitted = np.linalg.lstsq(np.column_stack([np.ones(len(wide)), wide["price"]]), wide["demand"])[0].T
    own = fitted.diagonal(1)
    return np.linalg.solve(fitted[:, 1:] + np.diag(own), own * costs - fitted[:, 0])


def test_avocado(fit, data):
    options = "--company type --location region --price AveragePrice --demand Total_Volume --cost 0.5"
    _, _, table = fit(data / "avocado.csv.gz", options)
    np.testing.assert_allclose(table.query("location == 'Chicago'")["price"], [2.1106, 1.9616], atol=6e-5)
    assert table["location"].nunique() == 54 and table.query("upper < inf")["location"].nunique() >= 45
    assert table["correlation"].max() > 0.8


def test_tuna(fit, data):
    price, units, wholesale = (",".join(f"{name} {k}" for k in range(1, 8)) for name in ("price", "units", "wholesale"))
    _, _, table = fit(data / "tuna.csv", f"--price '{price}' --demand '{units}' --cost '{wholesale}'")
    np.testing.assert_allclose(table["price"], [0.707, 0.698, 1.608, 0.703, 1.399, 3.411, 0.683], atol=6e-4)
    _, text, table = fit(data / "tuna.csv", f"--price '{price}' --demand '{units}' --cost 1")
    assert "no price is profitable" in text and table["price"].min() > 1 and table["demand"].min() == 0


def test_orange_juice(fit, data):
    _, _, table = fit(data / "orange_juice.csv.gz", "--cost 1")
    rows = pd.read_csv(data / "orange_juice.csv.gz")
    assert len(table) == 3 * 83 and table["periods"].sum() == len(rows)
    np.testing.assert_allclose(table.query("location == 2")["price"], by_least_squares(rows.query("location == 2"), 1))


def test_a_weak_location_leaves_the_others_as_they_are_alone(fit):
    _, text, both = fit(TABLES / "one_weak_location.csv", "--cost 2")
    _, _, alone = fit(TABLES / "steady_location.csv", "--cost 2")
    pd.testing.assert_frame_equal(both.query("location == 'Steady'").reset_index(drop=True), alone)
    np.testing.assert_allclose(alone["price"], [7.535, 7.559], atol=6e-4)
    np.testing.assert_allclose((alone["upper"] - alone["lower"]) / 2, 0.11, atol=0.035)
    assert np.isinf(both.query("location == 'Weak'")["upper"]).all() and "2 of 4 prices have no upper bound" in text


def test_a_gap_costs_only_its_own_location_a_period(fit):
    _, _, table = fit(TABLES / "gaps.csv", "--cost 2")
    assert table["periods"].tolist() == [8] * 6
    for shop, rows in pd.read_csv(TABLES / "gaps.csv").groupby("location"):
        np.testing.assert_allclose(table[table["location"] == shop]["price"], by_least_squares(rows, 2))
    np.testing.assert_allclose(table["price"], 7.5, atol=0.35)


def test_revenue_is_not_taken_for_demand(fit):
    code, text, _ = fit(TABLES / "sales_and_quantity.csv", "--cost 2")
    assert code == 1 and "'quantity' and 'sales'" in text and "--demand" in text
    assert fit(TABLES / "sales_and_quantity.csv", "--cost 2 --demand quantity")[2]["price"][0].round(2) == 5.78


def test_no_price_below_cost(fit, tmp_path):
    code, text, _ = fit(TABLES / "steady_location.csv", "--cost 20")
    assert code == 1 and "no price is profitable for B at a cost of 20" in text and not (tmp_path / "out").exists()
    _, _, table = fit(TABLES / "steady_location.csv", "--cost 2,20")
    assert table["note"][1] == "no price is profitable" and table["price"].isna().tolist() == [False, True]


def test_costs_by_order_by_name_and_by_column(fit):
    rows = pd.read_csv(TABLES / "steady_location.csv")
    rows["wholesale"] = rows["company"].map({"A": 1, "B": 3}) + np.where(rows["period"] % 2, 0.5, -0.5)
    for cost in ("1,3", "1 --cost 3", "b=3,A=1", "Wholesale"):
        np.testing.assert_allclose(fit(rows, f"--cost {cost}")[2]["price"], by_least_squares(rows, [1, 3]))
    for cost in ("1,2,3", "A=1", "A=1,C=2", "A=1,2"):
        assert "one for each of 'A' and 'B'" in fit(rows, f"--cost {cost}")[1]


def test_locations_with_their_own_companies_and_their_own_troubles(fit):
    rows = pd.read_csv(TABLES / "steady_location.csv")
    places = {
        "Other": rows.replace({"company": {"B": "C"}}),
        "Visited": pd.concat([rows, rows[:1].assign(company="Guest")]),
        "Fixed": rows.assign(price=rows["price"].where(rows["company"] == "A", 5)),
        "New": rows[:6],
        "Rising": rows.assign(demand=200 - rows["demand"]),
    }
    _, text, table = fit(pd.concat(part.assign(location=name) for name, part in places.items()), "--cost 2")
    at = dict(list(table.groupby("location")))
    assert at["Other"]["company"].tolist() == ["A", "C"]
    np.testing.assert_allclose(at["Other"]["price"], by_least_squares(rows, 2))
    np.testing.assert_allclose(at["Visited"]["price"], [*by_least_squares(rows[2:], 2), np.nan])
    for reason in ("the price of B is constant", "need at least 4 periods", "demand for A does not fall"):
        assert reason in text
    assert "action" not in text and "round" not in text


def test_instruments_remove_the_bias_and_weak_ones_are_reported(fit):
    log = simulate(0, periods=400, answer=1.0, size=6.0)
    rows = long_table(log, wage=log.instruments, weather=np.random.default_rng(1).normal(size=800), tax=np.ones(800))
    _, text, plain = fit(rows, "--cost 2")
    assert (plain["lower"] > 7.5).all() and "assumes that past prices were not set in answer" in text
    _, text, table = fit(rows, "--cost 2 --instrument wage")
    assert ((table["lower"] < 7.5) & (table["upper"] > 7.5) & (table["upper"] < 8)).all()
    assert "assumes that the instruments (wage)" in text and "warning" not in text
    assert "weak instruments (F =" in fit(rows, "--cost 2 --instrument weather")[1]
    assert "2 prices need 2 instruments" in fit(rows, "--instrument tax")[1]
    assert "cannot be both the price and the instrument" in fit(rows, "--instrument price")[1]


def test_the_files_keep_names_as_text(fit, tmp_path):
    rows = pd.read_csv(TABLES / "one_weak_location.csv").replace({"company": {"A": "=1+1", "B": "$x^$"}})
    assert fit(rows, "--cost 2", draw=True)[0] == 0
    table = pd.read_csv(tmp_path / "out/equilibrium.csv")
    assert list(table) == ["company", "location", "price", "lower", "upper"] and "'=1+1" in set(table["company"])
    assert (tmp_path / "out/prices.png").read_bytes().startswith(b"\x89PNG")


def test_the_figure_shows_past_prices_and_intervals():
    table = pd.DataFrame({"company": list("ABC"), "location": "all", "price": [7, 8, np.nan]})
    table = table.assign(lower=[6, 5, np.nan], upper=[7.5, np.inf, np.nan])
    ax = past_and_equilibrium(table, [np.array([4.0, 9.0]), np.array([5.0]), np.array([6.0])])
    pyplot.close(ax.figure)
    past, equilibrium, open_ended = (line.get_xydata().tolist() for line in ax.lines)
    assert past == [[4, 0], [9, 0], [5, 1], [6, 2]] and equilibrium[:2] == [[7, 0], [8, 1]]
    assert ax.collections[0].get_segments()[0].tolist() == [[6, 0], [7.5, 0]] and open_ended == [[ax.get_xlim()[1], 1]]
    assert [text.get_text() for text in ax.texts] == ["no price"]

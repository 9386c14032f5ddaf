import numpy as np
import pandas as pd
import pytest

from jaxgames.data import DataWarning, read_price_log

pytestmark = pytest.mark.filterwarnings("error::jaxgames.data.DataWarning")

DATES = pd.date_range("1999-08-01", periods=14, freq="MS")
PRICES = 1.25 + np.arange(28).reshape(14, 2)
LONG = pd.DataFrame(
    {"week": np.repeat(range(14), 2), "company": ["Ale", "Cola"] * 14, "price": PRICES.ravel(), "demand": 7}
)
WIDE = pd.DataFrame({"Week": range(14), "AlePrice": PRICES[:, 0], "ColaPrice": PRICES[:, 1], "q_ale": 1, "q_cola": 2})
LABELS = {
    "numbers": [str(k) for k in range(-2, 12)],
    "fractions of years": [f"{2020 + k / 4}" for k in range(14)],
    "counted": [f"Week {k}" for k in range(1, 15)],
    "weeks of years": [f"{date.year}-W{date.month}" for date in DATES],
    "year dot month": [f"{date.year}.{date.month}" for date in DATES],
    "quarters": [f"Q{k % 4 + 1} {2020 + k // 4}" for k in range(14)],
    "month and year": DATES.strftime("%m/%Y"),
    "month names": DATES.strftime("%B %Y"),
    "months in a spreadsheet": DATES.strftime("%b-%y"),
    "days without a year": pd.date_range("2021-01-04", periods=14, freq="7D").strftime("%b %d"),
    "either order": DATES.strftime("%d/%m/%y"),
    "day first": pd.date_range("2021-01-04", periods=14, freq="7D").strftime("%d/%m/%Y"),
    "hours": pd.date_range("2021-01-04 20:00", periods=14, freq="h").strftime("%m/%d/%Y %I:%M %p"),
    "times": DATES,
    "pandas periods": DATES.to_period(),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_periods_come_out_in_the_order_of_time(labels):
    rows = LONG.assign(week=pd.Index(labels).repeat(2)).sample(frac=1, random_state=0)
    np.testing.assert_array_equal(read_price_log(rows).prices[..., 0], PRICES)


def test_periods_in_two_columns_or_in_no_known_form():
    rows = LONG.assign(year=LONG["week"] // 5, week=LONG["week"] % 5).sample(frac=1, random_state=0)
    np.testing.assert_array_equal(read_price_log(rows, columns={"period": "year,week"}).prices[..., 0], PRICES)
    with pytest.warns(DataWarning, match="as they first appear"):
        log = read_price_log(LONG.assign(week=np.repeat(list("zyxwvutsrqponm"), 2)))
    np.testing.assert_array_equal(log.prices[..., 0], PRICES)


def test_dates_whose_order_is_unclear():
    rows = LONG.assign(week=np.repeat([f"{1 + k % 7}/{1 + k // 7}/2024" for k in range(14)], 2))
    np.testing.assert_array_equal(read_price_log(rows).prices[..., 0], PRICES)
    with pytest.raises(ValueError, match="may have the day or the month first"):
        read_price_log(rows := rows.sample(frac=1, random_state=0))
    np.testing.assert_array_equal(read_price_log(rows, dayfirst=True).prices[..., 0], PRICES)


def test_a_column_for_each_company():
    log = read_price_log(WIDE[::-1], columns={"price": "colaprice, aleprice", "demand": ["q_ale", "q_cola"]})
    assert log.companies == ("Cola", "Ale") and log.demand[0].ravel().tolist() == [2, 1]
    np.testing.assert_array_equal(log.prices[..., 0], PRICES[:, ::-1])


def test_totals_footnotes_and_blanks_in_a_column_for_each_company(tmp_path):
    text = WIDE.to_csv(index=False).replace("1.25", "", 1) + "Total,200,210,14,28\nSource: the till\n"
    (tmp_path / "wide.csv").write_text(text)
    with pytest.warns(DataWarning) as said:
        log = read_price_log(tmp_path / "wide.csv", columns={"price": "AlePrice,ColaPrice", "demand": "q_ale,q_cola"})
    np.testing.assert_array_equal(log.prices.ravel(), [np.nan, *PRICES.ravel()[1:]])
    assert len(said) == 3


def test_a_named_column_leaves_its_usual_role_and_may_have_a_comma():
    rows = LONG.rename(columns={"company": "product", "price": "Price, net"}).assign(price=0)
    log = read_price_log(rows, columns={"company": "product", "price": "Price, net"})
    assert (log.companies, log.locations) == (("Ale", "Cola"), ("all",)) and log.prices[0, 0] == 1.25


def test_numbered_companies_are_in_the_order_of_their_numbers():
    assert read_price_log(LONG.assign(company=[10.0, 9.0] * 14)).companies == ("9", "10")


def test_what_is_assumed_is_said():
    with pytest.warns(DataWarning, match="all rows are taken for one"):
        assert read_price_log(LONG[::2].drop(columns="company")).prices.shape == (14, 1, 1)
    with pytest.warns(DataWarning, match="took 'sales' for the units sold"):
        read_price_log(LONG.rename(columns={"demand": "sales"}))
    with pytest.warns(DataWarning, match="nothing was on sale"):
        log = read_price_log(LONG.assign(price=[0, *PRICES.ravel()[1:]], demand=range(28)))
    assert np.isnan(log.prices).sum() == 1


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        (WIDE, {}, "no column 'company', 'price' or 'demand'. Its columns are 'Week', 'AlePrice'.* --price NAME"),
        (LONG, {"cost": "wage"}, "no column 'wage'. Its columns are 'week', .* --cost NAME"),
        (LONG.assign(date=1), {}, "one column for period, got 2: 'week' and 'date'; choose one with --period"),
        (LONG.assign(firm=1), {}, "'company' and 'firm'"),
        (LONG.rename(columns={"company": "brand"}), {}, "row 1 repeats row 0.*--company.*'brand'"),
        (LONG.rename(columns={"company": "product"}), {}, "no column 'company'"),
        (LONG, {"prices": "price"}, "each key of columns must be one of"),
        (LONG, {"company": ["week", "company"]}, "company must be a column's name"),
        (LONG.assign(old=1), {"price": "price,old"}, "so price must name one column"),
        (WIDE, {"price": "AlePrice,ColaPrice", "demand": "q_ale"}, "a column for each of the 2 price columns, got 1"),
        (WIDE, {"price": "AlePrice,AlePrice", "demand": "q_ale,q_cola"}, "name each once"),
        (
            pd.DataFrame({"week": range(500), "company": range(500), "location": range(500), "price": 1, "demand": 1}),
            {},
            "at most 100,000,000 combinations",
        ),
    ],
)
def test_a_message_names_the_cause_and_the_remedy(rows, columns, message):
    with pytest.raises(ValueError, match=message):
        read_price_log(rows, columns=columns)

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxgames as jg
from jaxgames.data import DataWarning, read_applicants

ROWS = 60
GRADES = np.random.default_rng(0).uniform(1, 4, ROWS).round(2)
FAILED = GRADES < 2.5
PLAIN = pd.DataFrame({"grade": GRADES, "label": FAILED.astype(int)})


def standardised(values):
    return (values - np.mean(values)) / np.std(values)


def test_a_serial_number_is_no_feature():
    with pytest.warns(DataWarning, match=r"\['Serial No.'\]"):
        assert jg.games.admissions(Path(__file__).parent / "tables/serial_number.csv").params["features"] == ("score",)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Candidate", np.arange(1001, 1001 + ROWS)),
        ("Lfd", np.random.default_rng(0).permutation(ROWS)),
        ("n", [f"{k}.0" for k in range(ROWS)]),
        ("joined", [*range(ROWS // 2)] * 2),
        ("PassengerId", np.arange(ROWS) ** 2),
        ("Account No", np.arange(ROWS) ** 2),
        ("Name", [f"Ann {k}" for k in range(ROWS)]),
        ("ticket", [f"{'PC ' * (k % 4 == 0)}{k * k}" for k in range(ROWS)]),
        ("year", 2020),
        ("notes", ""),
    ],
)
def test_columns_that_say_nothing_are_ignored(name, values):
    with pytest.warns(DataWarning, match=f"ignored the columns \\['{name}'\\]"):
        assert read_applicants(PLAIN.assign(**{name: values})).names == ("grade",)


def test_measurements_that_resemble_row_numbers_are_kept():
    more = {"paid": np.arange(ROWS) ** 2, "class rank": range(ROWS), "body mass index": np.arange(ROWS) % 9 + 20}
    assert read_applicants(PLAIN.assign(**more)).names == ("grade", *more)
    assert read_applicants(PLAIN.assign(id=range(ROWS)), features=["id"]).names == ("id",)


@pytest.mark.parametrize(
    ("bad", "good", "success"),
    [(2, 1, 1), ("2", "1.0", 1), (0, 1, "yes"), (False, True, True), ("Rejected", "Hired", "hired"), ("-", "+", "+")],
)
def test_any_two_labels(bad, good, success):
    table = PLAIN.assign(label=np.where(FAILED, bad, good))
    np.testing.assert_array_equal(read_applicants(table, success=success).labels, FAILED)


def test_a_feature_may_be_called_label():
    assert read_applicants(PLAIN.assign(result=~FAILED), "Result").names == ("grade", "label")


def test_a_row_of_totals_is_no_applicant():
    table = pd.DataFrame({"rating": ["good", "poor", "good", "Total"], "grade": [1, 3, 2, 6], "label": [4, 5, 9, 18]})
    with pytest.warns(DataWarning, match="1 of 4 rows that sum up"):
        assert read_applicants(table, threshold=5, features=["grade"]).labels.tolist() == [1, 0, 0]
    assert len(read_applicants(table.assign(rating=["good", "average"] * 2), threshold=5).labels) == 4


def test_a_threshold():
    table = pd.DataFrame({"grade": [1, 3, 2], "chance": ["40%", "50%", "90%"]})
    assert read_applicants(table, columns={"label": "chance"}, threshold=0.5).labels.tolist() == [1, 0, 0]
    assert read_applicants(table, "chance", threshold=0.5, success="below").labels.tolist() == [0, 1, 1]


def test_text_is_read_as_categories_and_loses_no_rows():
    more = {"loan": ["none", "none", "Bank ", "bank", "none", ""] * 10, "children": ["0", "1", "3+"] * 20}
    table = PLAIN.assign(**more, zone=[7, 7, 30] * 20)
    applicants = read_applicants(table, categories=["zone"])
    assert applicants.names == ("grade", "loan=", "loan=Bank", "children=1", "children=3+", "zone=30")
    np.testing.assert_allclose(applicants.features[:, 2], standardised([0, 0, 1, 1, 0, 0] * 10))
    effects = jg.games.admissions(applicants, manipulable=["loan"]).params["effects"]
    assert np.flatnonzero(effects[0, 0]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (PLAIN.assign(label=1 + FAILED), {}, "has the values '1' and '2'; set success="),
        (PLAIN, {"success": "good"}, "success must be a value of 'label', '0' or '1', got 'good'"),
        (PLAIN.assign(label=GRADES), {}, "is a third value, .* threshold="),
        (PLAIN.assign(label=GRADES), {"threshold": 50}, "threshold must be above the lowest"),
        (PLAIN.assign(label=1), {}, "must have successes and failures"),
        (PLAIN, {"label": "result"}, "no column 'result'. Its columns are 'grade' and 'label'.* label="),
        (PLAIN, {"features": ["label"]}, "cannot also be a feature"),
        (PLAIN.assign(year=1), {"features": ["year"]}, "must vary"),
        (PLAIN.assign(grade=["2.x", *GRADES[1:]]), {}, "row 0: grade '2.x' is not a number"),
    ],
)
def test_a_message_names_the_cause_and_the_remedy(table, options, message):
    with pytest.raises(ValueError, match=message):
        read_applicants(table, **options)


def test_the_german_credit_table(data):
    game = jg.games.admissions(data / "german_credit.csv", label="default", success=1)
    table = pd.read_csv(data / "german_credit.csv", keep_default_na=False)
    assert game.params["rows"].shape == (1000, pd.get_dummies(table, drop_first=True).shape[1])
    np.testing.assert_array_equal(game.params["rows"][:, -1], table["default"] == 2)


def test_the_graduate_admissions_table(data):
    with pytest.warns(DataWarning, match="Serial_No"):
        game = jg.games.admissions(data / "graduate_admissions.csv", label="Chance_Admit", threshold=0.75)
    table = pd.read_csv(data / "graduate_admissions.csv")
    assert game.params["features"] == tuple(table.columns[1:-1])
    np.testing.assert_array_equal(game.params["rows"][:, -1], table["Chance_Admit"] < 0.75)

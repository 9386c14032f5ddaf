import csv
import datetime
import re
import warnings

import numpy as np
import pandas as pd
import pytest

import jaxgames as jg
from jaxgames.data import DataWarning, read_rides

DAYS, COMPANIES, PLACES = ("2024-02-01", "2024-02-02", "2024-02-13"), ("Alpha", "Beta Cabs"), ("Café", "Old Town")
COUNTS = 1000.5 + 100 * np.arange(12).reshape(2, 3, 2)
ROWS = [
    f"{day},{company},{place},{price},{COUNTS[c, d, p] if price == 10 else 7}"
    for d, day in enumerate(DAYS)
    for c, company in enumerate(COMPANIES)
    for p, place in enumerate(PLACES)
    for price in (10, 15)
]
HEADER = "date,company,location,price,rides"
CLEAN = "\n".join([HEADER, *ROWS, ""])


def dated(spelling, text=CLEAN):
    return re.sub(r"\d{4}-\d\d-\d\d", lambda m: spelling(datetime.date.fromisoformat(m[0])), text)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "rides.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_rides(tmp_path / "rides.csv", **options)

    return read


VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped the European way": re.sub(r"(\d)(\d{3})\.5", r"\1.\2,5", CLEAN.replace(",", ";")),
    "grouped and quoted": re.sub(r"(\d)(\d{3}\.5)", r'"\1,\2"', CLEAN),
    "currency": CLEAN.replace(",10,", ",$10.00,"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces": CLEAN.replace(",", " , "),
    "headers": CLEAN.replace(HEADER, "Date, COMPANY ,Location,Price ($),Rides"),
    "names": CLEAN.replace("Beta Cabs", "beta  CABS. ", 2)
    .replace("Alpha", "Ａｌｐｈａ", 1)
    .replace("Café", "Cafe\u0301", 3),
    "title and blank rows": "Rides, by day\n\n" + CLEAN.replace("\n", "\n\n,,,,\n", 4),
    "reversed": "\n".join([HEADER, *ROWS[::-1]]),
    "extra columns": "\n".join([f"note,{HEADER},", *(f'"a, b",{row},' for row in ROWS)]),
    "repeated header": "\n".join([HEADER, *ROWS[:5], HEADER, *ROWS[5:]]),
    "day first": dated(lambda d: f"{d:%d/%m/%Y}"),
    "month first": dated(lambda d: f"{d.month}/{d.day}/{d:%y}"),
    "month names": dated(lambda d: f"{d.day} {d:%b %Y}"),
    "times": dated(lambda d: f"{d} 00:00:00"),
    "compact": dated(lambda d: f"{d:%Y%m%d}"),
    "serial": dated(lambda d: str((d - datetime.date(1899, 12, 30)).days)),
}


@pytest.mark.filterwarnings("error::jaxgames.data.DataWarning")
@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_file_as_people_save_it(read, text):
    rides = read(text)
    assert (rides.companies, rides.days, rides.locations) == (COMPANIES, DAYS, PLACES)
    np.testing.assert_array_equal(rides.counts, COUNTS)


def test_a_dataframe(read, tmp_path):
    read(CLEAN)
    for frame in (
        pd.read_csv(tmp_path / "rides.csv"),
        pd.read_csv(tmp_path / "rides.csv", parse_dates=["date"], index_col=0),
    ):
        np.testing.assert_array_equal(jg.games.rideshare(frame).distribution.base.rows, COUNTS)
    np.testing.assert_array_equal(read_rides(frame, price=15).counts, np.full((2, 3, 2), 7))


@pytest.mark.parametrize("row", ["", ROWS[0].rpartition(",")[0] + ",", ROWS[0].rpartition(",")[0] + ",NA"])
def test_a_missing_count_is_never_zero_demand(read, row):
    with pytest.warns(DataWarning) as said:
        np.testing.assert_array_equal(read(CLEAN.replace(ROWS[0], row)).counts, COUNTS[:, 1:])
    assert "left out 1 of 3 days" in str(said[-1].message)
    assert not row or "dropped 1 of 24 rows without a rides (first at line 2)" in str(said[0].message)


def test_ambiguity_is_named_and_an_option_settles_it(read):
    early = dated(lambda d: f"{d:%d/%m/%Y}", CLEAN.replace("02-13", "02-03"))
    with pytest.raises(ValueError, match=r"line 2: date '01/02/2024' may have the day or the month first"):
        read(early)
    assert read(early, dayfirst=True).days[-1] == "2024-02-03"
    grouped = re.sub(r"(\d)(\d{3})\.5", r"\1.\2", CLEAN.replace(",", ";"))
    with pytest.raises(ValueError, match=r"line 2: rides '1.000' may have a decimal mark or a thousands mark"):
        read(grouped)
    np.testing.assert_array_equal(read(grouped, decimal=",").counts, COUNTS - 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + ROWS[2].upper(), "line 26 repeats line 4"),
        (CLEAN.replace("rides", "trips"), "no column 'rides'"),
        (CLEAN.replace("price,rides", "price,rides,Rides"), "one column for rides, got 2"),
        (CLEAN.replace("1000.5", "many"), "line 2: rides 'many' is not a number"),
        (CLEAN.replace("1000.5", "-3"), "line 2: rides '-3' must not be negative"),
        (CLEAN.replace("1000.5", "1000,5"), "line 2: more cells than the header's 5"),
        (CLEAN.replace("1000.5", '"1000,5"'), "line 2: rides '1000,5' is not a finite number with the decimal mark"),
        (CLEAN.replace("2024-02-01", "2024-13-01", 1), "line 2: date '2024-13-01' is not a date"),
        (CLEAN.replace("Alpha", "Alhpa", 1), "none for 'Alhpa' at 'Old Town'"),
        (CLEAN.replace(",10,", ",20,"), "price must be one that"),
        (CLEAN.encode("cp1252") + b"\x81", "not text in UTF-8, UTF-16 or Windows-1252"),
        (CLEAN.replace("Beta", "B\0eta"), "line 6: a NUL character"),
        (HEADER, "must have rows"),
        ("", "got an empty table"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"'nowhere\.csv', which is not a file"):
        jg.games.rideshare("nowhere.csv")


def test_quotes_are_counted_by_day_within_the_price_band(read):
    midnight = 1_706_745_600_000
    quotes = [(1, "A", 10), (2, "A", 14.5), (3, "A", 15), (4, "B", 12), (5, "B", 9), (25, "A", 11)]
    rows = [f"{midnight + 3_600_000 * hour},{firm},Port,{price},{k}" for k, (hour, firm, price) in enumerate(quotes)]
    text = "\n".join(["time_stamp,cab_type,source,price,id", *rows, rows[0]])
    with pytest.warns(DataWarning, match="repeat a quote"), pytest.warns(DataWarning, match="left out 1 of 2 days"):
        rides = read(text)
    assert (rides.counts.ravel().tolist(), rides.days) == ([2, 1], ("2024-02-01",))
    with warnings.catch_warnings(action="ignore"):
        assert read(text, timezone="America/New_York").days == ("2024-01-31", "2024-02-01")


@pytest.mark.parametrize("name", ["cab_rides_head.csv", "cab_rides_spreadsheet.csv"])
def test_the_real_quote_files(data, name):
    with (data / name).open() as file:
        quotes = [row for row in csv.DictReader(file) if row["price"]]
    for quote in quotes:
        quote["day"] = str(datetime.datetime.fromtimestamp(float(quote["time_stamp"]) / 1000, datetime.UTC).date())
    with pytest.warns(DataWarning) as said:
        rides = read_rides(data / name)
    both = set.intersection(*({q["day"] for q in quotes if q["cab_type"] == firm} for firm in ("Lyft", "Uber")))
    assert rides.days == tuple(sorted(both))
    cells = [(q["cab_type"], q["day"], q["source"]) for q in quotes if 10 <= float(q["price"]) < 15]
    expected = [[[cells.count((c, d, p)) for p in rides.locations] for d in rides.days] for c in rides.companies]
    np.testing.assert_array_equal(rides.counts, expected)
    messages = " ".join(str(each.message) for each in said)
    assert ("dropped 168 of 1,999 rows" in messages and "rounded to 2.8 hours" in messages) == ("spreadsheet" in name)


def test_a_misspelled_place_among_quotes_is_refused(read):
    def quotes(common, rare):
        return "\n".join(
            ["time_stamp,cab_type,source,price", *(f"1706788800,A,{p},11" for p in [common] * 20 + [rare])]
        )

    with pytest.raises(ValueError, match="1 quotes at 'Old Twon' and many at 'Old Town'"):
        read(quotes("Old Town", "Old Twon"))
    assert read(quotes("Terminal A", "Terminal B")).counts.ravel().tolist() == [20, 1]

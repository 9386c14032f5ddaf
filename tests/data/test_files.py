import doctest
import importlib
import pkgutil

import numpy as np
import pandas as pd
import pytest

import jaxgames as jg
from jaxgames.data import read_applicants, read_price_log, read_rides

PLACES = ("Brand®", "Café €", "Müller’s")
TABLE = pd.DataFrame(
    {
        "date": pd.to_datetime(["2024-02-01", "2024-02-13"]).repeat(3),
        "company": "NA",
        "location": PLACES * 2,
        "price": 10,
        "demand": [1.234, 2.345, 3.456, 4.567, 5.678, 6.789],
        "label": ["no", "yes"] * 3,
    }
)
WRITERS = {
    "utf8.csv": lambda path: TABLE.to_csv(path, index=False),
    "windows.csv": lambda path: TABLE.to_csv(path, index=False, encoding="cp1252", lineterminator="\r\n"),
    "windows.csv.zip": lambda path: TABLE.to_csv(path, index=False, encoding="cp1252"),
    "unicode.txt": lambda path: TABLE.assign(price=10.0).to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "wrapped header.csv": lambda path: TABLE.rename(columns={"price": "Price\n(USD)"}).to_csv(path, index=False),
    "book.XLSX": lambda path: TABLE.to_excel(path, startrow=3, startcol=1, index=False, engine="openpyxl"),
    "table.parquet": lambda path: TABLE.astype({"location": "category"}).set_index("date").to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_reader_takes_every_format(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    log, rides = read_price_log(path), read_rides(path)
    assert log.locations == rides.locations == PLACES and rides.days == ("2024-02-01", "2024-02-13")
    np.testing.assert_array_equal([log.demand.ravel(), rides.counts.ravel()], [TABLE["demand"]] * 2)
    applicants = read_applicants(path, features=["location", "demand"], decimal=".")
    assert applicants.names == ("location=Café €", "location=Müller’s", "demand")
    assert applicants.labels.tolist() == [0, 1] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_sign_in_a_long_file_is_read_rightly(encoding, tmp_path):
    rows = [f"{week},{'Brand®' if week == 0 else 'A'},5.25,{week}" for week in range(600)]
    (tmp_path / "log.csv").write_text("\n".join(["week,company,price,demand", *rows]), encoding)
    assert read_price_log(tmp_path / "log.csv").companies == ("A", "Brand®")


def test_a_workbook_with_several_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["prices"]}).to_excel(book, sheet_name="Notes")
        TABLE.to_excel(book, sheet_name="Old")
        TABLE.assign(demand=[1.234, "2,5", 3, 4, 5, 6]).drop(columns="label").to_excel(book, sheet_name="New")
    assert len(read_applicants(path, features=["demand"]).labels) == 6
    with pytest.raises(ValueError, match="on the sheets 'Old' and 'New'; set sheet"):
        read_price_log(path)
    assert read_price_log(path, sheet="New").demand.ravel()[:2].tolist() == [1.234, 2.5]
    with pytest.raises(ValueError, match=r"no sheet 'Now'\. Its sheets are 'Notes', 'Old' and 'New'"):
        read_rides(path, sheet="Now")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.zip", "a.xls"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0\0\0")
    with pytest.raises(ValueError, match=f"{name}.* save"):
        read_rides(tmp_path / name)


def test_rides_from_named_columns():
    table = TABLE.rename(columns={"company": "app"}).assign(count=1)
    with pytest.raises(ValueError, match=r"'demand' and 'count'; choose one with columns=\{'rides': NAME\}"):
        read_rides(table, columns={"company": "app"})
    assert read_rides(table, columns={"company": "app", "rides": "count"}).counts.sum() == 6


def test_the_examples_in_the_docstrings_hold():
    names = [f"data.{module.name}" for module in pkgutil.iter_modules(jg.data.__path__)]
    modules = [
        importlib.import_module(f"jaxgames.{name}")
        for name in [*names, "games.admissions", "games.rideshare", "plot.prices"]
    ]
    results = [doctest.testmod(module, extraglobs={"jg": jg}) for module in modules]
    assert not any(result.failed for result in results)
    assert [name for name in jg.data.__all__ if ">>>" not in getattr(jg.data, name).__doc__] == []

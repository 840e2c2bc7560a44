"""Parquet as pandas and Spark write it, the typed cells of workbooks, and headers of several rows."""

from datetime import date, datetime

import openpyxl
import pandas as pd
import polars as pl
import pytest

from flatgrad.errors import FlatgradError
from flatgrad.tables.reading.columns import NumberColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.table import Table
from tests.tables.test_published_tables import encoded, trained
from tests.tables.test_tables import read, workbook  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")

FRAME = pd.DataFrame({"a": [0.5, 2, 3, 7], "town": ["New York", "a/b", None, "a/b"], "label": list("pqpq")})


def test_a_folder_gives_each_row_once(tmp_path):
    for name in ("2024.parquet/part-0.parquet", "b.pq", "000000_0", "_temporary/0/a.parquet", ".a.parquet"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        FRAME.to_parquet(tmp_path / name)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README").write_text("Towns")
    assert len(read(tmp_path).y) == 12
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(FlatgradError, match="Delta"):
        read(tmp_path)


def test_partitions_are_columns_also_for_one_of_the_files(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["town"])
    result = read(tmp_path)
    assert result.features == ["a", "town is a/b", "town is New York", "town is missing"]
    assert sorted(result.x) == [[0.5, 0, 1, 0], [2, 1, 0, 0], [3, 0, 0, 1], [7, 1, 0, 0]]
    assert encoded(trained(tmp_path), next(tmp_path.glob("town=New*/*"))) == [[0.5, 0, 1, 0]]


def test_the_index_that_pandas_saves_is_no_feature(tmp_path):
    FRAME[["a", "label"]].set_axis([7, 7, 2, 2]).to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet").features == ["a"]


def test_periods_count_by_their_first_day(tmp_path):
    kinds = ("M", "Q", "Q-MAR", "Y", "Y-JUN", "W", "W-WED", "D", "h")
    frame = pd.DataFrame({kind: pd.period_range("2020-05-17", periods=1, freq=kind) for kind in kinds})
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        cells = [pd.Timestamp(cells[0]) for cells in next(Table(source).chunks()).columns]
        assert cells == [frame[kind][0].start_time for kind in kinds]


def test_an_offset_to_the_west(tmp_path):
    pd.DataFrame({"at": pd.to_datetime(["2020-01-01T10:00-03:30"])}).to_parquet(tmp_path / "t.parquet")
    assert next(Table(tmp_path / "t.parquet").chunks()).columns[0][0] == datetime(2020, 1, 1, 10)


def test_a_struct_gives_a_column_for_each_field():
    rows = [{"at": {"lat": 0.5 + i, "more": {"v": [i, 9]}}, "a": 2.5, "label": "pq"[i]} for i in range(2)]
    for source in (rows, pl.DataFrame(rows), pd.DataFrame(rows)):
        result = read(source)
        assert (result.features, result.x[1]) == (["at.lat", "at.more.v[0]", "at.more.v[1]", "a"], [1.5, 1, 9, 2.5])
    assert read(rows, roles={"ignore": ["at"]}).features == ["a"]
    assert len(encoded(TableEncoder([TextColumn("at", 4)], [], ["at"]), rows)[0]) == 4


def test_a_typed_number_has_no_decimal_mark(workbook):  # noqa: F811
    path = workbook(data=[["a", "b", "label"], [1.125, "1,5", "p"], ["1.125", 2.375, "q"]])
    assert read(path).x == read(path, decimal=",").x == [[1.125, 1.5], [1125, 2.375]]
    assert read({"a": [1.125, "2,5"], "label": ["p", "q"]}).x == [[1.125], [2.5]]


def test_the_errors_of_newer_spreadsheets_are_gaps(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "label"], [1, "p"], ["#SPILL!", "q"], [5, "q"]):
        book.active.append(row)
    book.active["A3"].data_type = "e"
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx").x == [[1, 0], [3, 1], [5, 0]]


HEADERS = {
    "groups above": (",Yes,,No,\nDay,count,%,count,%\n", ["Day", "Yes count", "Yes %", "No count", "No %"]),
    "merged both ways": ("Day,Yes,,No,\n,count,%,count,%\n", ["Day", "Yes count", "Yes %", "No count", "No %"]),
    "pandas' levels": (
        "Price,Close,Close,Open,Open\nTicker,A,B,A,B\nDate,,,,\n",
        ["Date", "Close A", "Close B", "Open A", "Open B"],
    ),
    "one ticker": ("Price,Close,High,Low,Open\nTicker,A,A,A,A\nDate,,,,\n", ["Date", "Close", "High", "Low", "Open"]),
    "a logger": ("sep=,\n,a,b,c,d\n,Gauge,Gauge,Gauge,Gauge\nTime,[Wh],[Wh],[Wh],[Wh]\n", ["Time", *"abcd"]),
    "a title": ("Votes,,,,\nDay,a,a,b,c\n", ["Day", "a", "a (2)", "b", "c"]),
}
DAYS = "".join(f"{date(2024, 1, day)},{day},{day + 0.5},7,{day % 3}\n" for day in range(1, 9))


@pytest.mark.parametrize("form", HEADERS)
def test_a_header_of_several_rows_gives_one_name_to_each_column(text, form):
    header, names = HEADERS[form]
    for expected in ([], names[-1:], names):
        table = Table(text(header + DAYS), expected=expected)
        assert (table.names, len(next(table.chunks()).rows)) == (names, 8)


def test_a_model_that_knows_repeated_names_by_their_order_still_finds_them(text):
    header = ["Day", "count", "%", "count (2)", "% (2)"]
    encoder = TableEncoder([NumberColumn("count"), NumberColumn("count (2)")], [], header)
    assert encoded(encoder, text(HEADERS["groups above"][0] + DAYS))[0] == [1, 7]


def test_eurostats_flags_and_gaps(text):
    rows = "A,AT\t10 b\t5.5 \nA,BE\t: c\t6.5 ep\nA,CZ\t30 \t: \nA,DE\t20 \t7.5 \n"
    result = read(text("freq,geo\\TIME_PERIOD\t2022 \t2023 \n" + rows), target="2023", roles={"ignore": ["1"]})
    assert (result.x, result.y) == ([[10, 0], [20, 1], [20, 0]], [[5.5], [6.5], [7.5]])


@pytest.mark.parametrize("cells", [["a; b; c", "d", "e; f; g"], ['"yes, now"', "no|never", "a, b"]])
def test_the_one_column_that_a_model_takes_may_hold_any_punctuation(text, cells):
    table = Table(text("\n".join(["text", *cells])), expected=["text", "kind"])
    assert next(table.chunks()).columns[0].to_list() == [cell.strip('"') for cell in cells]

"""Every type of column that a frame or a Parquet file may have. Polars' handling of them changes between releases."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import pytest

from flatgrad.tables.reading.table import Table

COLUMNS = {
    "seconds": (pl.Series([timedelta(seconds=1.5), None]), 1.5),
    "nanoseconds": (pl.Series([timedelta(days=1), None], dtype=pl.Duration("ns")), 86400.0),
    "day": (pl.Series([date(2024, 3, 1), None]), date(2024, 3, 1)),
    "moment": (pl.Series([datetime(2024, 3, 1, 8, 30), None]), datetime(2024, 3, 1, 8, 30)),
    "clock": (pl.Series([time(8, 30), None]), time(8, 30)),
    "price": (pl.Series([Decimal("1.25"), None]), Decimal("1.25")),
    "flag": (pl.Series([True, None]), True),
    "town": (pl.Series(["Oslo", None], dtype=pl.Categorical), "Oslo"),
    "size": (pl.Series(["S", None], dtype=pl.Enum(["S", "M"])), "S"),
    "tags": (pl.Series([["a"], None]), "['a']"),
    "vector[0]": (pl.Series([[2.5], None]), 2.5),
    "array[0]": (pl.Series([[3], None], dtype=pl.Array(pl.Int8, 1)), 3),
    "raw": (pl.Series([b"a", None]), "b'a'"),
}


def cells(source):
    table = Table(source)
    return dict(zip(table.names, map(list, next(table.chunks()).columns), strict=True))


@pytest.mark.parametrize("is_saved", [False, True])
def test_numbers_and_dates_keep_their_types_and_the_rest_is_text(tmp_path, is_saved):
    frame = pl.DataFrame({name.removesuffix("[0]"): values for name, (values, _) in COLUMNS.items()})
    frame.write_parquet(path := tmp_path / "t.parquet")
    assert cells(path if is_saved else frame) == {name: [text, None] for name, (_, text) in COLUMNS.items()}


def test_pandas_durations_become_seconds():
    assert cells(pd.DataFrame({"wait": pd.to_timedelta(["90.25s", None])})) == {"wait": [90.25, None]}

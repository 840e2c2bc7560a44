"""A row has the same features from every kind of source, alone or among others, and in ONNX."""

import logging
import warnings
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import flatgrad as fg
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.options import Roles, TableOptions
from flatgrad.tables.reading.schema_inference import infer_schema
from flatgrad.tables.reading.table import Table
from flatgrad.tables.reading.values import few_rows
from tests.tables.test_published_tables import encoded, trained

pytestmark = pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")

INDIA = timezone(timedelta(hours=5, minutes=30))
ROW = {"area": 2.75, "stamp": 1_700_000_025, "city": "Rome", "garden": True, "at": datetime(2024, 3, 15, 6)}
FEATURES = [2.75, 0, 25, 0, 1, 0, 0, 1, 8840.25, 4, 8840.25 / 365.2425 % 1 * 12, 6, 15]
"""15 March 2024 is a Friday, and day 8,840 from 2000."""


@pytest.fixture(scope="module")
def encoder():
    columns = {
        "area": [1.5, 4, None, 3, 3, 3],
        "stamp": [1_700_000_000 + 20 * i for i in range(6)],
        "city": ["Paris", "Paris", "pAris", " Rome", "Rome", "NA"],
        "garden": [True, False] * 3,
        "at": [datetime(2023, 1, 1) + timedelta(days=100.3 * i) for i in range(6)],
        "label": list("pqpqpq"),
    }
    with warnings.catch_warnings(action="ignore"):
        return trained(columns)


def test_from_every_source(encoder, tmp_path):
    zoned = pd.DataFrame([ROW]).assign(at=lambda frame: frame["at"].dt.tz_localize(INDIA))
    zoned.to_csv(tmp_path / "t.csv")
    zoned.to_parquet(tmp_path / "t.parquet")
    book = openpyxl.Workbook()
    book.active.append(list(ROW))
    book.active.append(list(ROW.values()))
    book.save(tmp_path / "t.xlsx")
    in_tokyo = pl.DataFrame([ROW]).with_columns(pl.col("at").dt.replace_time_zone("Asia/Tokyo"))
    for source in (*tmp_path.iterdir(), zoned, zoned.set_index("at"), zoned.iloc[0], in_tokyo, ROW, [ROW]):
        assert encoded(encoder, source) == [pytest.approx(FEATURES, rel=1e-12)], source
    for source in (zoned, zoned.iloc[0], in_tokyo, ROW, {name: [cell] for name, cell in ROW.items()}):
        assert encoder.encode_rows(few_rows(source)).tolist() == [pytest.approx(FEATURES, rel=1e-12)], source


CELLS = {
    "area": [np.int64(1), 2.75, np.float32(0.5), Decimal("1.25"), "2.5", None, np.nan, pd.NA, "n/a", 900],
    "city": ["PARIS", " Rome", "Oslo", None, "", np.str_("Rome"), 7, np.nan],
    "garden": [np.True_, 0, 1.0, "Yes", "FALSE", None],
    "at": [
        date(2024, 3, 1),
        datetime(2024, 3, 1, 8, tzinfo=INDIA),
        pd.Timestamp("2024-03-01 08:00+09:00"),
        np.datetime64("2024-03-01T08:00", "ns"),
        pd.Period("2024-03"),
        "15.03.2024 08:00",
        "2090-01-01",
        pd.NaT,
    ],
}


@pytest.mark.parametrize("name", CELLS)
def test_alone_and_among_others_with_the_same_notes(encoder, name):
    rows = [ROW | {name: cell} for cell in CELLS[name]]
    alone = [encoder.encode_rows([row])[0].tolist() for row in rows]
    assert encoded(encoder, rows * 3) == encoded(encoder, pd.DataFrame(rows * 3, dtype=object))
    np.testing.assert_allclose(encoded(encoder, rows), alone, rtol=1e-12)
    np.testing.assert_allclose([encoded(encoder, [row])[0] for row in rows], alone, rtol=1e-12)
    with pytest.warns(fg.FlatgradWarning) as few:
        encoder.encode_rows(rows)
    with pytest.warns(fg.FlatgradWarning) as many:
        encoded(encoder, rows)
    assert {str(note.message) for note in few} == {str(note.message) for note in many}


def test_a_numpy_integer_does_not_round_the_cells_after_it(encoder):
    assert [row[0] for row in encoded(encoder, [ROW | {"area": cell} for cell in (np.int64(1), 2.75)])] == [1, 2.75]


def test_a_huge_integer_is_no_gap(encoder):
    assert [row[0] for row in encoded(encoder, [ROW | {"area": cell} for cell in (1, 10**30)])] == [1, 1e30]


def test_categories_of_float32_are_spelled_as_in_a_file():
    cells = np.float32([0.1, 0.7] * 2)
    encoder = trained({"a": cells, "label": list("pqpq")}, categorical=["a"])
    assert encoder.features == ["a is 0.1", "a is 0.7"]
    assert encoder.encode_rows(few_rows({"a": cells[:1]})).tolist() == [[1, 0]]
    assert encoder.encode_rows(few_rows(pl.DataFrame({"a": cells}))) is None


def test_onnx_takes_the_spellings_of_training_and_the_usual_others(encoder, tmp_path):
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    pytest.importorskip("onnx", reason="onnx is not installed")
    net = fg.MultiLayerNetwork([fg.Output(13, "identity", "mse")], input_shape=(13,))
    net.param_table["0_W"] = np.eye(13)
    net.metadata |= encoder.to_metadata()
    fg.to_onnx(net, tmp_path / "t.onnx", raw_columns=True)
    cities = ["Rome", "pAris", " Rome", "NA", "", "ROME", "Oslo"]
    given = {
        "area": np.float32([2.75, np.nan, 1, 1, 1, 1, 1]),
        "stamp": np.full(7, ROW["stamp"], np.float64),
        "city": np.array(cities),
        "garden": np.array(["True", "true", "FALSE", "1", "no", "0.0", "maybe"]),
        "at": np.datetime64(ROW["at"], "s") - np.arange(7) * 1_300_000,
    }
    session = runtime.InferenceSession(tmp_path / "t.onnx")
    (features,) = session.run(None, given | {"at": given["at"].astype(np.float64)})
    assert features[0].tolist() == pytest.approx(FEATURES, rel=1e-6)
    np.testing.assert_allclose(features, encoded(encoder, given), rtol=1e-6)


def test_the_gaps_that_training_was_told_of_stay_gaps(text):
    table = Table(text("a,label\n-999,p\n5,q\n7,p\n"), TableOptions(missing=("-999",)))
    encoder = TableEncoder.from_metadata(infer_schema(table, Roles(targets=["label"])).encoder.to_metadata())
    assert encoder.encode_rows([{"a": -999}]) is None
    assert encoded(encoder, {"a": [-999, 5]}) == encoded(encoder, text("a\n-999.0\n5\n")) == [[6, 1], [5, 0]]


def test_an_encoding_keeps_the_gaps_of_its_version():
    column = {"type": "category", "name": "a", "values": ["x"], "marks_missing": True}
    table = {"columns": [column], "targets": [], "header": ["a"]}
    for version, features in (({}, [[0, 0]]), ({"version": 2}, [[0, 1]])):
        encoder = TableEncoder.from_metadata({"table": table | version})
        assert encoded(encoder, {"a": [".."]}) == encoder.encode_rows([{"a": ".."}]).tolist() == features
    with pytest.raises(fg.FormatError, match="later flatgrad"):
        TableEncoder.from_metadata({"table": table | {"version": 3}})


def test_notes_are_logged_and_warn_at_the_callers_line(encoder, caplog):
    with caplog.at_level(logging.INFO, "flatgrad"), pytest.warns(fg.FlatgradWarning) as notes:
        encoder.encode_rows([ROW | {"city": "Oslo"}])
    assert [(str(note.message), note.filename) for note in notes] == [(caplog.messages[0], __file__)]


def test_messages_name_what_python_offers(encoder, text):
    with pytest.raises(fg.DataError, match="replace it by None or NaN"):
        encoded(encoder, ROW | {"area": np.inf})
    with pytest.raises(fg.DataError, match=r"give missing=\['lost'\]"):
        encoded(encoder, text("area,stamp,city,garden,at\nlost,1,Rome,1,2024-01-01\n"))
    with pytest.warns(fg.FlatgradWarning, match=r"give categorical=\['key'\]"):
        trained({"key": [f"K{i}" for i in range(12)], "a": [0.5, 2] * 6, "label": list("pq") * 6})


def test_thousands_of_categories_keep_their_own_index():
    shops = [f"s{i}" for i in range(6000)] * 3 + ["rare"]
    schema = infer_schema(Table({"shop": shops, "y": np.arange(len(shops)) % 2}), Roles(targets=["y"]))
    assert set(schema.compact.columns[0].values) == set(shops) - {"rare"}

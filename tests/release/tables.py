"""Table models of many kinds of column, with what they must go on predicting: python tests/release/tables.py RELEASE

It uses the manual's names alone, so that it runs on the source of any release.
"""

import contextlib
import datetime as dt
import sys
import tempfile
import warnings
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
from typer.testing import CliRunner

import flatgrad as fg
from flatgrad.cli.app import app
from flatgrad.sklearn import TableRegressor

FOLDER = Path(__file__).with_name("stored") / "tables"
ROW = np.arange(48)
TARGET = ROW * 0.37 % 3
TIMES = (pd.Timestamp("2023-11-03 05:20") + pd.to_timedelta(ROW * 7 % 31 * 437, "h")).as_unit("us")
FEW_TIMES = TIMES[ROW * 3 % 4]
CATEGORIES = ["shift", "zoned shift", "wait"]


def _cycle(*values):
    return pd.Series([values[row % len(values)] for row in ROW], dtype=object)


def _at(hours, times=TIMES):
    return pd.Series(times.tz_localize(dt.timezone(dt.timedelta(hours=hours))))


def _typed():
    """What Parquet holds too."""
    return pd.DataFrame(
        {
            "size": pd.Series(ROW * 0.61 % 5, dtype="float32").mask(ROW % 11 == 9),
            "count": pd.array(ROW * 5 % 7, "Int64"),
            "flag": ROW % 3 == 0,
            "mark": _cycle("a", ":", "..", "b", "Total"),
            "price": _cycle(Decimal("0.10"), Decimal("2.50"), Decimal("7.00")),
            "day": TIMES.date,
            "clock": TIMES.time,
            "offset": _at(2).mask(ROW == 9),
            "zone": TIMES.tz_localize("UTC").tz_convert("Europe/Oslo"),
            "shift": FEW_TIMES,
            "zoned shift": _at(-5, FEW_TIMES),
            "wait": pd.to_timedelta(ROW % 5 * 90, "min").as_unit("ns"),
            "point": [[row % 3 * 1.0, row % 4 * 0.5] for row in range(len(ROW))],
            "place": _cycle({"floor": 1, "wing": "east"}, {"floor": 2, "wing": "west"}),
            "tags": _cycle(["a"], ["a", "b"], ["c"]),
        }
    )


def _objects():
    """With what only pandas and Python hold."""
    return _typed().assign(
        month=TIMES.to_period("M"),
        quarter=pd.Series(TIMES.to_period("Q-MAR")).mask(ROW == 20).astype("category"),
        week=TIMES.to_period("W"),
        india=_at(5.5),
        offsets=pd.Series([_at(row % 3)[row].to_pydatetime() for row in range(len(ROW))], dtype=object),
        band=pd.cut(ROW, 3),
        mixed=_cycle(1.5, "a", 2.0, "b", 3, "c", 1e-7),
    )


def _text():
    spelled = {
        "money": _cycle("$1,200", "$5K", "$3.50"),
        "share": _cycle("5%", "7%", "12.5%", "n/a"),
        "code": _cycle("008.0", "250.00", "250.0"),
        "mark": _cycle("a", ":", "[x]", "b", "#SPILL!"),
        "month": TIMES.strftime("%Y-%m"),
        "quarter": TIMES.to_period("Q").astype(str),
        "offset": _at(2).astype(str),
        "named": TIMES.strftime("%d %B %Y, %I:%M %p"),
    }
    return pd.DataFrame(spelled)


def _in_memory(frame):
    yield from {"frame": frame, "head": frame[:6], "head with gaps": frame[6:12], "row": frame.iloc[1]}.items()
    yield from {"columns": dict(frame.items()), "records": frame[:6].to_dict("records")}.items()


def subjects():
    """Each model's name, its training table, and the tables that it predicts. Files go to the working folder."""
    yield "objects", _objects(), dict(_in_memory(_objects()))
    times = _typed()[["size", "offset", "zone"]]
    yield "times", times, dict(_in_memory(times))

    _typed().assign(y=TARGET).to_parquet("typed.parquet")
    yield "parquet", "typed.parquet", {"file": "typed.parquet", "polars": pl.read_parquet("typed.parquet")}
    _text().assign(y=TARGET).to_csv("text.csv", index=False)
    yield "text", "text.csv", {"file": "text.csv", **dict(_in_memory(_text()))}
    _typed()[["size", "count", "flag"]].assign(y=TARGET).to_csv("ensemble.csv", index=False)
    yield "ensemble", "ensemble.csv", {"file": "ensemble.csv"}

    flagged = {"unit,geo\\time": _cycle("NR,AT", "NR,BE"), "2020 ": _cycle("1 b", "1", "2 p", ": c", "3 e")}
    pd.DataFrame(flagged).assign(y=TARGET).to_csv("eurostat.tsv", sep="\t", index=False)
    yield "eurostat", "eurostat.tsv", {"file": "eurostat.tsv"}
    book = openpyxl.Workbook()
    book.active.append(["day", "mixed", "y"])
    for cells in zip(TIMES.to_pydatetime(), _cycle("a", 1, 2.5, "#N/A"), TARGET, strict=True):
        book.active.append(cells)
    book.active["F4"], book.active["F5"] = 7, 5
    book.save("margin.xlsx")
    yield "workbook", "margin.xlsx", {"file": "margin.xlsx"}


def predictions(net, table):
    with warnings.catch_warnings(action="ignore"):
        return fg.predict_table(net, table).to_numpy()[:, 0]


def _train(name, table, path):
    if isinstance(table, pd.DataFrame):  # the time limit leaves one member, which keeps the file small
        model = TableRegressor(time_limit=1e-3, categorical=[each for each in CATEGORIES if each in table], threads=1)
        fg.save(model.fit(table, TARGET).network_, path)
        return
    flags = ["--validation", "0", "--epochs", "3", *["--layers", "4"] * (name != "ensemble")]
    flags += [word for each in CATEGORIES if name == "parquet" for word in ("--categorical", each)]
    result = CliRunner().invoke(app, ["train", table, "--target", "y", "--out", str(path), *flags])
    assert result.exit_code == 0, result.output


def write(folder):
    folder.mkdir(parents=True)
    expected = {}
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work), warnings.catch_warnings(action="ignore"):
        for name, table, sources in subjects():
            _train(name, table, folder / f"{name}.zip")
            net = fg.load(folder / f"{name}.zip")
            expected |= {f"{name}: {kind}": predictions(net, source) for kind, source in sources.items()}
    np.savez_compressed(folder / "predictions.npz", **expected)


if __name__ == "__main__":
    write(FOLDER.resolve() / sys.argv[1])

"""Files of data and of settings that would take far more than their size are refused, unless a limit is raised."""

import gzip
import io
import struct
import warnings
import zipfile

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import flatgrad as fg
from flatgrad.auto.config import read_config
from flatgrad.auto.sources import ReadOptions, open_data
from flatgrad.cli.app import app
from flatgrad.data.images import read_image
from flatgrad.tables.reading.options import TableOptions
from flatgrad.tables.reading.table import Table

SMALL = fg.Limits(unpacked_bytes=10**6)


def opened(path, limits=SMALL):
    return open_data(path, ReadOptions(table=TableOptions(limits=limits)), {})


def gzipped(content):
    return lambda path: path.write_bytes(gzip.compress(content))


def parquet(texts, kind):
    return lambda path: pl.DataFrame({"a": texts}, {"a": kind}).write_parquet(path, statistics=False)


def padded_workbook(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(3 * 10**6))


COMPRESSED = {
    "t.csv.gz": gzipped(b"a,y\n" + b"1,2\n" * 10**6),
    "t-idx2.gz": gzipped(struct.pack(">4b2i", 0, 0, 8, 2, 2000, 2000) + bytes(4 * 10**6)),
    "t.npz": lambda path: np.savez_compressed(path, x=np.zeros((1000, 500))),
    "t.parquet": lambda path: pl.DataFrame({"a": np.zeros(3 * 10**6, np.int8)}).write_parquet(path),
    "long text.parquet": parquet(["x" * 2 * 10**6], pl.String),
    "one text.parquet": parquet(["x" * 10**4] * 200, pl.Categorical),
    "t.arff": lambda path: path.write_text(f"@relation r\n@attribute a {{b,{'c' * 5000}}}\n@data\n" + "b\n" * 1000),
    "t.xlsx": padded_workbook,
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_what_unpacks_to_much_from_little_is_refused(tmp_path, name):
    COMPRESSED[name](path := tmp_path / name)
    with pytest.raises(fg.FormatError, match="--limit compression_ratio="):
        opened(path)
    if name != "t.xlsx":
        opened(path, fg.Limits())


@pytest.mark.parametrize(
    "row", ["1" * 5000, '"' + "1,2\n" * 2000, '"\n",' * 2000], ids=["line", "open quote", "fields"]
)
@pytest.mark.parametrize("before", [0, 1500])
def test_a_row_is_bounded_however_many_lines_it_has(tmp_path, row, before):
    (path := tmp_path / "t.csv").write_text("a,y\n" + "1,2\n" * before + row)
    with pytest.raises(fg.FormatError, match=rf"row {before + 2}: its length.*row_length"):
        list(Table(path, TableOptions(limits=fg.Limits(row_length=1000))).chunks())


def test_a_long_run_of_digits_takes_linear_time(tmp_path):
    (path := tmp_path / "t.txt").write_text("a b\n" + f"{'1' * 100_000}x 1\n" * 3)
    assert Table(path).names == ["a", "b"]


def test_columns_are_bounded(tmp_path):
    (tmp_path / "t.csv").write_text("1," * 2**17 + "1\n")
    pl.DataFrame({"v": [[0] * (2**17 + 1)]}).write_parquet(tmp_path / "t.parquet")
    for name in ("t.csv", "t.parquet"):
        with pytest.raises(fg.FormatError, match="--limit columns=131073"):
            Table(tmp_path / name)


@pytest.mark.parametrize(("step", "is_read"), [(1, False), (50, True)])
def test_a_libsvm_file_is_refused_only_if_it_is_large_and_nearly_empty(tmp_path, step, is_read):
    (path := tmp_path / "t.txt").write_text("".join(f"{n % 2} {n // step + 1}:1\n" for n in range(3000)))
    if is_read:
        assert len(Table(path).names) == 61
    else:
        with pytest.raises(fg.FormatError, match=r"spans 9,000,000 cells.*load_svmlight_file"):
            Table(path)


@pytest.mark.parametrize("shape", [(10**6, 10**6), (10**12, 0)])
@pytest.mark.parametrize("name", ["t.npy", "t.npz"])
def test_an_array_must_hold_what_its_header_claims(tmp_path, name, shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape}
    )
    (tmp_path / "t.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "t.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(fg.FormatError, match=r"not a whole NumPy file|holds nothing"):
        opened(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("n.json", "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("n.json", "[" * 200 + "]" * 200, "json_depth"),
        ("n.toml", "layers = " + "{a = " * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("n.toml", "a." * 50_000 + "b = 1", "json_depth"),
        ("n.toml", "[" + '"a.a" . ' * 50_000 + "b]", "json_depth"),
        ("n.json", "[" + '{"type": "Dense", "n_out": 1},' * 10_000 + "{}]", "vertices"),
    ],
    ids=range(6),
)
def test_a_network_file_is_bounded(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(fg.FormatError, match=words):
        read_config(tmp_path / name, fg.Limits())


def test_an_image_is_measured_before_it_is_decoded(tmp_path):
    (path := tmp_path / "a.pgm").write_bytes(b"P5 12000 12000 255\n")
    with warnings.catch_warnings(action="ignore"), pytest.raises(fg.FormatError, match="image_pixels=144000000"):
        read_image(path, (1, 8, 8))


def test_a_command_takes_other_limits(tmp_path):
    (table := tmp_path / "t.csv").write_text("a,b,y\n1,2,3\n")
    fg.save(fg.MultiLayerNetwork([fg.Output(3)], input_shape=(2,)), model := tmp_path / "m.zip")
    for arguments, words in [
        (["train", table, "--out", model, "--limit", "columns=2"], "--limit columns=3"),
        (["inspect", model, "--limit", "parameters=8"], "--limit parameters=9"),
        (["inspect", model, "--limit", "size=8"], "Unknown limit 'size'"),
        (["inspect", model, "--limit", "columns"], "a name and a whole number"),
    ]:
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 1
        assert words in " ".join(result.output.split())

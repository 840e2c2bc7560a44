import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from flatgrad.cli.app import app

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark"), pytest.mark.usefixtures("spark")]

AREA = np.random.default_rng(0).choice([40, 120], 200) + np.arange(200) / 8
HOMES = pl.DataFrame({"area": AREA, "city": ["Oslo", "Rome"] * 100, "kind": np.where(AREA > 100, "house", "flat")})
ON_SPARK = ("--spark", "local-cluster[2,1,1024]", "--epochs", 2, "--batch-size", 4, "--learning-rate", 0.01, "--json")


def flatgrad(*words, code=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_a_model_from_an_untidy_csv_works_with_predict(tmp_path):
    data, model = tmp_path / "homes.csv", tmp_path / "model.zip"
    text = HOMES.write_csv(separator=";", decimal_comma=True)
    data.write_text(f"Homes for sale\n\n{text}50,5;Oslo;\n", encoding="utf-8-sig")
    trained = flatgrad("train", data, "--target", "kind", "--out", model, *ON_SPARK)
    summary = json.loads(trained.stdout)
    assert summary["training_rows"] + summary["validation_rows"] == 200
    assert summary["validation"]["accuracy"] == 1
    assert "row 204" in trained.stderr
    lines = flatgrad("predict", model, data).stdout.splitlines()
    assert [line.split(",")[0] for line in lines[1:201]] == HOMES["kind"].to_list()


def test_regression_on_a_folder_of_parquet_files(tmp_path):
    folder = tmp_path / "homes"
    folder.mkdir()
    prices = HOMES.select("area", "city", price=2000 * pl.col("area") + 50_000 * (pl.col("city") == "Oslo"))
    for number, part in enumerate([prices[:0], prices[:120], prices[120:]]):
        part.write_parquet(folder / f"part-{number}.parquet")
    trained = flatgrad("train", folder, "--target", "price", "--out", tmp_path / "model.zip", "--workers", 2, *ON_SPARK)
    assert json.loads(trained.stdout)["validation"]["r2"] > 0.9


def test_data_that_is_no_table_is_refused(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.zeros((4, 2)), y=np.arange(4))
    refused = flatgrad("train", tmp_path / "arrays.npz", "--out", tmp_path / "model.zip", *ON_SPARK, code=1)
    assert "takes a table" in refused.stderr


def test_gradient_sharing_can_be_chosen(tmp_path):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    HOMES.write_parquet(data := tmp_path / "homes.parquet")
    command = ("train", data, "--target", "kind", "--out", tmp_path / "model.zip", *ON_SPARK, "--strategy", "sharing")
    assert json.loads(flatgrad(*command).stdout)["validation"]["accuracy"] == 1
    assert "belongs to the strategy 'averaging'" in flatgrad(*command, "--averaging-frequency", 5, code=1).stderr

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

CHUNK_ROWS, SHOPS = 4000, 500
RUN_AND_MEASURE = r"""
import pathlib, re, flatgrad.cli
try:
    flatgrad.cli.main()
finally:
    print(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def train(folder, chunks):
    """The result, and the peak memory in kB, for a table that is sorted by class."""
    rng, rows = np.random.default_rng(0), chunks * CHUNK_ROWS
    shop = pl.Series([f"shop {index}" for index in rng.integers(SHOPS, size=rows)])
    table = pl.DataFrame(rng.normal(size=(rows, 12))).with_columns(shop=shop, y=pl.first() > 0)
    table.sort("y").write_csv(folder / "t.csv")
    line = f"train t.csv --target y --chunk-rows {CHUNK_ROWS} --validation 0.3 --epochs 1 --layers 8 --json"
    command = [sys.executable, "-c", RUN_AND_MEASURE, *line.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return map(json.loads, done.stdout.splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.thorough
def test_twenty_chunks_train_in_the_memory_of_six(tmp_path):
    for chunks in (6, 20):  # compiling a kernel takes memory too, so fill the cache first
        train(tmp_path, chunks)
    _, small_peak = train(tmp_path, 6)
    result, large_peak = train(tmp_path, 20)
    assert (result["training_rows"], result["validation_rows"]) == (19 * CHUNK_ROWS, CHUNK_ROWS)
    assert result["validation"]["accuracy"] > 0.95
    one_copy_of_the_further_rows = 14 * CHUNK_ROWS * SHOPS * 4 / 1024
    assert large_peak - small_peak < one_copy_of_the_further_rows / 2

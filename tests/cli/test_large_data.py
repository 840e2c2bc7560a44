import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

CHUNK_ROWS = 4000
TRAIN_AND_MEASURE = f"""
import contextlib, pathlib, re, flatgrad.cli
for name in ("small", "large"):
    with contextlib.suppress(SystemExit):
        flatgrad.cli.main(f"train {{name}}.csv --target y --chunk-rows {CHUNK_ROWS} --epochs 2 --json".split())
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_sorted_table_of_ten_chunks_trains_in_the_memory_of_three(tmp_path):
    rng = np.random.default_rng(0)
    for name, rows in (("small", 3 * CHUNK_ROWS), ("large", 10 * CHUNK_ROWS)):
        numbers = pl.DataFrame(rng.normal(size=(rows, 12)))
        shop = pl.Series([f"shop {index}" for index in rng.integers(500, size=rows)])
        numbers.with_columns(shop=shop, y=pl.first() > 0).sort("y").write_csv(tmp_path / f"{name}.csv")
    command = [sys.executable, "-c", TRAIN_AND_MEASURE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    _, small_peak, result, large_peak = map(json.loads, done.stdout.splitlines())
    assert (result["training_rows"], result["validation_rows"]) == (9 * CHUNK_ROWS, CHUNK_ROWS)
    assert result["validation"]["accuracy"] > 0.95
    more_features_kb = 7 * CHUNK_ROWS * 512 * 4 / 1024
    assert large_peak - small_peak < more_features_kb / 4

"""Runs the Python in docs/spark.md."""

import re

import numpy as np
import pytest

import flatgrad as fg
from tests.support import ROOT, code_of

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark")]


def test_code_runs(spark, make_frame, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    make_frame(features=rng.random((40, 784)), label=np.arange(40) % 10).write.parquet(str(tmp_path / "events.parquet"))
    flowers = make_frame(length=rng.random(12), width=rng.random(12), species=np.array(["iris", "lily", "rose"] * 4))
    monkeypatch.chdir(tmp_path)
    namespace = {"spark": spark, "flowers": flowers}
    for block in code_of(ROOT / "docs/spark.md"):
        # Every round is a Spark job, so there is just one. The JVM keeps the folder that it started in.
        block = re.sub(r"workers=\d+", "workers=2", re.sub(r"epochs=\d+", "epochs=1", block))
        block = re.sub(r'"(events\.parquet|flower-model)"', lambda path: repr(str(tmp_path / path[1])), block)
        exec(compile(block, "spark.md", "exec"), namespace)
    assert fg.load("model.zip").epoch == fg.load(fg.Checkpoint.latest("checkpoints")).epoch == 1
    assert namespace["trained"].epoch == 1

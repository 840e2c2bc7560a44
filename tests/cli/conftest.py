import csv
import io
import json
import shlex
from typing import NamedTuple

import numpy as np
import pytest
from typer.testing import CliRunner

from flatgrad.cli.app import app


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return list(csv.reader(io.StringIO(self.out)))


@pytest.fixture
def flatgrad(tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return Run(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, rows):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)

    return write


@pytest.fixture
def homes(write):
    """homes.csv, where `kind` follows from area and city, and `price` is linear in them."""
    rng = np.random.default_rng(0)
    rows = [["id", "area", "city", "kind", "price"]]
    for index in range(120):
        area, city = int(rng.choice([40, 120]) + rng.integers(20)), str(rng.choice(["Oslo", "Rome"]))
        kind = "house" if area > 100 else "flat" if city == "Oslo" else "loft"
        rows.append([f"H{index}", area, city, kind, 2000 * area + 50_000 * (city == "Oslo")])
    write("homes.csv", rows)
    return rows

"""A table model predicts what it did in the release that trained it, whatever its columns hold."""

import numpy as np
import pytest

import flatgrad as fg
from tests.release import stored, tables

RELEASES = sorted(path.name for path in tables.FOLDER.iterdir())


@pytest.mark.parametrize("release", RELEASES)
def test_stored_table_models_predict_as_they_did(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = dict(np.load(tables.FOLDER / release / "predictions.npz"))
    for name, _, sources in tables.subjects():
        net = fg.load(tables.FOLDER / release / f"{name}.zip")
        for kind, source in sources.items():
            key = f"{name}: {kind}"
            np.testing.assert_allclose(tables.predictions(net, source), expected.pop(key), 0, 1e-5, err_msg=key)
    assert not expected


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_ensemble_goes_on_learning(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, table = tables.FOLDER / release / "ensemble.zip", next(t for n, t, _ in tables.subjects() if n == "ensemble")
    stored.command("train", table, "--resume", old, "--validation", 0, "--epochs", 30, "--out", "new.zip")
    before, after = (np.std(tables.predictions(fg.load(path), table) - tables.TARGET) for path in (old, "new.zip"))
    assert after < before

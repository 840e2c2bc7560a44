"""A feature whose package is missing names an extra that exists and brings that package."""

import importlib
import sys
import tomllib

import pytest

import flatgrad as fg
from tests.reliability.support import X, Y, network
from tests.support import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def write_report(folder):
    net = network()
    fg.write_report(net, folder / "report.html", history=net.fit(X, Y, epochs=2))


FEATURES = [
    ("onnx", "onnx", lambda folder: fg.to_onnx(network(), folder / "model.onnx")),
    ("torch", "torch", lambda folder: fg.to_torch(network())),
    ("torch", "torch", lambda folder: network(device="cuda")),
    ("report", "matplotlib", write_report),
    ("tensorboard", "tensorboardX", lambda folder: network().fit(X, Y, callbacks=[fg.TensorBoard(folder)])),
    ("spark", "pyspark", lambda folder: importlib.import_module("flatgrad.spark")),
]


@pytest.mark.parametrize(("extra", "package", "use"), FEATURES, ids=[extra for extra, _, _ in FEATURES])
def test_a_missing_extra_names_its_install_command(extra, package, use, monkeypatch, tmp_path):
    for name in [package, *(name for name in sys.modules if name.startswith(package + "."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "flatgrad.spark", raising=False)
    with pytest.raises(fg.MissingExtraError, match=rf"pip install .*\[{extra}\]"):
        use(tmp_path)
    assert any(requirement.startswith(package) for requirement in EXTRAS[extra])

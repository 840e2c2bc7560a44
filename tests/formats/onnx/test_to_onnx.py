"""ONNX Runtime against `predict`."""

import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import flatgrad as fg
from tests.formats.export.cases import CASES, VARIANTS, assert_same_outputs
from tests.formats.export.runtime import Exported
from tests.support import randomize


def chain(layers, shape, **options):
    return randomize(fg.MultiLayerNetwork(layers, shape, seed=0, **options))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("name", "masks"), VARIANTS)
def test_every_layer_predicts_the_same_at_any_size(name, masks):
    case, is_masked = CASES[name], masks != "no masks"
    net = case.build(dl4j_masks=masks == "DL4J's masks")
    exported = Exported(net, masks=is_masked)
    for rows, size in [(3, 7), (5, 10)]:
        x, mask = case.inputs(net, rows, size, is_masked)
        assert_same_outputs(net, exported.predict(x, mask), net.predict(x, mask=mask))


def test_the_cases_hold_every_public_layer_and_vertex():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    public = {kind for kind in family(fg.Vertex) if getattr(fg, kind.__name__, None) is kind}
    nodes = [node for case in CASES.values() for node in case.build().graph.nodes.values()]
    present = {type(part) for node in nodes for part in (node.vertex, node.core, node.preprocessor)}
    assert public - present == {fg.Vertex, fg.Layer}


def test_native_operators_have_their_weights_as_initializers():
    layers = [fg.Conv1D(4, 3, activation="relu"), fg.PReLU((2,)), fg.Bidirectional(fg.GravesLSTM(3)), fg.RnnOutput(2)]
    exported = Exported(chain(layers, (2, None)))
    native = [node for node in exported.model.graph.node if node.op_type in ("Conv", "PRelu", "LSTM")]
    assert [node.op_type for node in native] == ["Conv", "PRelu", "LSTM", "LSTM"]
    stored = {tensor.name for tensor in exported.model.graph.initializer}
    assert all(name in stored for node in native for name in node.input[1:] if name)
    assert {node.domain for node in exported.model.graph.node} == {""}


def test_batch_and_time_are_open_even_if_the_network_fixes_the_time():
    net = chain([fg.LSTM(3), fg.RnnOutput(2)], (4, 6))
    exported = Exported(net)
    assert [(port.name, port.shape) for port in exported.session.get_inputs()] == [("input", ["batch", 4, "time"])]
    assert [(port.name, port.shape) for port in exported.session.get_outputs()] == [("output", ["batch", 2, "time"])]
    x = normal(2, 4, 6)
    assert_same_outputs(net, exported.predict(x[:, :, :3]), net.predict(x)[:, :, :3])
    assert Exported(chain([fg.PReLU()], (4, 6))).session.get_inputs()[0].shape == ["batch", 4, 6]


def test_class_names_go_along():
    net = chain([fg.Output(3)], 4)
    net.metadata["class_names"] = ["setosa", 'a "b", c', "größer"]
    stored = Exported(net).session.get_modelmeta().custom_metadata_map
    assert json.loads(stored["class_names"]) == net.metadata["class_names"]


def test_a_float64_network_is_written_in_float32():
    net, x = chain([fg.Conv1D(2, 2), fg.LSTM(2)], (3, None), dtype="float64"), normal(2, 3, 5)
    assert_same_outputs(net, Exported(net).predict(x), net.predict(x).astype(np.float32))


@pytest.mark.parametrize("scaler", [fg.Standardizer(), fg.MinMaxScaler(-1, 1), fg.ImageScaler()], ids=repr)
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_normalizer_is_built_in(scaler, channels_last):
    shape = (None, 3) if channels_last else (3, None)
    net = chain([fg.SimpleRnn(3), fg.RnnOutput(2, "identity", "mse")], shape, channels_last=channels_last)
    x = (normal(6, 3, 5) * [[1], [30], [0.01]] + [[1e4], [0], [5]]).astype(np.float32)
    net.normalizer = scaler.fit(x, normal(6, 2, 5) * 100 + 7)
    x, mask = x.transpose(0, 2, 1) if channels_last else x, (normal(6, 5) < 1).astype(np.float32)
    assert_same_outputs(net, Exported(net, normalize=True).predict(x), net.predict(x, normalize=True))
    masked = Exported(net, normalize=True, masks=True).predict(x, {"input": mask})
    assert_same_outputs(net, masked, net.predict(x, mask=mask, normalize=True))
    assert_same_outputs(net, Exported(net).predict(x), net.predict(x))


def test_each_input_of_a_graph_has_its_own_scaler():
    net = randomize(fg.ComputationGraph({"a": 2, "b": 3}, {"out": (fg.Output(2), "a", "b")}, ["out"]))
    x = {"a": normal(5, 2) + 3, "b": normal(5, 3) * 9}
    net.normalizer = fg.MultiNormalizer([None, fg.Standardizer().fit(x["b"])])
    assert_same_outputs(net, Exported(net, normalize=True).predict(x), net.predict(x, normalize=True))


@dataclass(frozen=True)
class Reversed(fg.Conv1D):
    """Writes into a buffer, and is not the convolution that it inherits from."""

    def forward(self, ctx, x):
        y = ctx.ops.compute(super().forward(ctx, x))
        return ctx.ops.assign(ctx.ops.empty_like(y), y.flip(2))


class Logarithm(fg.ImageScaler):
    def transform(self, x, mask=None):
        return np.log1p(np.abs(x))


def test_what_cannot_be_exported_is_named_and_the_old_file_stays(tmp_path):
    path, net = tmp_path / "model.onnx", chain([fg.Output(2)], 3)
    fg.to_onnx(net, path)
    before = path.read_bytes()
    with pytest.raises(fg.UnsupportedError, match=r"Layer '0' \(Reversed\): It cannot be exported"):
        fg.to_onnx(chain([Reversed(2, 2)], (2, None)), path)
    with pytest.raises(fg.ConfigurationError, match="needs a normalizer"):
        fg.to_onnx(net, path, normalize=True)
    with pytest.raises(fg.ConfigurationError, match="sequence, but this network has none"):
        fg.to_onnx(net, path, masks=True)
    with pytest.raises(fg.ConfigurationError, match="this is a str"):
        fg.to_onnx("model.zip", path)
    net.normalizer = Logarithm()
    with pytest.raises(fg.UnsupportedError, match="linearly"):
        fg.to_onnx(net, path, normalize=True)
    assert path.read_bytes() == before


def test_no_pytorch_is_needed(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import flatgrad as fg
fg.to_onnx(fg.MultiLayerNetwork([fg.LSTM(2), fg.RnnOutput(2)], (3, None)), "model.onnx")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    onnx.checker.check_model(tmp_path / "model.onnx")

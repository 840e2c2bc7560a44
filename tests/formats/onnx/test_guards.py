"""An ONNX file is valid whatever its names, metadata and ties, and refuses what `predict` refuses."""

import io
import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import flatgrad as fg
from tests.formats.export.cases import assert_same_outputs
from tests.formats.export.runtime import Exported
from tests.support import randomize

MASK = np.float32([[1, 1, 0], [1, 0, 0]])


def chain(layers, shape, **options):
    return randomize(fg.MultiLayerNetwork(layers, shape, seed=0, **options))


def assert_both_refuse(exported, x, masks=None, words=""):
    with pytest.raises(fg.FlatgradError):
        exported.net.predict(x, mask=masks)
    with pytest.raises(Exception, match=f"ONNXRuntimeError.*{words}"):
        exported.predict(x, masks)


@pytest.mark.parametrize("index", [-1, -5, -0.5, 1.5, 5, np.nan, np.inf])
def test_what_is_no_index_is_refused(index):
    assert_both_refuse(Exported(chain([fg.Embedding(5, 3), fg.Output(2)], (1,))), np.float32([[0], [index]]))


def test_an_index_that_the_graph_computes_is_checked_too():
    vertices = {"less": (fg.Shift(-1), "x"), "out": (fg.Embedding(5, 3), "less")}
    exported = Exported(randomize(fg.ComputationGraph({"x": (1,)}, vertices, ["out"])))
    x = {"x": np.float32([[1], [5]])}
    np.testing.assert_array_equal(exported.predict(x)["out"], exported.net.param_table["out_W"][[0, 4]])
    assert_both_refuse(exported, {"x": np.float32([[0]])}, words="takes indices from 0 to 4")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_feature_that_is_not_finite_is_refused_although_tanh_would_hide_it(value):
    exported = Exported(chain([fg.Dense(3, "tanh"), fg.Output(2)], (2,)))
    assert_both_refuse(exported, np.float32([[0, 1], [value, 0]]), words="must hold finite numbers")
    assert exported.predict(np.empty((0, 2), np.float32))["1"].shape == (0, 2)


@pytest.mark.parametrize("dl4j_masks", [False, True])
@pytest.mark.parametrize(
    ("first", "shape", "channels_last", "padding"),
    [
        (fg.EmbeddingSequence(5, 3), (3,), False, -1),
        (fg.EmbeddingSequence(5, 3), (None, 1), True, 9),
        (fg.Conv1D(3, 3, padding="same"), (1, None), False, np.nan),
    ],
)
def test_padding_may_hold_anything_but_real_steps_may_not(first, shape, channels_last, padding, dl4j_masks):
    net = chain([first, fg.LSTM(2), fg.RnnOutput(2)], shape, channels_last=channels_last, dl4j_masks=dl4j_masks)
    exported, masks = Exported(net, masks=True), {"input": MASK}
    x = np.float32([[1, 4, padding], [2, 3, padding]]).reshape(2, *(size or 3 for size in shape))
    assert_same_outputs(net, exported.predict(x, masks), net.predict(x, mask=MASK))
    assert_both_refuse(exported, x, {"input": np.ones_like(MASK)})
    assert_both_refuse(exported, x, {"input": 2 * MASK}, "between 0 and 1")
    assert_both_refuse(exported, x, {"input": MASK[:1]})


def test_one_row_is_not_broadcast_over_the_rows_of_another_input():
    exported = Exported(fg.ComputationGraph({"a": 2, "b": 2}, {"sum": (fg.Add(), "a", "b")}, ["sum"]))
    assert_both_refuse(exported, {"a": np.ones((3, 2), "f"), "b": np.ones((1, 2), "f")}, words="one row per example")


@dataclass(frozen=True)
class Budget(fg.Layer):
    def forward(self, ctx, x):
        def step(total, value):
            ctx.step.forbid(total + value > 10, fg.DataError, "Over budget")
            return total + value, total + value

        return ctx.ops.scan(step, ctx.ops.zeros(*x.shape[:2]), x)[1]


def test_a_check_inside_a_scan_stays_there():
    exported = Exported(fg.MultiLayerNetwork([Budget()], (1, None)))
    np.testing.assert_array_equal(exported.predict(np.float32([[[1, 2, 3]]]))["0"], [[[1, 3, 6]]])
    with pytest.raises(Exception, match="Over budget"):
        exported.predict(np.float32([[[6, 6, 0]]]))


@pytest.mark.parametrize(
    ("inputs", "output", "ports"),
    [
        (["mask"], "out", ["mask", "mask_", "out"]),
        (["x"], "mask", ["x", "mask_", "mask"]),
        (["a", "a_mask"], "a_mask_", ["a", "a_mask", "a_mask__", "a_mask_mask", "a_mask_"]),
        ([""], "_", ["__", "mask", "_"]),
        (["gr\udcf6", "猫 1"], "o\udcf6", ["gr\\udcf6", "猫 1", "gr\\udcf6_mask", "猫 1_mask", "o\\udcf6"]),
    ],
    ids=range(5),
)
def test_any_names_give_a_valid_file(inputs, output, ports):
    vertices = {output: (fg.LSTM(2), *inputs)}
    net = randomize(fg.ComputationGraph(dict.fromkeys(inputs, (1, None)), vertices, [output]))
    session, x = Exported(net, masks=True).session, np.float32([[[1, 2, 3]], [[4, 5, 6]]])
    assert [port.name for port in (*session.get_inputs(), *session.get_outputs())] == ports
    (y,) = session.run(None, dict(zip(ports, [x] * len(inputs) + [MASK] * len(inputs), strict=False)))
    assert_same_outputs(net, y, net.predict(dict.fromkeys(inputs, x), mask=dict.fromkeys(inputs, MASK)))


def test_metadata_that_save_takes_is_exported():
    net = chain([fg.Output(2)], 2)
    net.metadata = {"classes": np.array(["a", "b"]), 7: {"mean": np.float32(0.5)}, "file": "gr\udcf6.csv"}
    stored = Exported(net).session.get_modelmeta().custom_metadata_map
    expected = {"classes": ["a", "b"], "7": {"mean": 0.5}, "file": "gr\udcf6.csv"}
    assert {key: json.loads(text) for key, text in stored.items()} == expected


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((None,), [fg.EmbeddingSequence(200, 99), fg.Shared(fg.RnnOutput(200), "0", keys="W", transposed=True)]),
        ((50, None), [fg.LSTM(50), fg.Shared(fg.LSTM(50), "0"), fg.Shared(fg.LSTM(50), "0")]),
        ((80, None), [fg.Conv1D(80, 3), fg.Shared(fg.Conv1D(80, 3), "0")]),
    ],
)
def test_tied_weights_are_stored_once(shape, layers):
    exported = Exported(net := chain(layers, shape))
    assert exported.model.ByteSize() < 1.2 * 4 * net.n_params
    x = np.random.default_rng(0).integers(0, 2, (2, *(size or 6 for size in shape))).astype(np.float32)
    assert_same_outputs(net, exported.predict(x), net.predict(x))


def test_the_whole_file_counts_towards_the_size_limit(monkeypatch):
    net = chain([fg.Output(2)], 2)
    net.metadata["notes"] = "long" * 5000
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 20_000)
    with pytest.raises(fg.UnsupportedError, match="2 GB"):
        fg.to_onnx(net, io.BytesIO())

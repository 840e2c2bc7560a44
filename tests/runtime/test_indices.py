"""Indices beyond those that float32 tells apart: in embeddings, class labels and the columns of sparse rows."""

import numpy as np
import pytest
from scipy import sparse

import flatgrad as fg
from flatgrad.runtime import indices

ROWS = 2**24 + 4
ODD = 2**24 + 1
"""float32 rounds it to 2**24."""
IDS, VALUES = np.array([[ODD], [ODD + 2], [ODD - 1], [5]]), np.array([[1.0], [2.0], [3.0], [4.0]])


def table(**options):
    """Row `IDS[i]` holds `VALUES[i]`, and all others 0."""
    params = np.zeros(ROWS, np.float32)
    params[IDS] = VALUES
    layers = [fg.Embedding(ROWS, 1, padding_index=ODD + 2), fg.LossLayer(loss="mse")]
    return fg.MultiLayerNetwork(layers, 1, updater=fg.Sgd(0.5), params=params, **options)


def test_an_embedding_reads_and_trains_the_very_row(backend):
    net = table(backend=backend)
    np.testing.assert_array_equal(net.predict(IDS), VALUES)
    np.testing.assert_array_equal(net.predict(IDS.astype(np.float64)), VALUES)
    net.train_batch(IDS[:1], np.array([[7.0]]))  # a step of 0.5 times 2 (w - y) lands on y
    net.fit(IDS[1:2], [[9.0]])  # the padding index
    np.testing.assert_array_equal(net.predict(IDS), [[7], [2], [3], [4]])


@pytest.mark.parametrize(
    ("x", "message"), [(IDS.astype(np.float32), "Give integers"), ([[ROWS]], f"has {ROWS}"), ([[ODD + 0.5]], "whole")]
)
def test_what_is_no_exact_index_is_refused(x, message):
    with pytest.raises(fg.DataError, match=message):
        table().predict(x)


def test_onnx_takes_such_indices_as_integers(tmp_path):
    runtime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    fg.to_onnx(table(), path := tmp_path / "model.onnx")
    session = runtime.InferenceSession(path)
    np.testing.assert_array_equal(session.run(None, {"input": IDS})[0], VALUES)
    with pytest.raises(Exception, match="from 0 to 16777219"):
        session.run(None, {"input": np.array([[-1]])})


def test_pytorch_takes_such_indices_as_integers():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    np.testing.assert_array_equal(fg.to_torch(table())(torch.tensor(IDS)).detach(), VALUES)


def test_a_sparse_entry_trains_its_very_column():
    net = fg.MultiLayerNetwork(
        [fg.Output(1, loss="mse", has_bias=False)], ROWS, updater=fg.Sgd(0.5), weight_init="zero"
    )
    net.fit(sparse.csr_array(([1.0], ([0], [ODD])), (1, ROWS)), [[7.0]])
    assert (np.flatnonzero(net.params).tolist(), net.params[ODD]) == ([ODD], 7)


def test_a_class_label_is_its_very_class():
    net = fg.MultiLayerNetwork([fg.LossLayer(loss="l2")], ROWS)
    assert np.flatnonzero(net.input_gradient(np.zeros((1, ROWS), np.float32), [ODD])).tolist() == [ODD]


@pytest.mark.parametrize("options", [{}, {"tbptt_length": 3, "channels_last": True}], ids=str)
def test_integers_train_as_floats_do(options, backend, monkeypatch):
    """With masks, class weights, a second reader of the indices, and a normalizer that leaves them alone."""
    rng = np.random.default_rng(0)
    x, y, mask = rng.integers(50, size=(10, 6)), rng.integers(9, size=(10, 6)), np.tril(np.ones((10, 6)))

    def trained():
        vertices = {
            "words": (fg.EmbeddingSequence(50, 4, padding_index=0), "ids"),
            "size": (fg.Dense(2, "tanh"), "ids"),
            "memory": (fg.GRU(4, dropout=0.2), "words", "size"),
            "out": (fg.RnnOutput(9), "memory"),
        }
        shape = (None, 1) if options else (1, None)
        net = fg.ComputationGraph({"ids": shape}, vertices, ["out"], seed=0, backend=backend, **options)
        net.normalizer = fg.MultiNormalizer([None])
        history = net.fit(x, y, mask=mask, class_weight={1: 2.0}, batch_size=5, normalize=True, metrics=["accuracy"])
        accuracy = history.metrics["accuracy"]
        return net.engine.validator.integer_ports, accuracy, net.predict(x, mask=mask), net.rnn_time_step(x[:, :1])

    _, *expected = trained()
    monkeypatch.setattr(indices, "exact_count", lambda dtype: 8)
    ports, *found = trained()
    assert ports == {"x/ids", "classes/out"}
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)

import struct

import numpy as np
import pytest

import flatgrad as fg
from tests.formats.dl4j.support import array_bytes
from tests.support import SHARED, needs_shared

X, Y, MASK = np.arange(24.0).reshape(2, 3, 4), np.ones((2, 1, 4)), np.float64([[1, 1, 0, 0], [1, 1, 1, 1]])


def joined(start, *arrays):
    return start + b"".join(map(array_bytes, arrays))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (joined(b"\x01", X), (X, None, None, None)),
        (joined(b"\x05", X), (X, X, None, None)),
        (joined(b"\x13", X, Y, MASK), (X, Y, None, MASK)),
        (joined(b"\x3b", X, Y, MASK, 1 - MASK) + b"\xac\xed\x00\x05", (X, Y, MASK, 1 - MASK)),
    ],
    ids=["features", "labels are features", "label mask", "everything"],
)
def test_the_flags_say_what_follows(data, expected):
    np.testing.assert_equal(tuple(fg.load_dataset(data).to_batch()[:4]), expected)


def test_a_multi_data_set_trains_a_graph():
    data = fg.load_dataset(joined(struct.pack(">4i", 2, 1, 2, 0), X, -X, Y, np.float32([-1]), MASK))
    np.testing.assert_equal((data.x, data.y, data.mask), ([X, -X], Y, [None, MASK]))
    vertices = {"out": (fg.RnnOutput(1, "identity", "mse"), "a", "b")}
    graph = fg.ComputationGraph({"a": (3, None), "b": (3, None)}, vertices, ["out"], seed=0)
    score = graph.score({"a": X, "b": -X}, Y, mask={"b": MASK})
    assert graph.fit(data).scores[0] == pytest.approx(score)


def test_damage_and_other_files_are_named():
    with pytest.raises(fg.FormatError, match="too early"):
        fg.load_dataset(joined(b"\x03", X))
    with pytest.raises(fg.FormatError, match="single ND4J array"):
        fg.load_dataset(array_bytes(X))


@needs_shared
def test_a_data_set_that_nd4j_wrote_can_be_fitted():
    data = fg.load_dataset(SHARED / "recordings/other-files/mnist-train-0.bin")
    assert (data.x.shape, data.y.shape, set(data.y.sum(axis=1))) == ((64, 784), (64, 10), {1})
    net = fg.MultiLayerNetwork([fg.Output(10)], (784,), updater=fg.Adam(0.01), seed=0)
    net.fit(data, epochs=20)
    assert (net.predict(data.x).argmax(axis=1) == data.y.argmax(axis=1)).all()

"""Shared parameters, and masks in the layers that DL4J lacks."""

import numpy as np
import pytest

import flatgrad as fg
from tests.support import check_gradients, randomize

RNG = np.random.default_rng(0)


def towers(second):
    vertices = {"right": (second, "b"), "left": (fg.Dense(3, "tanh"), "a"), "out": (fg.Output(2), "left", "right")}
    return fg.ComputationGraph({"a": (4,), "b": (4,)}, vertices, ["out"], dtype="float64", seed=0)


def test_the_gradient_is_the_sum_over_all_uses(backend):
    net = randomize(towers(fg.Shared(fg.Dense(3), "left", keys="W"))).copy(backend=backend)
    assert set(net.param_table) == {"left_W", "left_b", "right_b", "out_W", "out_b"}
    check_gradients(net, {name: RNG.normal(size=(3, 4)) for name in "ab"}, [0, 1, 1])


def test_a_transfer_keeps_the_sharing():
    net = randomize(towers(fg.Shared(fg.Dense(3), "left")))
    edited = fg.Transfer(net).freeze("left", "right").replace("out", fg.Output(5)).build()
    x = {name: RNG.normal(size=(3, 4)) for name in "ab"}
    edited.fit(x, [0, 1, 4])
    np.testing.assert_array_equal(edited.activations(x, "right"), net.activations(x, "right"))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (fg.Shared(fg.Dense(3), "lft"), "no layer has that name"),
        (fg.Shared(fg.Dense(3), "right"), "Name the layer that stores them"),
        (fg.Shared(fg.Dense(3), "left", keys="V"), "no parameter 'V'"),
        (fg.Shared(fg.Dense(2), "left"), r"shape \(4, 2\), but that of 'left' has \(4, 3\)"),
    ],
)
def test_mistakes_name_the_layer(layer, words):
    with pytest.raises(fg.FlatgradError, match=f"'right'.*{words}"):
        towers(layer)


@pytest.mark.parametrize(
    "layer",
    [fg.GRU(3), fg.GRU(3, reset_after=False), fg.GroupNormalization(2), fg.TransformerBlock(2), fg.Deconv1D(2, 1)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_padded_sequence_gives_what_it_gives_alone(layer):
    layers = [fg.PositionEmbedding(6), layer, fg.GlobalPool("avg"), fg.Output(2)]
    net = randomize(fg.MultiLayerNetwork(layers, (4, None), dtype="float64"))
    x, mask = RNG.normal(size=(2, 4, 6)), np.array([[1] * 6, [1] * 4 + [0] * 2])
    np.testing.assert_allclose(net.predict(x, mask=mask)[1:], net.predict(x[1:, :, :4]), atol=1e-12)
    check_gradients(net, x, [0, 1], samples=3, mask=mask)


def test_a_transformer_needs_whole_sequences_within_its_positions():
    net = fg.MultiLayerNetwork([fg.PositionEmbedding(3), fg.RnnOutput(2)], (2, None))
    with pytest.raises(fg.ShapeError, match="3 positions, but gets 4"):
        net.predict(np.ones((1, 2, 4)))
    with pytest.raises(fg.UnsupportedError, match="cannot take such parts of sequences, so call predict"):
        net.rnn_time_step(np.ones((1, 2)))
    with pytest.raises(fg.UnsupportedError, match="whole sequences"):
        fg.MultiLayerNetwork([fg.PositionEmbedding(64), fg.RnnOutput(2)], (2, None)).rnn_time_step(np.ones((1, 2)))

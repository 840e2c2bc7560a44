"""Batch sizes and lengths that were never seen only bind numbers."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg

RNG = np.random.default_rng(0)
NETWORKS = {
    "dense": ([fg.Dense(40, "relu"), fg.BatchNormalization(), fg.Dropout(0.2)], (12,)),
    "images": ([fg.Conv2D(6, 3, padding="same"), fg.MaxPool2D(2), fg.GlobalPool("max")], (2, 8, 8)),
    "recurrent": ([fg.Conv1D(5, 3), fg.LSTM(12), fg.GlobalPool("avg")], (3, None)),
    "attention": ([fg.SelfAttention(8, n_heads=2), fg.GlobalPool("avg")], (3, None)),
}


def batch(shape, rows, steps):
    return RNG.normal(size=(rows, *(size or steps for size in shape))).astype("f4"), RNG.integers(3, size=rows)


@pytest.mark.parametrize("name", NETWORKS)
def test_one_program_trains_on_a_range_of_shapes_as_one_for_each_shape_does(name, monkeypatch):
    layers, shape = NETWORKS[name]
    net = fg.MultiLayerNetwork([*layers, fg.Output(3)], shape, updater=fg.Sgd(0.1), seed=0)
    batches = [batch(shape, rows, steps) for rows, steps in ((33, 20), (64, 51), (17, 64), (50, 19), (33, 20))]
    static, backwards = net.copy(), net.copy()
    monkeypatch.setattr(static.engine.state.backend, "binds_per_call", False)
    for x, y in batches[::-1]:  # what was recorded first has no say in the result
        backwards.train_batch(x, y)
    backwards.params[:], backwards.iteration = net.params, 0
    for x, y in batches:
        assert net.train_batch(x, y) == backwards.train_batch(x, y) == pytest.approx(static.train_batch(x, y), 1e-5)
    np.testing.assert_array_equal(net.params, backwards.params)
    np.testing.assert_allclose(net.params, static.params, atol=1e-5)
    assert len(net.engine.runs.programs()) == 1


@dataclass(frozen=True)
class Ramp(fg.Vertex):
    """Uses its input's length as only a plain number can be used."""

    use: object

    def forward(self, ctx, x):
        return x * self.use(x.shape[-1])


@pytest.mark.parametrize("use", [math.log, np.log, lambda n: sum(range(n)), lambda n: n.bit_length(), lambda n: 2**n])
def test_a_users_layer_may_need_the_number_itself(use):
    net = fg.ComputationGraph({"x": (2, None)}, {"y": (Ramp(use), "x")}, ["y"])
    for steps in (7, 9):
        np.testing.assert_allclose(net.predict(np.ones((3, 2, steps))), use(steps), rtol=1e-6)


def steps_of(rows, steps):
    """Ids without an axis for the channels, and a class for each step of a strided convolution."""
    return RNG.integers(9, size=(rows, steps)), RNG.integers(3, size=(rows, (steps - 1) // 2))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x, y: (x + 9, y), fg.DataError, "whole numbers from 0 to 8"),
        (lambda x, y: (x, y + 0.5), fg.DataError, "whole numbers from 0 to 2"),
        (lambda x, y: (x, y[1:]), fg.ShapeError, "one row per example"),
        (lambda x, y: (x, y[:, 1:]), fg.ShapeError, "takes labels of shape"),
        (lambda x, y: (x, y[:, :1]), fg.ShapeError, "takes labels of shape"),
        (lambda x, y: (x[:0], y[:0]), fg.DataError, "no rows"),
    ],
)
def test_a_batch_of_a_new_shape_is_refused_like_the_first(spoil, error, message):
    net = fg.MultiLayerNetwork([fg.EmbeddingSequence(9, 4), fg.Conv1D(5, 3, stride=2), fg.RnnOutput(3)], (1, None))
    net.train_batch(*steps_of(8, 25))
    before = net.params.copy()
    with pytest.raises(error, match=message):
        net.train_batch(*spoil(*steps_of(11, 29)))
    np.testing.assert_array_equal(net.params, before)
    x, y = steps_of(12, 31)
    assert net.score(x, y) == pytest.approx(net.train_batch(x, y), 1e-5)


@dataclass(frozen=True)
class Short(fg.Vertex):
    def output_shape(self, shape):
        if (shape[1] or 0) > 10:
            raise fg.ShapeError("It takes at most 10 steps.")
        return shape

    def forward(self, ctx, x):
        return x


def test_a_layer_may_refuse_a_length_that_its_program_could_take():
    net = fg.MultiLayerNetwork([Short(), fg.GlobalPool("avg"), fg.Output(3)], (2, None))
    net.train_batch(*batch((2, None), 6, 9))
    with pytest.raises(fg.ShapeError, match="at most 10 steps"):
        net.train_batch(*batch((2, None), 6, 11))


def test_batch_statistics_tie_no_program_to_the_sizes_of_another():
    layers = [fg.Conv2D(2, 1), fg.BatchNormalization(), fg.GlobalPool("avg"), fg.Output(3)]
    net = fg.MultiLayerNetwork(layers, (1, None, None))
    for height, width in [(9, 7), (8, 8), (10, 10), (11, 11), (12, 6)]:
        net.train_batch(RNG.normal(size=(6, 1, height, width)), np.arange(6) % 3)
    assert len(net.engine.runs.programs()) == 2  # for squares, and for others

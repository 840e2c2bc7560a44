"""Kernels work on raw addresses. Nothing that a user or a layer does may lead them outside their buffers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg
from tests.reliability.support import X, Y, network, snapshot, wide_network


@dataclass(frozen=True)
class Shifted(fg.Layer):
    """Reads its input so many elements further on."""

    shift: int = 0

    def forward(self, ctx, x):
        return fg.Flow(ctx.ops.compute(x.restride(x.shape, x.strides, self.shift) + 1), None, None)


@dataclass(frozen=True)
class Walking(fg.Layer):
    """Adds up one column per round, but goes on for `rounds` whatever the width."""

    rounds: int = 1

    def forward(self, ctx, x):
        total = ctx.ops.assign(ctx.ops.empty_like(x), 0)
        with ctx.ops.loop(self.rounds) as t:
            ctx.ops.add_to(total, x.restride((x.shape[0], self.rounds), x.strides)[:, t][:, None])
        return fg.Flow(total, None, None)


@pytest.mark.parametrize("layer", [Shifted(-1), Shifted(1), Shifted(2**40), Walking(5)], ids=str)
def test_a_layer_cannot_reach_outside_its_buffers(layer):
    with pytest.raises(fg.ShapeError, match=r"'0 forward'.*outside its buffer"):
        fg.MultiLayerNetwork([layer], input_shape=(4,)).predict(X)


def test_a_layer_may_use_the_whole_of_its_buffers():
    net = fg.MultiLayerNetwork([Shifted(0), Walking(4)], input_shape=(4,))
    np.testing.assert_array_equal(net.predict(X)[:, 0], X.sum(axis=1) + 4)


def test_the_flat_vectors_cannot_be_resized_or_replaced():
    net = network()
    expected, params = net.predict(X), net.params
    for owner, name in ((net, "params"), (net, "gradients"), (net.updater, "state")):
        with pytest.raises(ValueError, match="cannot resize"):
            getattr(owner, name).resize(1, refcheck=False)
        with pytest.raises(fg.ShapeError, match="length 3"):
            setattr(owner, name, np.zeros(3))
    with pytest.raises(fg.ConfigurationError, match="of this network"):
        net.updater = wide_network().updater
    net.params = params.copy()
    assert net.params is params
    np.testing.assert_array_equal(net.predict(X), expected)


def test_a_read_only_vector_is_never_written(tmp_path):
    np.save(tmp_path / "params.npy", network().params)
    mapped = np.load(tmp_path / "params.npy", mmap_mode="r")
    network(params=mapped).fit(X, Y)
    np.testing.assert_array_equal(mapped, network().params)


def test_threads_that_share_an_updater_each_get_their_own_steps():
    net = fg.MultiLayerNetwork([fg.Output(300)], input_shape=(300,), updater=fg.Sgd(0.5))

    def step_for(value):
        return np.unique(net.updater.update(np.full(net.n_params, value, np.float32))).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(step_for, range(200))) == [[value / 2] for value in range(200)]


def test_sizes_beyond_any_memory_are_refused():
    with pytest.raises(fg.UnsupportedError, match="no memory"):
        fg.MultiLayerNetwork([fg.Dense(2**30)], input_shape=(2**30,))
    padded = fg.MultiLayerNetwork([fg.Conv2D(2, 2, padding=2**27)], input_shape=(1, None, None))
    with pytest.raises(fg.UnsupportedError, match=r"no memory .* '0 forward'"):
        padded.predict(np.ones((1, 1, 3, 3)))
    with pytest.raises(fg.ConfigurationError, match="below"):
        network().iteration = 2**63
    net, whole = network(), network()
    net.fit(X, Y, batch_size=2**70)
    whole.fit(X, Y, batch_size=len(X))
    assert snapshot(net) == snapshot(whole)

"""rnn_time_step gives what predict gives, or is refused."""

from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg

rng = np.random.default_rng(0)
X = rng.normal(size=(3, 2, 12)).astype("float32")
MASK = rng.random((3, 12)) < 0.7
MASK[0, :3], MASK[1, 6:] = False, False


def chain(*layers, length=None, **options):
    return fg.MultiLayerNetwork(layers, (2, length), seed=0, **options)


def streamed(net, cuts, mask=None, x=X):
    parts = np.split(np.arange(12), cuts)
    return [net.rnn_time_step(x[..., steps], mask=None if mask is None else mask[:, steps]) for steps in parts]


def causal(**options):
    return fg.Conv1D(4, 3, padding="causal", activation="tanh", **options)


@dataclass(frozen=True)
class Demeaned(fg.Layer):
    def forward(self, ctx, x):
        return x - ctx.ops.sum(x, [2]) / x.shape[2]


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
@pytest.mark.parametrize(
    "layers",
    [
        [causal(), fg.Frozen(causal(dilation=4, groups=2)), fg.GRU(3)],
        [fg.MaxPool1D(3, 1, padding="causal"), fg.AvgPool1D(2, 1, padding="causal", dilation=2)],
    ],
    ids=["convolution", "pooling"],
)
def test_causal_windows_remember_earlier_calls(layers, mask):
    net = chain(*layers, fg.RnnOutput(2))
    for _ in range(2):
        got = np.concatenate(streamed(net, [1, 2, 7, 8], mask), axis=2)
        np.testing.assert_allclose(got, net.predict(X, mask=mask), atol=1e-5)
        net.rnn_clear_state()


def test_a_stream_of_differences_by_hand():
    net = fg.MultiLayerNetwork([fg.Conv1D(1, 2, padding="causal", has_bias=False)], (1, None))
    net.layers[0].filters(net.param_table["0_W"])[0, 0] = [-1, 1]
    assert [net.rnn_time_step([[value]]).item() for value in (1, 4, 9)] == [1, 3, 5]
    other = net.copy()
    other.rnn_set_state(0, net.rnn_get_state(0))
    assert other.rnn_time_step([[16]]).item() == 7


@pytest.mark.parametrize(
    "layers",
    [[fg.ZeroPadding1D((2, 0)), fg.Conv1D(4, 3)], [fg.Conv1D(4, 3, padding=2), fg.Cropping1D((0, 2))]],
    ids=["padded", "cropped"],
)
def test_causal_convolutions_as_pytorch_users_write_them(layers):
    net = chain(*layers, causal(), length=12)
    np.testing.assert_allclose(np.concatenate(streamed(net, [1, 2, 7]), axis=2), net.predict(X), atol=1e-5)


def test_a_stride_must_divide_each_call():
    net = chain(causal(stride=2), fg.MaxPool1D(3, 2, padding="causal"))
    first = net.rnn_time_step(X[..., :4])
    with pytest.raises(fg.UnsupportedError, match="with 3 step"):
        net.rnn_time_step(X[..., 4:7])
    np.testing.assert_allclose(np.concatenate([first, net.rnn_time_step(X[..., 4:])], 2), net.predict(X), atol=1e-5)


@pytest.mark.parametrize("summary", [fg.LastTimeStep(fg.LSTM(3)), *map(fg.GlobalPool, ["max", "avg", "pnorm"])])
def test_a_result_per_sequence_is_that_of_all_steps_so_far(summary):
    net, cuts = chain(summary, fg.Output(2)), [3, 6, 9, 12]
    for stop, got in zip(cuts, streamed(net, cuts[:-1], MASK), strict=True):
        np.testing.assert_allclose(got, net.predict(X[..., :stop], mask=MASK[:, :stop]), atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [fg.Conv1D(2, 3, padding="same", dilation=20), fg.SelfAttention(2), fg.ReverseTimeSeries(), Demeaned()],
    ids=lambda layer: type(layer).__name__,
)
def test_what_needs_whole_sequences_is_refused_by_name(layer):
    net = chain(layer, fg.RnnOutput(2))
    net.params = np.zeros(net.n_params)  # weights of 0 must not hide it
    with pytest.raises(fg.UnsupportedError, match=type(layer).__name__):
        net.rnn_time_step(X[..., 0])


def test_single_steps_with_a_mask_a_normalizer_and_channels_last():
    x, y = X.transpose(0, 2, 1) * 100 + 900, rng.normal(20, 5, (3, 12, 1))
    layers = [causal(), fg.LSTM(3), fg.RnnOutput(1, "identity", "mse")]
    net = fg.MultiLayerNetwork(layers, (None, 2), channels_last=True, seed=0)
    net.normalizer, net.normalizes = fg.Standardizer().fit(x.transpose(0, 2, 1), y.transpose(0, 2, 1)), True
    x[~MASK] = np.nan
    got = np.stack([net.rnn_time_step(x[:, t], mask=MASK[:, t]) for t in range(12)], axis=1)
    np.testing.assert_allclose(got, net.predict(x, mask=MASK, normalize=True), rtol=1e-5)

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flatgrad as fg
from flatgrad.core import winograd
from tests.layers.spatial.support import alone, assert_matches_torch, geometries, torch_padding
from tests.support import randomize

CHANNELS = st.integers(1, 5)


@pytest.fixture
def functional():
    return pytest.importorskip("torch", reason="PyTorch is not installed").nn.functional


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_matches_pytorch(rank, backend, functional):
    @settings(max_examples=15)
    @given(geometries(rank), CHANNELS, CHANNELS, st.booleans())
    def check(geometry, n_in, n_out, has_bias):
        sizes, window = geometry
        layer = getattr(fg, f"Conv{rank}D")(n_out, activation="tanh", has_bias=has_bias, **window)

        def reference(x, params):
            weights = params["W"].reshape(-1, n_in, n_out).permute(2, 1, 0) if rank == 1 else params["W"]
            padded = functional.pad(x, torch_padding(sizes, **window))
            convolve = getattr(functional, f"conv{rank}d")
            bias = params["b"][0] if has_bias else None
            return convolve(padded, weights, bias, window["stride"], 0, window["dilation"]).tanh()

        assert_matches_torch(layer, (n_in, *sizes), reference, backend)

    check()


@pytest.mark.parametrize("rank", [2, 3])
def test_transposed_convolution_matches_pytorch(rank, backend, functional):
    @settings(max_examples=15)
    @given(geometries(rank, transposed=True), CHANNELS, CHANNELS)
    def check(geometry, n_in, n_out):
        sizes, window = geometry

        def reference(x, params):
            weights = params["W"] if rank == 2 else params["W"].permute(4, 3, 0, 1, 2)
            convolve = getattr(functional, f"conv_transpose{rank}d")
            full = convolve(x, weights, None, window["stride"], dilation=window["dilation"])
            cuts = []
            for axis in reversed(range(rank)):
                if window["padding"] == "same":
                    excess = full.shape[2 + axis] - sizes[axis] * window["stride"][axis]
                    cuts += [int(excess / 2), excess - int(excess / 2)]
                else:
                    cuts += [window["padding"][axis]] * 2
            return functional.pad(full, [-cut for cut in cuts]) + params["b"].reshape(-1, *[1] * rank)

        assert_matches_torch(getattr(fg, f"Deconv{rank}D")(n_out, **window), (n_in, *sizes), reference, backend)

    check()


@pytest.mark.parametrize("separable", [False, True], ids=["depthwise", "separable"])
def test_channelwise_convolution_matches_pytorch(separable, backend, functional):
    @settings(max_examples=15)
    @given(geometries(2), CHANNELS, st.integers(1, 3))
    def check(geometry, n_in, multiplier):
        sizes, window = geometry
        options = {"depth_multiplier": multiplier, **window}

        def reference(x, params):
            weights = params["W"].permute(*((1, 0, 2, 3) if separable else (2, 3, 0, 1))).flatten(0, 1)[:, None]
            padded = functional.pad(x, torch_padding(sizes, **window))
            z = functional.conv2d(padded, weights, None, window["stride"], 0, window["dilation"], groups=n_in)
            return (functional.conv2d(z, params["pW"]) if separable else z) + params["b"].reshape(-1, 1, 1)

        layer = fg.SeparableConv2D(3, **options) if separable else fg.DepthwiseConv2D(**options)
        assert_matches_torch(layer, (n_in, *sizes), reference, backend)

    check()


def test_large_layers_match_pytorch(backend, functional):
    """Enough channels for whole vectors and a remainder, and a depthwise kernel too large to unroll."""

    def plain(x, params):
        return functional.conv2d(x, params["W"], params["b"][0])

    def depthwise(x, params):
        return functional.conv2d(x, params["W"].permute(2, 3, 0, 1), params["b"][0], 2, 3, groups=19)

    assert_matches_torch(fg.Conv2D(50, 5), (20, 12, 12), plain, backend)
    assert_matches_torch(fg.DepthwiseConv2D(7, 2, padding=3), (19, 9, 10), depthwise, backend)


@pytest.mark.parametrize(("sizes", "padding"), [((10, 10), 1), ((11, 13), 0), ((5, 15), 2)])
def test_winograds_convolution_matches_pytorch(sizes, padding, functional):
    def reference(x, params):
        return functional.conv2d(x, params["W"], params["b"][0], padding=padding)

    with mock.patch.object(winograd, "correlate", wraps=winograd.correlate) as correlate:
        assert_matches_torch(fg.Conv2D(129, 3, padding=padding), (131, *sizes), reference, "cpu")
    assert correlate.called


@pytest.mark.parametrize(("sizes", "stride"), [((3, 4), 1), ((7, 6), 2)])
def test_many_filters_on_few_positions(sizes, stride, backend, functional):
    def reference(x, params):
        return functional.conv2d(x, params["W"], params["b"][0], stride, 1)

    assert_matches_torch(fg.Conv2D(171, 3, stride=stride, padding=1), (173, *sizes), reference, backend)


@pytest.mark.parametrize(
    ("layout", "expected"), [("kernel_in_out", [1 * 10 + 3 * 1, 2 * 10 + 4 * 1]), ("out_in_kernel", [12, 34])]
)
def test_the_two_readings_of_1d_weights(layout, expected, backend):
    net = alone(fg.Conv1D(2, 2, has_bias=False, weight_layout=layout), (1, 2), backend)
    net.params = [1, 2, 3, 4]
    assert net.predict([[[10, 1]]]).ravel().tolist() == expected


def test_causal_outputs_do_not_see_the_future(backend):
    net = randomize(alone(fg.Conv1D(3, 3, dilation=2, padding="causal"), (2, None), backend))
    x = np.random.default_rng(0).normal(size=(2, 2, 9))
    np.testing.assert_allclose(net.predict(x[..., :4]), net.predict(x)[..., :4], atol=1e-12)


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (fg.Conv1D(4, 2), (3, 9), {"b": (1, 4), "W": (4, 3, 2, 1)}),
        (fg.Conv2D(4, (2, 5)), (3, 9, 9), {"b": (1, 4), "W": (4, 3, 2, 5)}),
        (fg.Conv3D(4, (1, 2, 5), has_bias=False), (3, 9, 9, 9), {"W": (4, 3, 1, 2, 5)}),
        (fg.Deconv2D(4, (2, 5)), (3, 9, 9), {"b": (1, 4), "W": (3, 4, 2, 5)}),
        (fg.Deconv3D(4, (1, 2, 5)), (3, 9, 9, 9), {"b": (1, 4), "W": (1, 2, 5, 4, 3)}),
        (fg.DepthwiseConv2D((1, 5), depth_multiplier=2), (3, 9, 9), {"b": (1, 6), "W": (1, 5, 3, 2)}),
        (
            fg.SeparableConv2D(4, (1, 5), depth_multiplier=2),
            (3, 9, 9),
            {"b": (1, 4), "W": (2, 3, 1, 5), "pW": (4, 6, 1, 1)},
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_parameters_have_dl4js_order_and_shapes(layer, shape, expected):
    net = fg.MultiLayerNetwork([layer], shape)
    assert [(key[2:], view.shape) for key, view in net.param_table.items()] == list(expected.items())
    net.params = np.arange(net.n_params)
    assert np.concatenate([view.ravel() for view in net.param_table.values()]).tolist() == net.params.tolist()


def test_starting_weights_follow_dl4js_fans():
    net = fg.MultiLayerNetwork([fg.Conv2D(64, 3, stride=2)], (32, 9, 9), seed=0)
    assert net.param_table["0_W"].std() == pytest.approx(math.sqrt(2 / (32 * 9 + 64 * 9 / 4)), rel=0.02)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (fg.Conv2D(4, 3, 2), (4, None, 4)),
        (fg.Conv2D(4, 3, 2, padding="same"), (4, None, 5)),
        (fg.Conv2D(4, 3, 2, padding="Valid", strict=True), (4, None, 4)),
        (fg.Deconv2D(4, 3, 2, padding=1), (4, None, 17)),
        (fg.Deconv2D(4, 3, 2, padding="same"), (4, None, 18)),
    ],
)
def test_open_sizes_stay_open(layer, expected):
    assert fg.MultiLayerNetwork([layer], (3, None, 9)).output_shape == expected


def test_a_frozen_convolution_passes_the_gradient_on(backend):
    x, error = np.random.default_rng(0).normal(size=(2, 2, 3, 5))
    layer = fg.Conv1D(3, 3, padding="same")
    plain, frozen = (randomize(alone(each, (3, 5), backend)) for each in (layer, fg.Frozen(layer)))
    np.testing.assert_allclose(frozen.backpropagate(x, error), plain.backpropagate(x, error))
    assert not frozen.gradients.any()

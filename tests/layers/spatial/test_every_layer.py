"""What holds for every layer over sequences, images and volumes."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.backends.cpu import jit
from tests.layers.spatial.support import alone, chain, normal
from tests.support import check_gradients, check_input_gradient, randomize

SEQUENCE, IMAGE, VOLUME = (2, 9), (2, 6, 8), (2, 4, 5, 4)

# Layers whose windows start at the same place however long the input is.
ALIGNED = [
    (fg.Conv1D(3, 3, activation="tanh"), SEQUENCE),
    (fg.Conv1D(3, 2, 2, padding=2, weight_layout="out_in_kernel"), SEQUENCE),
    (fg.Conv1D(3, 4, padding="same"), SEQUENCE),
    (fg.Conv1D(3, 2, 2, dilation=2, padding="causal"), SEQUENCE),
    (fg.Conv2D(3, (3, 2), (2, 1), padding=(0, 2), activation="tanh"), IMAGE),
    (fg.Conv3D(3, 2, padding="same", activation="sigmoid"), VOLUME),
    (fg.Deconv2D(3, (3, 2), (2, 3), padding=(1, 0), activation="tanh"), IMAGE),
    (fg.Deconv2D(3, 4, 2, padding="same"), IMAGE),
    (fg.Deconv3D(3, (3, 2, 2), (1, 2, 1)), VOLUME),
    (fg.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="tanh"), IMAGE),
    (fg.SeparableConv2D(3, 2, 2, depth_multiplier=2, activation="tanh"), IMAGE),
    (fg.MaxPool1D(3, 1, padding="same"), SEQUENCE),
    (fg.MaxPool2D(2), IMAGE),
    (fg.MaxPool3D(2, 1, padding=1), VOLUME),
    (fg.AvgPool1D(3, 2, padding=1), SEQUENCE),
    (fg.AvgPool2D(3, 1, padding="same", count_include_pad=True), IMAGE),
    (fg.AvgPool3D(2), VOLUME),
    (fg.PNormPool1D(2, padding=1, p=3), SEQUENCE),
    (fg.PNormPool2D(2, 1), IMAGE),
    *[(fg.GlobalPool(kind), shape) for kind in ("max", "avg", "sum", "pnorm") for shape in (SEQUENCE, IMAGE)],
    (fg.Upsampling1D(3), SEQUENCE),
    (fg.Upsampling2D((2, 3)), IMAGE),
    (fg.Upsampling3D(), VOLUME),
    (fg.ZeroPadding1D((2, 1)), SEQUENCE),
    (fg.ZeroPadding2D(((0, 1), 2)), IMAGE),
    (fg.ZeroPadding3D(1), VOLUME),
    (fg.Cropping1D((1, 1)), SEQUENCE),
    (fg.Cropping2D(((0, 1), 1)), IMAGE),
    (fg.Cropping3D((0, (1, 0), 0)), VOLUME),
    (fg.SpaceToDepth(2), IMAGE),
    (fg.LocalResponseNormalization(n=3, alpha=0.3), (4, 6, 8)),
    (fg.PReLU((2, 3)), IMAGE),
]
CASES = [
    *ALIGNED,
    (fg.Conv2D(3, 3, 2, padding="same"), IMAGE),
    (fg.Conv2D(3, (1, 3), (3, 1), padding="same"), IMAGE),
    (fg.Deconv2D(3, (1, 3), (4, 1), padding="same"), IMAGE),
    (fg.AvgPool1D(2, 5, padding="same"), SEQUENCE),
    (fg.Conv1D(3, 3, dropout=0.3, weight_noise=fg.WeightNoise(fg.initializers.Normal(0, 0.1))), SEQUENCE),
    (fg.SpaceToBatch((2, 3), padding=(0, (1, 0))), IMAGE),
    (fg.BatchNormalization(), IMAGE),
    (fg.BatchNormalization(), VOLUME),
    (fg.PReLU(), IMAGE),
]


def over(cases):
    return pytest.mark.parametrize(("layer", "shape"), cases, ids=[type(layer).__name__ for layer, _ in cases])


def real_part(shape):
    """A corner of an input, whose sizes are even so that blocks fit."""
    return (slice(None), *(slice((size - 1) // 2 * 2) for size in shape[1:]))


def padding_mask(rows, shape):
    """The first example fills only its `real_part`."""
    mask = np.ones((rows, *shape[1:]))
    mask[0] = 0
    mask[0][real_part(shape)[1:]] = 1
    return mask


@over(CASES)
@pytest.mark.parametrize("masking", ["none", "positions", "examples"])
def test_gradients_match_finite_differences(layer, shape, masking, backend):
    # The first layer makes the gradient at the input count in training too, where batch statistics and noise apply.
    mixer = getattr(fg, f"Conv{len(shape) - 1}D")(shape[0], 1)
    net = randomize(chain([mixer, layer, fg.LossLayer()], shape, backend))
    x = normal(3, *shape)
    mask = {"none": None, "positions": padding_mask(3, shape), "examples": [1, 0, 1]}[masking]
    y = normal(*net.predict(x, mask=mask).shape, seed=2)
    check_gradients(net, x, y, samples=4, mask=mask)
    check_input_gradient(net, x, y, samples=6, mask=mask)


@over([case for case in CASES if hasattr(case[0], "dilation")])
def test_gradients_match_finite_differences_with_dl4js_masks(layer, shape, backend):
    net = randomize(chain([layer, fg.LossLayer()], shape, backend, dl4j_masks=True))
    x, y, mask = normal(3, *shape), normal(3, *net.output_shape, seed=2), padding_mask(3, shape)
    if net.n_params:
        check_gradients(net, x, y, samples=4, mask=mask)
    check_input_gradient(net, x, y, samples=6, mask=mask)


@over(ALIGNED)
def test_masked_padding_changes_neither_output_nor_gradient(layer, shape, backend):
    pooling = [] if isinstance(layer, fg.GlobalPool) else [fg.GlobalPool("avg")]
    open_shape = (shape[0], *[None] * len(shape[1:]))
    net = randomize(chain([layer, *pooling, fg.Output(2)], open_shape, backend))
    real, mask = (slice(None), *real_part(shape)), padding_mask(1, shape)
    padded = np.where(mask[:, None], normal(1, *shape), 50)

    score, gradients = net.compute_gradients(padded[real], [1]), net.gradients.copy()
    assert net.compute_gradients(padded, [1], mask=mask) == pytest.approx(score)
    np.testing.assert_allclose(net.gradients, gradients, atol=1e-12)
    np.testing.assert_allclose(net.predict(padded, mask=mask), net.predict(padded[real]), atol=1e-12)
    expected = np.zeros_like(padded)
    expected[real] = net.input_gradient(padded[real], [1])
    np.testing.assert_allclose(net.input_gradient(padded, [1], mask=mask), expected, atol=1e-12)


@pytest.mark.parametrize("padding", [0, 3, "same", "causal"])
def test_padding_in_front_of_a_sequence_changes_nothing_at_stride_one(padding, backend):
    layers = [fg.Conv1D(3, 3, padding=padding), fg.MaxPool1D(2, 1), fg.ZeroPadding1D(1), fg.GlobalPool("avg")]
    net, x = randomize(chain(layers, (2, None), backend)), normal(1, 2, 9)
    mask = [[0, 0, 0, 1, 1, 1, 1, 1, 0]]
    np.testing.assert_allclose(net.predict(x, mask=mask), net.predict(x[..., 3:8]), atol=1e-12)


@pytest.mark.parametrize(
    ("layer", "in_dl4j", "here"),
    [
        (fg.Conv1D(1, 2), [3, 6, 12, 24], [3, 6, 0, 0]),
        (fg.Conv1D(1, 2, padding="same"), [3, 6, 12, 24, 16], [3, 6, 4, 0, 0]),
        (fg.MaxPool1D(2), [2, 8], [2, 0]),
        (fg.AvgPool1D(2, padding="same"), [1.5, 6, 16], [1.5, 4, 0]),
    ],
)
def test_dl4js_masks_let_padding_into_windows_and_outputs(layer, in_dl4j, here, backend):
    for dl4j_masks, expected in [(True, in_dl4j), (False, here)]:
        net = alone(layer, (1, 5), backend, dl4j_masks=dl4j_masks)
        net.params = [0, 1, 1][: net.n_params]
        assert net.predict([[[1, 2, 4, 8, 16]]], mask=[[1, 1, 1, 0, 0]]).ravel().tolist() == expected


@pytest.mark.parametrize(("stride", "expected"), [(2, [0, 2, 4]), (3, [1, 4]), (6, [2])])
def test_same_centers_windows_that_leave_cells_over_as_dl4j_does(stride, expected, backend):
    net = alone(fg.MaxPool1D(1, stride, padding="same"), (1, 6), backend)
    assert net.predict([[range(6)]]).ravel().tolist() == expected


def test_new_batch_sizes_and_lengths_need_no_new_kernels():
    layers = [fg.Conv1D(4, 3, 2, padding="same"), fg.MaxPool1D(2), fg.AvgPool1D(3, 1), fg.GlobalPool(), fg.Output(2)]
    net, counts = chain(layers, (3, None), "cpu"), []
    # The first two are one of each kind: a batch of one, and windows that leave a step over, have kernels of their own.
    for rows, steps in [(8, 24), (1, 30), (5, 19), (70, 101), (1, 47), (3, 58)]:
        net.compute_gradients(normal(rows, 3, steps), np.zeros(rows), mask=np.ones((rows, steps)))
        counts.append(len(jit._addresses))
    assert len(set(counts[1:])) == 1


def test_a_convolution_does_not_copy_its_windows():
    net, x = chain([fg.Conv2D(8, 7, padding="same"), fg.CnnLoss()], (8, 24, 24), "cpu"), normal(64, 8, 24, 24)
    net.input_gradient(x[:2], x[:2])
    tracemalloc.start()
    net.backpropagate(x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes < peak < 10 * x.nbytes  # the windows alone would take 49 times the input


def test_dl4js_masks_leave_the_values_of_images_alone(backend):
    net = randomize(chain([fg.Conv2D(2, 2), fg.MaxPool2D(2), fg.Upsampling2D(2)], IMAGE, backend, dl4j_masks=True))
    x = normal(2, *IMAGE)
    np.testing.assert_array_equal(net.predict(x, mask=padding_mask(2, IMAGE)), net.predict(x))


@over([case for case in CASES if case[0].dropout is None])
def test_channels_last_is_only_a_transposition(layer, shape, backend):
    first = randomize(alone(layer, shape, backend))
    last = alone(layer, (*shape[1:], shape[0]), backend, channels_last=True, params=first.params)
    x, mask = normal(2, *shape), padding_mask(2, shape)
    y = first.predict(x, mask=mask)
    error = normal(*y.shape, seed=2)
    x_last, y_last, error_last = (np.moveaxis(array, 1, -1) for array in (x, y, error))
    np.testing.assert_allclose(last.predict(x_last, mask=mask), y_last, atol=1e-12)
    if not layer.changes_batch:
        dx = first.backpropagate(x, error, training=True)
        np.testing.assert_allclose(
            last.backpropagate(x_last, error_last, training=True), np.moveaxis(dx, 1, -1), atol=1e-10
        )
        np.testing.assert_allclose(last.gradients, first.gradients, atol=1e-10)


@over(CASES)
def test_a_description_survives_copying_and_shows_in_the_summary(layer, shape):
    net = fg.MultiLayerNetwork([layer], shape)
    assert replace(layer) == layer
    assert hash(replace(layer)) == hash(layer)
    row = net.summary().splitlines()[2]
    assert type(layer).__name__ in row
    assert str(net.output_shape) in row


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (fg.Conv2D(2, 3), (64,), "takes images .* Unflatten"),
        (fg.Conv2D(2, 3), (8, 8), r"single channel, use the shape \(1, 8, 8\)"),
        (fg.Conv1D(2, 3), (1, 8, 8), "takes sequences"),
        (fg.Conv3D(2, 3), (None, 8, 8, 8), "takes volumes"),
        (fg.Conv2D(2, 3, dilation=4), (1, 8, 9), r"spans \(9, 9\), which does not fit into an input of size \(8, 9\)"),
        (fg.MaxPool2D(2, strict=True), (1, 8, 9), "strict"),
        (fg.Deconv2D(2, 2, padding=2), (1, 2, 2), "cuts away the whole result"),
        (fg.GlobalPool(), (8,), "takes sequences"),
        (fg.GlobalPool(axes=3), (2, 8), "axes 1 to 2 only"),
        (fg.Cropping2D(4), (1, 8, 9), "leaves nothing"),
        (fg.SpaceToDepth(2), (1, 8, 9), "cannot be cut into blocks"),
        (fg.SpaceToBatch(3, padding=1), (1, 8, 7), r"size \(10, 9\) cannot be cut"),
        (fg.LocalResponseNormalization(), (2, 8), "takes images"),
    ],
)
def test_shape_errors_name_the_layer(layer, shape, message):
    with pytest.raises(fg.ShapeError, match=rf"Layer '0' \({type(layer).__name__} 'culprit'\): .*{message}"):
        fg.MultiLayerNetwork([replace(layer, name="culprit")], shape)


def test_an_open_size_is_checked_for_each_batch(backend):
    net = chain([fg.Conv2D(2, 3), fg.MaxPool2D(2)], (1, None, None), backend)
    assert net.predict(np.zeros((2, 1, 4, 7))).shape == (2, 2, 1, 2)
    with pytest.raises(fg.ShapeError, match=r"Layer '1' \(MaxPool2D\).*size \(1, 5\)"):
        net.predict(np.zeros((2, 1, 3, 7)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fg.Conv2D(2, 0), "Conv2D's kernel_size must be a whole number of at least 1, but is 0"),
        (lambda: fg.Conv2D(2, (3, 3, 3)), "kernel_size must be one number, or 2"),
        (lambda: fg.Conv2D(2, 3, "relu"), "stride must be a whole number .* 'relu'"),
        (lambda: fg.Conv2D(2, 3, padding=-1), "padding must be a whole number of at least 0"),
        (lambda: fg.Conv2D(2, 3, padding="causal"), "Choose one of: valid, same\\."),
        (lambda: fg.Conv2D(2, 3, padding="same", strict=True), "strict=True needs padding in numbers"),
        (lambda: fg.Conv1D(2, 3, weight_layout="new"), "out_in_kernel, kernel_in_out"),
        (lambda: fg.DepthwiseConv2D(3, depth_multiplier=0), "depth_multiplier"),
        (lambda: fg.PNormPool2D(2, p=0), "PNormPool2D's p"),
        (lambda: fg.GlobalPool("median"), "max, avg, sum, pnorm"),
        (lambda: fg.GlobalPool(axes=(0, 2)), "axes must be a whole number of at least 1"),
        (lambda: fg.ZeroPadding2D((1, 2, 3, 4)), r"\(before, after\) pair for each of 2 axes"),
        (lambda: fg.Upsampling2D(1.5), "Upsampling2D's size"),
        (lambda: fg.LocalResponseNormalization(beta=-1), "beta"),
    ],
)
def test_bad_settings_fail_at_once(build, message):
    with pytest.raises(fg.ConfigurationError, match=message):
        build()

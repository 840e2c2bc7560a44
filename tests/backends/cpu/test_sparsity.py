"""Products that skip the zeros behind max pooling: when they are chosen, and that their values are right."""

from unittest import mock

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.backends.cpu.plan_gemm_variants import SkippingGemm

POOLS = {
    "2 x 2": (fg.MaxPool2D(2), lambda nn: nn.MaxPool2d(2)),
    "overlapping": (fg.MaxPool2D(3, stride=2), lambda nn: nn.MaxPool2d(3, 2)),
    "global": (fg.GlobalPool("max"), lambda nn: nn.AdaptiveMaxPool2d(1)),
}


def gradients(layers, channels=24, batch=5, **options):
    """The network, its batch, and how many products skipped zeros."""
    layers = [fg.Conv2D(channels, 1), *layers, fg.Output(3, activation="identity", loss="mse")]
    net = fg.MultiLayerNetwork(layers, (2, 11, 12), seed=0, **options)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(batch, 2, 11, 12)), rng.normal(size=(batch, 3))
    with mock.patch.object(SkippingGemm, "plan_stages", autospec=True, side_effect=SkippingGemm.plan_stages) as spy:
        net.compute_gradients(x, y)
    return net, x, y, spy.call_count


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(("activation", "padding", "filters"), [("relu", 0, 21), ("tanh", 1, 80), ("identity", 0, 130)])
def test_gradients_behind_max_pooling_match_pytorch(pool, activation, padding, filters):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    nn, (ours, theirs) = torch.nn, POOLS[pool]
    convolution = fg.Conv2D(filters, 3, padding=padding, activation=activation)
    net, x, y, skipping = gradients([convolution, ours], channels=40, batch=40, dtype="float64")
    assert skipping == 2

    function = {"relu": nn.ReLU, "tanh": nn.Tanh, "identity": nn.Identity}[activation]
    model = nn.Sequential(
        nn.Conv2d(2, 40, 1), nn.Conv2d(40, filters, 3, padding=padding), function(), theirs(nn)
    ).double()
    for layer in range(2):
        model[layer].weight.data = torch.tensor(np.array(net.param_table[f"{layer}_W"]))
        model[layer].bias.data = torch.tensor(np.array(net.param_table[f"{layer}_b"])[0])
    weights, bias = (torch.tensor(np.array(net.param_table[key])) for key in ("3_W", "3_b"))
    ((model(torch.tensor(x)).flatten(1) @ weights + bias - torch.tensor(y)) ** 2).mean(1).sum().backward()
    for layer in range(2):
        np.testing.assert_allclose(net.gradient_table[f"{layer}_W"], model[layer].weight.grad, atol=1e-9)


def test_they_match_finite_differences_on_platforms_without_pytorch():
    layers = [fg.Conv2D(50, 3, activation="tanh"), fg.MaxPool2D(2)]
    (double, x, y, skipping), single = (gradients(layers, batch=37, dtype=dtype) for dtype in ("float64", "float32"))
    assert (skipping, single[-1]) == (2, 2)
    np.testing.assert_allclose(single[0].gradients, double.gradients, atol=1e-4 * np.abs(double.gradients).max())
    fg.check_gradients(double, x, y)


@pytest.mark.parametrize(
    "after",
    [[fg.Dropout(0.1)], [fg.AvgPool2D(2)], [fg.MaxPool2D((1, 2))], [fg.BatchNormalization(), fg.MaxPool2D(2)]],
    ids=["dropout", "mean", "pairs", "normalized"],
)
def test_gradients_that_may_be_dense_are_multiplied_in_tiles(after):
    assert gradients([fg.Conv2D(20, 3, activation="relu"), *after])[-1] == 0


def test_threads_change_no_bit():
    layers = [fg.Conv2D(50, 3, activation="relu"), fg.MaxPool2D(2)]
    first, *others = (gradients(layers, batch=37, threads=threads) for threads in (1, 2, 7, 32))
    assert first[-1] == 2
    assert all(np.array_equal(first[0].gradients, other[0].gradients) for other in others)

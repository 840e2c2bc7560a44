import numpy as np
import pytest

import flatgrad as fg

RNG = np.random.default_rng(0)


def identity(shape, channels_last=True):
    return fg.MultiLayerNetwork([fg.ActivationLayer("identity")], shape, channels_last=channels_last)


def standardized(x):
    axes = tuple(range(x.ndim - 1))
    return (x - x.mean(axes)) / x.std(axes)


@pytest.mark.parametrize("shape", [(5, 3), (3, 3), (4, 5, 3), (3, 3, 3)])
@pytest.mark.parametrize("assigned_first", [False, True])
def test_a_scaler_takes_the_layout_of_its_network(tmp_path, shape, assigned_first):
    x, net = RNG.normal([0, 10, 100], [1, 2, 30], (20, *shape)), identity(shape)
    net.normalizer = fg.Standardizer() if assigned_first else fg.Standardizer().fit(x)
    if assigned_first:
        net.normalizer.fit(x)
    np.testing.assert_allclose(net.predict(x, normalize=True), standardized(x), atol=1e-4)
    np.testing.assert_allclose(net.normalizer.transform(x), standardized(x))
    np.testing.assert_allclose(net.normalizer.inverse_transform(standardized(x)), x)
    fg.save(net, tmp_path / "a.zip")
    np.testing.assert_allclose(fg.load(tmp_path / "a.zip").predict(x, normalize=True), standardized(x), atol=1e-4)


@pytest.mark.parametrize(("steps", "told"), [(5, None), (3, False)])
def test_it_may_still_be_fitted_channels_first(steps, told):
    x, net = RNG.normal([0, 10, 100], [1, 2, 30], (20, steps, 3)), identity((steps, 3))
    net.normalizer = fg.Standardizer().fit(x.transpose(0, 2, 1), channels_last=told)
    np.testing.assert_allclose(net.predict(x, normalize=True), standardized(x), atol=1e-4)


def test_masked_batches_of_several_lengths():
    batches = [fg.Batch(RNG.random((4, n, 3)), mask=np.arange(n) < np.full((4, 1), 2)) for n in (3, 6)]
    net = identity((None, 3))
    net.normalizer = fg.MinMaxScaler().fit(iter(batches))
    np.testing.assert_array_equal(net.normalizer.max, np.max([batch.x[:, :2] for batch in batches], (0, 1, 2)))

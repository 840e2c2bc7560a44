import pickle

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import flatgrad as fg
from flatgrad.data.image_transforms import Placement, recoloured

RNG = np.random.default_rng(0)


def warped(image, degrees, scale, size, **how):
    warps = np.radians([degrees]), np.array([scale])
    corner = (np.array([image.shape]) - size) // 2
    placement = Placement(np.array([size, size]), corner, np.zeros((1, 2), bool), warps)
    return placement.apply(image[None, ..., None], mirror=False, **how)[0, ..., 0]


def test_rotation_and_scale_are_pillows():
    image = RNG.random((16, 16), np.float32)
    turned = np.asarray(Image.fromarray(image).rotate(25, Image.Resampling.BILINEAR))
    np.testing.assert_allclose(warped(image, 25, 1, 8, interpolate=True), turned[4:12, 4:12], atol=1e-5)
    doubled = np.asarray(Image.fromarray(image).resize((32, 32), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(warped(image, 0, 2, 16, interpolate=True), doubled[8:24, 8:24], atol=1e-5)


def test_colours_change_as_in_pillow():
    image = RNG.integers(256, size=(6, 6, 3), dtype=np.uint8)
    for index, enhancer in enumerate((ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)):
        factors = np.where(np.arange(4) == index, 1.4, [1, 1, 1, 0])[:, None]
        expected = np.asarray(enhancer(Image.fromarray(image)).enhance(1.4))
        np.testing.assert_allclose(recoloured(image[None], *factors)[0], expected, atol=1.3)
    third = recoloured(image[None], *np.array([[1], [1], [1], [1 / 3]]))[0]
    np.testing.assert_allclose(third, np.roll(image, 1, -1), atol=1e-3)


@pytest.mark.parametrize("warp", [{}, {"rotate": 40, "scale": 0.3}])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_mask_moves_with_its_image_and_keeps_its_classes(warp, channels_last):
    masks = RNG.choice([3, 7], (20, 3, 4)).repeat(6, 1).repeat(6, 2)
    x = np.expand_dims(masks, -1 if channels_last else 1).astype(np.float32)
    options = {"padding": 3, "crop": (16, 20), "flip_vertically": True, "channels_last": channels_last} | warp
    (batch,) = fg.Augmented(x, masks, label_mask=masks == 7, seed=0, **options)
    assert batch.y.dtype == masks.dtype
    assert set(batch.y.ravel()) == {3, 7}
    # Of four blended pixels, the nearest has at least a quarter of the weight.
    assert np.abs(batch.x.squeeze() - batch.y).max() <= (3 if warp else 0)
    np.testing.assert_array_equal(batch.label_mask, batch.y == 7)


def test_a_target_image_moves_exactly_as_its_input():
    x = RNG.random((4, 2, 8, 8), np.float32)
    (batch,) = fg.Augmented(x, x, rotate=30, padding=2)
    np.testing.assert_array_equal(batch.x, batch.y)
    with pytest.raises(fg.ShapeError, match="height and width of their images"):
        list(fg.Augmented(x, x[:, 0, :4]))


def network(shape, seed=0, **options):
    return fg.MultiLayerNetwork([fg.GlobalPool("avg"), fg.Output(3)], shape, seed=seed, **options)


def test_layout_and_seed_are_the_networks():
    x, y = RNG.random((12, 3, 6, 6)), np.arange(12) % 3
    first, last = network((3, 4, 4)), network((4, 4, 3), channels_last=True)
    other = network((3, 4, 4), seed=1, params=first.params.copy())
    for net in (first, last, other):
        data = fg.Augmented(np.moveaxis(x, 1, -1) if net is last else x, y, crop=4, rotate=10, saturation=0.5)
        net.fit(data, batch_size=6, epochs=2)
    assert first.iteration == 4
    np.testing.assert_allclose(first.params, last.params, atol=1e-6)
    assert np.abs(first.params - other.params).max() > 1e-5


def test_scoring_only_crops_the_centre():
    x, y, net = RNG.random((12, 3, 6, 6)), np.arange(12) % 3, network((3, 4, 4))
    data = fg.Augmented(x, y, crop=4, padding=2, rotate=30, brightness=0.5)
    np.testing.assert_allclose(net.predict(data), net.predict(x[..., 1:5, 1:5]), atol=1e-6)
    assert net.score(data) == pytest.approx(net.score(x[..., 1:5, 1:5], y))


@pytest.mark.parametrize("codes", [np.arange(2), np.arange(2.0), np.eye(2)])
def test_a_split_keeps_copies_together_and_the_shares_of_classes(codes):
    x = np.tile(RNG.random((10, 1, 2, 2)), (2, 1, 1, 1))
    training, validation = fg.Augmented(x, codes[np.arange(20) % 2]).split(0.2, seed=0)
    assert np.unique(validation.y, axis=0, return_counts=True)[1].tolist() == [2, 2]
    assert not np.isin(validation.x, training.x).any()


def test_a_pickle_without_the_newer_settings_works():
    old = pickle.loads(pickle.dumps(fg.Augmented(np.ones((4, 1, 2, 2)), np.arange(4), 2)))
    for name in ("rotate", "scale", "brightness", "contrast", "saturation", "hue", "label_mask"):
        delattr(old, name)
    assert [batch.x.sum() for batch in old] == [8, 8]


@pytest.mark.parametrize("setting", [{"rotate": -5}, {"scale": 1}, {"scale": (2, 1)}, {"hue": 0.6}, {"crop": 1.5}])
def test_settings_are_checked(setting):
    with pytest.raises(fg.ConfigurationError, match=next(iter(setting))):
        fg.Augmented(np.ones((4, 1, 2, 2)), np.arange(4), **setting)

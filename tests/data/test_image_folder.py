import shutil

import numpy as np
import pytest
from PIL import Image

import flatgrad as fg
from flatgrad.auto.sources import ReadOptions, Wanted, open_data


def save(root, images, names):
    for index, (pixels, name) in enumerate(zip(images, names, strict=True)):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name / f"{index:03}.{'tif' if pixels.dtype.kind == 'f' else 'png'}")
    return root


def network(shape=(3, 4, 6), classes=3, **options):
    layers = [fg.Dense(8, "relu"), fg.Output(classes, dropout=0.2)]
    return fg.MultiLayerNetwork(layers, shape, updater=fg.Adam(0.01), seed=0, **options)


PIXELS = np.random.default_rng(0).integers(256, size=(21, 4, 6, 3), dtype=np.uint8)
CLASSES = np.arange(21) // 7


@pytest.fixture
def root(tmp_path):
    return save(tmp_path / "photos", PIXELS, np.array(["2", "10", "cat"])[CLASSES])


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_folder_trains_predicts_and_is_scored_as_its_pixels_are(root, channels_last):
    x = PIXELS if channels_last else np.moveaxis(PIXELS, -1, 1)
    order = np.r_[7:14, 0:7, 14:21]  # of the paths: "10" comes before "2"
    net, twin = (network(x.shape[1:], channels_last=channels_last) for _ in range(2))
    photos = fg.ImageFolder(root, shape=(3, 4, 6))
    net.fit(photos, epochs=3, batch_size=8)
    twin.fit(x[order] / 255, CLASSES[order], epochs=3, batch_size=8)
    np.testing.assert_allclose(net.params, twin.params, atol=1e-5)
    np.testing.assert_allclose(net.predict(photos), twin.predict(x[order] / 255), atol=1e-5)
    assert net.score(photos) == pytest.approx(twin.score(x / 255, CLASSES), abs=1e-5)
    assert fg.evaluate(net, photos).accuracy == (twin.predict(x / 255).argmax(1) == CLASSES).mean()
    assert net.metadata["class_names"] == photos.class_names == ["2", "10", "cat"]


def test_a_test_folder_goes_by_the_models_classes(root):
    net = network()
    net.fit(fg.ImageFolder(root))
    expected = net.score(np.moveaxis(PIXELS[7:], -1, 1), CLASSES[7:])
    shutil.rmtree(root / "2")
    (root / "cat").rename(root / "Cat")
    assert net.score(fg.ImageFolder(root)) == pytest.approx(expected)
    del net.metadata["class_names"]
    with pytest.raises(fg.DataError, match=r"no class names.*class_names="):
        fg.evaluate(net, fg.ImageFolder(root))
    assert net.score(fg.ImageFolder(root, class_names=["2", "10", "cat"])) == pytest.approx(expected)
    with pytest.raises(fg.DataError, match=r"tells 3 classes apart.*has 2"):
        network().fit(fg.ImageFolder(root))


def test_a_whole_test_folder_does_not_show_the_order_either(root):
    with pytest.raises(fg.DataError, match="no class names"):
        network().score(fg.ImageFolder(root))


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("uint16", 0, 1023), ("uint16", 30000, 30100), ("float32", 0, 1), ("float32", -8, 500)]
)
def test_deep_images_keep_their_levels_and_the_scale_of_training(tmp_path, dtype, low, high):
    values = np.linspace(low, high, 96).astype(dtype).reshape(4, 4, 6)
    net = fg.MultiLayerNetwork([fg.ActivationLayer("identity"), fg.Output(2)], (1, 4, 6), seed=0)
    net.fit(fg.ImageFolder(save(tmp_path / "train", values, "aabb")))
    fg.save(net, tmp_path / "model.zip")
    net, dark = fg.load(tmp_path / "model.zip"), save(tmp_path / "new", values[:1], "a")
    expected = (values[:1, None].astype(float) - low) / (high - low)
    np.testing.assert_allclose(net.activations(fg.ImageFolder(dark), 0), expected, atol=1e-6)
    (batch,) = open_data(dark, ReadOptions(), net.metadata).batches(Wanted.by(net))
    np.testing.assert_allclose(batch.x / 255, expected, atol=1e-6)


def test_copies_stay_on_one_side_whatever_their_format(root):
    for path in list(root.glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    training, validation = fg.ImageFolder(root).split(0.3, seed=1)
    assert not {path.stem for path in training.files} & {path.stem for path in validation.files}
    assert np.bincount(validation.labels).tolist() == [4, 4, 4]
    source = open_data(root, ReadOptions(), {})
    with source.split(Wanted(source.study(None, None)), 0.3, 0) as data:
        assert not set(map(bytes, data.training.x)) & set(map(bytes, data.validation.x))
        assert [len(part.x) for part in data] == [30, 12, 42]


def test_validation_split_holds_out_what_split_does(root):
    net, twin, photos = network(), network(), fg.ImageFolder(root)
    history = net.fit(fg.Augmented(photos, rotate=10), epochs=2, validation_split=0.3, metrics=["accuracy"])
    training, validation = photos.split(0.3, seed=0)
    twin.fit(fg.Augmented(training, rotate=10), epochs=2)
    np.testing.assert_array_equal(net.params, twin.params)
    assert history.validation_scores[-1] == pytest.approx(twin.score(validation))
    assert history.metrics["validation_accuracy"][-1] == pytest.approx(fg.evaluate(twin, validation).accuracy)


@pytest.mark.parametrize("plan", [{}, {"validation_split": 0.2, "steps_per_epoch": 3}])
@pytest.mark.parametrize("steps", [3, 4])
@pytest.mark.parametrize("augmented", [False, True])
def test_a_run_goes_on_from_a_checkpoint_as_if_unbroken(root, tmp_path, steps, augmented, plan):
    def data(folder):
        photos = fg.ImageFolder(folder, batch_size=9)
        return fg.Augmented(photos, padding=1, rotate=20, hue=0.1) if augmented else photos

    whole = network()
    whole.fit(data(root), epochs=3, **plan)
    network().fit(data(root), max_steps=steps, callbacks=[fg.Checkpoint(tmp_path / "run")], **plan)
    net = fg.load(fg.Checkpoint.latest(tmp_path / "run"))
    net.fit(data(root.rename(tmp_path / "moved")), epochs=3 - net.epoch, **plan)
    assert net.iteration == 9
    np.testing.assert_array_equal(net.params, whole.params)


def test_a_loop_gets_the_files_in_order(root):
    batches = list(fg.ImageFolder(root / "cat", shape=(4, 6, 3), batch_size=4, bgr=True))
    assert [(len(batch.x), batch.y) for batch in batches] == [(4, None), (3, None)]
    np.testing.assert_array_equal(np.concatenate([batch.x for batch in batches]), PIXELS[14:, ..., ::-1])


def test_a_broken_file_is_named_from_its_thread(root):
    (root / "cat" / "z.png").write_bytes((root / "cat" / "020.png").read_bytes()[:60])
    with pytest.raises(fg.FormatError, match=r"z\.png cannot be read"):
        network().predict(fg.ImageFolder(root))


def test_a_network_from_elsewhere_is_told_of_raw_pixels(root):
    net = network()
    net.fit(np.moveaxis(PIXELS, -1, 1) / 255, CLASSES)
    with pytest.warns(fg.FlatgradWarning, match="no normalizer, so it gets pixels from 0 to 255"):
        net.predict(fg.ImageFolder(root))


def test_a_normalizer_is_fitted_on_a_folder_and_applied(root):
    net, photos = network((4, 6, 3), channels_last=True), fg.ImageFolder(root)
    net.normalizer = fg.Standardizer().fit(photos)
    net.fit(photos)
    np.testing.assert_allclose(net.normalizer.mean, PIXELS.mean((0, 1, 2)))
    assert net.normalizes

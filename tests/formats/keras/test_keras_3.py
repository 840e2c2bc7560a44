"""Real Keras as the judge."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

import flatgrad as fg
from conformance import keras_models
from tests.formats.keras.support import L, assert_close, keras

RNG = np.random.default_rng(0)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERAS_MODELS", "8"))))
def test_a_random_model_follows_keras_for_five_steps_or_is_refused_by_name(seed, tmp_path):
    assert keras_models.judge(keras_models.write(keras, seed, tmp_path)) in ("follows", "refuses")


def classifier():
    keras.utils.set_random_seed(0)
    convolutions = [L.Conv2D(4, 3, padding="same"), L.BatchNormalization(), L.ReLU(), L.MaxPooling2D()]
    front = [keras.Input((8, 8, 3)), L.Rescaling(1 / 255), L.Normalization(mean=[0.4, 0.5, 0.6], variance=[1, 2, 3])]
    return keras.Sequential([*front, *convolutions, L.SeparableConv2D(3, 2), L.Flatten(), L.Dense(4, "softmax")])


IMAGES = RNG.uniform(0, 255, (5, 8, 8, 3)).astype("f")


def test_an_image_classifier_goes_through_the_command_into_dl4j(jvm, tmp_path):
    """With much that DL4J lacks, but needs in training only."""
    x, dense = (
        keras.Input((8, 8, 3)),
        L.Dense(3, activity_regularizer="l1", kernel_regularizer="orthogonal_regularizer"),
    )
    scores = classifier()(L.RandomFlip()(x), training=False)
    model = keras.Model(x, dense(L.BatchNormalization(scale=False)(scores)))
    model.compile(keras.optimizers.RMSprop(keras.optimizers.schedules.CosineDecayRestarts(0.1, 5)), "ctc")
    model.save(tmp_path / "model.keras")
    for words in (["inspect", "model.keras"], ["export", "model.keras", "model.zip"]):
        subprocess.run([sys.executable, "-m", "flatgrad", *words], cwd=tmp_path, check=True)
    assert_close(jvm.load(tmp_path / "model.zip").predict(IMAGES)[0], model.predict_on_batch(IMAGES), 1e-5)


def test_a_configuration_with_a_file_of_weights(tmp_path):
    (model := classifier()).save_weights(tmp_path / "model.weights.h5")
    net = fg.from_keras(model.to_json().encode(), tmp_path / "model.weights.h5")
    assert_close(net.predict(IMAGES), model.predict_on_batch(IMAGES), 1e-5)


@pytest.mark.parametrize(
    ("optimizer", "loss", "activation"),
    [
        (lambda: keras.optimizers.Adam(0.01, clipnorm=0.1), "binary_crossentropy", "sigmoid"),
        (lambda: keras.optimizers.SGD(0.1, 0.9), keras.losses.CategoricalCrossentropy(from_logits=True), None),
        (lambda: keras.optimizers.RMSprop(keras.optimizers.schedules.CosineDecay(0.01, 5)), "mae", None),
    ],
)
def test_the_compiled_loss_and_optimizer_come_along(optimizer, loss, activation, tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4, 2)), L.Dense(5, "tanh", kernel_regularizer="l2"), L.Dense(3, activation)])
    model.compile(optimizer(), loss)
    model.save(tmp_path / "model.keras")
    net = fg.from_keras(tmp_path / "model.keras")
    x, y = RNG.normal(size=(6, 4, 2)), np.eye(3)[RNG.integers(3, size=(6, 4))]
    for _ in range(4):
        net.train_batch(x, y)
        model.train_on_batch(x, y)
    assert_close(net.predict(x), model.predict_on_batch(x), 1e-4)


def test_inputs_and_outputs_keep_their_names(tmp_path):
    given = {"left": keras.Input((2,)), "right": keras.Input((3,))}
    hidden = L.Dense(2)(L.Concatenate()(list(given.values())))
    (model := keras.Model(given, {"code": hidden, "guess": L.Dense(1)(hidden)})).save(tmp_path / "model.keras")
    x = {name: RNG.normal(size=(4, tensor.shape[1])) for name, tensor in given.items()}
    ours = fg.from_keras(tmp_path / "model.keras").predict(x)
    for name, theirs in model.predict_on_batch(x).items():
        assert_close(ours[name], theirs, 1e-5)


def test_a_lambda_needs_a_stand_in(tmp_path):
    model = keras.Sequential([keras.Input((2,)), L.Lambda(lambda x: 2 * x, name="twice"), L.Dense(1)])
    model.save(path := tmp_path / "model.keras")
    with pytest.raises(fg.UnsupportedError, match=r"'twice' \(Lambda\)"):
        fg.from_keras(path)
    x = np.ones((1, 2))
    assert_close(fg.from_keras(path, custom={"twice": fg.Scale(2)}).predict(x), model.predict_on_batch(x), 1e-5)


def test_links_are_not_followed_and_limits_apply(tmp_path):
    classifier().save(path := tmp_path / "model.h5")
    with pytest.raises(fg.FormatError, match="limit"):
        fg.from_keras(path, limits=fg.Limits(parameters=10))
    (tmp_path / "other.h5").write_bytes(path.read_bytes())
    with h5py.File(path, "a") as file:
        name = next(f"model_weights/{name}" for name in file["model_weights"] if name.startswith("dense"))
        del file[name]
        file[name] = h5py.ExternalLink(tmp_path / "other.h5", name)
    with pytest.raises(fg.FormatError, match="not followed"):
        fg.from_keras(path)

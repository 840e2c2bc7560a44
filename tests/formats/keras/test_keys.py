"""Nothing in a Keras model is dropped unseen."""

import inspect
import io
import json
import zipfile

import h5py
import numpy as np
import pytest

import flatgrad as fg
from flatgrad.formats.keras import keys, losses, optimizers, variables, walk
from flatgrad.formats.keras.objects import keras_object
from tests.formats.keras.support import L, assert_close, chain, keras, normal

pytestmark = pytest.mark.filterwarnings("ignore")

X = normal(4, 3)


def arguments(function):
    named = (
        p for p in inspect.signature(function).parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    )
    return [parameter.name for parameter in named][1:]


def classes_of(module):
    return {kind.__name__: kind for kind in vars(module).values() if inspect.isclass(kind)}


def test_every_argument_of_the_installed_layers_is_classified():
    supported = {name: kind for name, kind in classes_of(L).items() if name in walk.CONVERTERS}
    assert len(supported) > 80
    left = {}
    for name, kind in supported.items():
        settings = keys.unclassified(name, [*arguments(kind.__init__), *arguments(L.Layer.__init__)])
        left[name] = settings + [key for key in arguments(kind.call)[1:] if key not in keys.call_arguments(name)]
    assert {name: unknown for name, unknown in left.items() if unknown} == {}


@pytest.mark.parametrize(
    ("module", "table", "refused"),
    [
        (keras.losses, losses.LOSS_KEYS, "Loss CTC Circle CategoricalGeneralizedCrossEntropy"),
        (
            keras.optimizers,
            optimizers.OPTIMIZER_KEYS | {"lossscaleoptimizer": "inner_optimizer initial_scale dynamic_growth_steps"},
            "Optimizer Adafactor Ftrl Muon MultiOptimizer OptimizerMap ScheduleFreeAdamW",
        ),
        (keras.optimizers.schedules, optimizers.SCHEDULE_KEYS, "LearningRateSchedule"),
        (keras.regularizers, variables.REGULARIZER_KEYS, "Regularizer OrthogonalRegularizer"),
        (keras.constraints, variables.CONSTRAINT_KEYS, "Constraint"),
    ],
    ids=["losses", "optimizers", "schedules", "regularizers", "constraints"],
)
def test_every_argument_of_what_trains_is_classified(module, table, refused):
    kinds = {name: kind for name, kind in classes_of(module).items() if name not in refused.split()}
    for name, kind in kinds.items():
        assert set(arguments(kind.__init__)) <= {"name", *table[keras_object(name).kind].split()}, name


def edited(model, folder, change=lambda config: None, fill=lambda weights: None):
    model.save(folder / "model.keras")
    with zipfile.ZipFile(folder / "model.keras") as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        change(config := json.loads(old.read("config.json")))
        with h5py.File(weights := io.BytesIO(old.read("model.weights.h5")), "r+") as root:
            fill(root)
        new.writestr("config.json", json.dumps(config))
        new.writestr("model.weights.h5", weights.getvalue())
        new.writestr("metadata.json", old.read("metadata.json"))
    return file.getvalue()


def test_an_unknown_setting_argument_or_weight_is_refused_at_loading(tmp_path):
    model = keras.Model(x := keras.Input((3,)), L.Dense(2, name="head")(x))
    with pytest.raises(fg.UnsupportedError, match=r"'head'.*setting novelty"):
        fg.from_keras(edited(model, tmp_path, lambda c: c["config"]["layers"][1]["config"].update(novelty=False)))
    with pytest.raises(fg.UnsupportedError, match=r"'head'.*argument novelty"):
        fg.from_keras(
            edited(model, tmp_path, lambda c: c["config"]["layers"][1]["inbound_nodes"][0]["kwargs"].update(novelty=1))
        )
    with pytest.raises(fg.UnsupportedError, match="layers/dense/gate/vars/0"):
        fg.from_keras(edited(model, tmp_path, fill=lambda root: root.update({"layers/dense/gate/vars/0": [1.0]})))


def gelu(x):
    return x * keras.ops.sigmoid(1.702 * x)


def mse(y, guess):
    return keras.ops.abs(y - guess)


class Scaled(keras.Model):
    def call(self, x):
        return 2 * super().call(x)


def quantized():
    (model := chain((3,), L.Dense(2))).quantize("int8")
    return model


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: chain((3,), L.Dense(2, gelu)), "'gelu' is your own"),
        (quantized, "quantized"),
        (lambda: chain((4, 6, 1), L.Resizing(2, 2, pad_to_aspect_ratio=True)), "pad_to_aspect_ratio"),
        (lambda: keras.Model(x := keras.Input((3,)), keras.ops.max(x, 1, initial=1.0)), "initial"),
        (lambda: keras.Model(x := keras.Input((3,)), L.BatchNormalization()(x, training=True)), "training=True"),
        (lambda: Scaled(x := keras.Input((3,)), L.Dense(1)(x)), "subclass"),
    ],
)
def test_what_changes_predictions_is_refused_at_loading(model, words):
    with pytest.raises(fg.UnsupportedError, match=words):
        fg.from_keras(model())


def without_decay_of_biases():
    (optimizer := keras.optimizers.AdamW()).exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
@pytest.mark.parametrize(
    ("layer", "compiled", "words"),
    [
        ({}, lambda: {"loss": mse}, "loss 'mse'. It is your own"),
        ({}, lambda: {"loss": keras.losses.Huber(reduction=None)}, "reduction"),
        ({}, lambda: {"optimizer": "ftrl"}, "optimizer 'Ftrl'"),
        ({}, lambda: {"optimizer": keras.optimizers.SGD(gradient_accumulation_steps=2)}, "gradient_accumulation_steps"),
        ({}, lambda: {"optimizer": without_decay_of_biases()}, "exclude_from_weight_decay"),
        ({"lora_rank": 1}, dict, "lora_rank"),
        ({"kernel_regularizer": "orthogonal_regularizer"}, dict, "kernel_regularizer"),
        ({"activity_regularizer": "orthogonal_regularizer"}, dict, "activity_regularizer"),
    ],
)
def test_what_changes_training_only_is_refused_by_fit_until_it_is_replaced(layer, compiled, words):
    model = chain((3,), L.Dense(3, name="first", **layer), L.Dense(3), **compiled())
    fg.save(fg.from_keras(model), file := io.BytesIO())
    assert_close((net := fg.load(file.getvalue())).predict(X), model.predict_on_batch(X))
    with pytest.raises(fg.UnsupportedError, match=words):
        net.fit(X, X)
    transfer = fg.Transfer(net).configure(updater=fg.Sgd(0.1), constraints=()).configure(-1, loss="mse")
    net = (transfer.remove("first_1") if "activity_regularizer" in layer else transfer).build()
    assert net.train_batch(X, X) > net.score(X, X)


def test_state_or_flags_that_do_not_fit_the_layers_are_refused():
    model = chain((3,), L.Dense(2), L.Dense(3), optimizer="adam")
    model.train_on_batch(X, X)
    model.layers[0].trainable = False
    with pytest.raises(fg.UnsupportedError, match="without another compile"):
        fg.from_keras(model).fit(X, X)
    assert np.isfinite(fg.from_keras(model, updater=fg.Adam()).train_batch(X, X))
    model.layers[1].bias.trainable = False
    with pytest.raises(fg.UnsupportedError, match="not as trainable as their layer"):
        fg.from_keras(model).fit(X, X)

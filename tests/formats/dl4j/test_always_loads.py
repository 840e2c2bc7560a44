"""What `save` writes, `load` opens with no further argument."""

import io
import json
import pickle
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.formats.dl4j import bounds, saving
from flatgrad.layers.noise import InputNoise, ParamNoise
from flatgrad.updaters.constraints import Constraint
from tests.formats.dl4j.support import as_from_java, configuration, entries, saved, small_network, zipped
from tests.formats.export.cases import CASES, Bent, Gram

X, Y = np.random.default_rng(0).normal(size=(12, 5)), [0, 1, 2] * 4


@dataclass(frozen=True)
class Lion(fg.Updater):
    learning_rate: float = 0.01
    slots = ("m",)

    def rule(self, grad, m, rate):
        return rate * fg.expr.sign(0.9 * m + 0.1 * grad), 0.99 * m + 0.01 * grad


@dataclass(frozen=True)
class Fading(fg.Schedule):
    start: float

    def formula(self, x):
        return self.start / (1 + x)


@dataclass(frozen=True)
class Quartic(fg.losses.Loss):
    factor: float = 1.0

    def term(self, a, y):
        return self.factor * (a - y) ** 4


class Ramp(fg.initializers.Initializer):
    def draw(self, rng, shape, fan_in, fan_out):
        return np.linspace(-1, 1, np.prod(shape)).reshape(shape)


class Capped(Constraint):
    def constrained(self, ops, values):
        return fg.expr.minimum(values, 0.2)


class Halving(InputNoise):
    def draw(self, ctx, x):
        return 0.5, None


class Shrinking(ParamNoise):
    def disturb(self, ctx, param):
        return 0.9 * param


OWN = [Lion, Fading, Quartic, Ramp, Capped, Halving, Shrinking]
SETTINGS = {
    "updater": ("Lion", {"updater": Lion(), "bias_updater": Lion(0.02)}),
    "rate": ("Fading", {"updater": fg.Adam(fg.RampSchedule(Fading(0.1), 3))}),
    "rate of dropping": ("Fading", {"dropout": Fading(0.3)}),
    "penalty": ("Fading", {"l2": Fading(0.01)}),
    "loss": ("Quartic", {"loss": Quartic(2.0)}),
    "constraint": ("Capped", {"constraints": [Capped()]}),
    "dropout": ("Halving", {"dropout": Halving()}),
    "weight noise": ("Shrinking", {"weight_noise": Shrinking()}),
}


def trained(loss="mcxent", **options):
    layers = [fg.Dense(5, "tanh"), fg.Dense(5, "tanh"), fg.Output(3, "softmax", loss)]
    net = fg.MultiLayerNetwork(layers, (5,), seed=0, **{"updater": fg.Adam()} | options)
    net.fit(X, Y)
    return net


NEW_KEYS = ("ages", "@family", "@slots", "@base")


def as_version_1(data):
    text = entries(data)["flatgrad.json"]
    content = json.loads(text, object_hook=lambda keys: {k: keys[k] for k in keys if k not in NEW_KEYS})
    return zipped(entries(data) | {"flatgrad.json": content | {"format_version": 1}})


@pytest.mark.parametrize(("name", "options"), SETTINGS.values(), ids=SETTINGS)
def test_a_model_predicts_and_is_passed_on_without_the_classes_that_trained_it(name, options):
    net = trained(**options)
    files = [saved(net), as_version_1(saved(net))]
    expected = net.predict(X)
    net.fit(X, Y)
    for data in files:
        served = pickle.loads(pickle.dumps(fg.load(data)))
        with pytest.raises(fg.ConfigurationError, match=rf"{name} is user-defined.*custom="):
            served.fit(X, Y)
        np.testing.assert_array_equal(served.predict(X), expected)
        resumed = fg.load(saved(served), custom=OWN)
        resumed.fit(X, Y)
        np.testing.assert_array_equal(resumed.params, net.params)


def test_a_missing_updater_and_loss_can_be_replaced():
    net = trained(Quartic(), updater=Lion())
    twins = [
        fg.load(saved(fg.Transfer(source).configure(updater=fg.Adam()).configure(2, loss="mse").build()))
        for source in (net, fg.load(saved(net)), fg.load(as_version_1(saved(net))))
    ]
    for twin in twins:
        twin.fit(X, Y)
        np.testing.assert_array_equal(twin.params, twins[0].params)


def test_training_needs_no_initializer_even_with_tied_weights():
    layers = [fg.Dense(5), fg.Shared(fg.Dense(5), "0", keys="W", transposed=True), fg.Output(3)]
    net = fg.MultiLayerNetwork(layers, (5,), weight_init=Ramp(), seed=0)
    served = fg.load(saved(fg.load(saved(net))))
    for twin in (net, served):
        twin.fit(X, Y)
    np.testing.assert_array_equal(served.params, net.params)
    assert fg.load(saved(served), custom=OWN).layers == net.layers


def test_a_model_from_java_predicts_without_its_loss_and_updater():
    net = trained(Quartic(2.0), updater=Lion())
    document = json.loads(json.dumps(configuration(saved(net))).replace("python.", "com.example."))
    served = fg.load(as_from_java(saved(net), document))
    np.testing.assert_array_equal(served.predict(X), net.predict(X))
    with pytest.raises(fg.ConfigurationError, match="Quartic is user-defined"):
        served.fit(X, Y)
    assert configuration(saved(served)) == document
    resumed = fg.load(saved(served), custom=OWN)
    for twin in (net, resumed):
        twin.fit(X, Y, shuffle=False)
    np.testing.assert_array_equal(resumed.params, net.params)


@pytest.mark.parametrize("name", CASES)
def test_every_layer_survives_a_file_and_a_pickle(name):
    net = CASES[name].build()
    for twin in (fg.load(saved(net), custom=[Bent, Gram]), pickle.loads(pickle.dumps(net))):
        assert twin.graph.wiring == net.graph.wiring
        np.testing.assert_array_equal(twin.params, net.params)


def test_settings_may_be_numpy_numbers():
    net = small_network(updater=fg.Sgd(fg.ExponentialSchedule(np.array(0.5), np.float32(0.25))))
    assert fg.load(saved(net)).layers[0].updater == fg.Sgd(fg.ExponentialSchedule(0.5, 0.25))


def test_the_network_of_a_poisson_regressor_loads():
    model = pytest.importorskip("flatgrad.sklearn").FlatRegressor((), loss="poisson", max_iter=1)
    model.partial_fit(X, Y)
    expected = np.exp(X @ model.coefs_[0] + model.intercepts_[0])
    np.testing.assert_allclose(fg.load(saved(model.network_)).predict(X), expected)


def test_an_image_scaler_is_saved_beside_other_scalers():
    vertices = {"flat": (fg.Dense(2), "photo"), "out": (fg.Output(1, "identity", "mse"), "flat", "row")}
    net = fg.ComputationGraph({"photo": (3, 2, 2), "row": (5,)}, vertices, ["out"], seed=0)
    x = {"photo": np.arange(144.0).reshape(12, 3, 2, 2), "row": X}
    prices = fg.Standardizer(np.array([50.0]), np.array([4.0]))
    plain = net.predict({"photo": x["photo"] / 100 - 1, "row": X})
    net.normalizer = fg.MultiNormalizer([fg.ImageScaler(-1, 1, 200), None], [prices])
    np.testing.assert_allclose(fg.load(saved(net)).predict(x, normalize=True), 4 * plain + 50, rtol=1e-6)


def test_vectors_of_zeros_are_no_zip_bomb():
    net = fg.MultiLayerNetwork([fg.Dense(1700)], (1700,), updater=fg.Adam(), weight_init="zero")
    data = saved(net)
    assert len(data) < 200_000
    assert not fg.load(data).origin.entries


def test_metadata_beyond_the_limit_on_json_loads_unless_it_is_compressed():
    net = small_network()
    net.metadata["vocabulary"] = ["word" * 2**20] * 9
    data = saved(net)
    assert fg.load(data).metadata == net.metadata
    packed = entries(data) | {"noise": np.random.default_rng(0).bytes(2**18)}
    with pytest.raises(fg.FormatError, match="json_bytes"):
        fg.load(zipped(packed))


def test_save_names_the_limits_that_a_huge_model_needs(monkeypatch):
    for module in (saving, bounds):
        monkeypatch.setattr(module, "DEFAULT_LIMITS", fg.Limits(parameters=38, vertices=2))
    with pytest.warns(fg.FlatgradWarning, match=r"limits=flatgrad.Limits\(parameters=39, vertices=3\)"):
        fg.save(small_network(), file := io.BytesIO())
    fg.load(file.getvalue(), limits=fg.Limits(parameters=39, vertices=3))


def test_save_warns_of_an_entry_that_java_cannot_hold(monkeypatch):
    net = fg.MultiLayerNetwork([fg.Dense(100)], (100,), updater=fg.Adam())
    monkeypatch.setattr(saving, "_LARGEST_FOR_JAVA", 50_000)
    with pytest.warns(fg.FlatgradWarning, match=r"over 2 GiB \(in updaterState.bin\)"):
        fg.save(net, file := io.BytesIO())
    assert zipfile.ZipFile(file).testzip() is None


@pytest.mark.parametrize("name", ["model.keras", "it's.H5", "model.weights.h5"])
def test_a_keras_file_is_not_saved_over(name, tmp_path):
    (path := tmp_path / name).write_bytes(b"Keras's")
    with pytest.raises(fg.ConfigurationError, match=r"Keras cannot open.*\.zip"):
        fg.save(small_network(), path)
    assert path.read_bytes() == b"Keras's"

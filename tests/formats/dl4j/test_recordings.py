"""Results that DL4J recorded, and models that old releases and other people saved."""

import csv
import pickle
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.formats.dl4j import describe, differences
from flatgrad.functions.activations import Activation
from tests.formats.dl4j.support import as_from_java, configuration, entries, outputs, random_inputs, saved, zipped
from tests.support import SHARED, needs_shared

pytestmark = needs_shared

RECORDINGS, USER_MODELS = SHARED / "recordings", SHARED / "user-models"
CASES = sorted(path.parent.name for path in RECORDINGS.glob("*/model.zip"))
MODELS = sorted([*RECORDINGS.glob("old-releases/*.zip"), *USER_MODELS.glob("*__*")])
CUSTOM_LAYER = RECORDINGS / "other-files/CustomLayerExample_100b6_float.bin"


def quietly_loaded(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fg.FlatgradWarning)
        return fg.load(path, **options)


@pytest.mark.filterwarnings("error::flatgrad.errors.FlatgradWarning")
@pytest.mark.parametrize("case", CASES)
def test_recorded_results(case, backend):
    expected = np.load(RECORDINGS / case / "expected.npz")
    net = fg.load(RECORDINGS / case / "model.zip", backend=backend)
    assert {"predict_x", "gradient", "scores"} & set(expected)
    if "predict_x" in expected:
        np.testing.assert_allclose(net.predict(expected["predict_x"]), expected["predict_y"], rtol=0, atol=1e-5)
    if "gradient" in expected:
        net.compute_gradients(expected["gradient_x"], expected["gradient_y"])
        gradient = expected["gradient"].ravel()
        np.testing.assert_allclose(net.gradients, gradient, rtol=0, atol=1e-4 * np.abs(gradient).max())
    if "scores" in expected:
        scores, steps = expected["scores"], None if "params" in expected else len(expected["scores"])
        x, y, batch_size = expected["train_x"], expected["train_y"], int(expected["batch_size"])
        history = net.fit(x, y, epochs=1, batch_size=batch_size, shuffle=False, max_steps=steps)
        np.testing.assert_allclose(history.scores[: len(scores)], scores, rtol=0, atol=1e-3)
    if "params" in expected:
        errors = np.abs(net.params - expected["params"].ravel())
        assert np.median(errors) <= 1e-6
        assert np.percentile(errors, 99) <= 5e-4


def test_all_the_files_are_tried():
    assert (len(CASES), len(MODELS)) == (9, 13 + 19)


def fitting_inputs(net):
    """Images of the first size that the network takes."""
    for size in range(3, 64):
        shapes = {name: tuple(n or size for n in shape) for name, shape in net.graph.inputs.items()}
        try:
            net.graph.shapes_for(shapes)
        except fg.ShapeError:
            continue
        return random_inputs(net, size=size)
    raise AssertionError("No input size fits")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_models_load_predict_train_and_survive_a_save(path):
    net = quietly_loaded(path)
    x, is_finite = fitting_inputs(net), np.isfinite(net.params).all()
    if path.parent.name == "old-releases":  # stored as 1, 2, 3, ..., which saturates everything
        np.testing.assert_array_equal(net.params, np.arange(1, net.n_params + 1))
        net.params = np.random.default_rng(0).normal(0, 0.1, net.n_params)
    before = outputs(net, x)
    assert all(np.isfinite(y).all() for y in before.values()) == is_finite

    data = saved(net)
    again, through_java = quietly_loaded(data), quietly_loaded(as_from_java(data))
    assert again.graph.wiring == net.graph.wiring
    for twin in (again, through_java):
        np.testing.assert_equal(outputs(twin, x), before)
        np.testing.assert_array_equal(twin.updater.state, net.updater.state)
        assert [b.updater for b in twin.updater.blocks] == [b.updater for b in net.updater.blocks]

    labels = {name: np.roll(before[name], 1, axis=1) / 2 for name in net.graph.heads}
    if not net.graph.heads:
        with pytest.raises(fg.ConfigurationError, match="output layer"):
            net.fit(x, before)
    elif is_finite:
        start = net.params.copy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fg.FlatgradWarning)
            for twin in (net, again, through_java):
                twin.fit(x, labels, shuffle=False, normalize=False)
                np.testing.assert_array_equal(twin.params, net.params)
        assert (net.params != start).any()


def test_parameter_counts_are_those_of_the_manifest():
    with (USER_MODELS / "manifest.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 19
    for row in rows:
        assert quietly_loaded(USER_MODELS / row["file"]).n_params == int(row["n_params"])


def test_a_model_from_a_tutorial_reads_digits():
    digits = np.load(RECORDINGS / "mnist-1664.npz")
    net = fg.load(USER_MODELS / "dl4j-tutorials__SingleLayerModel.zip")
    assert (net.predict(digits["images"].reshape(-1, 784) / 255).argmax(axis=1) == digits["labels"]).sum() == 1640


def test_a_java_serialized_updater_gives_fresh_state_and_a_warning_and_is_kept():
    path = USER_MODELS / "variationanalysis__bestModel.bin"
    with pytest.warns(fg.FlatgradWarning, match="fresh state"):
        net = fg.load(path)
    assert set(net.updater.state) == {np.float32(1e-6)}
    assert entries(saved(pickle.loads(pickle.dumps(net))))["updater.bin"] == entries(path.read_bytes())["updater.bin"]


def test_the_normalizer_inside_a_model_is_applied_on_request():
    net = fg.load(USER_MODELS / "Java-Deep-Learning-Cookbook__model.zip")
    x = net.normalizer.mean + np.random.default_rng(0).normal(size=(4, 11)) * net.normalizer.std
    by_hand = (x - net.normalizer.mean) / net.normalizer.std
    np.testing.assert_allclose(net.predict(x, normalize=True), net.predict(by_hand, normalize=False), atol=1e-5)
    assert net.layers[-1].loss.weights == pytest.approx((0.57, 0.75))


def test_old_settings_are_mapped_as_dl4j_maps_them():
    first, last = fg.load(RECORDINGS / "old-releases/060_ModelSerializer_Regression_MLP_2.zip").layers
    assert first.activation == fg.activations.LeakyReLU()
    assert first.updater == fg.RmsProp(0.15, rms_decay=0.96)
    assert first.weight_init == fg.initializers.Normal(0.1, 1.2)
    assert first.dropout == fg.BernoulliDropout(0.4)
    assert (first.l1, first.l2, first.weight_decay, first.decay_by_rate) == (0.1, None, 0.2, False)
    assert (first.gradient_normalization, first.gradient_normalization_threshold) == (
        "clip_element_wise_absolute_value",
        1.5,
    )
    assert last.loss == fg.losses.MSE()


def test_updater_state_from_before_blocks_is_regrouped():
    data = (RECORDINGS / "old-releases/080_ModelSerializer_Regression_MLP_1.zip").read_bytes()
    document = configuration(data)
    for conf in document["confs"]:
        next(iter(conf["layer"].values())).update(updater="ADAM", adamMeanDecay=0.9, adamVarDecay=0.999)
    state = fg.ParameterVector(np.arange(2 * 41, dtype=np.float32)).to_bytes()
    net = fg.load(as_from_java(data, document, **{"updaterState.bin": state}))
    # W of 12 values and b of 4 each had their m and then their v.
    assert len(net.updater.blocks) == 1
    assert {slot: list(run) for slot, run in net.updater.state_of("0_b").items()} == {
        "m": [24, 25, 26, 27],
        "v": [28, 29, 30, 31],
    }
    assert any("0.8" in sentence for sentence in differences(net))


def test_an_old_configuration_with_frozen_layers():
    text = (RECORDINGS / "other-files/legacy-frozen-configuration.json").read_bytes()
    data = zipped({"configuration.json": text, "coefficients.bin": b""})
    info = describe(data)
    assert info.release == "DL4J 1.0.0-alpha"
    assert all(layer.supported for layer in info.layers)
    assert "FrozenLayer of ConvolutionLayer" in {layer.kind for layer in info.layers}
    with pytest.raises(fg.FormatError, match=r"describes 23,\d{3},\d{3} parameters, but coefficients.bin holds 0"):
        fg.load(data)


def test_old_one_dimensional_convolutions_are_saved_in_the_new_layout():
    expected = np.load(RECORDINGS / "conv1d-characters/expected.npz")
    net = fg.load(RECORDINGS / "conv1d-characters/model.zip")
    net.fit(expected["gradient_x"], expected["gradient_y"], max_steps=1)
    data = saved(net)
    np.testing.assert_array_equal(fg.load(data).params, net.params)
    np.testing.assert_array_equal(fg.load(data).updater.state, net.updater.state)

    converted = fg.load(as_from_java(data), conv1d_layout="kernel_in_out")
    assert (converted.params != net.params).any()
    for twin in (net, converted):
        twin.fit(expected["gradient_x"], expected["gradient_y"], shuffle=False)
    x = expected["predict_x"]
    np.testing.assert_allclose(converted.predict(x), net.predict(x), atol=1e-5)


@dataclass(frozen=True)
class TwoActivations(fg.Dense):
    second_activation_function: Activation | None = None


def test_a_java_layer_is_refused_by_name_but_described():
    with pytest.raises(fg.UnsupportedError, match=r"'layer1'.*customlayer100a\.CustomLayer.*custom="):
        fg.load(CUSTOM_LAYER)
    layers = describe(CUSTOM_LAYER).layers
    assert [(layer.name, layer.supported) for layer in layers] == [
        ("layer0", True),
        ("layer1", False),
        ("layer2", True),
    ]
    assert (layers[1].n_in, layers[1].n_out, layers[1].updater) == (6, 7, "RmsProp")


@pytest.mark.filterwarnings("error::flatgrad.errors.FlatgradWarning")
def test_a_java_layer_is_supplied_by_custom_and_saved_under_its_own_name(tmp_path):
    custom = {"CustomLayer": TwoActivations}
    net = fg.load(CUSTOM_LAYER, custom=custom)
    assert (net.layers[1].n_out, net.layers[1].second_activation_function) == (7, fg.activations.Sigmoid())
    fg.save(net, tmp_path / "again.zip")
    twice = saved(fg.load(tmp_path / "again.zip", custom=custom))
    ours, theirs = (configuration(data)["confs"][1]["layer"] for data in (twice, CUSTOM_LAYER.read_bytes()))
    for name in ("@class", "secondActivationFunction", "nin", "nout"):
        assert ours[name] == theirs[name]

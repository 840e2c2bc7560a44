"""Files as people have them: odd, damaged, too large, or no model at all."""

import contextlib
import copy
import gzip
import json
import pickle
import random
import warnings

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.formats.dl4j import describe
from flatgrad.formats.normalizers import normalizer_bytes
from tests.formats.dl4j.support import (
    array_bytes,
    as_from_java,
    configuration,
    entries,
    saved,
    small_network,
    zipped,
)
from tests.formats.dl4j.test_round_trips import CHAINS, GRAPHS, build

X, Y = np.random.default_rng(0).normal(size=(6, 5)), [0, 1, 2] * 2
JAVA = b"\xac\xed\x00\x05sr\x00\x30"


@pytest.fixture(scope="module")
def net():
    trained = small_network()
    trained.fit(X, Y)
    return trained


@pytest.fixture
def members(net):
    """The entries of a file from Java."""
    return entries(as_from_java(saved(net)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "change",
    [
        lambda members, net: dict(reversed(members.items())),
        lambda members, net: members | {"coefficients.bin": array_bytes(net.params)},
        lambda members, net: members | {"configuration.json": b"\xef\xbb\xbf" + members["configuration.json"]},
        lambda members, net: (
            members | {"configuration.json": members["configuration.json"].replace(b"layer0", b"gr\xf6\xdfe")}
        ),
        lambda members, net: {"model/": b""} | {f"model/{name}": data for name, data in members.items()},
    ],
    ids=["another order", "flat vector", "byte order mark", "not UTF-8", "zipped with its folder"],
)
def test_oddities_of_packing_change_nothing(change, members, net):
    loaded = fg.load(saved(fg.load(zipped(change(members, net)))))
    np.testing.assert_array_equal(loaded.predict(X), net.predict(X))
    np.testing.assert_array_equal(loaded.updater.state, net.updater.state)


@pytest.mark.parametrize(("stored", "loaded"), [("float16", "float32"), ("float64", "float64")])
def test_the_vector_decides_the_type(stored, loaded, members, net):
    data = zipped(members | {"coefficients.bin": array_bytes(net.params.astype(stored)[None])})
    assert (describe(data).dtype, fg.load(data).dtype, fg.load(data, dtype="float64").dtype) == (
        stored,
        loaded,
        "float64",
    )
    np.testing.assert_array_equal(fg.load(data).params, net.params.astype(stored))


@pytest.mark.filterwarnings("error")
def test_without_state_the_counts_are_kept(members):
    for loaded in (fg.load(zipped(members | {"updaterState.bin": None})), fg.load(zipped(members), load_updater=False)):
        assert not loaded.updater.state.any()
        assert (loaded.iteration, loaded.epoch) == (1, 1)


def test_weights_that_are_not_finite_load_with_a_warning(members):
    with pytest.warns(fg.FlatgradWarning, match="39 of the 39 parameters"):
        loaded = fg.load(zipped(members | {"coefficients.bin": array_bytes(np.full((1, 39), np.nan))}))
    assert np.isnan(loaded.params).all()


def test_a_line_search_is_announced_by_fit_and_kept_in_the_file(members):
    document = json.loads(members["configuration.json"])
    document["confs"][0]["optimizationAlgo"] = "LBFGS"
    again = saved(fg.load(zipped(members | {"configuration.json": document})))
    assert configuration(again)["confs"][0]["optimizationAlgo"] == "LBFGS"
    with pytest.warns(fg.FlatgradWarning, match="LBFGS.*plain gradient descent"):
        fg.load(again).fit(X, Y)


def test_a_schedule_of_keeping_becomes_one_of_dropping(members):
    document = json.loads(members["configuration.json"])
    schedule = {"@class": "org.nd4j.linalg.schedule.ExponentialSchedule", "scheduleType": "ITERATION"}
    schedule |= {"initialValue": 0.8, "gamma": 0.5}
    dropout = {"@class": "org.deeplearning4j.nn.conf.dropout.Dropout", "p": "NaN", "pschedule": schedule}
    document["confs"][0]["layer"]["idropout"] = dropout
    again = saved(fg.load(zipped(members | {"configuration.json": document})))
    assert fg.load(again).layers[0].dropout.rate.value_at([0, 1]) == pytest.approx([0.2, 0.6])
    assert configuration(again)["confs"][0]["layer"]["idropout"]["pschedule"] == schedule


def test_a_normalizer_beside_the_model(members, net, tmp_path):
    scaler = fg.MinMaxScaler().fit(X)
    (tmp_path / "scaler.bin").write_bytes(normalizer_bytes(scaler))
    loaded = fg.load(zipped(members), normalizer=tmp_path / "scaler.bin")
    np.testing.assert_allclose(loaded.predict(X, normalize=True), net.predict(scaler.transform(X)), atol=1e-6)


def test_a_java_serialized_normalizer_is_kept_and_refuses_raw_features(members, net):
    with pytest.warns(fg.FlatgradWarning, match="inputs yourself"):
        loaded = fg.load(zipped(members | {"normalizer.bin": JAVA}))
    with pytest.raises(fg.ConfigurationError, match=r"Java-serialized.*normalize=False"):
        loaded.predict(X, normalize=True)
    np.testing.assert_array_equal(loaded.predict(X, normalize=False), net.predict(X))
    assert entries(saved(loaded))["normalizer.bin"] == JAVA


def test_sizes_that_the_file_leaves_open_can_be_given():
    data = as_from_java(saved(build("convolution 2d")))
    assert fg.load(data).input_shape == (2, None, None)
    assert fg.load(data, input_shape=(2, 6, 4)).input_shape == (2, 6, 4)
    with pytest.raises(fg.FormatError, match=r"Layer '0'.*\(2, None, None\), but gets \(3, 6, 4\)"):
        fg.load(data, input_shape=(3, 6, 4))
    with pytest.raises(fg.ConfigurationError, match="input_shape must be"):
        fg.load(data, input_shape={"x": (2, 6, 4)})


def test_merged_inputs_take_any_widths_that_add_up():
    graph = fg.load(as_from_java(saved(build("merged inputs"))))
    assert graph.predict({"a": np.ones((1, 4)), "b": np.ones((1, 1))}).shape == (1, 2)
    with pytest.raises(fg.ShapeError, match=r"\(5,\), but gets \(6,\)"):
        graph.predict({"a": np.ones((1, 4)), "b": np.ones((1, 2))})


def test_the_width_of_a_decoders_input_follows_from_the_rest():
    assert fg.load(as_from_java(saved(build("duplicate")))).inputs == {"a": (2,), "s": (3, None)}


def test_the_layout_of_one_dimensional_convolutions():
    net = fg.MultiLayerNetwork([fg.Conv1D(2, 3)], (4, None))
    data, document = as_from_java(saved(net)), configuration(saved(net))
    with pytest.raises(fg.UnsupportedError, match="conv1d_layout="):
        fg.load(data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fg.load(data, conv1d_layout="out_in_kernel").layers[0].weight_layout == "out_in_kernel"
        from_m2_1 = as_from_java(data, **{"coefficients.bin": array_bytes(net.params)})
        assert fg.load(from_m2_1).layers[0].weight_layout == "kernel_in_out"
        del document["confs"][0]["layer"]["rnnDataFormat"]
        assert fg.load(as_from_java(data, document)).layers[0].weight_layout == "out_in_kernel"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (JAVA + b"org.deeplearning4j.nn.multilayer.MultiLayerNetwork", "Java-serialized DL4J network"),
        (JAVA + b"weka.classifiers.functions.Dl4jMlpClassifier", "Weka classifier"),
        (array_bytes(np.ones((1, 3))), "single ND4J array"),
        (b"\x03" + array_bytes(np.ones((1, 3))) * 2, "DataSet"),
        (normalizer_bytes(fg.ImageScaler()), "normalizer"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (zipped({"model/saved_model.pb": b"\x08", "model/variables/variables.index": b""}), "TensorFlow"),
        (zipped({"archive/data.pkl": b""}), "PyTorch"),
        (zipped({"notes.txt": b""}), "notes.txt"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (pickle.dumps([1]), "pickle"),
        (gzip.compress(b"model"), "gzip"),
        (b'{"confs": []}', "no weights"),
        (b"<!DOCTYPE html>", "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(data, words):
    with pytest.raises(fg.FormatError, match=f"not a model file.*{words}"):
        fg.load(data)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.zip") as raised:
        fg.load(tmp_path / "absent.zip")
    assert isinstance(raised.value, fg.FlatgradError)
    with pytest.raises(fg.FlatgradError, match="directory"):
        fg.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"coefficients.bin": None}, "no coefficients.bin"),
        ({"coefficients.bin": array_bytes(np.ones((1, 40)))}, "39 parameters, but coefficients.bin holds 40"),
        ({"coefficients.bin": array_bytes(np.ones((3, 13)))}, "vector of real numbers"),
        ({"coefficients.bin": array_bytes(np.ones((1, 39)))[:-1]}, "too early"),
        ({"updaterState.bin": array_bytes(np.ones((1, 39)))}, "39 values of updater state.*need 78.*load_updater"),
        ({"configuration.json": b"{"}, "not valid JSON"),
        ({"configuration.json": b"[" * 100_000}, "not valid JSON"),
        ({"configuration.json": {"model_type": "bert"}}, "no DL4J network"),
        ({"normalizer.bin": b"\x00\x0aNORMALIZER"}, "normalizer.*too early"),
    ],
)
def test_damage_is_named(changes, words, members):
    with pytest.raises(fg.FormatError, match=words):
        fg.load(zipped(members | changes))


def test_an_unsupported_layer_is_named(members):
    document = json.loads(members["configuration.json"])
    document["confs"][0]["layer"] |= {"@class": "com.example.MyCapsules", "layerName": "capsules"}
    with pytest.raises(fg.UnsupportedError, match=r"'capsules'.*MyCapsules"):
        fg.load(zipped(members | {"configuration.json": document}))


def test_a_users_own_java_vertex_is_refused_by_name():
    vertices = {"focus": (fg.Add(), "x", "x", "x"), "out": (fg.RnnOutput(2), "focus")}
    data = saved(fg.ComputationGraph({"x": (2, 6)}, vertices, ["out"]))
    document = configuration(data)
    document["vertices"]["focus"] = {"@class": "com.example.FocusVertex"}
    with pytest.raises(fg.UnsupportedError, match=r"'focus'.*FocusVertex"):
        fg.load(as_from_java(data, document))


def test_a_cut_or_changed_file_never_loads_as_something_else(net):
    data = saved(net)
    for length in range(0, len(data), 37):
        with pytest.raises(fg.FormatError):
            fg.load(data[:length])
    for place in range(0, len(data), 5):
        changed = bytearray(data)
        changed[place] ^= 0x41
        with contextlib.suppress(fg.FlatgradError):
            np.testing.assert_array_equal(fg.load(changed).params, net.params)


def places(value):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield value, key
        yield from places(child)


TRIALS = 25
JUNK = [
    None,
    True,
    -1,
    0,
    3,
    10**30,
    1e308,
    "NaN",
    "",
    "x",
    [],
    [0],
    [-1, 2, 3],
    [[]],
    [None],
    {},
    {"x": {}},
    {"@class": 1},
]


@pytest.mark.filterwarnings("ignore::flatgrad.errors.FlatgradWarning")
@pytest.mark.parametrize("entry", ["configuration.json", "flatgrad.json"])
@pytest.mark.parametrize("name", [*CHAINS, *GRAPHS])
def test_wrong_values_in_the_json_give_only_our_errors(name, entry):
    members, rng, refusals = entries(saved(build(name))), random.Random(name), 0
    for _ in range(TRIALS):
        source = json.loads(members[entry])
        container, key = rng.choice(list(places(source)))
        container[key] = copy.deepcopy(rng.choice(JUNK))
        try:
            fg.load(zipped(members | {entry: source}))
        except fg.FlatgradError:
            refusals += 1
    assert refusals


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("entry_bytes", 100),
        ("json_bytes", 100),
        ("json_depth", 3),
        ("vertices", 1),
        ("array_size", 38),
        ("parameters", 38),
        ("activation_size", 4),
    ],
)
def test_limits_refuse_and_say_how_to_raise_them(limit, value, members):
    with pytest.raises(fg.FormatError, match=rf"limit is {value}\..*Limits\({limit}=\d+\)"):
        fg.load(zipped(members), limits=fg.Limits(**{limit: value}))


def test_a_zip_that_unpacks_to_too_much_is_refused(members):
    data = zipped(members | {"objects/zeros": bytes(2**25)})
    with pytest.raises(fg.FormatError, match="compression ratio"):
        fg.load(data)
    assert fg.load(data, limits=fg.Limits(compression_ratio=2000)).n_params == 39


@pytest.mark.parametrize(("n_out", "words"), [(10**12, "number of parameters"), (10**7, "coefficients.bin holds 39")])
def test_a_huge_layer_is_refused_before_its_memory_is_taken(n_out, words, members):
    document = json.loads(members["configuration.json"])
    document["confs"][1]["layer"]["nout"] = n_out
    with pytest.raises(fg.FormatError, match=words):
        fg.load(zipped(members | {"configuration.json": document}))

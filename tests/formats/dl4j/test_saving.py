"""Saving, resuming, and what a saved file keeps."""

import io
import json
import os
import pickle
import stat
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.formats.dl4j import describe, differences, saving
from tests.formats.dl4j.support import as_from_java, configuration, entries, saved, small_network, zipped
from tests.support import randomize

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(22, 5)), RNG.integers(3, size=22)
RATE = fg.RampSchedule(fg.StepSchedule(0.01, 0.5, 1, by="epoch"), 4)
RULES = [
    *(kind(RATE) for kind in (fg.Sgd, fg.AdaGrad, fg.RmsProp)),
    *(kind(RATE, 0.8, 0.9, 1e-3) for kind in (fg.Adam, fg.AdaMax, fg.Nadam, fg.AMSGrad, fg.AdaBelief)),
    fg.Nesterovs(RATE, fg.MapSchedule({0: 0.5, 9: 0.9})),
    fg.AdaDelta(),
    fg.NoOp(),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize("stop", [5, 8], ids=["after an epoch", "within an epoch"])
def test_stopping_saving_and_going_on_changes_no_bit(rule, stop):
    def build():
        layers = [fg.Dense(4, "rrelu", dropout=1 / 3), fg.BatchNormalization(), fg.Output(3)]
        return fg.MultiLayerNetwork(layers, (5,), updater=rule, l2=1e-3, seed=2**64 + 3)

    whole, part = build(), build()
    whole.fit(X, Y, batch_size=4, max_steps=13)
    part.fit(X, Y, batch_size=4, max_steps=stop)
    resumed = fg.load(saved(part))
    resumed.fit(X, Y, batch_size=4, max_steps=13 - stop)
    assert resumed.params.tobytes() == whole.params.tobytes()
    assert resumed.updater.state.tobytes() == whole.updater.state.tobytes()
    assert (resumed.iteration, resumed.epoch, resumed.position) == (13, 2, (12, 22))


def test_a_changed_learning_rate_keeps_each_parameters_state_in_the_file():
    net = small_network()
    net.fit(X, Y)
    before = {key: {slot: run.copy() for slot, run in net.updater.state_of(key).items()} for key in net.param_table}
    net.set_learning_rate(1e-4, layer=0)
    again = fg.load(as_from_java(saved(net)))
    assert len(again.updater.blocks) == 2
    np.testing.assert_equal({key: again.updater.state_of(key) for key in before}, before)


@pytest.mark.parametrize("has_order", [True, False], ids=["stored order", "computed order"])
def test_equal_branches_keep_their_own_weights(has_order):
    names = [f"b{number}" for number in RNG.permutation(20)]
    branches = {name: (fg.Dense(5, "tanh"), "x") for name in names}
    vertices = {"out": (fg.Output(3), *sorted(names)), **branches}
    net = fg.ComputationGraph({"x": (5,)}, vertices, ["out"], seed=0)
    document = configuration(data := saved(net))
    if not has_order:
        del document["topologicalOrder"], document["topologicalOrderStr"]
    for twin in (fg.load(data), fg.load(as_from_java(data, document)), net.copy()):
        np.testing.assert_array_equal(twin.predict(X), net.predict(X))


def test_a_stored_order_outranks_the_computed_one():
    vertices = {"a": (fg.Dense(2), "x"), "b": (fg.Dense(2), "x"), "out": (fg.Subtract(), "a", "b")}
    net = fg.ComputationGraph({"x": (5,)}, vertices, ["out"], order=["x", "b", "a", "out"], seed=0)
    assert configuration(saved(net))["topologicalOrder"] == [0, 2, 1, 3]
    np.testing.assert_array_equal(fg.load(as_from_java(saved(net))).predict(X), net.predict(X))


def test_a_normalizer_and_metadata_go_through_a_path_and_an_open_file(tmp_path):
    net = small_network()
    net.normalizer = fg.Standardizer().fit(X * 10 + 3)
    net.metadata = {"class_names": np.array(["año", "b", "猫"]), "fill": float("inf")}
    fg.save(net, tmp_path / "a.zip")
    with (tmp_path / "b.zip").open("wb") as file:
        fg.save(net, file)
        assert not file.closed
    with (tmp_path / "b.zip").open("rb") as file:
        twins = [fg.load(str(tmp_path / "a.zip")), fg.load(file)]
    for twin in twins:
        np.testing.assert_array_equal(twin.predict(X, normalize=True), net.predict(X, normalize=True))
        assert twin.metadata == {"class_names": ["año", "b", "猫"], "fill": float("inf")}


def test_a_pipe_can_be_written_and_read():
    net, (reader, writer) = small_network(), os.pipe()
    with open(writer, "wb") as file:
        fg.save(net, file)
    with open(reader, "rb") as file:
        np.testing.assert_array_equal(fg.load(file).params, net.params)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_save_leaves_the_earlier_file_whole(failure, tmp_path, monkeypatch):
    path = tmp_path / "model.zip"
    fg.save(small_network(), path)
    before = path.read_bytes()

    def fail(file, array):
        file.write(b"half of it")
        raise failure

    monkeypatch.setattr(saving, "put_array", fail)
    with pytest.raises(type(failure)):
        fg.save(small_network(seed=2), path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_saving_over_a_file_keeps_its_permissions_and_links(tmp_path):
    path, link = tmp_path / "model.zip", tmp_path / "latest.zip"
    path.touch(0o600)
    link.symlink_to(path)
    fg.save(small_network(), link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert fg.load(path).n_params == 39


def test_mistakes_in_saving_are_named(tmp_path):
    net = small_network()
    with pytest.raises(fg.FlatgradError, match=r"Cannot write.*No such file"):
        fg.save(net, tmp_path / "absent" / "model.zip")
    with pytest.raises(fg.FlatgradError, match=r"Cannot write.*directory"):
        fg.save(net, tmp_path)
    with pytest.raises(fg.ConfigurationError, match="network and then a path"):
        fg.save("model.zip", net)
    with pytest.raises(fg.ConfigurationError, match="binary mode"):
        fg.save(net, io.StringIO())
    net.metadata["when"] = {1, 2}
    with pytest.raises(fg.ConfigurationError, match=r"metadata.*set"):
        fg.save(net, tmp_path / "model.zip")
    assert not list(tmp_path.iterdir())


def test_the_file_is_what_dl4j_expects():
    net = fg.MultiLayerNetwork([fg.Dense(2, name="größe", updater=fg.Adam(fg.FixedSchedule(0.1)))], (3,))
    members = entries(saved(net))
    assert list(members) == ["configuration.json", "coefficients.bin", "updaterState.bin", "flatgrad.json"]
    assert members["configuration.json"].isascii()
    assert b'"learningRate": "NaN"' in members["configuration.json"]
    keys = list(json.loads(members["configuration.json"]))
    assert keys.index("confs") < keys.index("epochCount")  # Java passes the count on to the layers as it reads it
    assert fg.read_array(members["coefficients.bin"]).shape == (1, 8)
    assert "updaterState.bin" not in entries(saved(net, save_updater=False))
    assert saved(net) == saved(net)


def test_a_network_without_parameters():
    data = saved(fg.MultiLayerNetwork([fg.LossLayer()], (2,), dtype="float64"))
    assert entries(data)["coefficients.bin"] == entries(data)["noParams.marker"] == b""
    assert fg.load(as_from_java(data)).predict([[1, 2]]).dtype == np.float64


def test_saving_again_keeps_foreign_entries_and_keys():
    document = configuration(data := saved(small_network()))
    document["owner"], document["trainingWorkspaceMode"] = {"team": [1, None]}, "NONE"
    document["confs"][0]["layer"]["tag"] = "kept"
    document["confs"][1]["layer"]["iupdater"]["note"] = "also"
    net = fg.load(as_from_java(data, document, **{"objects/labels": b"\xac\xed\x00\x05", "objects/": b""}))
    net.set_learning_rate(0.5)
    net.fit(X, Y)
    twice = saved(fg.load(saved(pickle.loads(pickle.dumps(net)))))
    written = configuration(twice)
    assert [name for name in entries(twice) if name.startswith("objects")] == ["objects/labels"]
    assert (written["owner"], written["trainingWorkspaceMode"]) == ({"team": [1, None]}, "NONE")
    assert (written["confs"][0]["layer"]["tag"], written["iterationCount"]) == ("kept", 1)
    updater = written["confs"][1]["layer"]["iupdater"]
    assert (updater["note"], updater["learningRate"]) == ("also", 0.5)


def test_an_edited_configuration_outranks_flatgrads_entry():
    net = small_network()
    net.metadata["class_names"] = ["a", "b", "c"]
    document = configuration(data := saved(net))
    document["confs"][0]["layer"]["iupdater"]["beta1"] = 0.5
    document["confs"][1]["layer"]["iupdater"]["beta1"] = 0.5
    edited = fg.load(zipped(entries(data) | {"configuration.json": document}))
    assert (edited.layers[0].updater.beta1, edited.metadata) == (0.5, net.metadata)


def test_a_newer_format_is_refused():
    members = entries(saved(small_network()))
    newer = json.loads(members["flatgrad.json"]) | {"format_version": 3}
    with pytest.raises(fg.UnsupportedError, match=r"version 3.*Upgrade"):
        fg.load(zipped(members | {"flatgrad.json": newer}))


@dataclass(frozen=True)
class Square(fg.activations.Activation):
    factor: float = 1.0

    def value(self, z):
        return self.factor * z * z

    def slope(self, z, a):
        return 2 * self.factor * z


@dataclass(frozen=True)
class Sgd(fg.Updater):
    """Named like one of flatgrad's own, on purpose."""

    learning_rate: float = 0.1

    def rule(self, grad, rate):
        return (rate * fg.expr.sign(grad),)


@dataclass(frozen=True)
class Gain(fg.Layer):
    starts: tuple[float, ...] = (1.0,)

    def forward(self, ctx, x):
        return fg.Flow(ctx.ops.compute(x * self.starts[0]), lambda dy: dy * self.starts[0], ctx.mask)


def test_user_defined_classes_come_back_through_custom(tmp_path):
    path = tmp_path / "model.zip"
    net = fg.MultiLayerNetwork([fg.Dense(4, Square(0.5)), Gain((2.0,), name="mine"), fg.Output(3)], (5,), updater=Sgd())
    with pytest.warns(fg.FlatgradWarning, match="DL4J cannot load the file, as it has no layer like Gain"):
        fg.save(net, path)
    with pytest.raises(fg.UnsupportedError, match=r"'mine'.*Gain.*custom="):
        fg.load(path, custom=[Square, Sgd])
    again = fg.load(path, custom={"Gain": Gain, "Square": Square, "Sgd": Sgd})
    assert again.layers == net.layers
    for twin in (net, again):
        twin.fit(X, Y)
    np.testing.assert_array_equal(again.params, net.params)
    assert describe(path).layers[1].kind == "python.Gain"


@pytest.mark.parametrize(
    ("shape", "layer", "words"),
    [
        ((3,), fg.Dense(2, "rrelu"), "RReLU"),
        ((3,), fg.Dense(2, updater=fg.Sgd(RATE)), "warm-up"),
        ((3,), fg.Dense(2, updater=fg.AdaBelief()), "AdaBelief"),
        ((3,), fg.Dropout(fg.ExponentialSchedule(0.5, 0.9)), "rate of dropping"),
        ((3,), fg.BatchNormalization(lock_gamma_beta=True, gamma=2), "locked gamma"),
        ((3,), fg.Output(2, loss=fg.losses.Hinge(weights=(1, 2))), "weights of Hinge"),
        ((3, None), fg.Bidirectional(fg.LSTM(2)), "masked sequences"),
        ((3, None), fg.MaskZero(fg.LSTM(2)), "MaskZero"),
        ((3, None), fg.RecurrentAttention(2), "one length"),
        ((3, None), fg.MaxPool1D(padding="causal"), "causal"),
        ((3, None, None), fg.Conv2D(2, 1, activation="softmax"), "another axis"),
    ],
)
def test_save_says_what_dl4j_would_compute_differently(shape, layer, words):
    net, file = fg.MultiLayerNetwork([layer], shape), io.BytesIO()
    with pytest.warns(fg.FlatgradWarning, match=rf"{words}.*\(in layer0\)"):
        fg.save(net, file)
    assert fg.load(file.getvalue()).layers == net.layers


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((5,), [fg.Dense(4, "relu"), fg.BatchNormalization(), fg.PReLU(), fg.Dropout(0.2), fg.Output(3)]),
        ((6, 6, 6), [fg.Conv2D(2, 3), fg.MaxPool2D(), fg.Dense(3), fg.Output(3)]),
        ((3, 3), [fg.LSTM(2), fg.Dense(3), fg.RnnOutput(3)]),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_ordinary_networks_save_and_load_in_silence(shape, layers, channels_last):
    net, file = (
        fg.MultiLayerNetwork(layers, shape, updater=fg.Adam(), l2=1e-4, channels_last=channels_last),
        io.BytesIO(),
    )
    fg.save(randomize(net), file)
    assert differences(fg.load(file.getvalue())) == []


def test_differences_name_the_layers_they_touch():
    layers = [
        fg.LSTM(2, name="memory"),
        fg.Dense(2, fg.activations.ELU(2), constraints=[fg.UnitNorm()]),
        fg.RnnOutput(2),
    ]
    found = differences(fg.MultiLayerNetwork(layers, (3, None), tbptt_length=4))
    assert [(text.split()[0], text.split()[-1]) for text in found] == [
        ("Truncated", "memory)."),
        ("ELU", "1)."),
        ("Constraints", "1)."),
    ]

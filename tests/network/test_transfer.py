import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flatgrad as fg
from tests.support import SHARED, check_gradients, needs_shared, randomize

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 4)), RNG.integers(3, size=16)


def chain(**options):
    layers = [fg.Dense(5, "tanh"), fg.Dense(6, "tanh", name="middle"), fg.Dense(6, "tanh"), fg.Output(3, name="head")]
    net = fg.MultiLayerNetwork(layers, 4, **{"updater": fg.Adam(0.01), "seed": 0} | options)
    net.fit(X, Y, epochs=2)
    return net


def graph(branches=("left", "right")):
    vertices = {name: (fg.Dense(5, "tanh"), "x") for name in branches}
    vertices |= {"sum": (fg.Add(), "left", "right"), "out": (fg.Output(3), "sum")}
    net = fg.ComputationGraph({"x": 4}, vertices, ["out"], updater=fg.Adam(0.01), seed=0)
    net.fit(X, Y, epochs=2)
    return net


def assert_carried(source, old, net, new):
    for key in ("W", "b"):
        assert_array_equal(net.param_table[f"{new}_{key}"], source.param_table[f"{old}_{key}"])
        for slot, values in source.updater.state_of(f"{old}_{key}").items():
            assert values.any()
            assert_array_equal(net.updater.state_of(f"{new}_{key}")[slot], values)


def assert_fresh(net, name):
    assert not net.param_table[f"{name}_b"].any()
    assert not net.updater.state_of(f"{name}_W")["m"].any()


@pytest.mark.parametrize("make", [chain, graph])
def test_without_edits_training_goes_on_as_in_the_source(make):
    source = make()
    net = fg.Transfer(source).build()
    assert not np.shares_memory(net.params, source.params)
    net.fit(X, Y, epochs=2)
    source.fit(X, Y, epochs=2)
    assert_array_equal(net.params, source.params)


def test_frozen_parameters_stay_under_regularization_while_a_new_head_moves(backend):
    source = chain(l1=0.01, l2=0.01, weight_decay=0.1, l2_bias=0.01, backend=backend)
    net = fg.Transfer(source).freeze_through(2).replace("head", fg.Output(2)).build()
    assert_fresh(net, 3)
    head = net.param_table["3_W"].copy()
    net.fit(X, Y % 2, epochs=3)
    body = net.graph.nodes["3"].params[0].start
    assert_array_equal(net.params[:body], source.params[:body])
    assert (net.param_table["3_W"] != head).all()
    assert net.vertex_name("head") == "3"


@pytest.mark.parametrize("branches", [("left", "right"), ("right", "left")])
def test_freezing_one_branch_leaves_the_other_training(branches):
    source = graph(branches)
    net = fg.Transfer(source).freeze_through("left").build()
    net.fit(X, Y)
    assert_array_equal(net.param_table["left_W"], source.param_table["left_W"])
    assert (net.param_table["right_W"] != source.param_table["right_W"]).all()


def test_gradients_pass_through_a_frozen_tail():
    source = chain(dtype="float64")
    net = fg.Transfer(source).freeze(1, 2, "head").build()
    check_gradients(net, X, Y)
    net.fit(X, Y)
    assert (net.param_table["0_W"] != source.param_table["0_W"]).all()
    assert_array_equal(net.param_table["3_W"], source.param_table["3_W"])


def test_unfreezing_undoes_freezing():
    source = chain()
    net = fg.Transfer(fg.Transfer(source).freeze_through(2).build()).unfreeze().build()
    assert net.layers == source.layers
    assert_array_equal(net.updater.state, source.updater.state)


def test_resizing_consecutive_layers_keeps_both_edits():
    source = chain()
    net = fg.Transfer(source).resize(0, 7).resize("middle", 8).build()
    assert [net.param_table[f"{i}_W"].shape for i in range(4)] == [(4, 7), (7, 8), (8, 6), (6, 3)]
    for i in range(3):
        assert_fresh(net, i)
    assert_carried(source, 3, net, 3)


def test_the_order_of_edits_does_not_matter():
    source = chain()
    edits = [
        lambda transfer: transfer.insert(fg.Dense(5), after=0),
        lambda transfer: transfer.resize(1, 9),
        lambda transfer: transfer.resize(2, 2).configure(0, l2=0.5),
        lambda transfer: transfer.configure(l2=0.1).freeze(0),
    ]
    results = []
    for order in itertools.permutations(edits):
        transfer = fg.Transfer(source)
        for edit in order:
            edit(transfer)
        results.append(transfer.build())
    assert [(layer.core.n_out, layer.core.l2) for layer in results[0].layers] == [
        (5, 0.5),
        *[(n_out, 0.1) for n_out in (5, 9, 2, 3)],
    ]
    for net in results:
        assert net.layers == results[0].layers
        assert_array_equal(net.params, results[0].params)


def test_zero_dropout_is_off_and_none_is_inherited():
    source = chain(dropout=0.5)
    net = fg.Transfer(source).configure(dropout=0).build()
    assert net.compute_gradients(X, Y) == pytest.approx(net.score(X, Y))
    assert source.compute_gradients(X, Y) != pytest.approx(source.score(X, Y))
    one_off = fg.Transfer(source).configure(1, dropout=0).build()
    assert [bool(layer.dropout) for layer in one_off.layers] == [True, False, True, True]
    assert fg.Transfer(one_off).configure(1, dropout=None).build().layers == source.layers


def test_state_survives_a_new_rate_but_not_a_new_rule():
    source = chain()
    net = fg.Transfer(source).configure(updater=fg.Adam(1e-4)).configure(1, updater=fg.Nadam()).build()
    assert_carried(source, 2, net, 2)
    assert_array_equal(net.param_table["1_W"], source.param_table["1_W"])
    assert not net.updater.state_of("1_W")["m"].any()


def test_weights_follow_their_layers_to_new_indices():
    source = chain()
    net = fg.Transfer(source).insert(fg.Dropout(0.1), fg.Dense(4), before=0).remove(2).build()
    assert [type(layer) for layer in net.layers] == [fg.Dropout, fg.Dense, fg.Dense, fg.Dense, fg.Output]
    for old, new in ((0, 2), (1, 3), (3, 4)):
        assert_carried(source, old, net, new)


@pytest.mark.parametrize(("make", "head", "last"), [(chain, "head", 2), (graph, "out", "sum")])
def test_removing_the_head_gives_a_feature_extractor(make, head, last):
    source = make()
    assert_allclose(fg.Transfer(source).remove(head).build().predict(X), source.activations(X, last), atol=1e-6)


def test_a_graph_with_a_replaced_head_saves_and_loads(tmp_path):
    source = graph()
    source.metadata = {"class_names": ["a", "b", "c"], "author": "kept"}
    net = fg.Transfer(source).freeze_through("sum").replace("out", fg.Output(2)).build()
    net.fit(X, Y % 2)
    fg.save(net, tmp_path / "model.zip")
    assert_array_equal(fg.load(tmp_path / "model.zip").predict(X), net.predict(X))
    assert net.metadata == {"author": "kept"}
    assert fg.Transfer(source).freeze("left").build().metadata == source.metadata


def test_graph_surgery():
    source = graph()
    transfer = fg.Transfer(source).insert(fg.Dense(5, name="extra"), after="left").remove("out")
    net = transfer.add("value", fg.Output(1, "identity", "mse"), "sum", "x").build()
    assert net.outputs == ["value"]
    assert net.vertices["sum"][1:] == ("extra", "right")
    assert net.param_table["value_W"].shape == (9, 1)
    assert_carried(source, "right", net, "right")
    rewired = fg.Transfer(source).replace("out", fg.Output(3), "left").build()
    assert list(rewired.vertices) == ["left", "out"]


def test_a_layer_with_several_inputs_takes_several_others():
    vertices = {"a": (fg.Dense(2), "x"), "b": (fg.Dense(3), "x"), "out": (fg.Dense(2), "a", "b")}
    net = fg.ComputationGraph({"x": 4}, vertices, ["out"], dtype="float64", seed=0)
    for _ in range(3):
        net = fg.Transfer(net).replace("out", fg.Dense(2), "a", "x").build()
        assert len(net.vertices) == 3
        table = net.param_table
        assert_allclose(net.predict(X), np.c_[X @ table["a_W"], X] @ table["out_W"])


def test_a_stated_flatten_follows_the_edits():
    layers = [fg.Conv2D(2, 3), fg.Flatten((2, 2, 2), channels_last=True), fg.Dense(4), fg.Output(3)]
    source = randomize(fg.MultiLayerNetwork(layers, (1, None, None), seed=0))
    assert fg.Transfer(source).resize(0, 5).build().layers[1].preprocessor == fg.Flatten((5, 2, 2), True)
    assert fg.Transfer(source).remove(1).build().layers[1].preprocessor == fg.Flatten((2, 2, 2), True)
    assert fg.Transfer(source).replace(1, fg.GlobalPool()).build().param_table["2_W"].shape == (2, 3)
    assert fg.Transfer(source).insert(fg.GlobalPool(), after=0).build().param_table["2_W"].shape == (2, 4)


@needs_shared
def test_a_model_from_java_takes_a_new_head(tmp_path):
    source = fg.load(SHARED / "recordings/lenet-mnist/model.zip")
    net = fg.Transfer(source).freeze_through(-2).replace(-1, fg.Output(2)).build()
    assert net.layers[-1].updater == source.layers[-1].updater
    x = RNG.random((4, *(size or 28 for size in source.input_shape)))
    net.fit(x, [0, 1, 0, 1])
    assert_allclose(net.activations(x, -2), source.activations(x, -2), atol=1e-6)
    fg.save(net, tmp_path / "model.zip")
    assert_array_equal(fg.load(tmp_path / "model.zip").predict(x), net.predict(x))
    assert fg.Transfer(source).resize(2, 7).build().predict(x).shape == (4, 10)


@pytest.mark.parametrize(
    ("make", "edit", "message"),
    [
        (chain, lambda t: t.freeze(9), "no layer 9"),
        (chain, lambda t: t.resize(0, 2).resize(0, 3), "given twice"),
        (chain, lambda t: t.freeze(0).unfreeze(0), "given twice"),
        (chain, lambda t: t.freeze(1).resize(0, 9), "would keep random weights"),
        (chain, lambda t: t.remove(0).resize(0, 9), "replaced or removed"),
        (chain, lambda t: t.remove(0).replace(0, fg.Dense(2)), "both replaced and removed"),
        (chain, lambda t: t.remove(0, 1, 2, 3), "leave no layer"),
        (chain, lambda t: t.configure(0, colour=1), "no setting 'colour'"),
        (chain, lambda t: t.insert(fg.Dense(2)), "one place"),
        (chain, lambda t: t.replace(0, "dense"), "such as Dense"),
        (chain, lambda t: t.replace(1, fg.Dense(2), "input"), "needs a ComputationGraph"),
        (graph, lambda t: t.remove("sum"), "no one way"),
        (graph, lambda t: t.add("left", fg.Dense(2), "x"), "Two layers are named"),
        (graph, lambda t: t.add("new", fg.Dense(2), "y"), "needs inputs from"),
        (graph, lambda t: t.resize("left", 2), "'sum'"),
    ],
)
def test_impossible_edits_are_explained(make, edit, message):
    with pytest.raises(fg.FlatgradError, match=message):
        edit(fg.Transfer(make())).build()


@pytest.mark.parametrize("several", [False, True])
def test_a_new_head_is_not_scaled_like_the_old_labels(several):
    net = fg.MultiLayerNetwork([fg.Dense(3), fg.Output(1, "identity", "mse")], 4)
    features, labels = fg.Standardizer([0] * 4, [2] * 4), fg.Standardizer([1000], [50])
    net.normalizer = fg.MultiNormalizer([features], [labels]) if several else fg.Standardizer(0, 2, labels=labels)
    new = fg.Transfer(net).replace(-1, fg.Output(1, "sigmoid", "xent")).build()
    assert_allclose(new.predict(X, normalize=True), new.predict(X / 2))
    frozen = fg.Transfer(net).freeze(0).build()
    assert_allclose(frozen.predict(X, normalize=True), 1000 + 50 * net.predict(X / 2))


@pytest.mark.filterwarnings("ignore:.*takes updater state to be as old")
@pytest.mark.parametrize("anchor", ["features", 1, -2])
def test_a_chain_with_a_second_head_is_a_graph_whose_first_head_answers_as_before(anchor, tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 1, 4, 4))
    sizes, kinds = 100 + 9 * x[:, 0, 0, :2], (x[:, 0, 1, 1] > 0).astype(int)
    layers = [fg.Conv2D(2, 3), fg.Dense(6, "tanh", name="features"), fg.Output(2, loss="mse", name="size")]
    net = fg.MultiLayerNetwork(layers, (1, 4, 4), updater=fg.Adam(0.05), seed=0)
    net.normalizer = fg.Standardizer().fit(x, sizes)
    net.fit(x, sizes, epochs=3, normalize=True)
    fg.save(fg.Transfer(net).add("kind", fg.Output(2), anchor).freeze(0, 1, 2).build(), tmp_path / "both.zip")
    both = fg.load(tmp_path / "both.zip")
    assert (list(both.vertices), both.outputs) == (["0", "features", "size", "kind"], ["size", "kind"])
    losses = both.fit(x, {"size": sizes, "kind": kinds}, epochs=9).metrics["kind_loss"]
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(both.predict(x)["size"], net.predict(x), rtol=1e-6)
    np.testing.assert_allclose(both.predict(x)["kind"].sum(1), 1, rtol=1e-6)

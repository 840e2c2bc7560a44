"""Updater state belongs to its parameter and has its own age, and a new schedule starts at its beginning."""

import io
import json
import pickle
import sys
import warnings
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.formats.dl4j.disagreements import differences

pytestmark = pytest.mark.filterwarnings("ignore:The model is saved")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(32, 8)).astype("float32"), RNG.integers(3, size=32)
RATE = 1e-3


def trained(updater=None, first=None, steps=500, **options):
    layers = [first or fg.Dense(16, "tanh", name="body"), fg.Output(3, dropout=0.1)]
    net = fg.MultiLayerNetwork(layers, (8,), updater=updater or fg.Adam(RATE), seed=0, **options)
    net.fit(X, Y, max_steps=steps)
    return net


def step_size(net, key):
    """Of the next update. Adam's first is its rate, whatever the gradient."""
    before = net.param_table[key].copy()
    net.train_batch(X, Y)
    return np.median(abs(net.param_table[key] - before))


def saved(net, **options):
    fg.save(net, file := io.BytesIO(), **options)
    return file.getvalue()


def edited(data, name, change):
    """The file with a change to one entry's JSON, or without that entry."""
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for entry in source.namelist():
            if entry != name:
                target.writestr(entry, source.read(entry))
            elif change:
                target.writestr(entry, json.dumps(json.loads(source.read(entry)) | change))
    return file.getvalue()


def unfrozen(net):
    return fg.Transfer(net).unfreeze().build()


def frozen_from_the_start(**options):
    return trained(first=fg.Frozen(fg.Dense(16, "tanh"), **options))


def from_a_pickle_without_ages(net):
    state, twin = net.__getstate__(), object.__new__(type(net))
    del state["ages"]
    twin.__setstate__(state)
    return twin


def after_reset():
    (net := trained()).updater.reset()
    return net


def with_an_updater_made_earlier():
    fresh = (net := trained()).updater.fresh_copy()
    net.fit(X, Y, max_steps=300)
    net.updater = fresh
    return net


FRESH = {
    "unfrozen": lambda: unfrozen(frozen_from_the_start()),
    "unfrozen, of DL4J's kind": lambda: unfrozen(frozen_from_the_start(backprop=False)),
    "unfrozen from DL4J": lambda: unfrozen(fg.load(edited(saved(frozen_from_the_start()), "flatgrad.json", None))),
    "unfrozen from an old pickle": lambda: unfrozen(from_a_pickle_without_ages(frozen_from_the_start())),
    "replaced": lambda: fg.Transfer(trained()).replace(0, fg.Dense(16, "tanh")).build(),
    "resized": lambda: fg.Transfer(trained()).resize(0, 12).build(),
    "inserted": lambda: fg.Transfer(trained()).insert(fg.Dense(8), before=0).build(),
    "new rule": lambda: fg.Transfer(trained(fg.RmsProp(RATE))).configure(updater=fg.Adam(RATE)).build(),
    "saved without state": lambda: fg.load(saved(trained(), save_updater=False)),
    "loaded without state": lambda: fg.load(saved(trained()), load_updater=False),
    "from DL4J without state": lambda: fg.load(edited(saved(trained(), save_updater=False), "flatgrad.json", None)),
    "reset": after_reset,
    "made earlier": with_an_updater_made_earlier,
}


@pytest.mark.parametrize("make", FRESH.values(), ids=FRESH)
def test_fresh_state_has_its_own_age(make):
    net = make()
    assert net.iteration >= 500
    assert step_size(net, "0_W") == pytest.approx(RATE, rel=0.01)


@pytest.mark.parametrize("rule", [fg.AdaMax, fg.Nadam, fg.AMSGrad, fg.AdaBelief])
def test_every_rule_that_corrects_a_bias_starts_as_in_a_new_network(rule):
    old = fg.Transfer(trained(fg.Sgd(RATE))).configure(updater=rule(RATE), dropout=0).build()
    new = fg.MultiLayerNetwork(old.layers, (8,), params=old.params.copy())
    for net in (old, new):
        net.fit(X, Y, max_steps=5, shuffle=False)
    assert np.array_equal(old.params, new.params)


@dataclass(frozen=True)
class Counting(fg.Updater):
    learning_rate: object = 1.0
    slots = ("n",)

    def coefficients(self, iteration, epoch):
        return (self.rate_at(iteration, epoch) + iteration,)

    def rule(self, grad, n, value):
        return value + 0 * grad, n + 1


def test_a_users_rule_gets_the_age_and_its_schedule_the_networks_count():
    net = fg.Transfer(trained(steps=7)).configure(updater=Counting()).build()
    net.set_learning_rate(fg.MapSchedule({0: 0, 7: 100, 8: 200}))
    assert [step_size(net, "0_W") for _ in range(2)] == pytest.approx([100, 201])


def test_ages_outlive_a_load_without_the_users_rule():
    net = fg.Transfer(trained(steps=7)).replace(-1, fg.Output(3, updater=Counting(0.0))).build()
    net.train_batch(X, Y)
    again = fg.load(saved(fg.load(saved(net))), custom=[Counting])
    assert again.updater.ages == {"0_W": 8, "0_b": 8, "1_W": 1, "1_b": 1}


def test_only_the_layer_that_is_pretrained_grows_older():
    layers = [fg.AutoEncoder(6), fg.AutoEncoder(4), fg.Output(3)]
    net = fg.MultiLayerNetwork(layers, (8,), updater=fg.Adam(RATE), seed=0)
    net.pretrain(X, 0, epochs=200)
    before = net.param_table["1_W"].copy()
    net.pretrain(X, 1)
    assert np.median(abs(net.param_table["1_W"] - before)) == pytest.approx(RATE, rel=0.01)
    net = net.copy()
    assert step_size(net, "2_W") == pytest.approx(RATE, rel=0.01)
    assert [net.updater.ages[key] for key in ("0_W", "0_vb", "1_W", "1_vb", "2_W")] == [201, 200, 2, 1, 1]


def test_lazy_updates_go_by_the_age_too():
    layers = [fg.Embedding(500, 4, lazy_updates=True), fg.Output(3)]
    net, ids = fg.MultiLayerNetwork(layers, (1,), updater=fg.Adam(RATE), seed=0), np.arange(32)[:, None]
    net.fit(ids, Y, max_steps=300)
    net.updater.reset()
    before = net.param_table["0_W"].copy()
    net.train_batch(ids, Y)
    assert np.median(abs(net.param_table["0_W"] - before)[:32]) == pytest.approx(RATE, rel=0.01)


def with_a_young_head():
    layers = [fg.Dense(8, "tanh", name="a"), fg.Shared(fg.Dense(8, "tanh"), "a"), fg.Output(3, dropout=0.1)]
    net = fg.MultiLayerNetwork(layers, (8,), updater=fg.Adam(RATE), seed=0)
    net.fit(X, Y, max_steps=200)
    net = fg.Transfer(net).replace(-1, fg.Output(3, updater=fg.Adam(fg.StepSchedule(RATE, 0.5, 4)))).build()
    net.fit(X, Y, max_steps=3)
    return net


@pytest.mark.parametrize("travel", [lambda net: fg.load(saved(net)), lambda net: pickle.loads(pickle.dumps(net))])
def test_ages_and_schedules_travel_with_the_network(travel):
    twin = travel(net := with_a_young_head())
    assert twin.updater.ages == {"0_W": 203, "0_b": 203, "2_W": 3, "2_b": 3}
    for each in (net, twin):
        each.fit(X, Y, max_steps=4)
    assert np.array_equal(net.params, twin.params)


def test_state_and_count_that_are_put_back_by_hand_go_on_as_they_did():
    net = fg.Transfer(trained()).replace(-1, fg.Output(3)).build()
    for _ in range(2):  # first with the head's state fresh
        kept = net.params.copy(), net.updater.state.copy(), net.iteration, net.epoch
        net.fit(X, Y, max_steps=5)
        expected = net.params.copy()
        net.params, net.updater.state, net.iteration, net.epoch = kept
        net.fit(X, Y, max_steps=5)
        assert np.array_equal(net.params, expected)


def test_an_updater_on_a_copy_of_the_state_has_its_ages():
    net = with_a_young_head()
    net.updater = fg.MultiLayerUpdater(net, state=net.updater.state.copy())
    assert net.updater.ages == {"0_W": 203, "0_b": 203, "2_W": 3, "2_b": 3}


def test_a_snapshot_of_other_rules_is_refused_and_nothing_changes():
    net, other = trained(steps=2), trained(fg.AdaMax(), steps=3)
    params = net.params.copy()
    with pytest.raises(fg.ShapeError, match=r"'0_W'.*same layers and kinds of rule"):
        net.updater.restore(other.updater.snapshot())
    assert np.array_equal(net.params, params)


@pytest.mark.parametrize("ages", [{"9_W": 1}, {"0_W": -1}, {"0_W": 2**63}, {"0_W": "old"}])
def test_impossible_ages_in_a_file_are_refused(ages):
    with pytest.raises(fg.FormatError, match=r"flatgrad\.json"):
        fg.load(edited(saved(trained(steps=1)), "flatgrad.json", {"ages": ages}))


def test_saving_says_that_dl4j_knows_no_ages():
    net = trained()
    tuned = fg.Transfer(net).replace(-1, fg.Output(3, name="head")).build()
    with pytest.warns(fg.FlatgradWarning, match=r"as old as the network.*\(in head\)"):
        saved(tuned)
    assert any("age" in text and "(layer head)" in text for text in differences(tuned))
    best = net.updater.snapshot()
    net.fit(X, Y, max_steps=400)
    net.updater.restore(best)
    with warnings.catch_warnings(action="error"):
        saved(net)
        saved(tuned, save_updater=False)


def rates(net, count, layer=0):
    """The next rates of plain descent."""
    found = []
    for _ in range(count):
        before = net.param_table[f"{layer}_b"].copy()
        net.fit(X, Y)
        gradient = net.gradient_table[f"{layer}_b"] / len(X)
        found.append(np.linalg.norm(net.param_table[f"{layer}_b"] - before) / np.linalg.norm(gradient))
    return pytest.approx(found, rel=1e-3)


@pytest.mark.parametrize("by", ["iteration", "epoch"])
def test_a_schedule_given_to_transfer_starts_at_its_beginning(by):
    source, rule = trained(fg.Sgd(0.01), steps=50), fg.Sgd(fg.RampSchedule(fg.StepSchedule(0.4, 0.5, 1, by=by), 2))
    for transfer in (
        fg.Transfer(source).configure(updater=rule),
        fg.Transfer(source).configure("body", updater=rule),
        fg.Transfer(source).replace("body", fg.Dense(16, "tanh", updater=rule)),
        fg.Transfer(source).insert(fg.Dense(8, updater=rule), before=0),
    ):
        net = transfer.build()
        assert rates(net, 3) == [0.2, 0.2, 0.1]
        assert net.iteration == 53
    assert rates(fg.Transfer(net).build(), 1) == [0.05]
    assert rates(fg.Transfer(net).build(iteration=0, epoch=0), 3) == [0.2, 0.2, 0.1]
    assert rates(fg.MultiLayerNetwork(net.layers, (8,), **net.options), 3) == [0.2, 0.2, 0.1]
    net.set_learning_rate(fg.MapSchedule({0: 1, 53: 0.3}, by=by))
    assert rates(net, 1) == [0.3]


def test_fresh_weights_inherit_a_schedule_where_it_stands_unless_it_has_run_out():
    for steps, expected in ((2, [0.2]), (50, [0.4])):
        source = trained(fg.Sgd(fg.CosineSchedule(0.4, 4)), steps=steps)
        assert rates(fg.Transfer(source).replace(-1, fg.Output(3)).build(), 1, layer=1) == expected
        assert rates(fg.Transfer(source).resize(0, 5).build(), 1) == expected
    net = fg.Transfer(source).replace(-1, fg.Output(3)).build()
    assert step_size(net, "0_W") == 0


def test_schedules_of_penalties_and_noise_start_at_their_beginning_too():
    late = fg.MapSchedule({0: 0, 2: 0.5})
    plain = fg.Transfer(trained(steps=50)).configure(dropout=0).build()
    for setting in ("l2", "dropout"):
        net, twin = fg.Transfer(plain).configure(**{setting: late}).build(), plain.copy()
        scores, expected = (each.fit(X, Y, max_steps=3).scores for each in (net, twin))
        assert np.isclose(scores, expected).tolist() == [True, True, False]


def test_dl4j_gets_a_later_schedule_as_a_table_or_saving_says_that_it_cannot():
    source = trained(fg.Sgd(0.01), steps=50)
    net = fg.Transfer(source).configure(updater=fg.Sgd(fg.CosineSchedule(0.4, 2, 0.2))).build()
    assert rates(fg.load(edited(saved(net), "flatgrad.json", None)), 4) == [0.4, 0.3, 0.2, 0.2]
    with pytest.warns(fg.FlatgradWarning, match="from the network's start"):
        saved(fg.Transfer(source).configure(updater=fg.Sgd(fg.ExponentialSchedule(0.4, 0.5))).build())


def test_an_updater_given_to_transfer_reaches_the_biases():
    source, new, own = trained(bias_updater=fg.Sgd(0.5), steps=1), fg.AdaMax(1e-4), fg.Sgd(0.1)

    def rules(transfer):
        return [block.updater for block in transfer.build().updater.blocks for _ in block.keys]

    assert rules(fg.Transfer(source).configure(updater=new).replace(-1, fg.Output(2))) == [new] * 4
    assert rules(fg.Transfer(fg.load(edited(saved(source), "flatgrad.json", None))).configure(updater=new)) == [new] * 4
    assert rules(fg.Transfer(source).configure(0, updater=new)) == [new, new, fg.Adam(RATE), fg.Sgd(0.5)]
    assert rules(fg.Transfer(source).configure(0, updater=new).configure(bias_updater=own))[:2] == [new, own]
    assert rules(fg.Transfer(source).configure(updater=new, bias_updater=own)) == [new, own] * 2


def test_transfer_is_linear_in_depth():
    def calls(depth):
        layers = [fg.Dense(2, name=f"dense{i}", updater=fg.Adam(1 / (i + 1))) for i in range(depth)]
        net, events, before = fg.MultiLayerNetwork([*layers, fg.Output(3)], (2,)), [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            fg.Transfer(net).freeze_through(-2).replace(-1, fg.Output(2)).build()
        finally:
            sys.setprofile(before)
        return len(events)

    assert calls(100) < 11 * calls(10)

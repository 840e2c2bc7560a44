"""Blocks, and what happens around the rule: division, normalization, regularization and constraints."""

import numpy as np
import pytest

import flatgrad as fg
from tests.support import randomize

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(8, 4)), rng.integers(3, size=8)
PARTS = {"0_W": slice(0, 20), "0_b": slice(20, 25), "1_W": slice(25, 40), "1_b": slice(40, 43)}
GRADIENT = rng.normal(size=43)


def network(*layers, **options):
    options = {"updater": fg.Sgd(1), "dtype": "float64", "seed": 0} | options
    return randomize(fg.MultiLayerNetwork(layers or [fg.Dense(5), fg.Output(3)], input_shape=(4,), **options))


def step_of(net, gradient=GRADIENT, batch_size=2):
    before = net.params.copy()
    net.apply_gradients(gradient, batch_size)
    return before - net.params


@pytest.mark.parametrize(
    ("layers", "blocks"),
    [
        ([fg.Dense(5), fg.Dropout(), fg.Output(3)], ["0_W 0_b 2_W 2_b"]),
        ([fg.Dense(5, l2=0.1), fg.Output(3, updater=fg.Adam())], ["0_W 0_b 1_W 1_b"]),
        ([fg.Dense(5), fg.Output(3, updater=fg.Adam(0.5))], ["0_W 0_b", "1_W 1_b"]),
        (
            [fg.Dense(5), fg.BatchNormalization(), fg.Output(3)],
            ["0_W 0_b 1_gamma 1_beta", "1_mean 1_log10stdev", "2_W 2_b"],
        ),
        ([fg.Dense(5, bias_updater=fg.Sgd()), fg.Output(3)], ["0_W", "0_b", "1_W 1_b"]),
        ([fg.Dense(5), fg.Frozen(fg.Dense(5), backprop=False), fg.Output(3)], ["0_W 0_b", "1_W 1_b", "2_W 2_b"]),
        ([fg.Dense(5), fg.Frozen(fg.Dense(5)), fg.Output(3)], ["0_W 0_b 1_W 1_b 2_W 2_b"]),
    ],
)
def test_blocks(layers, blocks):
    assert [" ".join(block.keys) for block in network(*layers, updater=fg.Adam()).updater.blocks] == blocks


def test_state_is_one_run_per_slot_in_each_block(backend):
    net = network(fg.Dense(5), fg.Output(3, updater=fg.Adam(0.5)), updater=fg.Adam(), backend=backend)
    net.apply_gradients(GRADIENT)
    m, v = 0.1 * GRADIENT, 0.001 * GRADIENT**2
    np.testing.assert_allclose(net.updater.state, np.r_[m[:25], v[:25], m[25:], v[25:]])


@pytest.mark.parametrize("rule", [fg.Adam(0.01), fg.Sgd(0.01)])
def test_changing_one_rate_splits_the_block_and_keeps_each_state(rule, tmp_path):
    net = network(fg.Dense(5, name="hidden"), fg.Output(3), updater=rule)
    net.fit(X, Y, epochs=3)
    merged = net.updater.state.copy()
    before = {key: {slot: run.copy() for slot, run in net.updater.state_of(key).items()} for key in PARTS}
    net.set_learning_rate(0.5, layer="hidden")
    fg.save(net, tmp_path / "model.zip")
    for each in (net, fg.load(tmp_path / "model.zip")):
        assert [block.updater.learning_rate for block in each.updater.blocks] == [0.5, 0.01]
        np.testing.assert_equal({key: each.updater.state_of(key) for key in PARTS}, before)
    if len(merged):
        assert np.array_equal(net.updater.state, np.r_[merged[:25], merged[43:68], merged[25:43], merged[68:]])
    net.set_learning_rate(0.01)
    assert np.array_equal(net.updater.state, merged)


def test_a_new_rate_takes_effect_in_the_middle_of_fit():
    class Halt(fg.Callback):
        def on_step(self, net, history):
            if net.iteration == 2:
                net.set_learning_rate(0)

    net, stopped = network(), network()
    net.fit(X, Y, batch_size=1, callbacks=[Halt()])
    stopped.fit(X, Y, batch_size=1, max_steps=2)
    assert np.array_equal(net.params, stopped.params)


def test_updaters_build_on_state_or_start_fresh():
    net = network(updater=fg.RmsProp(epsilon=0.5))
    state = np.full(43, 2.0)
    net.updater = fg.MultiLayerUpdater(net, state=state)
    fresh = net.updater.fresh_copy()
    net.apply_gradients(np.zeros(43))
    assert (state == 1.9).all()
    assert (fresh.state == 0.5).all()
    assert net.updater.layer(1).name == "1"
    with pytest.raises(fg.ShapeError, match="length 43, but has length 42"):
        fg.MultiLayerUpdater(net, state=state[1:])
    with pytest.raises(fg.ConfigurationError, match="of this network"):
        net.updater = network().updater


def test_graph_updater_lists_layers_in_topological_order():
    vertices = {"out": (fg.Output(2), "sum"), "sum": (fg.Add(), "a", "x"), "a": (fg.Dense(4), "x")}
    updater = fg.ComputationGraph({"x": (4,)}, vertices, ["out"]).updater
    assert isinstance(updater, fg.ComputationGraphUpdater)
    assert [group.name for group in updater.layers] == ["a", "out"]
    with pytest.raises(fg.ConfigurationError, match="no layer 'sum'"):
        updater.layer("sum")


def test_update_returns_the_step_and_moves_only_the_state(backend):
    net, twin = (network(updater=fg.Adam(), l2=0.1, backend=backend) for _ in range(2))
    before = net.params.copy()
    np.testing.assert_allclose(net.updater.update(GRADIENT, 2), step_of(twin), atol=1e-15)
    assert np.array_equal(net.updater.state, twin.updater.state)
    assert np.array_equal(net.params, before)
    assert net.iteration == 0


def test_fit_is_compute_gradients_then_apply_gradients(backend):
    options = {"updater": fg.Adam(), "l1": 0.01, "dropout": 0.2, "gradient_normalization": "clip_l2_per_layer"}
    net, twin = (network(backend=backend, **options) for _ in range(2))
    history = net.fit(X, Y, epochs=3, shuffle=False)
    for score in history.scores:
        assert twin.compute_gradients(X, Y) == pytest.approx(score, rel=1e-12)
        twin.apply_gradients(twin.gradients, batch_size=8)
    np.testing.assert_allclose(net.params, twin.params, rtol=1e-12)


def test_minibatch_switch():
    np.testing.assert_allclose(step_of(network()), GRADIENT / 2)
    np.testing.assert_allclose(step_of(network(minibatch=False)), GRADIENT)
    assert network(minibatch=False).compute_gradients(X, Y) == pytest.approx(8 * network().compute_gradients(X, Y))


@pytest.mark.parametrize("unit", ["layer", "param_type"])
@pytest.mark.parametrize("mode", ["renormalize", "clip"])
def test_l2_normalizations(mode, unit, backend):
    net = network(gradient_normalization=f"{mode}_l2_per_{unit}", gradient_normalization_threshold=1.9, backend=backend)
    step = step_of(net)
    for part in PARTS.values() if unit == "param_type" else (slice(0, 25), slice(25, 43)):
        norm = np.linalg.norm(GRADIENT[part] / 2)
        np.testing.assert_allclose(
            step[part], GRADIENT[part] / 2 / norm * (1 if mode == "renormalize" else min(norm, 1.9))
        )
    assert not step_of(net, np.zeros(43)).any()


def test_element_wise_clipping_comes_before_regularization(backend):
    options = {"gradient_normalization": "ClipElementWiseAbsoluteValue", "gradient_normalization_threshold": 0.3}
    net = network(l2=0.5, l2_bias=0.5, backend=backend, **options)
    expected = (GRADIENT / 2).clip(-0.3, 0.3) + 0.5 * net.params
    np.testing.assert_allclose(step_of(net), expected)


@pytest.mark.parametrize("by_rate", [True, False])
def test_regularization_of_weights_and_biases(by_rate, backend):
    settings = {"l1": 0.1, "l2": fg.FixedSchedule(0.2), "weight_decay": 0.3, "l2_bias": 0.05, "decay_by_rate": by_rate}
    net = network(updater=fg.Sgd(0.5), backend=backend, **settings)
    net.params[3] = 0
    theta, is_weight = net.params.copy(), np.r_[np.ones(20), np.zeros(5), np.ones(15), np.zeros(3)]
    plain = network(backend=backend)
    plain.params = theta
    penalty = np.where(is_weight, 0.1 * abs(theta) + 0.25 * theta**2, 0.025 * theta**2).sum()
    assert net.copy().fit(X, Y).scores[0] == pytest.approx(plain.score(X, Y) + penalty)
    assert net.score(X, Y) == pytest.approx(plain.score(X, Y) + penalty)
    before_rule = np.where(is_weight, 0.1 * np.sign(theta) + 0.2 * theta, 0.05 * theta)
    expected = 0.5 * (GRADIENT / 2 + before_rule) + is_weight * 0.3 * theta * (0.5 if by_rate else 1)
    np.testing.assert_allclose(step_of(net), expected)


def test_zero_turns_an_inherited_setting_off():
    net = network(fg.Dense(5, l2=0, dropout=0), fg.Output(3), l2=1.0, dropout=0.5)
    step = step_of(net, np.zeros(43))
    assert not step[:25].any()
    assert step[PARTS["1_W"]].all()
    assert not net.layers[0].dropout


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (fg.NonNegative(), lambda w, n: w.clip(0)),
        (fg.UnitNorm(), lambda w, n: w / n),
        (fg.UnitNorm(axes=(1,)), lambda w, n: w / np.linalg.norm(w, axis=1, keepdims=True)),
        (fg.MaxNorm(0.8), lambda w, n: w * n.clip(max=0.8) / (n + 1e-6)),
        (fg.MinMaxNorm(0.7, 0.9), lambda w, n: w * n.clip(0.7, 0.9) / (n + 1e-6)),
    ],
)
def test_constraints_act_once_after_the_step(constraint, expected, backend):
    net, free = network(constraints=[constraint], backend=backend), network()
    for each in (net, free):
        each.apply_gradients(GRADIENT, 10)
    weights = free.param_table["0_W"]
    np.testing.assert_allclose(net.param_table["0_W"], expected(weights, np.linalg.norm(weights, axis=0)))
    np.testing.assert_allclose(net.param_table["0_b"], free.param_table["0_b"])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_an_element_that_would_not_be_finite_keeps_its_values(bad, backend):
    net, gradient = network(updater=fg.Adam(), backend=backend), GRADIENT.copy()
    gradient[7], before = bad, net.params.copy()
    with pytest.raises(fg.TrainingError, match="not finite at iteration 0"):
        net.apply_gradients(gradient)
    assert np.flatnonzero(net.params == before).tolist() == [7]
    assert np.flatnonzero(net.updater.state == 0).tolist() == [7, 50]
    net.apply_gradients(GRADIENT)
    assert np.isfinite(net.updater.state).all()

"""Every rule against a NumPy statement of DL4J's formula, over many steps."""

import numpy as np
import pytest

import flatgrad as fg

LR, B1, B2, EPS = 0.02, 0.8, 0.95, 1e-3
MOMENTS = (LR, B1, B2, EPS)


def sgd(g, s, t):
    return LR * g


def nesterovs(g, s, t):
    before, s["v"] = s["v"], 0.7 * s["v"] - LR * g
    return 0.7 * before - 1.7 * s["v"]


def corrected_momentum(g, s, t):
    s["m"] = B1 * s["m"] + (1 - B1) * g
    return LR * np.sqrt(1 - B2**t) / (1 - B1**t) * s["m"]


def adam(g, s, t):
    s["v"] = B2 * s["v"] + (1 - B2) * g**2
    return corrected_momentum(g, s, t) / (np.sqrt(s["v"]) + EPS)


def adamax(g, s, t):
    corrected_momentum(g, s, t)
    s["w"] = np.maximum(B2 * s["w"], abs(g)) + 1e-32
    return LR / (1 - B1**t) * s["m"] / s["w"]


def nadam(g, s, t):
    adam(g, s, t)
    return LR * (B1 * s["m"] + (1 - B1) * g) / (1 - B1**t) / (np.sqrt(s["v"]) + EPS)


def amsgrad(g, s, t):
    s["v"] = B2 * s["v"] + (1 - B2) * g**2
    s["h"] = np.maximum(s["h"], s["v"])
    return corrected_momentum(g, s, t) / (np.sqrt(s["h"]) + EPS)


def adabelief(g, s, t):
    numerator = corrected_momentum(g, s, t)
    s["s"] = B2 * s["s"] + (1 - B2) * (g - s["m"]) ** 2 + EPS
    return numerator / (np.sqrt(s["s"]) + EPS)


def adagrad(g, s, t):
    s["h"] = s["h"] + g**2
    return LR * g / (np.sqrt(s["h"]) + EPS)


def adadelta(g, s, t):
    s["a"] = 0.9 * s["a"] + 0.1 * g**2
    step = g * np.sqrt((s["d"] + EPS) / (s["a"] + EPS))
    s["d"] = 0.9 * s["d"] + 0.1 * step**2
    return step


def rmsprop(g, s, t):
    s["r"] = 0.9 * s["r"] + 0.1 * g**2
    return LR * g / (np.sqrt(s["r"]) + EPS)


RULES = [
    (fg.Sgd(LR), sgd, {}),
    (fg.NoOp(), lambda g, s, t: g, {}),
    (fg.Nesterovs(LR, 0.7), nesterovs, {"v": 0}),
    (fg.Adam(*MOMENTS), adam, {"m": 0, "v": 0}),
    (fg.AdaMax(*MOMENTS), adamax, {"m": 0, "w": 0}),
    (fg.Nadam(*MOMENTS), nadam, {"m": 0, "v": 0}),
    (fg.AMSGrad(*MOMENTS), amsgrad, {"m": 0, "v": 0, "h": 0}),
    (fg.AdaBelief(*MOMENTS), adabelief, {"m": 0, "s": 0}),
    (fg.AdaGrad(LR, EPS), adagrad, {"h": 1e-6}),
    (fg.AdaDelta(0.9, EPS), adadelta, {"a": 0, "d": 0}),
    (fg.RmsProp(LR, 0.9, EPS), rmsprop, {"r": EPS}),
]


def network(rule, **options):
    return fg.MultiLayerNetwork([fg.Dense(5), fg.Output(3)], input_shape=(4,), updater=rule, seed=0, **options)


@pytest.mark.parametrize(("rule", "formula", "start"), RULES, ids=[type(rule).__name__ for rule, _, _ in RULES])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_rule_follows_its_formula(rule, formula, start, dtype, tolerance, backend):
    net, rng = network(rule, dtype=dtype, backend=backend), np.random.default_rng(0)
    theta, state = net.params.astype(np.float64), dict(start)
    for t in range(1, 101):
        gradient = rng.normal(size=net.n_params).astype(dtype) * (t % 7 > 0)
        net.apply_gradients(gradient, batch_size=4)
        theta -= formula(gradient.astype(np.float64) / 4, state, t)
    np.testing.assert_allclose(net.params, theta, rtol=tolerance, atol=tolerance)
    assert net.iteration == 100
    assert len(net.updater.state) == rule.state_size(net.n_params) == len(start) * net.n_params
    shown = rule.split_state(net.updater.state)
    assert list(shown) == list(start)
    for slot, values in shown.items():
        np.testing.assert_allclose(values, state[slot], rtol=tolerance, atol=tolerance)
    assert np.array_equal(rule.join_state(shown), net.updater.state)


def test_noop_has_no_state_and_no_rate():
    rule = fg.NoOp()
    assert rule.state_size(100) == 0
    assert not rule.has_learning_rate
    assert np.isnan(rule.learning_rate)
    assert "Frozen" in fg.NoOp.__doc__
    for attempt in (
        lambda: rule.with_learning_rate(0.1),
        lambda: setattr(rule, "learning_rate", 0.1),
        lambda: rule.split_state(np.ones(3)),
        lambda: rule.join_state({"m": np.ones(3)}),
        lambda: network(rule, updater_state=np.ones(3)),
        lambda: network(rule).set_learning_rate(0.1, layer=0),
    ):
        with pytest.raises(fg.FlatgradError):
            attempt()


def test_noop_leaves_the_gradient_as_it_is():
    net = network(fg.NoOp())
    gradient = np.arange(net.n_params, dtype=np.float32)
    assert np.array_equal(net.updater.update(gradient), gradient)


def test_a_network_wide_rate_passes_over_rules_without_one():
    layers = [
        fg.Dense(3, updater=fg.NoOp()),
        fg.Dense(3, updater=fg.AdaDelta()),
        fg.Output(2, bias_updater=fg.Sgd(0.5)),
    ]
    net = fg.MultiLayerNetwork(layers, input_shape=(2,), updater=fg.Adam())
    net.set_learning_rate(0.25)
    assert [block.updater for block in net.updater.blocks] == [fg.NoOp(), fg.AdaDelta(), fg.Adam(0.25), fg.Sgd(0.5)]


@pytest.mark.parametrize(
    "make", [lambda: fg.Sgd(-1), lambda: fg.Adam(beta1=1.5), lambda: fg.Adam("fast"), lambda: fg.Sgd(np.nan)]
)
def test_bad_settings_fail_at_construction(make):
    with pytest.raises(fg.ConfigurationError, match="must be a finite number"):
        make()


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (fg.FixedSchedule(0.5), {0: 0.5, 99: 0.5}),
        (fg.MapSchedule({10: 0.1, 0: 1, 20: 0.01}), {0: 1, 9: 1, 10: 0.1, 500: 0.01}),
        (fg.ExponentialSchedule(2, 0.5), {0: 2, 3: 0.25}),
        (fg.InverseSchedule(1, 0.5, 2), {0: 1, 2: 0.25}),
        (fg.PolySchedule(1, 2, 10), {0: 1, 5: 2.25, 10: 0}),
        (fg.SigmoidSchedule(1, np.log(3), 5), {4: 0.25, 5: 0.5, 6: 0.75}),
        (fg.StepSchedule(1, 0.1, 2.5), {2: 1, 3: 0.1, 5: 0.01}),
        (fg.CycleSchedule(1, 5, 10, 2, 0.1), {0: 1, 1: 2, 4: 5, 7: 2, 8: 1, 9: 0.1, 11: 2}),
        (fg.CycleSchedule.peaking_at(10, 20), {0: 1, 9: 10, 19: 0.1}),
        (fg.RampSchedule(fg.ExponentialSchedule(8, 0.5), 4), {0: 2, 1: 2, 4: 0.5}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_schedule_sets_the_step(schedule, expected):
    net = network(fg.Sgd(schedule), dtype="float64")
    for iteration, rate in expected.items():
        assert net.updater.update(np.ones(net.n_params), iteration=iteration)[0] == pytest.approx(rate)


def test_schedules_by_epoch_move_within_one_fit():
    net = network(fg.Sgd(fg.MapSchedule({0: 0.1, 2: 0}, by="epoch")))
    stopped, x, y = net.copy(), np.eye(4), [0, 1, 2, 0]
    net.fit(x, y, epochs=5, batch_size=2)
    stopped.fit(x, y, epochs=2, batch_size=2)
    assert np.array_equal(net.params, stopped.params)


def test_text_in_a_schedule_is_refused_at_once():
    with pytest.raises(fg.ConfigurationError, match="ExponentialSchedule's gamma must be a finite number"):
        fg.ExponentialSchedule(0.1, "0.9")


def test_numpy_integers_serve_as_an_axis_and_as_a_layer_index():
    assert fg.MaxNorm(1, axes=np.int64(1)) == fg.MaxNorm(1, axes=(1,)) == fg.MaxNorm(1, axes={1})
    updater = fg.MultiLayerNetwork([fg.Dense(2), fg.Output(2)], 3).updater
    assert updater.layer(np.int64(1)) == updater.layers[1]

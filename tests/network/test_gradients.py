"""The training-mode forward pass, and the gradient check that users get."""

import pickle
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.network.gradient_check import check_gradients, slope
from tests.support import randomize

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(6, 4)), rng.integers(3, size=6)
ADDED_NOISE = fg.WeightNoise(fg.initializers.Normal(0, 0.1))


def noisy(weight_noise=ADDED_NOISE, **options):
    layers = [
        fg.Dense(5, "tanh", weight_noise=weight_noise),
        fg.BatchNormalization(),
        fg.Dense(5, "rrelu", dropout=0.4),
        fg.Output(3, dropout=fg.GaussianNoise(0.1)),
    ]
    return randomize(fg.MultiLayerNetwork(layers, 4, seed=0, **options))


@pytest.mark.parametrize(("training", "rows"), [(True, 6), (False, 6), (True, 600)])
def test_backpropagate_gives_the_gradient_of_the_prediction_in_the_same_mode(training, rows):
    net, x, error = noisy(dtype="float64"), rng.normal(size=(rows, 4)), rng.normal(size=(rows, 3))
    net.iteration = 5

    def value():
        return (net.predict(x, training=training) * error).sum()

    dx = net.backpropagate(x, error, training=training)
    trained = [i for p in net.graph.params if not p.spec.self_updating for i in range(p.start, p.stop, 3)]
    measured = [slope(value, net.params, i, 1e-6) for i in trained]
    np.testing.assert_allclose(net.gradients[trained], measured, rtol=1e-5, atol=1e-7)
    measured = [slope(value, x.reshape(-1), i, 1e-6) for i in range(8)]
    np.testing.assert_allclose(dx.ravel()[:8], measured, rtol=1e-5, atol=1e-7)


def test_a_training_prediction_changes_nothing_and_has_the_noise_of_the_next_update():
    net = noisy(dtype="float64")
    before, first = pickle.dumps(net), net.predict(X, training=True)
    assert pickle.dumps(net) == before
    assert not net.gradients.any()
    np.testing.assert_array_equal(net.activations(X, -1, training=True), first)
    assert net.fit(X, Y, shuffle=False).scores[0] == pytest.approx(-np.log(first[np.arange(6), Y]).mean())


def test_an_error_from_the_other_mode_is_refused_only_where_the_modes_differ():
    net, paired, plain = noisy(), noisy(), fg.MultiLayerNetwork([fg.Dense(3)], 4)
    net.predict(X, training=True)
    net.train_batch(X, Y)
    net.predict(X + 1, training=True)  # neither an earlier pass nor one on other data excuses it
    for _ in range(2):
        with pytest.raises(fg.ConfigurationError, match=r"predict\(x, training=True\)"):
            net.backpropagate(X, net.predict(X))
    net.backpropagate(X, np.ones((len(X), 3)), training=True)
    with warnings.catch_warnings(action="error"):
        plain.backpropagate(X, plain.predict(X))
        paired.backpropagate(X, paired.predict(X), training=False)
        paired.backpropagate(X, paired.predict(X, training=True))


@pytest.mark.parametrize("options", [{"l2": 0.1}, {"minibatch": False, "weight_noise": fg.DropConnect(0.3)}])
def test_a_float32_network_with_noise_passes_the_check_and_stays_as_it_is(options):
    net, x = noisy(**options), X.copy()
    before = pickle.dumps(net)
    pairs = check_gradients(net, x, Y, sample_weight=np.arange(6))
    assert set(pairs) == {"x/input", "0_W", "0_b", "1_gamma", "1_beta", "2_W", "2_b", "3_W", "3_b"}
    assert pickle.dumps(net) == before
    np.testing.assert_array_equal(x, X)


def test_kinks_indices_masks_and_huge_losses_are_no_false_alarm():
    net = fg.ComputationGraph(
        {"words": (3,), "flat": (4,)},
        {
            "vectors": (fg.EmbeddingSequence(50, 2), "words"),
            "pooled": (fg.GlobalPool("max"), "vectors"),
            "hidden": (fg.Dense(3, "relu"), "flat"),
            "out": (fg.Output(1, "identity", "mse"), "pooled", "hidden"),
        },
        ["out"],
        seed=0,
    )
    x = {"words": np.arange(18).reshape(6, 3), "flat": X * (np.arange(6) % 2)[:, None]}  # zeros put ReLU on its kink
    for scale in (1, 1e6):
        pairs = check_gradients(net, x, scale * X[:, 0], mask={"words": np.tril(np.ones((6, 3)))})
        assert "x/words" not in pairs
        assert pairs["vectors_W"][0].any()


@dataclass(frozen=True)
class Scale(fg.Layer):
    """x * W, with a backward pass that is off by these factors."""

    for_weight: float = 1
    for_input: float = 1

    def output_shape(self, shape):
        return shape

    def param_specs(self, shape):
        return [fg.ParamSpec("W", (1, *shape), 0.5)]

    def forward(self, ctx, x):
        def backward(dy):
            ctx.ops.sum(dy * x * self.for_weight, [0], out=ctx.grads["W"])
            return dy * ctx.params["W"] * self.for_input

        return fg.Flow(ctx.ops.compute(x * ctx.params["W"]), backward, ctx.mask)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(Scale(1.001), "for 0_W [^_]*$"), (Scale(1, 2), "for x/input [^_]*$"), (Scale(np.nan), "0_W is never written")],
)
def test_a_wrong_gradient_is_named(layer, message):
    with pytest.raises(fg.ConfigurationError, match=message):
        check_gradients(fg.MultiLayerNetwork([layer, fg.Output(3)], 4, seed=0), X, Y)


def test_the_engine_applies_constraints_without_an_update():
    net = randomize(fg.MultiLayerNetwork([fg.Output(3)], 4, constraints=[fg.NonNegative()]))
    expected = np.maximum(net.param_table["0_W"], 0)
    net.engine.constrain()
    np.testing.assert_array_equal(net.param_table["0_W"], expected)

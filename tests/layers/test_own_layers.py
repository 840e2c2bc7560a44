"""Layers, activations and losses from outside the package, with derived gradients and with gradients by hand."""

import io
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.expr import sigmoid, tanh
from flatgrad.sklearn import FlatClassifier, FlatRegressor
from tests.support import check_gradients, randomize

RNG = np.random.default_rng(0)
X, SEQUENCES, Y = RNG.normal(size=(6, 4)), RNG.normal(size=(6, 4, 5)), RNG.normal(size=(6, 2))
MASK = np.tril(np.ones((6, 5)))


def chain(*layers, shape=(4,), loss="mse", **options):
    head = fg.Output(2, "identity", loss)
    return randomize(fg.MultiLayerNetwork([*layers, head], shape, dtype="float64", seed=0, **options))


@dataclass(frozen=True)
class Square(fg.Layer):
    def param_specs(self, shape):
        return [self.weight("W", (shape[0], shape[0]), (shape[0], shape[0]))]


@dataclass(frozen=True)
class Gate(Square):
    def forward(self, ctx, x):
        return x * sigmoid(ctx.ops.matmul(x, ctx.params["W"]))


@dataclass(frozen=True)
class Leaky(Square):
    def forward(self, ctx, x):
        def step(h, x_t):
            h = 0.5 * h + tanh(ctx.ops.matmul(h, ctx.params["W"]) + x_t)
            return h, h

        return ctx.ops.scan(step, ctx.ops.zeros(*x.shape[:2]), x)[1]


@dataclass(frozen=True)
class Force(Square):
    def forward(self, ctx, x):
        return ctx.ops.grad(tanh(ctx.ops.matmul(x, ctx.params["W"])), x)


@dataclass(frozen=True)
class InPlaceByHand(Square):
    """Sums its steps' products in place, as only a layer with a gradient by hand may."""

    def forward(self, ctx, x):
        ops, w = ctx.ops, ctx.params["W"]
        y = ops.assign(ops.empty(x.shape[:2]), 0)
        with ops.loop(x.shape[2]) as t:
            ops.assign(y, y + ops.matmul(x[:, :, t], w))

        def backward(dy):
            ops.einsum("nit,no->io", x, dy, out=ctx.grads["W"])
            return ops.matmul(dy, w.T)[..., None]

        return fg.Flow(y, backward, None)

    def output_shape(self, shape):
        return shape[:1]


@dataclass(frozen=True)
class Around(fg.Layer):
    inner: fg.Layer

    def param_specs(self, shape):
        return self.inner.param_specs(shape)

    def forward(self, ctx, x):
        return x + self.inner.apply(ctx, x)


class ProductByHand(Square):
    def forward(self, ctx, x):
        def backward(dy):
            ctx.ops.matmul(x.T, dy, out=ctx.grads["W"])
            return ctx.ops.matmul(dy, ctx.params["W"].T)

        return fg.Flow(ctx.ops.matmul(x, ctx.params["W"]), backward)


@dataclass(frozen=True)
class Residual(fg.Dense):
    def forward(self, ctx, x):
        return super().forward(ctx, x) + x


@dataclass(frozen=True)
class Snake(fg.activations.Activation):
    def value(self, z):
        return z + fg.expr.sin(z) ** 2


@pytest.mark.parametrize(
    "layer",
    [
        Gate(dropout=0.3),
        Force(),
        Residual(4, Snake()),
        Around(ProductByHand()),
        Around(fg.Dense(4, "tanh")),
        Around(Around(fg.BatchNormalization())),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_gradients_of_flat_layers(layer, backend):
    check_gradients(chain(fg.Dense(4, "tanh"), layer, backend=backend), X, Y)


@pytest.mark.parametrize(
    "layers",
    [[Leaky(), fg.GlobalPool("avg")], [InPlaceByHand()], [Around(fg.LSTM(4, Snake())), fg.GlobalPool()]],
    ids=lambda layers: type(layers[0]).__name__,
)
def test_gradients_of_sequence_layers(layers, backend):
    check_gradients(chain(fg.Dense(4), *layers, shape=(4, None), backend=backend), SEQUENCES, Y, mask=MASK)


def test_a_mask_goes_on_with_a_plain_result():
    net = chain(Leaky(), fg.GlobalPool("avg"), shape=(4, None))
    np.testing.assert_allclose(net.predict(SEQUENCES, mask=MASK)[1], net.predict(SEQUENCES[1:2, :, :2])[0])


def test_running_statistics_move_inside_another_layer():
    net = fg.MultiLayerNetwork([Around(fg.BatchNormalization()), fg.Output(2, "identity", "mse")], 4)
    net.fit(X, Y)
    np.testing.assert_allclose(net.param_table["0_mean"][0], 0.1 * X.mean(0), rtol=1e-5)


@dataclass(frozen=True)
class Reversal(fg.Layer):
    def forward(self, ctx, x):
        return fg.Flow(x, lambda dy: -dy)


def test_a_gradient_by_hand_replaces_the_derived_one():
    np.testing.assert_allclose(chain(Reversal()).input_gradient(X, Y), -chain().input_gradient(X, Y))
    np.testing.assert_allclose(chain(Around(Reversal())).input_gradient(X, Y), 0)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda ctx, x: x if x > 0 else -x, "where"),
        (lambda ctx, x: np.exp(x), "NumPy's exp"),
        (lambda ctx, x: np.mean(x), "NumPy"),
        (lambda ctx, x: x * np.ones(4), "constant"),
        (lambda ctx, x: None, "must return"),
        (lambda ctx, x: x + Reversal().forward(ctx, x), "would lose that pass"),
        (lambda ctx, x: fg.Flow(ctx.ops.matmul(x, ctx.params["W"]), lambda dy: dy), "no gradient for W"),
        (lambda ctx, x: ctx.ops.assign(y := ctx.ops.matmul(x, ctx.params["W"]), y * y), "in place"),
    ],
)
def test_mistakes_are_named_with_their_layer(forward, message):
    class Mistaken(Square):
        def forward(self, ctx, x):
            return forward(ctx, x)

    with pytest.raises(fg.ConfigurationError, match=rf"Layer '1' \(Mistaken\).*{message}"):
        chain(fg.Dense(4), Mistaken()).fit(X, Y)


def test_exports_follow_formulas_and_scans():
    torch = pytest.importorskip("torch")
    from tests.formats.export.runtime import Exported

    net = chain(Leaky(), fg.GlobalPool(), Gate(), Residual(4, Snake()), shape=(4, None)).copy(dtype="float32")
    x = SEQUENCES.astype(np.float32)
    np.testing.assert_allclose(Exported(net).session.run(None, {"input": x})[0], net.predict(x), rtol=1e-4)
    np.testing.assert_allclose(fg.to_torch(net)(torch.tensor(x)).detach(), net.predict(x), rtol=1e-4)


# Losses


def pinball(output, label):
    return fg.expr.maximum(0.9 * (label - output), 0.1 * (output - label))


def test_a_function_is_summed_over_the_outputs(backend):
    net = chain(loss=pinball, backend=backend)
    error = Y - net.predict(X)
    assert net.score(X, Y) == pytest.approx(np.maximum(0.9 * error, -0.1 * error).sum(1).mean())
    check_gradients(net, X, Y, label_mask=MASK[:, 1:3])


def test_a_function_is_saved_by_its_name():
    net, file = chain(loss=pinball), io.BytesIO()
    with pytest.warns(fg.FlatgradWarning, match="DL4J cannot load"):
        fg.save(net, file)
    assert fg.load(file.getvalue(), custom=[pinball]).score(X, Y) == net.score(X, Y)
    assert pickle.loads(pickle.dumps(net)).score(X, Y) == net.score(X, Y)
    without = fg.load(file.getvalue())
    np.testing.assert_array_equal(without.predict(X), net.predict(X))
    with pytest.raises(fg.ConfigurationError, match=r"custom=\{'pinball'"):
        without.fit(X, Y)


def test_functions_of_one_name_are_not_saved():
    heads = {
        "a": (fg.Output(2, "softmax", lambda a, y: a * y), "x"),
        "b": (fg.Output(2, "softmax", lambda a, y: a - y), "x"),
    }
    with pytest.raises(fg.ConfigurationError, match="same name"):
        fg.save(fg.ComputationGraph({"x": 4}, heads, list(heads)), io.BytesIO())


@pytest.mark.filterwarnings("ignore:Stochastic")
def test_the_estimators_take_a_function():
    x, y = np.zeros((400, 1)), np.linspace(0, 1, 400)
    options = {"learning_rate_init": 0.01, "random_state": 0, "n_iter_no_change": 200}
    assert FlatRegressor((4,), loss=pinball, **options).fit(x, y).predict(x[:1]) == pytest.approx(0.9, abs=0.03)
    focal = FlatClassifier(loss=lambda p, y: -y * (1 - p) ** 2 * fg.expr.log(p), **options)
    assert focal.fit(X, np.arange(6) % 3).score(X, np.arange(6) % 3) == 1


@pytest.mark.parametrize("logit", [5, 15, 40])
def test_a_saturated_sigmoid_still_learns(logit):
    net = fg.MultiLayerNetwork([fg.Output(1, "sigmoid", "xent")], 1, bias_init=logit)
    net.compute_gradients([[0]], [0])
    assert net.gradient_table["0_b"].item() == pytest.approx(1 / (1 + np.exp(-logit)))


def test_f_measure_counts_examples_by_their_class_weights():
    def score(weights, rows):
        net = fg.MultiLayerNetwork([fg.Output(2, loss=fg.losses.FMeasure(weights=weights))], 4, seed=0)
        return net.score(X[rows], np.array([0, 0, 1, 1])[rows]) * len(rows)

    assert score([1, 2], [0, 1, 2, 3]) == pytest.approx(score(None, [0, 1, 2, 3, 2, 3]))


def test_merging_along_time_joins_the_masks():
    vertices = {"both": (fg.Merge(axis=2), "a", "b"), "mean": (fg.GlobalPool("avg"), "both")}
    net = fg.ComputationGraph({"a": (4, None), "b": (4, None)}, vertices, ["mean"])
    found = net.predict({"a": SEQUENCES, "b": SEQUENCES[..., :3]}, mask={"a": MASK})
    np.testing.assert_allclose(found[1], SEQUENCES[1][:, [0, 1, 0, 1, 2]].mean(1), rtol=1e-5)

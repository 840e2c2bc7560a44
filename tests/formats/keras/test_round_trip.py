"""From a model in memory, and back into it."""

import io

import numpy as np
import pytest

import flatgrad as fg
from tests.formats.keras.support import L, assert_close, chain, keras, normal

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = normal(8, 5, 5, 1), normal(8, 1)


def mixed():
    x, shared = keras.Input((5, 5, 1)), L.Dense(4)
    y = L.BatchNormalization(scale=False)(L.Conv2D(2, 2)(L.Normalization(mean=0.5, variance=2.0)(x)))
    y = shared(shared(L.Bidirectional(L.LSTM(2, use_bias=False, return_sequences=True))(L.Reshape((4, 8))(y))))
    model = keras.Model(x, L.Dense(1)(L.GRU(2)(y)))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return model


def test_trained_weights_go_back_also_after_saving_and_into_another_build():
    net = fg.from_keras(model := mixed())
    net.fit(X, Y, epochs=3)
    fg.save(net, file := io.BytesIO())
    for source, target in ((net, model), (fg.load(file.getvalue()), mixed())):
        assert np.abs(target.predict_on_batch(X) - net.predict(X)).max() > 0.01
        fg.copy_to_keras(source, target)
        assert_close(target.predict_on_batch(X), net.predict(X))


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (lambda: [L.Rescaling([1, 2, 3]), L.Dense(5)], r"shape \(3, 5\)"),
        (lambda: [L.Rescaling([1, 2, 3]), L.Dense(2), L.Dense(2)], "8 parameter arrays"),
        (lambda: [L.Rescaling([3, 2, 1]), L.Dense(2)], "no weight that holds it"),
    ],
)
def test_a_model_that_does_not_fit_stays_unchanged(layers, words):
    net, other = fg.from_keras(chain((3,), L.Rescaling([1, 2, 3]), L.Dense(2))), chain((3,), *layers())
    before = other.get_weights()
    with pytest.raises(fg.UnsupportedError, match=words):
        fg.copy_to_keras(net, other)
    assert all(map(np.array_equal, before, other.get_weights()))


class Linear(L.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 3))

    def call(self, x):
        return x @ self.kernel


def test_a_custom_layer_takes_its_state_along_and_its_weights_back():
    model, x = chain((3,), Linear(), optimizer="adam"), normal(4, 3)
    model.train_on_batch(x, x)
    net = fg.from_keras(model, custom=(custom := {"Linear": fg.Dense(3, has_bias=False)}))
    assert_close(net.updater.state_of("0_W")["m"], model.optimizer.variables[2].numpy().ravel("F"), 1e-7)
    net.fit(x, x, epochs=20)
    fg.copy_to_keras(net, model, custom=custom)
    assert_close(model.predict_on_batch(x), net.predict(x))


def test_what_the_import_adds_can_be_exported():
    runtime = pytest.importorskip("onnxruntime")
    x = keras.Input((5, 5, 1))
    y = L.Masking()(L.Reshape((4, 3))(L.RandomRotation(0.1)(L.Resizing(4, 3)(x))))
    y = L.BatchNormalization(center=False, activity_regularizer="l2")(y)
    model = keras.Model(
        x, L.Dense(2)(L.MultiHeadAttention(1, 2, dropout=0.1)(y, y, use_causal_mask=True, training=False))
    )
    fg.to_onnx(fg.from_keras(model), file := io.BytesIO())
    session = runtime.InferenceSession(file.getvalue())
    assert_close(session.run(None, {session.get_inputs()[0].name: X})[0], model.predict_on_batch(X))

"""Training as in Keras, for what the random models do not draw."""

import io

import numpy as np
import pytest

import flatgrad as fg
from tests.formats.keras.support import L, assert_close, assert_follows, chain, keras, normal

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = np.array([[1, 2, 3, 0], [2, 0, 0, 0], [3, 1, 1, 2]])


@pytest.mark.parametrize("optimizer", ["lion", "lamb"])
def test_rules_that_go_by_signs_or_norms_go_on_where_they_stopped(optimizer):
    model, x = chain((3,), L.Dense(3), optimizer=optimizer), normal(4, 3)
    model.train_on_batch(x, -x)
    assert assert_follows(model, x, x).iteration == 4


def test_penalties_are_clipped_with_the_gradient_and_decay_reaches_gains():
    gru = L.GRU(3, kernel_regularizer=keras.regularizers.L2(0.5), recurrent_constraint=keras.constraints.UnitNorm())
    optimizer = keras.optimizers.SGD(0.1, clipnorm=0.05, weight_decay=0.3)
    model = chain((4, 2), gru, L.BatchNormalization(momentum=0.5, gamma_regularizer="l1"), optimizer=optimizer)
    assert_follows(model, normal(5, 4, 2), normal(5, 3))


def test_the_mean_is_over_the_steps_that_are_neither_padding_nor_ignored():
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=255)
    model = chain((None,), L.Embedding(4, 3, mask_zero=True), L.Dense(3, "softmax"), optimizer="adam", loss=loss)
    assert_follows(model, WORDS, np.array([[0, 255, 2, 1], [1, 1, 1, 1], [2, 0, 255, 1]]))


def test_a_mask_reaches_the_layer_inside_time_distributed():
    layers = [L.Embedding(4, 3, "he_normal", mask_zero=True), L.TimeDistributed(L.SimpleRNN(2)), L.Flatten()]
    assert_follows(chain((2, 2), *layers, optimizer="adam"), WORDS.reshape(3, 2, 2), normal(3, 4))


@pytest.mark.parametrize("loss", [keras.losses.Dice(), keras.losses.Tversky(0.3, 0.7, axis=(1, 2))], ids=type)
def test_overlap_losses(loss):
    model = chain((4, 2), L.Dense(1, "sigmoid"), optimizer=keras.optimizers.SGD(1.0), loss=loss)
    assert_follows(model, normal(3, 4, 2), (normal(3, 4, 1) > 0).astype("f"))


def test_attention_with_a_gate_a_window_a_mask_and_its_scores():
    keras.utils.set_random_seed(0)
    x, keep = keras.Input((4, 3), name="x"), keras.Input((4, 4), dtype="bool", name="keep")
    attention = L.MultiHeadAttention(2, 3, 2, use_gate=True, sliding_window=3)
    y, scores = attention(x, x, attention_mask=keep, return_attention_scores=True, use_causal_mask=True)
    model = keras.Model({"x": x, "keep": keep}, L.Concatenate()([L.Flatten()(y), L.Flatten()(scores)]))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    assert_follows(model, {"x": normal(2, 4, 3), "keep": normal(2, 4, 4) > -0.5}, normal(2, 44))


def test_a_padded_query_passes_no_gradient_to_its_scores():
    """Keras on PyTorch gets this gradient wrong, so finite differences of its predictions are the judge."""
    keras.utils.set_random_seed(0)
    words = L.Embedding(4, 3, "he_normal", mask_zero=True)(x := keras.Input((4,)))
    model = keras.Model(x, L.Flatten()((attention := L.MultiHeadAttention(1, 2, name="attention"))(words, words)))
    (net := fg.from_keras(model, loss="mse")).compute_gradients(WORDS, np.ones((3, 12)))

    def loss(shift):
        attention.set_weights([start[0] + shift * (np.arange(6) == 0).reshape(3, 1, 2), *start[1:]])
        return ((model.predict_on_batch(WORDS) - 1) ** 2).mean(1).sum()

    start = attention.get_weights()
    assert net.gradient_table["attention_Wq"][0, 0] == pytest.approx((loss(0.02) - loss(-0.02)) / 0.04, abs=1e-3)


def test_a_stateful_layer_goes_on_from_batch_to_batch():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(batch_shape=(2, 3, 1)), lstm := L.LSTM(2, stateful=True), L.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    net, x, y = fg.from_keras(model), normal(6, 3, 1), normal(6, 1)
    for each, quiet in ((model, {"verbose": 0}), (net, {})):
        each.fit(x, y, batch_size=2, epochs=2, shuffle=False, **quiet)
    assert_close(net.predict(x), model.predict(x, batch_size=2, verbose=0))
    net.rnn_clear_state()
    lstm.reset_state()
    assert_close(net.predict(x[:2]), model.predict_on_batch(x[:2]))
    with pytest.raises(fg.ShapeError, match="batch_size=2"):
        net.fit(x, y)


@pytest.mark.parametrize("kind", [L.SimpleRNN, L.GRU, L.LSTM])
def test_recurrent_dropout_spreads_the_outputs_as_in_keras_even_if_frozen(kind):
    model = chain((3, 1), kind(2, recurrent_dropout=0.4, kernel_initializer="ones", trainable=False))
    x = np.ones((4000, 3, 1), "f")
    ours, theirs = fg.from_keras(model).predict(x, training=True), model(x, training=True).detach().numpy()
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.08)
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < 0.1 * theirs.std(0)).all()


def test_dropout_that_is_always_on_differs_from_call_to_call():
    model = keras.Model(x := keras.Input((5, 4)), L.Dropout(0.25, noise_shape=(None, 1, 4))(x, training=True))
    fg.save(fg.from_keras(model), file := io.BytesIO())
    net, ones = fg.load(file.getvalue()), np.ones((500, 5, 4), "f")
    first, second = net.predict(ones), net.predict(ones)
    assert (first == first[:, :1]).all()
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.02)


@pytest.mark.parametrize(("method", "antialias"), [("bilinear", True), ("bicubic", True), ("lanczos3", False)])
def test_resizing_takes_images_of_any_size(method, antialias):
    net = fg.from_keras(model := chain((None, None, 2), L.Resizing(4, 6, method, antialias=antialias)))
    for x in (normal(2, 9, 5, 2), normal(2, 3, 13, 2)):
        assert_close(net.predict(x), model.predict_on_batch(x))


def test_resizing_rounds_bytes():
    model = keras.Model(x := keras.Input((4, 4, 1), dtype="uint8"), L.Resizing(2, 2)(x))
    images = np.random.default_rng(0).integers(256, size=(9, 4, 4, 1), dtype="uint8")
    np.testing.assert_array_equal(fg.from_keras(model).predict(images), model.predict_on_batch(images))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: L.RandomRotation((0.1, 0.1)),
        lambda: L.RandomZoom((0.4, 0.4), (-0.2, -0.2), "constant", fill_value=0.5),
        lambda: L.RandomTranslation((0.3, 0.3), (-0.45, -0.45), "wrap", "nearest"),
        lambda: L.RandomBrightness((0.2, 0.2), (-1, 1)),
    ],
)
def test_a_change_of_images_by_a_fixed_amount(layer):
    model = chain((6, 7, 2), L.Dense(2), layer(), optimizer=keras.optimizers.SGD(0.1))
    assert_follows(model, normal(3, 6, 7, 2), normal(3, 6, 7, 2, seed=1), steps=2)


def test_flips_and_contrast_are_drawn_for_each_image():
    x = np.broadcast_to(np.array([100, 120], "f")[:, None], (2000, 1, 2, 1))
    model = chain((1, 2, 1), L.RandomFlip("horizontal"), L.RandomContrast(0.5))
    ours, theirs = fg.from_keras(model).predict(x, training=True), model(x.copy(), training=True).numpy()
    shares = [0.05, 0.25, 0.4, 0.6, 0.75, 0.95]
    np.testing.assert_allclose(*(np.quantile(y[:, 0, 0], shares) for y in (ours, theirs)), atol=0.7)

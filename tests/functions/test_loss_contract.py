"""A gradient is that of the score, labels that a loss cannot take are refused, and defaults follow from each other."""

import dataclasses
import io
import pickle

import numpy as np
import pytest
from scipy.special import softmax

import flatgrad as fg
from flatgrad.functions import activations, losses
from tests.support import check_input_gradient

rng = np.random.default_rng(0)
Z = rng.normal(size=(6, 3))
CLASSES = np.array([0, 2, 1, 1, 2, 0])
ONE_HOT, SHARES = np.eye(3)[CLASSES], rng.uniform(0.05, 0.95, Z.shape)
PER_OUTPUT = rng.choice([0, 0.5, 1, 2], Z.shape)
WEIGHTS = (0.5, 2.0, 3.0)


def judging(activation, loss, shape=(3,), **options):
    return fg.MultiLayerNetwork([fg.LossLayer(activation, loss)], shape, dtype="float64", **options)


@pytest.mark.parametrize("name", sorted({kind: name for name, kind in losses.LOSSES.items()}.values()))
def test_every_loss_has_the_gradient_of_its_score_under_all_factors(name):
    width = 2 if name == "f_measure" else 3
    loss = dataclasses.replace(losses.as_loss(name), weights=WEIGHTS[:width])
    y = (ONE_HOT if "hinge" in name else SHARES)[:, :width]
    net = judging(loss.usual_activation, loss, (width,))
    check_input_gradient(net, Z[:, :width], y, label_mask=PER_OUTPUT[:, :width])


@pytest.mark.parametrize("y", [ONE_HOT * Z[:, :1] * 5, SHARES, np.zeros_like(Z), CLASSES], ids=lambda y: "")
@pytest.mark.parametrize("mask", [None, PER_OUTPUT[:, :1], PER_OUTPUT], ids=["plain", "rows", "outputs"])
def test_softmax_cross_entropy_for_advantages_shares_and_empty_rows(y, mask):
    counted = (ONE_HOT if y.ndim == 1 else y) * (1 if mask is None else mask)
    expected = softmax(Z, 1) * counted.sum(1, keepdims=True) - counted
    found = judging("softmax", "mcxent").input_gradient(Z, y, label_mask=mask)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_only_empty_rows_keep_dl4js_gradient_under_its_masks():
    y = SHARES * (np.arange(6) > 0)[:, None]
    found = judging("softmax", "mcxent", dl4j_masks=True).input_gradient(Z, y)
    np.testing.assert_allclose(found, softmax(Z, 1) * np.r_[1, y[1:].sum(1)][:, None] - y, atol=1e-12)


def test_a_subclass_of_cross_entropy_follows_its_own_term():
    class Focal(losses.MCXENT):
        def term(self, a, y):
            return (1 - a) ** 2 * super().term(a, y)

    check_input_gradient(judging("softmax", Focal()), Z, ONE_HOT)


def test_a_masked_label_is_in_no_pair():
    y, mask = np.array([[1.0, 0, 0]]), np.array([[1, 0, 1]])
    assert judging("identity", "multi_label").score(Z[:1], y, label_mask=mask) == pytest.approx(
        np.exp(Z[0, 2] - Z[0, 0])
    )


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_a_hinge_loss_takes_zero_for_minus_one(loss):
    net = judging("identity", loss)
    expected = (1 - (2 * ONE_HOT - 1) * Z).clip(0) ** (1 if loss == "hinge" else 2)
    assert net.score(Z, ONE_HOT) == pytest.approx(expected.sum() / len(Z))


@pytest.mark.parametrize(
    ("loss", "wrong"),
    [
        *[(loss, ONE_HOT + 1) for loss in ("mcxent", "logit_cross_entropy", "xent", "kld", "hinge")],
        *[(loss, 2 * ONE_HOT - 1) for loss in ("mcxent", "logit_xent", "multi_label", "poisson", "tweedie", "msle")],
        ("squared_hinge", ONE_HOT - np.roll(ONE_HOT, 1, 1)),
        ("mape", ONE_HOT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_a_loss_cannot_take_are_refused_in_any_batch(loss, wrong):
    net = fg.MultiLayerNetwork([fg.Output(3, loss=loss)], (3,), seed=0)
    net.train_batch(Z, ONE_HOT if "hinge" in loss else SHARES)
    before = net.params.copy()
    for call in (net.train_batch, net.fit, net.score, net.compute_gradients, lambda x, y: net.fit([(x, y)])):
        with pytest.raises(fg.DataError, match=r"which takes .* but row \d"):
            call(Z, wrong)
    np.testing.assert_array_equal(net.params, before)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("role", ["mask", "label_mask", "sample_weight"])
def test_labels_that_add_no_loss_may_be_anything(role, channels_last):
    z, steps = rng.normal(size=(2, 3, 3)), np.array([[1, 1, 0], [1, 0, 0]])
    is_real = np.broadcast_to(steps[..., None] if channels_last else steps[:, None], z.shape)
    net = judging("sigmoid", "xent", (3, 3), channels_last=channels_last)
    assert net.score(z, np.where(is_real, 1, -100), **{role: steps}) == net.score(z, np.ones_like(z), **{role: steps})


def test_labels_are_judged_after_the_normalizer():
    net, y = fg.MultiLayerNetwork([fg.Output(3, "sigmoid")], (3,), seed=0), 100 * SHARES
    net.normalizer = fg.MinMaxScaler().fit(Z, y)
    assert net.fit(Z, y, normalize=True).scores[0] > 0


@pytest.mark.parametrize(
    "layer",
    [fg.AutoEncoder(2, loss="xent"), fg.VariationalAutoencoder(2, distribution="bernoulli")],
    ids=["plain", "variational"],
)
def test_an_autoencoder_refuses_features_that_it_cannot_rebuild(layer):
    net = fg.MultiLayerNetwork([layer], (3,), seed=0)
    assert net.pretrain(SHARES).scores[0] > 0
    with pytest.raises(fg.DataError, match="only rebuild values from 0 to 1"):
        net.pretrain(16 * SHARES)


@pytest.mark.parametrize(
    ("short", "whole"),
    [
        (fg.Output(3), fg.Output(3, "softmax", "mcxent")),
        (fg.Output(3, "sigmoid"), fg.Output(3, "sigmoid", "xent")),
        (fg.Output(3, "tanh"), fg.Output(3, "tanh", "mse")),
        (fg.Output(3, "log_softmax"), fg.Output(3, "log_softmax", "logit_cross_entropy")),
        (fg.Output(3, loss="logit_cross_entropy"), fg.Output(3, "identity", "logit_cross_entropy")),
        (fg.Output(1, loss="f_measure"), fg.Output(1, "sigmoid", "f_measure")),
        (fg.Output(1, loss=max), fg.Output(1, "identity", max)),
        (fg.RnnOutput(3, loss=losses.Huber(2)), fg.RnnOutput(3, "identity", losses.Huber(2))),
        (fg.CenterLossOutput(3, loss="poisson"), fg.CenterLossOutput(3, "softplus", "poisson")),
        (fg.LossLayer(), fg.LossLayer("identity", "mse")),
        (fg.CnnLoss("softmax"), fg.CnnLoss("softmax", "mcxent")),
        (fg.AutoEncoder(2, loss="xent"), fg.AutoEncoder(2, "sigmoid", loss="xent")),
    ],
)
def test_what_is_missing_follows_from_what_is_given(short, whole):
    assert short == whole


def test_no_activation_follows_from_a_loss_of_ones_own():
    with pytest.raises(fg.ConfigurationError, match="No activation follows from the loss max"):
        fg.Output(3, loss=max)


@pytest.mark.parametrize(
    "before", [[fg.Dense(3)], [fg.Dense(3, "softmax")], [fg.Dense(3), fg.ActivationLayer("softmax"), fg.Dropout(0.1)]]
)
def test_a_loss_layer_applies_softmax_unless_that_has_been_done(before):
    net = fg.MultiLayerNetwork([*before, fg.LossLayer(loss="mcxent")], (3,), seed=0)
    for each in (net, pickle.loads(pickle.dumps(net))):
        np.testing.assert_allclose(each.predict(Z), softmax(Z @ net.param_table["0_W"], 1), rtol=1e-5)


def test_a_file_keeps_a_pair_that_would_not_follow():
    fg.save(fg.MultiLayerNetwork([fg.Output(3, "softmax", "mse")], (3,)), file := io.BytesIO())
    (head,) = fg.load(io.BytesIO(file.getvalue())).layers
    assert (head.activation, head.loss) == (activations.Softmax(), losses.MSE())

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import multivariate_normal

import flatgrad as fg
from flatgrad.functions import losses
from tests.support import check_gradients, check_input_gradient, randomize

rng = np.random.default_rng(0)
Z = rng.normal(size=(6, 4))
REAL, POSITIVE = rng.normal(size=Z.shape), rng.uniform(0.2, 2, Z.shape)
ONE_HOT, SOFT = np.eye(4)[[0, 3, 1, 1, 2, 0]], softmax(REAL, 1)
BITS = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0], [1, 1, 0, 1], [0, 0, 1, 0]], float)
WEIGHTS = [0.5, 2.0, 1.0, 3.0]
FUNCTIONS = {"identity": lambda z: z, "softmax": lambda z: softmax(z, 1), "sigmoid": expit}


def pairwise(a, y):
    gaps = [np.subtract.outer(row[labels == 0], row[labels == 1]) for row, labels in zip(a, y, strict=True)]
    return np.array([np.exp(gap).mean() for gap in gaps if gap.size])


def weighted_pairwise(a, y):
    is_pair = y[:, :, None] * (1 - y[:, None, :])
    terms = np.einsum("p,npq,npq->n", WEIGHTS, is_pair, np.exp(a[:, None, :] - a[:, :, None]))
    return terms / is_pair.sum((1, 2)).clip(1)


def weighted_cosine(a, y):
    return (a * y) @ WEIGHTS / np.linalg.norm(a, axis=1) / np.linalg.norm(y, axis=1)


def cosine(a, y):
    return (a * y).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(y, axis=1)


CASES = [
    ("l2", "identity", REAL, lambda a, y: (a - y) ** 2),
    ("mse", "sigmoid", REAL, lambda a, y: (a - y) ** 2 / 4),
    ("mse", "softmax", ONE_HOT, lambda a, y: (a - y) ** 2 / 4),
    ("l1", "identity", REAL, lambda a, y: abs(a - y)),
    ("mae", "identity", REAL, lambda a, y: abs(a - y) / 4),
    ("mape", "identity", POSITIVE, lambda a, y: 25 * abs(a / y - 1)),
    ("msle", "sigmoid", POSITIVE, lambda a, y: (np.log1p(a) - np.log1p(y)) ** 2 / 4),
    ("mcxent", "softmax", SOFT, lambda a, y: -y * np.log(a)),
    ("mcxent", "sigmoid", ONE_HOT, lambda a, y: -y * np.log(a)),
    ("negative_log_likelihood", "softmax", ONE_HOT, lambda a, y: -y * np.log(a)),
    ("sparse_mcxent", "softmax", ONE_HOT, lambda a, y: -y * np.log(a)),
    ("xent", "sigmoid", BITS, lambda a, y: -np.log(np.where(y, a, 1 - a))),
    ("kld", "softmax", SOFT, lambda a, y: y * np.log(y / a)),
    ("poisson", "sigmoid", POSITIVE, lambda a, y: a - y * np.log(a)),
    ("hinge", "identity", 2 * BITS - 1, lambda a, y: (1 - y * a).clip(0)),
    ("squared_hinge", "identity", 2 * BITS - 1, lambda a, y: (1 - y * a).clip(0) ** 2),
    ("wasserstein", "identity", REAL, lambda a, y: a * y / 4),
    ("cosine_proximity", "identity", REAL, lambda a, y: -cosine(a, y)),
    ("multi_label", "identity", BITS, pairwise),
    (losses.MSE(weights=WEIGHTS), "identity", REAL, lambda a, y: WEIGHTS * (a - y) ** 2 / 4),
    (losses.MCXENT(weights=WEIGHTS), "softmax", SOFT, lambda a, y: WEIGHTS * -y * np.log(a)),
    (losses.BinaryXENT(weights=WEIGHTS), "sigmoid", BITS, lambda a, y: WEIGHTS * -np.log(np.where(y, a, 1 - a))),
    (losses.CosineProximity(weights=WEIGHTS), "identity", REAL, lambda a, y: -weighted_cosine(a, y)),
    (losses.MultiLabel(weights=WEIGHTS), "identity", BITS, weighted_pairwise),
]


def judging(loss, activation, width=4, **options):
    return fg.MultiLayerNetwork([fg.LossLayer(activation, loss)], input_shape=(width,), dtype="float64", **options)


@pytest.mark.parametrize(("loss", "activation", "y", "terms"), CASES)
def test_score_and_gradient(loss, activation, y, terms, backend):
    net = judging(loss, activation, backend=backend)
    assert net.score(Z, y) == pytest.approx(terms(FUNCTIONS[activation](Z), y).sum() / len(Z), rel=1e-12)
    check_input_gradient(net, Z, y)
    check_input_gradient(net, Z, y, label_mask=[1, 0, 0.5, 1, 2, 1])


@pytest.mark.parametrize(("width", "activation"), [(1, "sigmoid"), (2, "softmax")])
def test_f_measure(width, activation, backend):
    z, positive = Z[:, :width], BITS[:, 0]
    y, a = np.c_[1 - positive, positive][:, -width:], FUNCTIONS[activation](z)[:, -1]
    precision, recall = a @ positive / a.sum(), a @ positive / positive.sum()
    net = judging(losses.FMeasure(beta=2.0), activation, width, backend=backend)
    assert net.score(z, y) * len(z) == pytest.approx(1 - 5 * precision * recall / (4 * precision + recall))
    check_input_gradient(net, z, y)


def test_mixture_density(backend):
    z, y = np.random.default_rng(1).normal(size=(6, 12)), REAL[:, :2]
    likelihoods = [
        sum(
            softmax(row[:3])[m] * multivariate_normal(row[6 + 2 * m :][:2], np.exp(2 * row[3 + m])).pdf(label)
            for m in range(3)
        )
        for row, label in zip(z, y, strict=True)
    ]
    net = judging(losses.MixtureDensity(3, 2), "identity", 12, backend=backend)
    assert net.score(z, y) == pytest.approx(-np.log(likelihoods).mean())
    check_input_gradient(net, z, y, samples=40)


def test_cosine_with_a_mask_for_each_output(backend):
    mask = np.random.default_rng(0).integers(0, 2, Z.shape)
    net = judging(losses.CosineProximity(), "identity", backend=backend)
    expected = -(Z * REAL * mask).sum(1) / np.linalg.norm(Z, axis=1) / np.linalg.norm(REAL * mask, axis=1).clip(1e-9)
    assert net.score(Z, REAL, label_mask=mask) == pytest.approx(expected.mean())
    check_input_gradient(net, Z, REAL, label_mask=mask)


def test_mixture_density_refuses_weights():
    with pytest.raises(fg.ShapeError, match="takes no weights"):
        judging(losses.MixtureDensity(1, 2, weights=WEIGHTS), "identity").score(Z, REAL[:, :2])


@pytest.mark.parametrize(("loss", "dense"), [("mcxent", ONE_HOT), ("mse", ONE_HOT), ("hinge", 2 * ONE_HOT - 1)])
def test_class_indices_stand_for_encoded_labels(loss, dense):
    net = judging(loss, "softmax")
    assert net.score(Z, ONE_HOT.argmax(1)) == net.score(Z, ONE_HOT.argmax(1)[:, None]) == net.score(Z, dense)


def test_a_weight_counts_an_example_so_many_times(backend):
    net = randomize(fg.MultiLayerNetwork([fg.Output(4)], input_shape=(4,), dtype="float64", backend=backend))
    counts = np.array([2, 0, 1, 3, 1, 1])
    net.compute_gradients(Z.repeat(counts, 0), ONE_HOT.repeat(counts, 0))
    repeated = net.gradients.copy()
    check_gradients(net, Z, ONE_HOT, sample_weight=counts)
    net.compute_gradients(Z, ONE_HOT, sample_weight=counts)
    np.testing.assert_allclose(net.gradients, repeated)


@pytest.mark.parametrize("class_weight", [WEIGHTS, {0: 0.5, 1: 2, 3: 3}])
def test_class_weights_are_sample_weights_by_label(class_weight):
    by_class = fg.MultiLayerNetwork([fg.Output(4)], input_shape=(4,), seed=0)
    by_sample = by_class.copy()
    by_class.fit(Z, ONE_HOT, class_weight=class_weight)
    by_sample.fit(Z, ONE_HOT, sample_weight=ONE_HOT @ WEIGHTS)
    assert np.array_equal(by_class.params, by_sample.params)


def test_weights_must_match_the_outputs():
    with pytest.raises(fg.ShapeError, match="4 weights for 3 outputs"):
        judging(losses.MSE(weights=WEIGHTS), "identity", 3)

"""evaluate takes every mask that fit takes."""

import numpy as np
import pytest
from sklearn import metrics

import flatgrad as fg
from flatgrad.metrics.accumulators import accumulated
from flatgrad.monitoring.evaluation import cases_of

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4))
KNOWN = rng.random((60, 3)) < [0.9, 0.4, 0]


def in_two_tallies(net, task, y):
    """As Spark adds them up."""
    batches = [fg.Batch(X[rows], y[rows], label_mask=KNOWN[rows]) for rows in (slice(1), slice(1, None))]
    first, second = (accumulated(task, cases_of(net, batch, False)["0"], 0.5) for batch in batches)
    return (first + second).evaluation(None)


def test_regression_leaves_out_unknown_targets(tmp_path):
    net = fg.MultiLayerNetwork([fg.Output(3, "identity", "mse")], (4,), seed=0)
    y, said = np.where(KNOWN, rng.normal(size=(60, 3)), np.nan), net.predict(X)
    whole = fg.evaluate(net, X, y, label_mask=KNOWN)
    for result in (whole, in_two_tallies(net, "regression", y)):
        assert result.mse == pytest.approx(np.nanmean((said - y) ** 2), rel=1e-5)
        assert result.details["1"]["r2"] == pytest.approx(
            metrics.r2_score(y[KNOWN[:, 1], 1], said[KNOWN[:, 1], 1]), 1e-5
        )
        assert set(result.details["2"].values()) == {None}
    pytest.importorskip("matplotlib")
    assert "Residuals" in fg.write_report(net, tmp_path / "report.html", evaluation=whole).read_text()


def test_multilabel_leaves_out_unknown_labels():
    net = fg.MultiLayerNetwork([fg.Output(3, "sigmoid", "xent")], (4,), seed=0)
    y, scores = rng.random((60, 3)) < 0.5, net.predict(X)
    said, whole = scores > 0.5, fg.evaluate(net, X, y, label_mask=KNOWN)
    pairs = [(y[rows, i], scores[rows, i]) for i, rows in enumerate(KNOWN.T[:2])]
    assert whole.roc_auc == pytest.approx(np.mean([metrics.roc_auc_score(*pair) for pair in pairs]))
    for result in (whole, in_two_tallies(net, "multilabel", y)):
        assert result.label_accuracy == pytest.approx((said == y)[KNOWN].mean())
        assert result.accuracy == pytest.approx(((said == y) | ~KNOWN).all(1)[KNOWN.any(1)].mean())
        assert result.f1 == pytest.approx(np.mean([metrics.f1_score(true, score > 0.5) for true, score in pairs]))


def test_among_classes_a_case_counts_as_its_own_class_does():
    net, y = fg.MultiLayerNetwork([fg.Output(3)], (4,), seed=0), rng.integers(3, size=60)
    counted = KNOWN[np.arange(60), y]
    result = fg.evaluate(net, X, np.eye(3)[y], label_mask=KNOWN)
    assert (result.count, result.accuracy) == (counted.sum(), (net.predict(X).argmax(1) == y)[counted].mean())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(5, 2, 6), (5, 2, 1), (5, 1, 6)])
def test_masks_of_sequences_broadcast_as_in_fit(shape, channels_last):
    def outer(array):
        return np.moveaxis(array, 1, -1) if channels_last else array

    x, y, known = map(outer, (rng.normal(size=(5, 3, 6)), rng.normal(size=(5, 2, 6)), rng.random(shape) < 0.6))
    net = fg.MultiLayerNetwork([fg.RnnOutput(2, "identity", "mse")], x.shape[1:], channels_last=channels_last)
    wanted = np.mean((net.predict(x) - y) ** 2, where=known)
    assert fg.evaluate(net, x, y, label_mask=known).mse == pytest.approx(wanted, rel=1e-5)


def test_the_mask_that_reaches_the_output_counts():
    mask = np.arange(8) < np.array([[8], [4], [2]])
    x = rng.normal(size=(3, 2, 8)) * mask[:, None]
    strided = fg.MultiLayerNetwork([fg.MaxPool1D(2), fg.RnnOutput(2)], (2, None))
    assert fg.evaluate(strided, x, np.ones((3, 4)), mask=mask).count == 7
    by_zeros = fg.MultiLayerNetwork([fg.MaskZero(fg.LSTM(2)), fg.RnnOutput(2)], (2, None))
    assert fg.evaluate(by_zeros, x, np.ones((3, 8))).count == 14
    flat = fg.MultiLayerNetwork([fg.Output(2)], (4,))
    assert fg.evaluate(flat, X[:3], [0, 1, 1], mask=[1, 0, 1]).count == 2

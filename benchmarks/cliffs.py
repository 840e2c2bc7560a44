"""Ordinary ways of calling, each over the same work done the easiest way."""

import warnings

import numpy as np
from scipy import sparse

import flatgrad as fg
from benchmarks.harness import THREADS, Contestant, print_table, race, repeating
from benchmarks.peers.flatgrad_ import build
from benchmarks.workloads import WORKLOADS

TINY = WORKLOADS["tiny"]
SIZES = range(10, 110)


def tiny(way):
    net, (x, y) = build(TINY), TINY.data()
    batches = list(zip(np.split(x, TINY.batches), np.split(y, TINY.batches), strict=True))

    def by_hand():
        for batch in batches:
            net.train_batch(*batch)

    def with_rates():
        for number, batch in enumerate(batches):
            net.set_learning_rate(1e-3 - number * 1e-7)
            net.train_batch(*batch)

    ways = {"fit": lambda: net.fit(x, y), "iterable": lambda: net.fit(batches), "by hand": by_hand, "rates": with_rates}
    return repeating(ways[way])


def weighted(role):
    net, (x, y) = build(TINY), TINY.data()
    weights, masks = (
        np.ones(TINY.batch_size, "f4") if role == own else None for own in ("sample_weight", "label_mask")
    )
    batches = list(zip(np.split(x, TINY.batches), np.split(y, TINY.batches), strict=True))

    def by_hand():
        for features, labels in batches:
            net.train_batch(features, labels, sample_weight=weights, label_mask=masks)

    return repeating(by_hand)


def with_metrics(metrics, as_list=False):
    workload = WORKLOADS["mnist"]
    net, (x, y) = build(workload), workload.data()
    data = list(zip(np.split(x, workload.batches), np.split(y, workload.batches), strict=True)) if as_list else (x, y)
    return repeating(lambda: net.fit(data, batch_size=workload.batch_size, metrics=metrics))


def evaluating(way):
    rng = np.random.default_rng(0)
    net, x, y = fg.MultiLayerNetwork([fg.Output(1000)], 256), rng.random((5000, 256), "f4"), np.arange(5000) % 1000
    return repeating(lambda: fg.evaluate(net, x, y) if way == "evaluate" else net.predict(x))


def shapes(kind, are_varied):
    """A hundred shapes in random order, or as many rows or steps in one shape. Each epoch starts without programs."""
    rng, sizes = np.random.default_rng(0), list(SIZES) if are_varied else [SIZES[49], SIZES[50]] * 50
    if kind == "rows":
        net, batches = (
            build(WORKLOADS["mnist"]),
            [(rng.random((n, 784), "f4"), rng.integers(10, size=n)) for n in sizes],
        )
    else:
        first = fg.LSTM(64) if kind == "lstm" else fg.SelfAttention(64, n_heads=8)
        net = fg.MultiLayerNetwork([first, fg.GlobalPool("avg"), fg.Output(2)], (16, None), updater=fg.Adam())
        if kind == "attention" and not are_varied:  # its work grows with the square
            sizes = [round(np.sqrt(np.mean(np.square(SIZES))))] * 100
        batches = [(rng.random((16, 16, n), "f4"), rng.integers(2, size=16)) for n in sizes]
    batches = [batches[i] for i in rng.permutation(len(batches))]
    net.fit(batches)
    return repeating(lambda: (net.engine.drop_programs(), net.fit(batches)))


def embedding(rows):
    rng = np.random.default_rng(0)
    net = fg.MultiLayerNetwork([fg.Embedding(rows, 32), fg.Dense(128, "relu"), fg.Output(10)], 1, updater=fg.Sgd(0.1))
    x, y = rng.integers(rows, size=64 * 400).astype("f4"), rng.integers(10, size=64 * 400)
    return repeating(lambda: net.fit(x, y, batch_size=64))


def sparse_columns(library):
    from sklearn.neural_network import MLPClassifier

    from flatgrad.sklearn import FlatClassifier

    warnings.simplefilter("ignore")
    x = sparse.random(4000, 30000, density=0.002, format="csr", dtype="f4", random_state=np.random.default_rng(0))
    model = (FlatClassifier if library == "flatgrad" else MLPClassifier)(max_iter=3, random_state=0)
    return repeating(lambda: model.fit(x, np.arange(4000) % 5))


def one_row(dtype):
    net, row = build(TINY), TINY.data()[0][:1].astype(dtype)
    return repeating(lambda: net.predict(row))


CASES = {
    "`train_batch` on tiny, over a step inside `fit`": ("tiny", ["by hand"], ["fit"]),
    "An iterable of batches, over the same": ("tiny", ["iterable"], ["fit"]),
    "A new learning rate before every `train_batch`, over none": ("tiny", ["rates"], ["by hand"]),
    "`train_batch` on tiny with `sample_weight`, over without": ("weighted", ["sample_weight"], [None]),
    "The same with `label_mask`": ("weighted", ["label_mask"], [None]),
    "An epoch on mnist with accuracy and F1, over none": ("with_metrics", [["accuracy", "f1"]], [None]),
    "The same on a list of batches": ("with_metrics", [["accuracy", "f1"], True], [None, True]),
    "`evaluate` on 5,000 rows of 1,000 classes, over `predict`": ("evaluating", ["evaluate"], ["predict"]),
    "100 new batch sizes on mnist, over one": ("shapes", ["rows", True], ["rows", False]),
    "100 new sequence lengths in an LSTM, over one": ("shapes", ["lstm", True], ["lstm", False]),
    "100 new sequence lengths in attention, over one": ("shapes", ["attention", True], ["attention", False]),
    "An embedding of 1M rows over one of 1,000, with `Sgd`": ("embedding", [10**6], [1000]),
    "`FlatClassifier` on 30,000 sparse columns at 0.2%, over scikit-learn": ("sparse_columns", ["flatgrad"], ["other"]),
    "Predicting one float64 row on tiny, over float32": ("one_row", ["f8"], ["f4"]),
}


def main(only=()):
    rows = []
    with Contestant(THREADS) as hard, Contestant(THREADS) as easy:
        for title, (function, *arguments) in CASES.items():
            if not only or function in only:
                pair = (
                    one.prepare(f"cliffs:{function}", *own) for one, own in zip((hard, easy), arguments, strict=True)
                )
                times = race(dict(enumerate(pair)), rounds=21)
                rows.append([title, times[0], times[1], f"{times[0].median / times[1].median:.2f}x"])
    print_table(["Use", "Its time", "The other's", "Ratio"], *rows)

"""Both estimators against scikit-learn's MLP on digits, at equal settings. The regressors predict the digit's value.

Each time is the best of equally many whole calls of `fit`, made in turns, with kernels already compiled. Half of
scikit-learn's calls use one BLAS thread, which can be faster than its default.
"""

import argparse
import itertools
import time
import warnings

from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from threadpoolctl import threadpool_limits

from benchmarks.harness import print_table
from flatgrad.sklearn import FlatClassifier, FlatRegressor

PAIRS = {"classifier": (MLPClassifier, FlatClassifier), "regressor": (MLPRegressor, FlatRegressor)}
SETTINGS = {
    "defaults": {},
    "batch 32": {"batch_size": 32},
}
_BLAS_SETTLING_SECONDS = 0.2


def seconds(estimator, x, y):
    time.sleep(_BLAS_SETTLING_SECONDS)  # idle BLAS threads spin for a while
    started = time.perf_counter()
    estimator.fit(x, y)
    return time.perf_counter() - started


def compare(pair, settings, dtype, repeats):
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split((x / 16).astype(dtype), y, stratify=y, random_state=0)
    theirs, ours = (kind(**settings, random_state=0) for kind in pair)
    ours.fit(x_train, y_train)  # compiles what the cache lacks
    turns = []
    for blas_threads in (None, 1) * repeats:
        with threadpool_limits(blas_threads):
            turns.append([seconds(estimator, x_train, y_train) for estimator in (theirs, ours)])
    their_time, our_time = map(min, zip(*turns, strict=True))
    return [
        f"{their_time * 1e3:.0f} ms",
        f"{our_time * 1e3:.0f} ms",
        f"{their_time / our_time:.1f}x",
        f"{theirs.n_iter_} / {ours.n_iter_}",
        f"{theirs.score(x_test, y_test):.3f} / {ours.score(x_test, y_test):.3f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_table(
        ["Estimator", "Settings", "Type", "scikit-learn", "flatgrad", "Speed-up", "Epochs", "Test accuracy or R²"],
        *(
            [kind, name, dtype, *compare(PAIRS[kind], SETTINGS[name], dtype, repeats)]
            for kind, name, dtype in itertools.product(PAIRS, SETTINGS, ("float64", "float32"))
        ),
    )


if __name__ == "__main__":
    main()

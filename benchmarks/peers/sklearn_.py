import warnings

from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from benchmarks.workloads import LEARNING_RATE


def trainer(workload, threads):
    x, y = workload.data()
    hidden = [size for _, size in workload.layers]
    model = MLPClassifier(
        hidden, alpha=0, batch_size=workload.batch_size, learning_rate_init=LEARNING_RATE, random_state=0
    )
    model.set_params(warm_start=True, n_iter_no_change=10**9)

    def train(epochs):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return model.set_params(max_iter=epochs).fit(x, y).loss_

    return train

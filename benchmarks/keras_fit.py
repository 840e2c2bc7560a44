"""Keras's own `fit` on JAX, against the round trip: `from_keras`, `fit` and `copy_to_keras`.

Both start from the same weights, and have trained once before, so that nothing is compiled. Keras is timed with the
better of 1 and 32 `steps_per_execution`.
"""

import argparse
import os
import time

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

import flatgrad as fg
from benchmarks.harness import print_table
from benchmarks.peers.keras_ import compiled_model
from benchmarks.workloads import WORKLOADS

STEPS = {"tiny": 15000, "mnist": 2000, "lenet": 100, "lstm": 48}


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def compare(workload, steps):
    x, y = workload.data()
    x, epochs = np.ascontiguousarray(np.moveaxis(x, 1, -1)), max(steps // workload.batches, 1)

    fitting = []

    def in_keras(steps_per_execution):
        model = compiled_model(workload, x.shape[1:], steps_per_execution=steps_per_execution)
        model.optimizer.build(model.trainable_weights)
        start = [(variable, variable.numpy()) for variable in (*model.weights, *model.optimizer.variables)]
        model.fit(x, y, workload.batch_size, verbose=0)
        for variable, values in start:
            variable.assign(values)
        return seconds(lambda: model.fit(x, y, workload.batch_size, epochs, verbose=0)), model

    def round_trip(model, count):
        net = fg.from_keras(model)
        fitting.append(seconds(lambda: net.fit(x, y, epochs=count, batch_size=workload.batch_size)))
        fg.copy_to_keras(net, model)

    (theirs, trained), model = (
        min(map(in_keras, (1, 32)), key=lambda run: run[0]),
        compiled_model(workload, x.shape[1:]),
    )
    round_trip(compiled_model(workload, x.shape[1:]), 1)
    ours = seconds(lambda: round_trip(model, epochs))
    losses = (each.loss(y[:512], each(x[:512])) for each in (trained, model))
    return [
        str(epochs * workload.batches),
        f"{theirs:.2f} s",
        f"{ours:.2f} s",
        f"{fitting[-1]:.2f} s",
        f"{theirs / ours:.1f}x",
        " / ".join(f"{float(loss):.2f}" for loss in losses),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STEPS))
    parser.add_argument("--steps", type=int, help="for each workload, in whole epochs")
    options = parser.parse_args()
    print(f"Keras {keras.__version__}")
    print_table(
        ["Workload", "Steps", "Keras's fit", "Round trip", "Of that, fit", "Gain", "Loss after"],
        *([name, *compare(WORKLOADS[name], options.steps or STEPS[name])] for name in options.workloads),
    )


if __name__ == "__main__":
    main()

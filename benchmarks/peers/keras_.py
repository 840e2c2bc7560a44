import os

import numpy as np

from benchmarks.workloads import LEARNING_RATE

os.environ["KERAS_BACKEND"] = "jax"

import keras


def compiled_model(workload, shape, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape)])
    for kind, *sizes in workload.layers:
        if kind == "dense":
            model.add(keras.layers.Flatten())
            model.add(keras.layers.Dense(*sizes, activation="relu"))
        elif kind == "conv":
            model.add(keras.layers.Conv2D(*sizes, activation="relu"))
        else:
            model.add(
                keras.layers.LSTM(*sizes, return_sequences=True) if kind == "lstm" else keras.layers.MaxPool2D(*sizes)
            )
    model.add(keras.layers.Dense(workload.classes))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(LEARNING_RATE), loss, jit_compile=True, **options)
    return model


def trainer(workload, threads):
    x, y = workload.data()
    x = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    model = compiled_model(workload, x.shape[1:])
    return lambda epochs: model.fit(x, y, workload.batch_size, epochs, verbose=0).history["loss"][-1]

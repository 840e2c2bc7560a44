"""A small problem that the training tools' tests share."""

import numpy as np

import flatgrad as fg

X = np.random.default_rng(0).normal(size=(64, 4))
Y = X[:, :3].argmax(1)


def classifier(**options):
    layers = [fg.Dense(8, "tanh"), fg.Output(3)]
    return fg.MultiLayerNetwork(layers, 4, **{"updater": fg.Adam(0.01), "seed": 0} | options)

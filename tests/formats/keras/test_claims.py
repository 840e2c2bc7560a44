"""Small Keras files that would take far more than their size."""

import io
import json

import h5py
import numpy as np
import pytest

import flatgrad as fg

INPUT = {"class_name": "InputLayer", "config": {"name": "x", "batch_shape": [None, 2]}}
RELU = {"class_name": "Activation", "config": {"name": "relu", "activation": "relu"}}


def sequential(name, *layers):
    return {"class_name": "Sequential", "config": {"name": name, "layers": list(layers)}}


def saved(model, fill=lambda root: None):
    with h5py.File(file := io.BytesIO(), "w") as root:
        root.attrs["model_config"] = json.dumps(model)
        fill(root)
    return file.getvalue()


def doubling(depth, innermost):
    """Each model calls the one before it twice."""
    layers = [innermost | {"shared_object_id": 0}]
    for level in range(depth):
        before = {"class_name": "Sequential", "shared_object_id": level}
        layers.append(sequential(f"m{level}", before, before) | {"shared_object_id": level + 1})
    return sequential("all", INPUT, *layers)


def test_nested_shared_models_are_counted_as_they_unfold():
    net = fg.from_keras(saved(doubling(3, RELU)))
    assert sum(type(layer) is fg.ActivationLayer for layer in net.layers) == 1 + 2 + 4 + 8
    assert net.predict(np.array([[-1.0, 2.0]])).tolist() == [[0, 2]]
    adds_no_vertex = {"class_name": "Activation", "config": {"name": "same", "activation": "linear"}}
    with pytest.raises(fg.FormatError, match=r"number of calls.*vertices"):
        fg.from_keras(saved(doubling(60, adds_no_vertex)))


@pytest.mark.parametrize(
    ("datasets", "shape", "chunks", "words"),
    [
        (1, (2800, 2800), (1, 1), "hdf5_parts"),
        (20, (100, 100), (1, 1), "hdf5_parts"),
        (1, (5000, 1), (1, 10**6), "compression_ratio"),
    ],
)
def test_chunks_are_counted_before_they_are_read(datasets, shape, chunks, words):
    def fill(root):
        for number in range(datasets):
            root.create_dataset(str(number), shape, "float32", chunks=chunks, maxshape=(None, None))

    with pytest.raises(fg.FormatError, match=words):
        fg.from_keras(saved(sequential("m", INPUT, RELU), fill))


def test_the_nesting_of_groups_is_bounded():
    with pytest.raises(fg.FormatError, match="nesting of its groups"):
        fg.from_keras(saved(sequential("m", INPUT, RELU), lambda root: root.create_group("g/" * 500)))

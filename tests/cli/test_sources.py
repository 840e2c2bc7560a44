"""Arrays and images, from the file to a prediction."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import flatgrad as fg
from flatgrad.auto.sources import ReadOptions, Wanted
from flatgrad.auto.sources.arrays import ArraySource
from flatgrad.formats.datasets import DataSet
from tests.support import SHARED, needs_shared


@pytest.fixture
def points():
    x = np.random.default_rng(0).normal(size=(100, 3))
    x[:, 0] += 3 * np.sign(x[:, 0])
    return x, (x[:, 0] > 0).astype(int)


@pytest.fixture
def bars():
    """Byte images with a row (class 0) or a column (class 1) lit."""
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    x = rng.integers(60, size=(60, 10, 10), dtype=np.uint8)
    for image, label in zip(x, y, strict=True):
        (image.T if label else image)[rng.integers(10)] = 255
    return x, y


def predicted(run):
    return [row[-1] for row in run.rows[1:]]


def test_npz_npy_and_a_matrix_with_its_labels_give_one_result(flatgrad, points):
    x, y = points
    np.savez("d.npz", X=x, y=y)
    np.savez("named.npz", a=x, b=np.eye(2)[y])
    np.save("x.npy", x)
    np.save("y.npy", y)
    np.save("both.npy", np.column_stack([x, y]))
    for data in ("d.npz", "named.npz --features a --target b", "x.npy --labels y.npy", "both.npy --target last"):
        assert flatgrad(f"train {data} --epochs 20 --json").json["class_names"] == ["0", "1"]
        assert predicted(flatgrad("predict model.zip x.npy")) == list(map(str, y))


def test_labels_may_be_text_or_numbers_with_gaps(flatgrad, points):
    x, y = points
    for labels in (np.array(["low", "high"])[y], np.array([-1, 7])[y]):
        np.savez("d.npz", x=x, y=labels)
        flatgrad("train d.npz --epochs 20")
        assert predicted(flatgrad("predict model.zip d.npz")) == list(map(str, labels))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((4, 2))}, "has no array 'y', but 'x'. Choose one with --target"),
        ({"x": np.ones((4, 2)), "y": np.arange(3)}, "one row per example, but their shapes are [(4, 2), (3,)]"),
        ({"x": np.array([[1], [np.nan]]), "y": np.arange(2)}, "the value at index [1, 0] is nan"),
        ({"x": np.array([{}, {}]), "y": np.arange(2)}, "Python objects are not read"),
    ],
)
def test_bad_arrays_are_explained(flatgrad, arrays, message):
    np.savez("d.npz", **arrays)
    assert message in flatgrad("train d.npz", code=1).err


def test_idx_files_find_their_labels_and_train_a_convolution(flatgrad, bars):
    x, y = bars
    images = struct.pack(">4B3I", 0, 0, 8, 3, *x.shape) + x.tobytes()
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    labels = struct.pack(">4BI", 0, 0, 8, 1, len(y)) + bytes(y.tolist())
    Path("train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    assert "Conv2D" in flatgrad("train train-images-idx3-ubyte.gz --epochs 25").err
    assert flatgrad("evaluate model.zip train-images-idx3-ubyte.gz --json").json["accuracy"] > 0.9
    Path("cut-ubyte").write_bytes(images[:-5])
    assert "promises 6,000 values, but holds 5,995" in flatgrad("predict model.zip cut-ubyte", code=1).err


def test_a_folder_of_images(flatgrad, bars):
    for index, (pixels, label) in enumerate(zip(*bars, strict=True)):
        folder = Path("bars", ["flat", "upright"][label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((20, 20) if index == 0 else (10, 10)).save(folder / f"{index:02}.PNG")
    Path("bars/flat/.DS_Store").write_text("hidden")
    Path("bars/notes.txt").write_text("notes")
    assert "skipping 1 file of other kinds than images: 'notes.txt'" in flatgrad("train bars --epochs 25").err
    assert fg.load("model.zip").input_shape == (1, 10, 10)
    heading, *rows = flatgrad("predict model.zip bars").rows
    assert heading == ["file", "prediction"]
    assert np.mean([Path(file).parent.name == name for file, name in rows]) > 0.9
    assert flatgrad(f"predict model.zip {rows[-1][0]}").rows == [["prediction"], [rows[-1][1]]]
    Path("bars/flat/broken.png").write_text("not an image")
    assert "broken.png cannot be read as an image" in flatgrad("evaluate model.zip bars", code=1).err


@needs_shared
def test_a_model_from_java_reads_images(flatgrad):
    with np.load(SHARED / "recordings/mnist-1664.npz") as digits:
        images, labels = (digits[key][:20] for key in digits)
    for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        Path("digits", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.reshape(28, 28)).save(f"digits/{label}/{index}.png")
    model = SHARED / "user-models/dl4j-tutorials__SingleLayerModel.zip"
    assert flatgrad(f"evaluate {model} digits --max-pixel 255 --json").json["accuracy"] >= 0.9


@needs_shared
def test_a_dataset_from_java_trains(flatgrad):
    result = flatgrad(f"train {SHARED}/recordings/other-files/mnist-train-0.bin --epochs 1 --json").json
    assert len(result["class_names"]) == 10


@pytest.mark.parametrize("per_step", [False, True])
def test_sequences_get_a_recurrent_network(flatgrad, per_step):
    x = np.random.default_rng(0).normal(size=(40, 2, 5))
    y = (x[:, 0] > 0).astype(int)
    np.savez("s.npz", x=x, y=y if per_step else y[:, -1], mask=np.ones((40, 5)))
    flatgrad("train s.npz --layers 8 --lr 0.05 --epochs 25 --validation 0")
    assert isinstance(fg.load("model.zip").layers[0].core, fg.LSTM)
    assert flatgrad("evaluate model.zip s.npz --json").json["accuracy"] > 0.9
    assert np.shape(flatgrad("predict model.zip s.npz").rows) == (41, 5 if per_step else 1)


def test_a_graph_takes_its_arrays_by_name(flatgrad, points):
    x, y = points
    vertices = {"kind": (fg.Output(2), "a", "b"), "size": (fg.Output(1, "identity", "mse"), "b")}
    fg.save(fg.ComputationGraph({"a": (1,), "b": (2,)}, vertices, ["kind", "size"], seed=0), "graph.zip")
    np.savez("d.npz", b=x[:, 1:], a=x[:, :1], kind=y, size=x[:, 1:2])
    assert "size rmse" in flatgrad("train d.npz --resume graph.zip --epochs 1 --json").json["validation"]
    assert list(flatgrad("evaluate model.zip d.npz --json").json) == ["kind", "size"]
    heading, *rows = flatgrad("predict model.zip d.npz").rows
    assert heading == ["kind", "size"]
    expected = fg.load("model.zip").predict({"a": x[:, :1], "b": x[:, 1:]})["size"][:, 0]
    np.testing.assert_allclose(np.array(rows, float)[:, 1], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("photos.zip", b"PK\x03\x04", "a zip archive. Unpack it"),
        ("t.csv", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("t.json", b'[{"a": 1}]', "is JSON"),
    ],
)
def test_other_kinds_of_file_are_named(flatgrad, name, content, message):
    Path(name).write_bytes(content)
    assert message in flatgrad(f"train {name} --target a", code=1).err


def test_a_multi_dataset_feeds_a_graph_in_its_order(points):
    x, y = points
    source = ArraySource("d.bin", DataSet([x[:, :1], x[:, 1:]], [y], [None, None], [None]).to_batch(), ReadOptions())
    (batch,) = source.batches(Wanted({}, {"a": (1,), "b": (2,)}, {"out": (2,)}))
    assert {name: array.shape for name, array in batch.x.items()} == {"a": (100, 1), "b": (100, 2)}
    with pytest.raises(fg.DataError, match="needs a graph with as many"):
        source.batches(Wanted({}))

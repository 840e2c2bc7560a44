"""Files that Keras 1 and 2 saved, from DL4J's own tests."""

import io
import warnings

import h5py
import numpy as np
import pytest

import flatgrad as fg
from tests.support import SHARED

FOLDER = SHARED / "keras-models"
REFUSED = {"convlstm2d": "ConvLSTM2D", "keras-attention": "batch", "sequential_lambda": "Lambda", "space_to": "Lambda"}

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared is absent")


def files(pattern):
    return pytest.mark.parametrize("path", sorted(FOLDER.glob(pattern)) or [FOLDER], ids=lambda path: path.stem)


@files("recorded/*_model.h5")
def test_recorded_outputs(path):
    with h5py.File(path.with_name(path.name.replace("model", "inputs_and_outputs"))) as record:
        x, y = (next(iter(record[group].values()))[()] for group in ("inputs", "predictions"))
    np.testing.assert_allclose(fg.from_keras(path).predict(x), y, rtol=0, atol=1e-5)


@files("unrecorded/*.h5")
def test_a_model_predicts_the_same_after_saving_or_is_refused_by_name(path):
    if reason := next((reason for stem, reason in REFUSED.items() if path.name.startswith(stem)), None):
        with pytest.raises(fg.UnsupportedError, match=reason):
            fg.from_keras(path)
        return
    net, file = fg.from_keras(path), io.BytesIO()
    x = {name: np.ones((2, *(size or 9 for size in net.shape_of(name)))) for name in net.graph.inputs}
    with warnings.catch_warnings(action="ignore"):
        fg.save(net, file)
    np.testing.assert_array_equal(fg.load(file.getvalue()).predict(x), net.predict(x))


def test_the_state_of_keras_2_comes_along_and_that_of_keras_1_is_refused():
    net = fg.from_keras(path := FOLDER / "recorded/simple_flatten_rnn_tf_keras_2_model.h5")
    with h5py.File(path) as file:
        first = file["optimizer_weights/training/RMSprop/Variable:0"][()]
    assert first.any()
    np.testing.assert_array_equal(net.updater.state_of("0_W")["r"], first.ravel("F"))
    net = fg.from_keras(FOLDER / "recorded/simple_lstm_th_keras_1_model.h5")
    with pytest.raises(fg.UnsupportedError, match="Keras 1 does not tell"):
        net.apply_gradients()

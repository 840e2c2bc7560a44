"""What flatgrad notes about a model stays out of the user's metadata, and is moved out of that of older files."""

import base64
import io
import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest

import flatgrad as fg
from flatgrad.network.records import Record

RNG = np.random.default_rng(0)
FRAME, Y = pd.DataFrame(RNG.normal(size=(8, 3)), columns=["a", "b", "c"]), np.arange(8) % 2
SEQUENCES, STEPS = RNG.normal(size=(4, 2, 6)), RNG.integers(2, size=(4, 6))


def dense():
    return fg.MultiLayerNetwork([fg.Dense(4), fg.Output(2)], 3, seed=0)


def recurrent():
    return fg.MultiLayerNetwork([fg.SimpleRnn(3), fg.RnnOutput(2)], (2, None), seed=0, tbptt_length=2)


def from_file(net, metadata=None):
    """With `metadata`, as a file of format version 1 holds it."""
    fg.save(net, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(edited := io.BytesIO(), "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name == "flatgrad.json" and metadata is not None:
                data = json.dumps(json.loads(data) | {"metadata": metadata, "format_version": 1})
            target.writestr(name, data)
    return fg.load(edited.getvalue())


def from_pickle(net, metadata=None):
    state = pickle.loads(pickle.dumps(net.__getstate__()))
    if metadata is not None:
        state["attributes"]["metadata"] = metadata
    twin = object.__new__(type(net))
    twin.__setstate__(state)
    return twin


stored = pytest.mark.parametrize("reopened", [from_file, from_pickle])


@pytest.mark.parametrize("reopened", [from_file, from_pickle, fg.Network.copy, lambda net: fg.Transfer(net).build()])
def test_records_go_with_a_model_and_leave_the_users_keys_alone(reopened):
    net, note = dense(), Record("sizes", tuple[int, int])
    net.fit(FRAME, Y)
    note.put(net, (2, 3))
    assert net.metadata == {}
    net.metadata = {"column_names": {"mine": 1}, "sizes": "large"}
    twin = reopened(net)
    assert twin.metadata == {"column_names": {"mine": 1}, "sizes": "large"}
    assert note.of(twin) == (2, 3)
    np.testing.assert_array_equal(twin.predict(FRAME[["c", "a", "b"]]), net.predict(FRAME.to_numpy()))


@stored
def test_older_column_names_still_order_a_frame(reopened):
    net = dense()
    old = reopened(net, {"column_names": {"x/input": ["a", "b", "c"]}, "class_names": ["no", "yes"], "from_torch": 1})
    assert old.metadata == {"class_names": ["no", "yes"], "from_torch": 1}
    np.testing.assert_array_equal(old.predict(FRAME[["c", "a", "b"]]), net.predict(FRAME.to_numpy()))


@stored
def test_an_older_assumed_loss_still_refuses_classes(reopened):
    old = reopened(fg.MultiLayerNetwork([fg.Output(2, "identity", "mse")], 3), {"loss_is_assumed": True})
    assert old.metadata == {}
    with pytest.raises(fg.ConfigurationError, match="converted without a loss"):
        old.fit(FRAME, Y)


@stored
def test_an_older_unfinished_batch_is_taken_up(reopened):
    whole, net = recurrent(), recurrent()
    whole.fit(SEQUENCES, STEPS, shuffle=False)
    h = net.activations(SEQUENCES[..., :2], 0)[..., -1]
    net.fit(SEQUENCES, STEPS, shuffle=False, max_steps=1)
    states = [["0", "h", [4, 3], base64.b64encode(h.astype("<f8").tobytes()).decode()]]
    old = reopened(net, {"unfinished_batch": {"place": [0, 1, 0, 4, 4, 2], "segments": 1, "states": states}})
    assert len(old.fit(SEQUENCES, STEPS, shuffle=False).scores) == 2
    assert old.metadata == {}
    np.testing.assert_allclose(old.params, whole.params, rtol=1e-6, atol=1e-7)


def test_a_damaged_record_is_named():
    with pytest.raises(fg.FormatError, match="'unfinished_batch' is damaged"):
        from_file(recurrent(), {"@records": {"unfinished_batch": {"segments": "two"}}})

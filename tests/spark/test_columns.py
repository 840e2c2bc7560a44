"""Arrow columns to batches, which needs no running Spark."""

import numpy as np
import pytest

import flatgrad as fg

pytest.importorskip("pyspark", reason="PySpark is not installed")

import pyarrow as pa

from flatgrad.spark.columns import BatchColumns

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark")]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_sequences_keep_their_axis_order(channels_last, nested):
    x = np.arange(30.0).reshape(3, 5, 2) if channels_last else np.arange(30.0).reshape(3, 2, 5)
    shape = (None, 2) if channels_last else (2, None)
    net = fg.MultiLayerNetwork([fg.RnnOutput(2, loss="mse")], shape, channels_last=channels_last)
    array = pa.array((x if nested else x.reshape(3, -1)).tolist())[1:]
    batch = BatchColumns(net).batch([array, array])
    np.testing.assert_array_equal(batch.x["input"], x[1:])
    np.testing.assert_array_equal(batch.y["0"], x[1:])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1.0, 2.0], [1.0, 2.0, 3.0, 4.0]], "2 to 4 values"),
        ([[1.0, 2.0, 3.0]], "3 values per row"),
        ([[1.0, None]], "null"),
        ([[1.0, 2.0], None], "null"),
        ([[]], "above 0"),
    ],
)
def test_arrays_that_do_not_fit_are_named(rows, message):
    net = fg.MultiLayerNetwork([fg.RnnOutput(2)], (2, None))
    with pytest.raises(fg.FlatgradError, match=f"'steps'.*{message}"):
        BatchColumns(net, "steps", labelled=False).batch([pa.array(rows, pa.list_(pa.float64()))])


def test_several_inputs_need_a_column_each():
    net = fg.ComputationGraph({"a": 2, "b": 2}, {"out": (fg.Output(2), "a", "b")}, ["out"])
    for given in ("features", {"a": "x"}, {"a": "x", "b": "y", "c": "z"}):
        with pytest.raises(fg.ConfigurationError, match=r"keys \['a', 'b'\]"):
            BatchColumns(net, given)

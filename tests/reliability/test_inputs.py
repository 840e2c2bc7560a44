"""Arrays in every form that users have them either work, or are refused with the reason."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import flatgrad as fg
from tests.reliability.support import X, Y, network, snapshot


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "column major": np.asfortranarray,
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "uint8": lambda a: a.astype(np.uint8),
    "int64": lambda a: a.astype(np.int64),
    "float16": lambda a: a.astype(np.float16),
    "float64": lambda a: a.astype(np.float64),
    "bool": lambda a: a.astype(bool) if a.ndim == 2 else a,
    "objects": lambda a: a.astype(object),
    "lists": lambda a: a.tolist(),
    "masked array": np.ma.masked_invalid,
    "pandas": lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a, index=range(len(a), 0, -1)),
    "nullable pandas": lambda a: pd.DataFrame(a).convert_dtypes(),
    "polars": lambda a: pl.DataFrame(a) if a.ndim == 2 else pl.Series(a),
    "sparse": lambda a: scipy.sparse.csc_array(a) if a.ndim == 2 else a,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_trains_and_predicts_as_a_plain_array_does(form):
    plain, other = network(), network()
    plain.fit(X, Y, batch_size=16)
    other.fit(form(X), form(Y), batch_size=16)
    assert snapshot(other) == snapshot(plain)
    np.testing.assert_array_equal(other.predict(form(X)), plain.predict(X))


def with_cell(value):
    cells = X.astype(object)
    cells[7, 2] = value
    return cells


REFUSED = {
    "nan": (with_cell(np.nan).astype(np.float32), "row 7, position 2 is nan"),
    "infinity": (with_cell(-np.inf).astype(np.float32), "row 7, position 2 is -inf"),
    "too large for float32": (with_cell(1e300).astype(np.float64), "finite in float32, but row 7"),
    "too large for any float": (with_cell(10**400), "row 7, position 2"),
    "none": (with_cell(None), "row 7, position 2"),
    "pandas NA": (pd.DataFrame(with_cell(pd.NA)), "row 7, position 2 is <NA>"),
    "a word": (pd.DataFrame(with_cell("n/a")), "row 7, position 2 is 'n/a'"),
    "masked cell": (np.ma.masked_equal(with_cell(-999).astype(int), -999), "row 7, position 2"),
    "text": (X.astype(str), "real numbers"),
    "complex": (X.astype(complex), "complex128"),
    "dates": (X.astype(int).astype("datetime64[D]"), "datetime64"),
    "ragged": ([[1, 2, 3, 4], [1, 2]], "rectangular"),
    "a number": (1.0, "one row per example"),
    "one example": (X[0], r"shape \(4,\)"),
    "too wide": (np.zeros((40, 5)), r"shape \(40, 5\)"),
    "no columns": (np.zeros((40, 0)), r"shape \(40, 0\)"),
}


@pytest.mark.parametrize(("x", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_features_are_refused_before_any_update(x, message):
    net = network()
    with pytest.raises(fg.FlatgradError, match=message):
        net.predict(x)
    with pytest.raises(fg.FlatgradError, match=message):
        net.fit(x, Y, batch_size=1, shuffle=False)
    assert snapshot(net) == snapshot(network())


def test_a_nan_is_found_in_large_data_too():
    x = np.zeros((50_000, 4), np.float32)
    x[49_999, 3] = np.nan
    with pytest.raises(fg.DataError, match="row 49999, position 3"):
        network().predict(x)


@pytest.mark.parametrize("part", ["y", "mask", "label_mask", "sample_weight"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.where(np.arange(40) == 31, np.nan, 1), "row 31"),
        (np.ones(39), "has 39"),
        (np.ones((40, 0)), "no values"),
        (np.ones((40, 2)), "shape"),
        (np.ones((40, 3, 2)), "shape"),
    ],
    ids=["nan", "a row short", "no columns", "too wide", "too deep"],
)
def test_labels_masks_and_weights_must_suit_the_features(part, values, message):
    net = network()
    with pytest.raises(fg.FlatgradError, match=message):
        net.fit(X, **{"y": Y, part: values})
    assert snapshot(net) == snapshot(network())


@pytest.mark.parametrize("index", [-1, 3, 1.5, 2**40])
def test_class_and_embedding_indices_out_of_range_are_refused(index):
    indices = np.where(np.arange(40) == 12, index, Y)
    with pytest.raises(fg.DataError, match="from 0 to 2, but row 12"):
        network().fit(X, indices)
    with pytest.raises(fg.DataError, match="from 0 to 2, but row 12"):
        fg.MultiLayerNetwork([fg.Embedding(3, 2), fg.Output(3)], input_shape=(1,)).predict(indices)


def test_indices_that_the_network_computes_are_checked_as_it_runs(backend):
    vertices = {"twice": (fg.Scale(2), "x"), "vector": (fg.Embedding(3, 2), "twice")}
    net = fg.ComputationGraph({"x": (1,)}, vertices, ["vector"], backend=backend)
    with pytest.raises(fg.DataError, match="from 0 to 2"):
        net.predict([[2]])
    np.testing.assert_array_equal(net.predict([[1]])[0], net.param_table["vector_W"][2])


def test_no_rows_predict_nothing_and_cannot_train():
    net, x, y = network(), X[:0], Y[:0]
    assert net.predict(x).shape == (0, 3)
    calls = (net.fit, net.score, net.compute_gradients, net.input_gradient, net.backpropagate)
    for call in (*calls, lambda x, y: net.rnn_time_step(x)):
        with pytest.raises(fg.DataError, match="no rows"):
            call(x, y)


@pytest.mark.parametrize("rows", [0, 1, 41])
def test_an_external_error_needs_a_row_per_example(rows):
    with pytest.raises(fg.ShapeError, match=f"has {rows}"):
        network().backpropagate(X, np.ones((rows, 3)))


def test_results_are_never_overwritten_and_inputs_never_changed(backend):
    net, x = network(backend=backend), X.copy()
    results = [net.predict(x), net.input_gradient(x, Y), *net.activations(x).values()]
    kept = [result.copy() for result in results]
    net.fit(x, Y)
    net.predict(1 - x), net.input_gradient(1 - x, Y), net.activations(1 - x)
    for result, copy in zip([*results, x], [*kept, X], strict=True):
        np.testing.assert_array_equal(result, copy)


def test_arguments_of_the_wrong_kind_are_named():
    assert len(network().fit(X, Y, callbacks=fg.Callback()).scores) == 2
    with pytest.raises(fg.ConfigurationError, match="list of Callback"):
        network().fit(X, Y, callbacks=print)
    with pytest.raises(fg.DataError, match=r"validation_data .* but is 0\.2"):
        network().fit(X, Y, validation_data=0.2)
    with pytest.raises(fg.ConfigurationError, match="takes a network, but got None"):
        fg.MultiLayerUpdater(None)

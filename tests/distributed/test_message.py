import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import flatgrad as fg
from tests.formats.dl4j.support import array_bytes


@given(arrays(st.sampled_from([np.float32, np.float64]), st.integers(1, 20)))
def test_bytes_and_text_lose_nothing(values):
    message = fg.ParameterVector(values)
    again = fg.ParameterVector.from_bytes(message.to_bytes())
    assert (again.values.dtype, again.values.tobytes()) == (values.dtype, values.tobytes())
    np.testing.assert_array_equal(
        fg.ParameterVector.from_string(message.to_string(), values.dtype).values, values, strict=True
    )
    assert fg.ParameterVector.from_string(message.to_string()) == message


def test_it_starts_empty_and_can_be_set():
    message = fg.ParameterVector()
    assert len(fg.ParameterVector.from_bytes(message.to_bytes())) == 0
    assert fg.ParameterVector.from_string(message.to_string() + "\n", "float32") == message
    message.values = [[1, -np.inf, np.nan]]
    assert message.to_string() == "1.0 -Infinity NaN"
    assert fg.read_array(message.to_bytes()).shape == (1, 3)


def test_every_truncation_is_an_error():
    data = fg.ParameterVector([1.0, 2.0]).to_bytes()
    for damaged in (*(data[:length] for length in range(len(data))), data + b"\0", array_bytes(np.ones((2, 2))), "1 2"):
        with pytest.raises(fg.FormatError):
            fg.ParameterVector.from_bytes(damaged)


@pytest.mark.parametrize("text", ["1 two", "1,2", "1e300", b"1 2"])
def test_damaged_text_is_an_error(text):
    with pytest.raises(fg.FormatError):
        fg.ParameterVector.from_string(text, np.float32)


def test_only_vectors_of_numbers_are_held():
    with pytest.raises(fg.ShapeError, match=r"\(2, 2\)"):
        fg.ParameterVector(np.ones((2, 2)))
    with pytest.raises(fg.DataError):
        fg.ParameterVector(["a"])


def test_it_converts_to_an_array():
    vector = fg.ParameterVector([1.5, 2.5])
    assert np.asarray(vector) is vector.values
    assert fg.ParameterVector(vector) == vector

"""Arrays, against bytes put together by hand and bytes that ND4J wrote."""

import io
import struct

import numpy as np
import pytest

import flatgrad as fg
from tests.support import SHARED, needs_shared


def buffer(mode, kind, code, values, count=None):
    header = struct.pack(f">H{len(mode)}s", len(mode), mode.encode())
    header += struct.pack(
        ">i" if mode in ("JAVACPP", "DIRECT", "HEAP") else ">q", len(values) if count is None else count
    )
    return header + struct.pack(f">H{len(kind)}s{len(values)}{code}", len(kind), kind.encode(), *values)


def custom_vjp(shape, strides, values, mode="MIXED_DATA_TYPES", kind="FLOAT", code="f", count=None):
    description = [len(shape), *shape, *strides, 8192, 1, 99]
    head = buffer(mode, "LONG", "q", description) if "_" in mode else buffer(mode, "INT", "i", description)
    return head + buffer(mode, kind, code, values, count)


def test_a_row_is_written_as_nd4j_writes_it(tmp_path):
    fg.write_array(np.float32([[1, 2]]), tmp_path / "row.bin")
    assert (tmp_path / "row.bin").read_bytes() == custom_vjp([1, 2], [1, 1], [1, 2])
    assert (tmp_path / "row.bin").stat().st_size == 137


@pytest.mark.parametrize("mode", ["MIXED_DATA_TYPES", "LONG_SHAPE", "JAVACPP", "DIRECT", "HEAP"])
def test_strides_outrank_the_order_in_every_header(mode):
    assert fg.read_array(custom_vjp([2, 3], [1, 2], range(6), mode)).tolist() == [[0, 2, 4], [1, 3, 5]]


def test_bfloat16_becomes_float32():
    assert fg.read_array(custom_vjp([2], [1], [0x3F80, 0xC020], kind="BFLOAT16", code="H")).tolist() == [1, -2.5]


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
def test_arrays_follow_each_other_in_a_stream(dtype):
    values = np.arange(24).astype(dtype)
    arrays, file = [values.reshape(2, 3, 4).T, values[3], values[:0].reshape(0, 2), values[::2]], io.BytesIO()
    for array in arrays:
        fg.write_array(array, file)
    file.seek(0)
    for array in arrays:
        np.testing.assert_array_equal(
            fg.read_array(file), np.asarray(array, array.dtype.newbyteorder("=")), strict=True
        )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (custom_vjp([2, 3], [4, 1], range(6)), "do not fit"),
        (custom_vjp([2, 3], [-3, 1], range(6)), "do not fit"),
        (custom_vjp([10**4, 10**4], [0, 0], [1]), "do not fit"),
        (custom_vjp([-2, 3], [3, 1], range(6)), "shape is"),
        (custom_vjp([10**6, 10**6], [1, 1], [1]), "limit"),
        (custom_vjp([2], [1], [1, 2], count=2**30), "too early"),
        (custom_vjp([2], [1], [1, 2], count=-1), "claims -1"),
        (custom_vjp([2], [1], [1, 2], kind="COMPRESSED"), "COMPRESSED"),
        (custom_vjp([2], [1], [1, 2]) + b"\0", "more bytes"),
        (buffer("JAVACPP", "INT", "i", [2, 1]), "shape information"),
        (b"PK\x03\x04", "should start with"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, words):
    with pytest.raises(fg.FormatError, match=words):
        fg.read_array(data)


def test_only_real_numbers_can_be_written():
    with pytest.raises(fg.DataError, match="complex"):
        fg.write_array([1j], io.BytesIO())


@needs_shared
def test_arrays_that_nd4j_wrote():
    def read(name):
        return fg.read_array(SHARED / "recordings/other-files" / f"{name}.bin")

    inputs = [read(f"CustomLayerExample_Input_{end}") for end in ("100a", "100b3_float", "100b6_double", "100b6_half")]
    assert [array.dtype for array in inputs] == ["f8", "f4", "f8", "f2"]
    np.testing.assert_allclose(inputs[1], inputs[0], atol=1e-7)
    np.testing.assert_allclose(inputs[3], inputs[2], atol=1e-3)
    np.testing.assert_allclose(read("GravesLSTMCharModelingExample_Output_100b6").sum(axis=1), 1, atol=1e-5)
    expected = np.load(SHARED / "recordings/cnn-beta6/expected.npz")["predict_y"]
    np.testing.assert_array_equal(read("SyntheticCNN_Output_100b6"), expected)

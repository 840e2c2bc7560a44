"""Storages and formulas of other types than the program's, against NumPy."""

import numpy as np
import pytest

from flatgrad import expr
from flatgrad.backends import make_backend
from flatgrad.core.dtypes import DTYPES, cast
from flatgrad.core.expr import Call
from flatgrad.core.ops import Ops

BIG = np.array([2**53 + 1, -(2**40) - 3, 2**24 + 1, 7, -7, 0, 1, -1, 2**62, 13, 5], np.int64)


@pytest.fixture
def ops(backend):
    return Ops(make_backend("float32", backend=backend))


def results(ops, *tensors):
    arrays = {str(i): np.empty(tensor.shape, tensor.dtype) for i, tensor in enumerate(tensors)}
    for port, tensor in zip(arrays, tensors, strict=True):
        ops.store(port, tensor)
    assert ops.compile().run_once(arrays)
    return list(arrays.values())


def check(ops, *pairs):
    for ours, (_, expected) in zip(results(ops, *(ops.compute(x) for x, _ in pairs)), pairs, strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)


def test_integers_are_exact(ops):
    x, divisors = ops.constant(BIG, np.int64), np.array([3, 3, -2, 0, 2, 5, -1, 7, 9, -4, 1])
    y = ops.constant(divisors, np.int64)
    with np.errstate(divide="ignore"):
        quotients = BIG // divisors
    check(
        ops,
        (x + 1, BIG + 1),
        (abs(x) - y * 3, abs(BIG) - divisors * 3),
        (expr.where(x > 2**53, x, 2**40 + 1), np.where(BIG > 2**53, BIG, 2**40 + 1)),
        (Call("floor_divide", x, y), quotients),
        (Call("bitwise_xor", Call("right_shift", x, 3), y), BIG >> 3 ^ divisors),
        (ops.sum(x), BIG.sum(keepdims=True)),
        (ops.max(-abs(x) - 5), np.array([-5])),
        (x / 2, BIG.astype("f4") / 2),
    )


@pytest.mark.parametrize("name", DTYPES)
def test_casts_and_lookups(ops, name):
    values = np.linspace(0, 100, 39).reshape(13, 3)
    table, order = ops.compute(cast(ops.constant(values, "f8"), name)), np.array([12, 0, 5, 5], np.uint8)
    expected = values.astype(name)
    check(
        ops,
        (table.T, expected.T),
        (ops.take(table, ops.constant(order, np.uint8)), expected[order]),
        (cast(table, "float32") * 0.5, expected.astype("f4") * 0.5),
    )


def test_narrow_integers_wrap_when_stored_and_sum_without(ops):
    x = ops.constant(values := np.arange(200, 256, dtype=np.uint8), np.uint8)
    check(ops, (x + 100, values + np.uint8(100)), (ops.sum(x), np.array([values.sum(dtype=np.int64)])))


def test_tests_are_stored_as_floats_unless_bool_is_asked_for(ops):
    x = ops.constant(BIG, np.int64)
    check(ops, (x > 0, (BIG > 0).astype("f4")), (cast(x > 0, bool), BIG > 0), ((x > 0) * 2, (BIG > 0) * np.float32(2)))


def test_float64_keeps_its_digits_and_its_gradient_in_a_float32_program(ops):
    times = 1.7e9 + np.arange(20.0).reshape(4, 5) / 8
    t, w = ops.constant(times, "f8"), ops.constant(np.arange(15).reshape(5, 3))
    y = ops.matmul(t - 1.7e9, w)
    ours, dw = results(ops, y, ops.grad(y * y, w))
    expected = (times - 1.7e9) @ np.arange(15).reshape(5, 3)
    np.testing.assert_array_equal(ours, expected, strict=True)
    np.testing.assert_array_equal(dw, ((times - 1.7e9).T @ (2 * expected)).astype("f4"), strict=True)


def test_an_integer_index_reaches_rows_that_float32_cannot_tell_apart(ops):
    table = np.zeros((2**24 + 2, 1), np.uint8)
    table[-1] = 9
    check(ops, (ops.take(ops.constant(table, "u1"), ops.constant([2**24, 2**24 + 1], "i8")), table[-2:]))

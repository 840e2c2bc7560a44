"""The products of a backward pass skip the rows of a gradient that are zeros. NumPy's are the reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flatgrad.backends.cpu import CpuBackend, host, plan_zero_rows
from flatgrad.core.autodiff import derive
from flatgrad.core.ops import Ops

RNG = np.random.default_rng(0)


def gradients(x, w, dy, *, is_turned=False, threads=1, rounding=None, uses=1):
    """Of `x @ w`. The weights of PyTorch's layers are turned."""
    ops = Ops(backend := CpuBackend(np.dtype(np.float32), threads, rounding))
    own_x, own_w = ops.constant(x), ops.constant(w.T if is_turned else w)
    seeds = [(ops.matmul(own_x, own_w.T if is_turned else own_w), ops.constant(dy)) for _ in range(uses)]
    targets = [ops.constant(np.full(each.size, np.nan)) for each in (own_x, own_w)]
    derive(ops, ops.tape, seeds, [own_x.reshape(-1), own_w.reshape(-1)], targets)
    program = ops.compile()
    for _ in range(2):  # the first run has patched the table
        program.run()
    dx, dw = (backend.view(target).reshape(own.shape) for target, own in zip(targets, (own_x, own_w), strict=True))
    return dx, dw.T if is_turned else dw


def operands(rows, inputs, outputs, share):
    dy = RNG.normal(size=(rows, outputs)) * (RNG.random((rows, 1)) < share)
    return RNG.normal(size=(rows, inputs)), RNG.normal(size=(inputs, outputs)), dy


@given(
    st.sampled_from([33, 300, 1100, 4500]),
    st.integers(97, 300),
    st.integers(97, 600),
    st.sampled_from([0, 0.01, 0.5, 1]),
    st.booleans(),
    st.integers(1, 2),
)
def test_any_share_of_zeros_gives_the_same_bits_as_the_whole_product(rows, inputs, outputs, share, is_turned, uses):
    x, w, dy = operands(rows, inputs, outputs, share)
    dy[5, :-1], dy[5, -1] = 0, 1  # its only value comes last
    found = gradients(x, w, dy, is_turned=is_turned, threads=3, uses=uses)
    for own, expected in zip(found, (dy @ w.T, x.T @ dy), strict=True):
        np.testing.assert_allclose(own, uses * expected, atol=2e-5 * np.abs(expected).max())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_zero_rows, "_LEAST_ROWS", np.inf)
        np.testing.assert_equal(gradients(x, w, dy, is_turned=is_turned, uses=uses), found)


@pytest.mark.parametrize("is_turned", [False, True])
def test_padding_is_not_read_and_a_gradient_that_is_not_finite_is(is_turned):
    x, w, dy = operands(200, 100, 130, 1)
    x[7:90], dy[7:90] = np.nan, 0
    np.testing.assert_allclose(gradients(x, w, dy, is_turned=is_turned)[1], np.nan_to_num(x).T @ dy, atol=1e-3)
    x[7:90], dy[20, 77] = 1, np.nan
    dx, dw = gradients(x, w, dy, is_turned=is_turned)
    np.testing.assert_equal((np.isnan(dx), np.isnan(dw)), (np.isnan(dy @ w.T), np.isnan(x.T @ dy)))


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize(("rounding", "error"), [("scaled", 2e-3), ("emulated", 2e-2)])
def test_sixteen_bit_products_skip_them_too(rounding, error, share):
    if rounding == "scaled" and host.fastest_rounding() != "scaled":
        pytest.skip("the processor does not use scaled integers")
    x, w, dy = operands(601, 200, 270, share)
    found = gradients(x, w, dy, rounding=rounding)
    for own, expected in zip(found, (dy @ w.T, x.T @ dy), strict=True):
        np.testing.assert_allclose(own, expected, atol=error * np.abs(expected).max())
    np.testing.assert_equal(gradients(x, w, dy, rounding=rounding, threads=3), found)

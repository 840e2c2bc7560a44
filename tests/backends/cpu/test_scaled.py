"""Products in scaled 16-bit integers, against NumPy's in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flatgrad.backends.cpu import CpuBackend, host, plan_gemm
from flatgrad.core.ops import Ops

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.skipif("+avx2" not in host.processor().features, reason="the processor has no AVX2")


@pytest.fixture(autouse=True, scope="module")
def at_any_size():
    if host.processor().vector_bytes != 32:
        pytest.skip("the processor's vectors do not have 256 bits")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_gemm.Gemm, "repays_scaling", lambda self: True)
        yield


def product(a, b, threads=1, turned=(False, False)):
    ops = Ops(backend := CpuBackend(np.dtype(np.float32), threads, "scaled"))
    views = [ops.constant(x.T).T if turn else ops.constant(x) for x, turn in zip((a, b), turned, strict=True)]
    out = ops.matmul(*views, out=ops.constant(np.full((len(a), b.shape[1]), np.nan)))
    ops.compile().run()
    return backend.view(out)


def error(a, b, **options):
    """The worst, over the size of the terms of each sum."""
    return (abs(product(a, b, **options) - a @ b) / np.sqrt(a**2 @ b**2)).max()


@settings(max_examples=40)
@given(st.integers(2, 70), st.integers(2, 600), st.integers(20, 700), st.tuples(st.booleans(), st.booleans()))
def test_any_shape_is_close_and_the_same_on_any_number_of_threads(m, n, k, turned):
    a, b = RNG.normal(size=(m, k)), RNG.normal(size=(k, n))
    assert 0 < error(a, b, turned=turned) < 2e-3  # bfloat16 comes to 1e-2
    np.testing.assert_array_equal(product(a, b, 1, turned), product(a, b, 3, turned))


def test_raw_features_of_very_different_sizes_keep_their_effect():
    sizes = np.geomspace(0.1, 3e5, 100)
    x, weights, dy = RNG.normal(size=(200, 100)) * sizes, RNG.normal(size=(100, 90)), RNG.normal(size=(200, 90))
    x[::2, -1] = 0  # the largest is often absent
    weights /= sizes[:, None]
    for a, b in ((x, weights), (x.T, dy), (dy, weights.T)):
        assert error(a, b) < 3e-3
        assert error(b.T, a.T) < 3e-3


@pytest.mark.parametrize("depth", [2, 3, 255, 256, 700])
def test_sums_of_equal_signs_do_not_overflow(depth):
    np.testing.assert_allclose(product(np.ones((7, depth)), -np.ones((depth, 20))), -depth, rtol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_results_and_no_others(bad):
    a, b = RNG.normal(size=(20, 300)), RNG.normal(size=(300, 40))
    a[5], b[:, 7] = 0, 0
    a[3, 280], b[11, 33] = bad, -bad
    with np.errstate(invalid="ignore"):
        ours, expected = product(a, b), a @ b
    np.testing.assert_array_equal(np.isfinite(ours), is_finite := np.isfinite(expected))
    np.testing.assert_allclose(ours[is_finite], expected[is_finite], atol=0.03)


@pytest.mark.parametrize("spec", ["nixyuv,oiuv->noxy", "nixyuv,noxy->oiuv"])
def test_windows(spec):
    ops = Ops(backend := CpuBackend(np.dtype(np.float32), 2, "scaled"))
    x, filters, y = (
        ops.constant(RNG.normal(size=shape)).transpose(*order)
        for shape, order in (
            ((3, 9, 8, 13), (0, 3, 1, 2)),
            ((3, 3, 13, 20), (3, 2, 0, 1)),
            ((3, 7, 3, 20), (0, 3, 1, 2)),
        )
    )
    windows, (b, out) = x.windows((3, 3), (1, 2), (1, 1)), (filters, y) if spec.endswith("y") else (y, filters)
    expected = np.einsum(spec, backend.view(windows), backend.view(b))
    ops.einsum(spec, windows, b, out=out)
    ops.compile().run()
    np.testing.assert_allclose(backend.view(out), expected, atol=0.02)

"""The CPU kernels against NumPy, over odd shapes and strides, with guard values around every buffer."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flatgrad import expr
from flatgrad.backends.cpu import CpuBackend, jit, link
from flatgrad.backends.cpu.host import Processor, bfloat16_rounding, processor
from flatgrad.backends.cpu.kernels import data_movement, product
from flatgrad.core.ops import Ops
from flatgrad.core.program import Feed, Statement
from flatgrad.core.tensor import Tensor
from tests.support import ROOT

GUARD = 64
dtypes = st.sampled_from([np.float32, np.float64])
seeds = st.integers(0, 2**32 - 1)
sizes = st.one_of(st.integers(1, 9), st.integers(1, 70))


@pytest.fixture(autouse=True, scope="module")
def spaced_scratch():
    """Gives every scratch buffer a place of its own between guards, and notes where the guards are."""

    def place(scratch, start):
        offsets, end = {}, start + GUARD
        for storage in scratch:
            offsets[storage], end = end, end + storage.size * storage.dtype.itemsize + GUARD
        Bench.used = [(offset, offset + each.size * each.dtype.itemsize) for each, offset in offsets.items()]
        return offsets, end

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "place", place)
        yield


class Bench:
    """Records on tensors that lie between NaNs, so that a stray read spoils the result and a stray write shows."""

    def __init__(self, dtype, seed=0, threads=2, rounding=None):
        self.backend = CpuBackend(np.dtype(dtype), threads, rounding)
        self.ops, self.rng, self.buffers = Ops(self.backend), np.random.default_rng(seed), []
        self.tolerance = {"rtol": 1e-4, "atol": 1e-3} if dtype == np.float32 else {"rtol": 1e-11, "atol": 1e-11}

    def tensor(self, *shape, order=None):
        size = int(np.prod(shape))
        buffer = np.full(size + 2 * GUARD, np.nan, self.backend.dtype)
        buffer[GUARD:-GUARD] = self.rng.normal(size=size)
        self.buffers.append(buffer)
        return Tensor.dense(Tensor.of(buffer[GUARD:-GUARD]).storage, shape, order)

    def shuffled(self, *shape):
        return self.tensor(*shape, order=list(self.rng.permutation(len(shape))))

    def __getitem__(self, tensor):
        return self.backend.view(tensor).astype(np.float64)

    def run(self, steps=1, feeds=None):
        program = self.ops.compile()
        arena = self.backend.arena
        arena.reserve(program.scratch_bytes)
        arena.memory[:] = 0xFF  # NaN in either float type
        done = program.run(steps, feeds or {})
        untouched = np.ones(len(arena.memory), bool)
        base = arena.address - arena.memory.ctypes.data
        for start, stop in self.used:
            untouched[base + start : base + stop] = False
        assert (arena.memory[untouched] == 0xFF).all()
        for buffer in self.buffers:
            assert np.isnan(buffer[:GUARD]).all()
            assert np.isnan(buffer[-GUARD:]).all()
        return done

    def check(self, tensor, expected):
        np.testing.assert_allclose(self[tensor], expected, equal_nan=False, **self.tolerance)


@settings(max_examples=150)
@given(dtypes, seeds, sizes, sizes, st.one_of(sizes, st.integers(300, 900)), st.booleans())
def test_matrix_product(dtype, seed, m, n, k, accumulate):
    bench = Bench(dtype, seed)
    a, b, out = bench.shuffled(m, k), bench.shuffled(k, n), bench.shuffled(m, n)
    expected = bench[a] @ bench[b] + accumulate * bench[out]
    bench.ops.matmul(a, b, out=out, accumulate=accumulate)
    bench.run()
    bench.check(out, expected)


@pytest.mark.parametrize(("m", "n", "k"), [(130, 700, 256), (5000, 20, 9), (25, 20, 9000), (1, 5000, 33), (3, 9, 9000)])
@pytest.mark.parametrize("seed", range(4))
def test_large_products_are_the_same_on_any_number_of_threads(m, n, k, seed):
    results = []
    for threads in (1, 2, 3):
        bench = Bench(np.float32, seed, threads)
        a, b, out = bench.shuffled(m, k), bench.shuffled(k, n), bench.shuffled(m, n)
        bench.ops.matmul(a, b, out=out)
        bench.run()
        bench.check(out, bench[a] @ bench[b])
        results.append(bench[out])
    assert all(np.array_equal(results[0], result) for result in results)


def rounded(x):
    """To 8 significant bits, with ties to even."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 256), exponent - 8)


roundings = st.sampled_from(["emulated", bfloat16_rounding() or "emulated"])


@settings(max_examples=80)
@given(
    roundings, seeds, st.integers(17, 70), st.integers(17, 90), st.one_of(st.integers(16, 70), st.integers(500, 1100))
)
def test_products_in_bfloat16_round_their_operands_alone(rounding, seed, m, n, k):
    results = []
    for threads in (1, 3):
        bench = Bench(np.float32, seed, threads, rounding)
        a, b, out = bench.shuffled(m, k), bench.shuffled(k, 2 * n)[:, :: 1 + seed % 2][:, :n], bench.shuffled(m, n)
        expected = rounded(bench[a]) @ rounded(bench[b]) + bench[out]
        bench.ops.matmul(a, b, out=out, accumulate=True)
        bench.run()
        bench.check(out, expected)
        results.append(bench[out])
    np.testing.assert_array_equal(*results)


@given(roundings, seeds, st.integers(2, 40), st.booleans())
def test_windows_in_bfloat16(rounding, seed, channels, for_filters):
    bench = Bench(np.float32, seed, rounding=rounding)
    windows = bench.tensor(3, channels, 9, 8, order=(0, 2, 3, 1)).windows((3, 3), (1, 2), (1, 1))
    filters, y = bench.tensor(20, channels, 3, 3, order=(2, 3, 1, 0)), bench.tensor(3, 20, 7, 3, order=(0, 2, 3, 1))
    spec, b, out = ("nixyuv,noxy->oiuv", y, filters) if for_filters else ("nixyuv,oiuv->noxy", filters, y)
    expected = np.einsum(spec, rounded(bench[windows]), rounded(bench[b]))
    bench.ops.einsum(spec, windows, b, out=out)
    bench.run()
    bench.check(out, expected)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_stacks_of_products_are_planned_once(threads):
    bench = Bench(np.float32, threads=threads)
    x, out = bench.tensor(90, 3, 11, 5), bench.tensor(90, 3, 11, 11)
    bench.ops.einsum("nhqd,nhkd->nhqk", x, x, out=out)
    assert bench.ops.compile().nbytes < 90 * 3 * 8 * 4  # far less than a call for each
    assert bench.run(2) == 2
    bench.check(out, np.einsum("nhqd,nhkd->nhqk", bench[x], bench[x]))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("batch", "m", "n"), [(201, 63, 99), (700, 300, 11), (2500, 40, 40), (9000, 1, 50)])
def test_sums_over_a_batch_are_the_same_on_any_number_of_threads(batch, m, n, accumulate):
    results = []
    for threads in (1, 2, 3, 6, 16):
        bench = Bench(np.float32, threads=threads)
        x, dz, out = bench.tensor(batch, m), bench.tensor(batch, n), bench.tensor(m, n, order=(1, 0))
        expected = bench[x].T @ bench[dz] + accumulate * bench[out]
        bench.ops.matmul(x.T, dz, out=out, accumulate=accumulate)
        bench.run()
        bench.check(out, expected)
        results.append(bench[out])
    assert all(np.array_equal(results[0], result) for result in results)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "k"), [(1, 1024), (7, 1021), (20, 3), (33, 517)])
def test_product_of_rows_that_lie_a_whole_number_of_pages_apart(dtype, m, k):
    bench = Bench(dtype)
    a, b, out = bench.tensor(m, 1024)[:, 1024 - k :], bench.tensor(k, 300), bench.tensor(m, 300)
    bench.ops.matmul(a, b, out=out)
    bench.run()
    bench.check(out, bench[a] @ bench[b])


@settings(max_examples=80)
@given(
    dtypes,
    seeds,
    st.sampled_from(["bik,bkj->bij", "bik,bk->bi", "ikl,klj->ij", "bik,kj->bij", "ik,jl->ijl", "ik,ik->"]),
)
def test_einsum_with_any_memory_orders(dtype, seed, spec):
    bench = Bench(dtype, seed)
    extent = dict(zip("bijkl", bench.rng.integers(1, 12, 5).tolist(), strict=True))
    a, b, out = (bench.shuffled(*(extent[name] for name in term)) for term in spec.replace("->", ",").split(","))
    bench.ops.einsum(spec, a, b, out=out)
    bench.run()
    bench.check(out, np.einsum(spec, bench[a], bench[b]))


@settings(max_examples=60)
@given(dtypes, seeds, sizes, st.integers(64, 300), st.integers(1, 200), st.booleans())
def test_product_skips_the_zeros_that_its_formula_shows(dtype, seed, m, n, k, accumulate):
    results = []
    for threads in (1, 3):
        bench = Bench(dtype, seed, threads)
        values, places, b, out = bench.tensor(m, k), bench.tensor(m, k), bench.tensor(5 * k, n), bench.shuffled(m, n)
        bench.backend.view(places)[:] = bench.rng.integers(4, size=(m, k))  # so the fifth place stays empty
        a = bench.ops.empty((m, k, 5), (0, 1, 2) if seed % 2 else (1, 2, 0))
        bench.ops.assign(
            a, expr.where(expr.equal(places[..., None], bench.ops.constant(np.arange(5))), values[..., None], 0)
        )
        dense = bench[values][..., None] * (bench[places][..., None] == np.arange(5))
        expected = dense.reshape(m, -1) @ bench[b] + accumulate * bench[out]
        bench.backend.view(b)[4::5] = np.nan
        bench.ops.einsum("mkp,kpn->mn", a, b.reshape(k, 5, n), out=out, accumulate=accumulate)
        bench.run()
        bench.check(out, expected)
        results.append(bench[out])
    assert np.array_equal(*results)


@settings(max_examples=40)
@given(seeds, st.sampled_from([1, 2, 40]), st.integers(1, 12), st.integers(1, 3), st.integers(1, 2), st.integers(1, 2))
def test_product_into_overlapping_windows(seed, batch, channels, kernel, stride, dilation):
    results = []
    for threads in (1, 2):
        bench = Bench(np.float32, seed, threads)
        image = bench.tensor(batch, channels, 9, 11, order=(0, 2, 3, 1))
        windows = image.windows((kernel,) * 2, (stride,) * 2, (dilation,) * 2)
        dy, weights = bench.shuffled(batch, 17, *windows.shape[2:4]), bench.shuffled(17, channels, kernel, kernel)
        expected, terms = bench[image], np.einsum("nfhw,fcij->nchwij", bench[dy], bench[weights])
        for i, j in np.ndindex(kernel, kernel):
            tap = expected[:, :, i * dilation :: stride, j * dilation :: stride]
            tap[:, :, : terms.shape[2], : terms.shape[3]] += terms[..., i, j]
        bench.ops.einsum("nfhw,fcij->nchwij", dy, weights, out=windows, accumulate=True)
        bench.run()
        bench.check(image, expected)
        results.append(bench[image])
    assert np.array_equal(*results)


@settings(max_examples=60)
@given(dtypes, seeds, st.lists(st.integers(1, 11), min_size=1, max_size=5))
def test_formulas_broadcast_and_reduce(dtype, seed, shape):
    bench = Bench(dtype, seed)
    small = [size if bench.rng.random() < 0.5 else 1 for size in shape]
    axes = tuple(i for i, size in enumerate(small) if size == 1)
    x, bias, y, total, peak = (bench.shuffled(*each) for each in (shape, small, shape, small, small))
    bench.ops.assign(y, x * bias + 2)
    bench.ops.sum(x, out=total)
    bench.ops.max(x, out=peak)
    bench.run()
    bench.check(y, bench[x] * bench[bias] + 2)
    bench.check(total, bench[x].sum(axes, keepdims=True))
    bench.check(peak, bench[x].max(axes, keepdims=True))


@pytest.mark.parametrize(
    ("shape", "small"), [((300_001,), (1,)), ((201, 99), (1, 99)), ((9001, 21), (1, 21)), ((70, 21, 99), (1, 21, 1))]
)
def test_large_reductions_are_the_same_on_any_number_of_threads(shape, small):
    results = []
    for threads in (1, 2, 5):
        bench = Bench(np.float32, threads=threads)
        x, total, peak = bench.tensor(*shape), bench.tensor(*small), bench.tensor(*small)
        bench.ops.sum(x, out=total)
        bench.ops.max(x, out=peak)
        bench.run()
        axes = tuple(i for i, size in enumerate(small) if size == 1)
        bench.check(total, bench[x].sum(axes, keepdims=True))
        bench.check(peak, bench[x].max(axes, keepdims=True))
        results.append(bench[total])
    assert all(np.array_equal(results[0], result) for result in results)


@given(seeds, sizes, st.booleans())
def test_flag_sees_every_element_and_no_padding(seed, size, is_bad):
    bench = Bench(np.float32, seed)
    x, flag = bench.tensor(size), bench.tensor(1)
    flag.storage.array[0] = 0
    x.storage.array[bench.rng.integers(size)] = 0 if is_bad else 1
    bench.ops.map(Statement(flag, ~expr.is_finite(1 / x), "flag"))
    bench.run()
    assert bench[flag] == is_bad


@given(dtypes, seeds, sizes, sizes, sizes)
def test_lookups_clamp_their_indices(dtype, seed, count, entries, width):
    bench = Bench(dtype, seed)
    table, sums, rows, indices = (
        bench.shuffled(entries, width),
        bench.shuffled(entries, width),
        bench.tensor(count, width),
        bench.tensor(count),
    )
    indices.storage.array[:] = bench.rng.integers(-2, entries + 2, count)
    chosen, expected = bench[indices].astype(int).clip(0, entries - 1), bench[sums]
    np.add.at(expected, chosen, bench[table][chosen])
    bench.ops.add_at(sums, indices, bench.ops.assign(rows, bench.ops.take(table, indices)))
    bench.run()
    bench.check(rows, bench[table][chosen])
    bench.check(sums, expected)


@given(seeds, st.integers(1, 5), sizes, sizes)
def test_loop_with_a_recurrent_product(seed, steps, batch, width):
    bench = Bench(np.float64, seed)
    h, weights = bench.tensor(steps + 1, batch, width), bench.shuffled(width, width)
    expected = bench[h]
    for t in range(steps):
        expected[t + 1] = np.tanh(expected[t] @ bench[weights] / width)
    with bench.ops.loop(steps) as t:
        bench.ops.assign(h[t + 1], expr.tanh(bench.ops.matmul(h[t], weights) / width))
    bench.run()
    bench.check(h, expected)


MIXING = {
    "none": (lambda ops, h: h, lambda h: h),
    "reversed rows": (lambda ops, h: h.flip(0), lambda h: h[::-1]),
    "the first row": (lambda ops, h: ops.compute(h + h[:1]), lambda h: h + h[:1]),
    "a sum over rows": (lambda ops, h: ops.compute(h - ops.sum(h, 0) / 99), lambda h: h - h.sum(0) / 99),
}


@pytest.mark.parametrize("mixing", MIXING)
@pytest.mark.parametrize(("batch", "width"), [(8, 40), (33, 21), (13, 300)])
def test_threads_take_rows_through_a_whole_loop_unless_rows_meet(mixing, batch, width, monkeypatch):
    results, stages, lifetimes = [], [], link.lifetimes

    def counting(sections):
        stages.append(sum(section.rounds * len(section.stages) for section in sections))
        return lifetimes(sections)

    monkeypatch.setattr(link, "lifetimes", counting)
    for threads in (1, 2, 3):
        bench, (ours, numpys) = Bench(np.float32, threads=threads), MIXING[mixing]
        h, weights = bench.tensor(21, batch, width), bench.tensor(width, width)
        expected, scale = bench[h].astype(np.float64), width**-0.5
        for t in range(20):
            expected[t + 1] = np.tanh(numpys(expected[t]) @ bench[weights] * scale)
        with bench.ops.loop(20) as t:
            bench.ops.assign(h[t + 1], expr.tanh(bench.ops.matmul(ours(bench.ops, h[t]), weights) * scale))
        bench.run()
        bench.check(h, expected)
        results.append(bench[h])
    assert all(np.array_equal(results[0], other) for other in results)
    assert stages[1] <= 2 if mixing == "none" else stages[1] >= 40


def test_steps_load_rows_in_order_and_stop_where_told():
    bench = Bench(np.float32)
    rows, order = np.arange(60, dtype=np.float32).reshape(20, 3), np.arange(20)[::-1].copy()
    out = np.zeros_like(rows)
    x = bench.ops.load("in", (4, 3))
    bench.ops.stop_if(bench.ops.max(x) < 30)
    bench.ops.store("out", x + 1)
    assert bench.run(5, {"in": Feed(rows, order), "out": Feed(out)}) == 3
    assert np.array_equal(out, np.concatenate([rows[order[:12]] + 1, np.zeros((8, 3))]))
    with pytest.raises(ValueError, match="does not suit 6 steps"):
        bench.run(6, {"in": Feed(rows, order), "out": Feed(out)})


def test_a_single_step_takes_exactly_its_rows_and_forgets_an_earlier_order():
    ops = Bench(np.float32).ops
    ops.store("out", ops.load("in", (4, 3)) + 1)
    program, rows, out = ops.compile(), np.arange(24, dtype=np.float32).reshape(8, 3), np.zeros((4, 3), np.float32)
    program.run(1, {"in": Feed(rows, order := np.arange(8)[::-1].copy()), "out": Feed(out)})
    assert np.array_equal(out, rows[order[:4]] + 1)
    assert program.run_once({"in": rows[:4], "out": out}) == 1
    assert np.array_equal(out, rows[:4] + 1)
    for unsuited in (rows[:3], rows[::2], rows[:4].astype(np.float64)):
        with pytest.raises(ValueError, match="does not suit a step of 4 rows"):
            program.run_once({"in": unsuited, "out": out})


@pytest.mark.parametrize("size", [1, 13, 100_003])
def test_random_follows_its_definition(size):
    def mix(x):
        x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
        return x ^ (x >> 16)

    bench = Bench(np.float32)
    out = bench.ops.random(bench.tensor(size), bench.ops.constant([2**24 - 1, 77]), salt=5)
    bench.run()
    bits = mix(mix(np.arange(size, dtype=np.uint32) + np.uint32((2**24 - 1) * 256)) ^ np.uint32(77 * 256 + 5))
    assert np.array_equal(bench[out], ((bits >> 9) + 0.5) / 2**23)


def evaluate(function, values, dtype):
    bench = Bench(dtype)
    x, y = bench.tensor(len(values)), bench.tensor(len(values))
    x.storage.array[:] = values
    bench.ops.assign(y, getattr(expr, function)(x))
    bench.run()
    return x.storage.array, y.storage.array


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", ["exp", "log", "tanh"])
def test_polynomials_are_good_to_four_units_in_the_last_place(function, dtype):
    reach = np.log(np.finfo(dtype).max) - 2
    small = np.geomspace(1e-30, 10, 50_000)
    points = np.concatenate([np.linspace(-reach, reach, 200_001), small, -small])
    x, y = evaluate(function, np.exp(points) if function == "log" else points, dtype)
    exact = getattr(np, function)(x.astype(np.longdouble))
    assert (np.abs(y - exact) <= 4 * np.spacing(np.abs(exact).astype(dtype))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("exp", [1, np.inf, 0, np.nan, np.inf, 0]),
        ("log", [-np.inf, np.inf, np.nan, np.nan, np.log(1024), np.nan]),
        ("tanh", [0, 1, -1, np.nan, 1, -1]),
    ],
)
def test_special_values(function, expected, dtype):
    _, y = evaluate(function, [0, np.inf, -np.inf, np.nan, 1024, -1024], dtype)
    np.testing.assert_allclose(y, expected, rtol=1e-7)


@pytest.mark.parametrize("bits", sorted({"128", "256", "512"} - {str(8 * processor().vector_bytes)}))
@pytest.mark.thorough
def test_other_vector_widths(bits):
    """Runs this file at each width that is not the host's own."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "not other_vector and not avx512",
    ]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"FLATGRAD_VECTOR_BITS": bits}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]


def test_kernels_compile_for_avx512_on_any_x86_host():
    target = Processor(processor().triple, "skylake-avx512", "+avx512f", 64) if processor().is_x86 else processor()
    for generator, options in ((product.pack, ("transposed", None)), (data_movement.random, (np.dtype(np.float32),))):
        assert b"example" in jit.compile_kernel("example", generator, np.dtype(np.float32), options, target)

"""Symbolic sizes against plain integers, and programs that are bound to other sizes against NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flatgrad import expr
from flatgrad.backends.cpu import CpuBackend
from flatgrad.backends.cpu.binding import Binder, Registers
from flatgrad.backends.cpu.host import fastest_rounding
from flatgrad.core.aliasing import meet
from flatgrad.core.ops import Ops
from flatgrad.core.sizes import Symbols, current, highest, larger, lowest, range_of, same, smaller
from flatgrad.core.tensor import Storage, Tensor

FLOAT = np.dtype(np.float32)
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, larger, smaller, max, min]
leaves = st.one_of(st.sampled_from(["n", "t"]), st.integers(-9, 70))
trees = st.recursive(leaves, lambda part: st.tuples(st.sampled_from(OPERATIONS), part, part), max_leaves=8)


def computed(tree, sizes):
    if isinstance(tree, tuple):
        return tree[0](computed(tree[1], sizes), computed(tree[2], sizes))
    return sizes.get(tree, tree)


@settings(max_examples=400)
@given(trees, st.tuples(*[st.integers(5, 16), st.integers(17, 64)] * 2))
def test_a_size_is_its_plain_value_wherever_the_guards_hold(tree, values):
    symbols = Symbols()
    try:
        result = computed(tree, {"n": symbols.variable(values[0]), "t": symbols.variable(values[1])})
    except ZeroDivisionError:
        return
    assert current(result) == computed(tree, dict(zip("nt", values[:2], strict=True)))
    binder = Binder(Registers(symbols, 0), [result])
    assert binder.bind(0, values[:2])
    if binder.bind(0, values[2:]):
        expected = computed(tree, dict(zip("nt", values[2:], strict=True)))
        assert binder.wanted().get(result, result) == expected
        assert lowest(result) <= expected <= highest(result)


def test_ranges():
    assert [range_of(n) for n in (1, 2, 4, 5, 16, 17, 65)] == [
        (1, 1),
        *[(2, 4)] * 2,
        *[(5, 16)] * 2,
        (17, 64),
        (65, 256),
    ]


def test_what_is_plain_from_the_formula_or_the_range_needs_no_guard():
    symbols = Symbols()
    n, t = symbols.variable(8), symbols.variable(20)
    guards = len(symbols.guards)
    assert same((t - 2) * n * 3 // (t - 2), 3 * n)
    assert n * t == t * n
    assert 1 < n < t
    assert len(symbols.guards) == guards


@pytest.mark.parametrize("use", [int, range, float, np.sqrt, np.zeros, lambda n: n == 8, lambda n: 1 / n == 0.125])
def test_using_the_number_itself_pins_it(use):
    symbols = Symbols()
    use(symbols.variable(8))
    binder = Binder(Registers(symbols, 0), [])
    assert [binder.bind(0, (n,)) for n in (8, 9)] == [True, False]


shapes = st.lists(st.integers(1, 4), min_size=1, max_size=4)


@settings(max_examples=300)
@given(shapes, st.data())
def test_reshapes_are_views_where_numpys_are(shape, data):
    array = np.arange(np.prod(shape) * 2)
    order = data.draw(st.permutations(range(len(shape))))
    step = data.draw(st.sampled_from([1, 2]))
    view = Tensor.dense(Storage(array.size, FLOAT), shape, order)
    view = view.restride(shape, [stride * step for stride in view.strides])
    factors = data.draw(st.permutations([f for n in shape for f in ((2, 2) if n == 4 else (n,))]))
    cut = data.draw(st.integers(0, len(factors)))
    new = (int(np.prod(factors[:cut])), *factors[cut:])

    def values(tensor):
        return np.lib.stride_tricks.as_strided(array, tensor.shape, [8 * stride for stride in tensor.strides])

    expected, ours = values(view).reshape(new), view.try_reshape(*new)
    assert (ours is not None) == np.shares_memory(expected, array)
    assert ours is None or np.array_equal(values(ours), expected)


def test_interleaved_views_are_apart_for_every_size():
    symbols = Symbols()
    n, t = symbols.variable(8), symbols.variable(20)
    gates, guards = Tensor.dense(Storage(t * n * 40, FLOAT), (t, n, 40)), len(symbols.guards)
    assert not meet(gates[..., :10], gates[..., 10:20])
    assert meet(gates[..., :11], gates[..., 10:20])
    assert len(symbols.guards) == guards


def attention(q, k):
    scores = np.exp(np.einsum("nqd,nkd->nqk", q, k) / 8)
    return np.einsum("nqk,nkd->nqd", scores / scores.sum(2, keepdims=True), k) / np.sqrt(q.shape[1])


@pytest.mark.parametrize("threads", [1, 3])
def test_one_program_serves_a_range_and_gives_the_bits_of_one_recorded_at_each_size(threads):
    def compiled(rows, steps):
        symbols = Symbols()
        ops, n, t = Ops(CpuBackend(FLOAT, threads), symbols=symbols), symbols.variable(rows), symbols.variable(steps)
        q, k = ops.load("q", (n, t, 24)), ops.load("k", (n, t, 24))
        weights = ops.softmax(ops.einsum("nqd,nkd->nqk", q, k, out=ops.empty((n, t, t))) / 8, 2)
        ops.store("y", ops.einsum("nqk,nkd->nqd", weights, k, out=ops.empty((n, t, 24))) * t**-0.5)
        ops.store("gram", ops.einsum("nti,ntj->ij", q, k))
        ops.store("last", ops.scan(lambda h, x: (expr.tanh(h + x), None), ops.zeros(n, 24), q.transpose(0, 2, 1))[0])
        return ops.compile()

    def results(program, q, k):
        out = {"y": np.empty_like(q), "gram": np.empty((24, 24), FLOAT), "last": np.empty_like(q[:, 0])}
        assert program.run_once({"q": q, "k": k} | out)
        return out

    rng, first = np.random.default_rng(0), compiled(9, 100)
    for rows, steps in [(16, 256), (5, 65), (11, 131), (9, 100)]:
        q, k = rng.normal(size=(2, rows, steps, 24)).astype(FLOAT)
        ours, last = results(first.bind((rows, steps)), q, k), 0
        for step in range(steps):
            last = np.tanh(last + q[:, step])
        np.testing.assert_allclose(ours["y"], attention(q, k), atol=1e-5)
        np.testing.assert_allclose(ours["gram"], np.einsum("nti,ntj->ij", q, k), atol=2e-3)
        np.testing.assert_allclose(ours["last"], last, atol=1e-5)
        np.testing.assert_equal(ours, results(compiled(rows, steps), q, k))
    assert first.bind((17, 100)) is None


@pytest.mark.parametrize(("rounding", "error"), [(None, 1e-5), ("emulated", 1e-2), ("scaled", 1e-2)])
@pytest.mark.parametrize("spec", ["nti,ntj->ij", "nit,njt->ij", "nit,ntj->nij", "tni,ntj->ij"])
def test_a_long_sum_is_a_loop_that_fits_every_length(spec, rounding, error):
    if rounding == "scaled" and fastest_rounding() != "scaled":
        rounding = None

    def shapes(n, t):
        sizes = {"n": n, "t": t, "i": 70, "j": 130}
        return [[sizes[axis] for axis in term] for term in spec.replace("->", ",").split(",")]

    def compiled(steps):
        symbols = Symbols()
        ops = Ops(CpuBackend(FLOAT, 2, rounding), symbols=symbols)
        a, b, out = shapes(symbols.variable(3), symbols.variable(steps))
        ops.store("out", ops.einsum(spec, ops.load("a", a), ops.load("b", b), out=ops.empty(out)))
        return ops.compile()

    program, rng = compiled(2000), np.random.default_rng(0)
    if rounding is None and spec.endswith(">ij"):
        assert len(compiled(8000).executables[0].table) == len(program.executables[0].table)
    for sizes in [(2, 1025), (3, 1280), (4, 4096), (3, 2049)]:
        a, b, out = (rng.normal(size=shape).astype(FLOAT) for shape in shapes(*sizes))
        assert program.bind(sizes).run_once({"a": a, "b": b, "out": out})
        expected = np.einsum(spec, a.astype(float), b, optimize=True)
        assert abs(out - expected).max() < error * abs(expected).max()

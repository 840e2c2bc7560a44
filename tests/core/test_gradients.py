"""Derived gradients of whole programs, against finite differences."""

import math

import numpy as np
import pytest
from scipy import special

import flatgrad as fg
from flatgrad import expr
from flatgrad.backends import make_backend
from flatgrad.core.ops import Ops
from flatgrad.core.window import Window

SHAPE = (2, 3, 4)


def compiled(record, backend="cpu", shape=SHAPE):
    """`record(ops, x)` gives some formulas. The result takes an array to their values."""
    ops = Ops(make_backend("float64", 1, "cpu", backend))
    results = [ops.compute(value) for value in record(ops, ops.load("x", shape))]
    for number, result in enumerate(results):
        ops.store(str(number), result)
    program, vector = ops.compile(), ops.backend.vector

    def run(x):
        outputs = {str(number): vector(np.empty(result.shape)) for number, result in enumerate(results)}
        program.run_once({"x": vector(np.array(x, float, order="C")), **outputs})
        return [ops.backend.to_numpy(array) for array in outputs.values()]

    return run


def recurrence(ops, a, b, w):
    def step(state, x):
        h, c = state
        c = expr.sigmoid(x[0]) * c + expr.tanh(ops.matmul(h, w) + x[1])
        return (expr.sin(c), c), c * ops.sum(h, 1)

    (h, _), ys = ops.scan(step, (b[..., 0], ops.zeros(2, 3)), (a, b.flip(2)))
    return ys + h[..., None]


def inner_gradient(ops, a, b, w):
    def step(h, x):
        h = h + 0.3 * ops.grad(expr.cos(ops.matmul(h, w)) * x, h)
        return h, h

    return ops.scan(step, b[..., 1], a)[1]


def looked_up(ops, a, b, w):
    indices = ops.constant([2, 0, 2, 5, 1, 1])
    rows = ops.take(ops.reshape(a, 6, 4), indices)
    return ops.scatter(ops.compute(rows * ops.reshape(b, 6, 4)), indices.flip(0), 6).reshape(*SHAPE)


def filters(ops, w, inputs=3):
    return ops.compute(expr.sin(w[:, :inputs, None] + ops.arange(3)))


SAME, STRIDED = Window((3,), (1,), (1,), "same"), Window((3,), (2,), (1,), "same")

STEPS = [
    lambda ops, a, b, w: a * b - a / (2 + b * b),
    lambda ops, a, b, w: expr.erf(a) + expr.softplus(b) * expr.cos(a),
    lambda ops, a, b, w: expr.where(a > 0.1, expr.sqrt(a) * expr.log(a), expr.exp(-abs(b))),
    lambda ops, a, b, w: expr.maximum(a, b + 0.01) - expr.minimum(a.flip(1), 0.3),
    lambda ops, a, b, w: a - ops.sum(b * a, [0, 2]) / 8,
    lambda ops, a, b, w: a * ops.max(expr.sin(b) + ops.arange(4) / 100, 2),
    lambda ops, a, b, w: a[:, :1] * b[..., 1:2] + a.flip(0, 2),
    lambda ops, a, b, w: ops.einsum("nit,io->not", a, w) + ops.einsum("nit,ij->nj", b, w)[..., None] / 4,
    lambda ops, a, b, w: ops.einsum("nqk,nck->ncq", ops.softmax(ops.einsum("ncq,nck->nqk", a, b), 2), a),
    lambda ops, a, b, w: ops.reshape(ops.concat([a[:, 1:], b[:, :1] * 2]).transpose(2, 0, 1), *SHAPE),
    lambda ops, a, b, w: ops.convolve(a, filters(ops, w), SAME) + ops.convolve(b, filters(ops, w, 1), SAME, groups=3),
    lambda ops, a, b, w: ops.deconvolve(ops.convolve(a, filters(ops, w), STRIDED), filters(ops, w.T), STRIDED),
    lambda ops, a, b, w: ops.pool(a + ops.arange(4) / 100, SAME, "max") * ops.repeat(ops.pool(b, STRIDED, "mean"), [2]),
    recurrence,
    inner_gradient,
    looked_up,
]


def random_program(seed):
    def record(ops, x):
        rng, values = np.random.default_rng(seed), [x, ops.compute(expr.sin(3 * x))]
        for index in [seed % len(STEPS), *rng.integers(len(STEPS), size=3)]:
            a, b, c = (values[i] for i in (-1, *rng.integers(len(values), size=2)))
            values.append(ops.compute(expr.tanh(STEPS[index](ops, a, b, c[0, :, :3]) / 2)))
        value = ops.sum(values[-1] * ops.constant(rng.normal(size=SHAPE)))
        first = ops.grad(value, x)
        along = ops.sum(first * ops.constant(rng.normal(size=SHAPE)))
        return value, first, along, ops.grad(along, x)

    return record


@pytest.mark.parametrize("seed", range(32))
@pytest.mark.thorough
def test_random_programs_in_first_and_second_derivatives(seed, backend):
    run, x = compiled(random_program(seed), backend), np.random.default_rng(seed).normal(size=SHAPE)
    _, first, _, second = run(x)
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *SHAPE)
    for index, computed in ((0, first), (2, second)):
        measured = [(run(x + nudge)[index] - run(x - nudge)[index]).item() / 2e-6 for nudge in nudges]
        assert np.abs(measured).max() > 1e-4
        np.testing.assert_allclose(computed.ravel(), measured, rtol=1e-5, atol=1e-7)


def test_sine_cosine_and_erf(backend):
    x = np.linspace(-40, 40, 1001)
    found = compiled(lambda ops, x: [expr.sin(x), expr.cos(x), expr.erf(x / 8)], backend, x.shape)(x)
    np.testing.assert_allclose(found, [np.sin(x), np.cos(x), special.erf(x / 8)], atol=1e-13)


def test_the_unused_side_of_a_choice_spoils_nothing():
    def record(ops, x):
        first = ops.grad(expr.where(x > 0, x * expr.log(x) + expr.sqrt(x) + 1 / x, 0 * x), x)
        return first, ops.grad(first, x)

    first, second = compiled(record, shape=(3,))([-1, 0, 4])
    np.testing.assert_allclose(first, [0, 0, math.log(4) + 1 + 1 / 4 - 1 / 16])
    np.testing.assert_allclose(second, [0, 0, 1 / 4 - 1 / 32 + 1 / 32])


def test_a_second_derivative_where_the_first_is_zero():
    (second,) = compiled(lambda ops, x: [ops.grad(ops.grad(expr.log(x) ** 2, x), x)], shape=(1,))([1])
    assert second == pytest.approx(2)


def test_stopped_and_given_slopes():
    def record(ops, x):
        return ops.grad(x * expr.stop_gradient(x), x), ops.grad(expr.with_slope(expr.floor(x), x, 1) ** 2, x)

    np.testing.assert_array_equal(compiled(record, shape=(2,))([1.5, -2.5]), [[1.5, -2.5], [2, -6]])


def test_the_first_of_tied_maxima_gets_the_gradient(backend):
    (found,) = compiled(lambda ops, x: [ops.grad(ops.max(x, 1), x)], backend, (2, 3))([[1, 5, 5], [2, 2, 2]])
    np.testing.assert_array_equal(found, [[0, 1, 0], [1, 0, 0]])


def test_a_loop_by_hand_is_derived_too():
    def record(ops, x):
        products = ops.empty((4,))
        ops.assign(products[3:], 1)
        with ops.loop(3, reverse=True) as t:
            ops.assign(products[t, None], products[t + 1, None] * x[t, None])
        return [ops.grad(products[:1], x)]

    np.testing.assert_array_equal(compiled(record, shape=(3,))([2, 3, 5])[0], [15, 10, 6])


def overwrites_its_input(ops, x):
    y = ops.compute(x * x)
    return ops.assign(y, y * y)


def overwrites_what_was_read(ops, x):
    y = ops.compute(x * x)
    z = ops.compute(y * y)
    return z + ops.assign(y, 1)


def overwrites_in_each_round(ops, x):
    state = ops.assign(ops.empty((2, 3)), 1)
    with ops.loop(4) as t:
        ops.assign(state, state * x[..., t])
    return state


@pytest.mark.parametrize("function", [overwrites_its_input, overwrites_what_was_read, overwrites_in_each_round])
def test_writing_in_place_is_named(function):
    with pytest.raises(fg.ConfigurationError, match="in place"):
        compiled(lambda ops, x: [ops.grad(function(ops, x), x)])


def test_loops_do_not_nest():
    def record(ops, x):
        with ops.loop(2), ops.loop(3):
            return [x]

    with pytest.raises(fg.UnsupportedError, match="do not nest"):
        compiled(record)

"""Programs whose memory comes with each call, and their forward and backward halves."""

import numpy as np

from flatgrad import expr
from flatgrad.backends.cpu import CpuBackend
from flatgrad.core.autodiff import derive
from flatgrad.core.ops import Ops
from flatgrad.core.sizes import Symbols
from flatgrad.core.splitting import split

RNG = np.random.default_rng(0)


def addresses(*arrays):
    return [array.ctypes.data for array in arrays]


def test_forward_calls_of_several_sizes_each_keep_their_own_values_for_backward():
    backend, symbols = CpuBackend(np.dtype(float)), Symbols()
    ops, n = Ops(backend, symbols=symbols), symbols.variable(30)
    w, dw = ops.argument(0, 12), ops.argument(1, 12)
    x, y, dy = (ops.argument(number, n * width).reshape(n, width) for number, width in ((2, 4), (3, 3), (4, 3)))
    hidden = ops.compute(expr.tanh(ops.matmul(x, w.reshape(4, 3))))
    result = ops.compute(hidden * hidden)
    ops.assign(y, result)
    at = len(ops.instructions)
    derive(ops, ops.tape, [(result, dy)], [w], [dw])
    halves = split(ops.instructions, at, saved=5)
    symbols.wanted.append(halves.saved_bytes)
    forward, backward = (backend.compile(half, symbols=symbols) for half in halves[:2])

    weights, calls = RNG.normal(size=(4, 3)), []
    for rows in (17, 64, 40):
        (nbytes,) = (program := forward.bind([rows])).resolve([halves.saved_bytes])
        arrays = [weights, np.empty((4, 3)), *(RNG.normal(size=(rows, k)) for k in (4, 3, 3)), np.empty(nbytes, "u1")]
        assert program.call(addresses(*arrays))
        calls.append(arrays)
    for arrays in calls * 2:
        _, gradient, features, outputs, errors, _ = arrays
        assert backward.bind([len(features)]).call(addresses(*arrays))
        h = np.tanh(features @ weights)
        np.testing.assert_allclose(outputs, h * h)
        np.testing.assert_allclose(gradient, features.T @ (errors * 2 * h * (1 - h * h)))


def test_programs_go_on_working_when_the_arena_has_moved():
    backend = CpuBackend(np.dtype(float))

    def doubling(size):
        ops = Ops(backend)
        ops.assign(ops.argument(1, size), ops.compute(ops.argument(0, size) * 2))
        return ops.compile()

    programs, places = {size: doubling(size) for size in (10, 10**6)}, set()
    for size in (10, 10**6, 10):
        x, y = RNG.normal(size=(2, size))
        programs[size].call(addresses(x, y))
        np.testing.assert_array_equal(y, 2 * x)
        places.add(backend.arena.size)
    assert len(places) == 2

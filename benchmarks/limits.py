"""The machine's limits, measured: multiply-adds per second from registers, and bytes per second through memory."""

import ctypes
import operator
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import repeating
from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.host import processor
from flatgrad.backends.cpu.pool import Kernel

CHAINS = 12


def _best_seconds(work, threads, repeats):
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(repeats):
            started = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - started)
    return min(times)


def _multiply_add_chains(e):
    (rounds,), (data,) = e.words(1), e.arrays(1)
    factor, sums = data.load(), [e.variable((data + i).load()) for i in range(CHAINS)]
    for _ in e.range(rounds):
        for total in sums:
            total.value = e.math("fmuladd", factor, factor, total.value)
    data[0] = sum(total.value for total in sums).fold(operator.add)


def multiply_adds_per_second(threads, rounds=20_000_000):
    kernel, data = Kernel(jit.kernel(_multiply_add_chains, np.dtype(np.float32))), np.ones(64, np.float32)
    args = (ctypes.c_int64 * 2)(rounds, data.ctypes.data)
    return (
        threads * rounds * CHAINS * processor().vector_bytes // 4 / _best_seconds(lambda _: kernel(args), threads, 15)
    )


STREAM_SIZE = 50_000_000
STREAM_BYTES = 3 * 4 * STREAM_SIZE


def memory_stream(threads):
    """Work that moves `STREAM_BYTES`: NumPy's in-place addition, which like an update writes only what it has read."""
    a, b = (np.array_split(np.ones(STREAM_SIZE, np.float32), threads) for _ in range(2))
    pool = ThreadPoolExecutor(threads)
    return repeating(lambda: list(pool.map(np.add, a, b, a)))

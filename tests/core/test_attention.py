"""Attention in tiles against PyTorch, with its gradients."""

import numpy as np
import pytest

from flatgrad.backends.cpu import CpuBackend
from flatgrad.core.attention import attend
from flatgrad.core.ops import Ops
from flatgrad.core.sizes import Symbols

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
RNG = np.random.default_rng(0)
CASES = {
    "plain": {},
    "causal": {"causal": True},
    "fewer keys": {"causal": True, "keys": 100},
    "bias": {"bias": True},
    "dropout": {"dropout": True, "causal": True},
}


def compiled(rows, steps, threads, keys=None, causal=False, bias=False, dropout=False):
    symbols = Symbols()
    ops = Ops(CpuBackend(np.dtype(np.float32), threads), symbols=symbols)
    n, t = symbols.variable(rows), symbols.variable(steps)
    shapes = {"q": (n, 3, t, 20), "k": (n, 3, keys or t, 20), "v": (n, 3, keys or t, 9), "bias": (n, 1, t, t)}
    given = {name: ops.load(name, shape) for name, shape in shapes.items() if bias or name != "bias"}
    options = {"bias": given["bias"].transpose(0, 1, 3, 2), "masked": True} if bias else {}
    options["dropout"] = (lambda like: ops.load("factors", like.shape)) if dropout else None
    y = attend(ops, given["q"], given["k"], given["v"], 0.3, causal=causal, **options)
    ops.store("y", y)
    for name, x in given.items():
        ops.store("d" + name, ops.grad(y * y, x))
    return ops.compile()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_one_program_agrees_at_several_lengths_and_on_any_number_of_threads(case):
    programs = [compiled(2, 130, threads, **case) for threads in (1, 2)]
    for n, t in ((3, 101), (2, 200)):
        keys = case.get("keys", t)
        shapes = {"q": (n, 3, t, 20), "k": (n, 3, keys, 20), "v": (n, 3, keys, 9), "bias": (n, 1, t, keys)}
        arrays = {name: RNG.normal(size=shape).astype("f4") for name, shape in shapes.items()}
        arrays["bias"][0, :, 5], arrays["bias"][1, ..., 60:] = -np.inf, -np.inf
        factors = 2 * RNG.integers(2, size=(n, 3, keys, t)).astype("f4")
        q, k, v, bias = tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays.values()]
        scores = 0.3 * q @ k.mT + (bias if "bias" in case else 0)
        if "causal" in case:
            scores = scores.masked_fill(torch.ones(t, keys).tril() == 0, -np.inf)
        weights = torch._safe_softmax(scores, -1)
        y = (weights * torch.tensor(factors).mT if "dropout" in case else weights) @ v
        y.square().sum().backward()
        expected = {"y": y.detach()} | {"d" + name: x.grad for name, x in zip(arrays, tensors, strict=True)}
        results = [{name: np.empty(x.shape, "f4") for name, x in expected.items() if x is not None} for _ in programs]
        for program, out in zip(programs, results, strict=True):
            assert program.bind((n, t)).run_once(arrays | {"factors": factors} | out)
        np.testing.assert_equal(*results)
        for name, values in results[0].items():
            np.testing.assert_allclose(values, expected[name], atol=3e-5, rtol=1e-4, err_msg=name)


def test_the_scores_are_never_all_in_memory():
    assert compiled(4, 1000, 2, causal=True).scratch_bytes < 4 * 3 * 1000**2 * 4 / 2

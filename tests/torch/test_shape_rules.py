"""Shapes that are inferred at primes, against PyTorch's kernels at other sizes."""

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn import functional as F

from flatgrad.torch import shape_rules
from flatgrad.torch.open_sizes import evaluate

CASES = {
    "broadcast": lambda x, n, t: x.transpose(0, 1) * x.new_ones(t, 1, 1) + 1,
    "promotion": lambda x, n, t: (x > 0).long() * 0.5,
    "heads": lambda x, n, t: x.view(n, t, 2, -1).permute(0, 2, 1, 3).reshape(n * 2, t, 3),
    "joined": lambda x, n, t: x.view(-1, 6).t(),
    "shifted": lambda x, n, t: x[:, 1:].contiguous().view(-1, 3),
    "strided": lambda x, n, t: x[:, ::2].relu().flatten(0, 1),
    "expanded": lambda x, n, t: x.mean(1, keepdim=True).expand(-1, t, -1).unsqueeze(1),
    "scores": lambda x, n, t: (x @ x.mT).softmax(-1).triu(1),
    "normalized": lambda x, n, t: F.dropout(F.layer_norm(x, (6,)), 0.5).sum((0, 2)),
    "channels last": lambda x, n, t: x.view(n, t, 2, 3).permute(0, 3, 1, 2).exp().double(),
}


def inferred(function, *hints):
    shapes = ShapeEnv(duck_shape=False)
    symbols = [shapes.create_symbol(n, ConstantSource(f"size{i}"), DimDynamic.DYNAMIC) for i, n in enumerate(hints)]
    sizes = [shapes.create_symintnode(symbol, hint=hint) for symbol, hint in zip(symbols, hints, strict=True)]
    with shape_rules.QuickFakeMode(shape_env=shapes), enable_python_dispatcher():
        return function(torch.empty(*sizes, 6), *sizes), symbols, shapes


@pytest.mark.parametrize("name", CASES)
def test_a_shape_holds_at_other_sizes(name):
    fake, symbols, _ = inferred(CASES[name], 6, 6)  # so that no size can be told by its value
    for sizes in ((3, 7), (8, 4)):
        real, values = CASES[name](torch.randn(*sizes, 6), *sizes), dict(zip(symbols, sizes, strict=True))
        numbers = [n if type(n) is int else evaluate(n.node.expr, values) for n in (*fake.shape, *fake.stride())]
        assert (numbers, fake.dtype) == ([*real.shape, *real.stride()], real.dtype)


def test_common_operators_do_without_pytorchs_rules(monkeypatch):
    slow, dispatch = [], shape_rules._dispatch
    monkeypatch.setattr(shape_rules, "_dispatch", lambda *args: slow.append(args[1]) or dispatch(*args))
    for name in ("heads", "scores", "normalized"):
        inferred(CASES[name], 5, 9)
    assert {func.__name__ for func in slow if func.namespace == "aten"} <= {"empty.memory_format"}


@pytest.mark.parametrize("function", [lambda x, n, t: x + x.transpose(0, 1), lambda x, n, t: x.view(n, 30)])
def test_sizes_that_agree_by_chance_get_a_guard(function):
    *_, shapes = inferred(function, 5, 5)
    assert shapes.guards or shapes.replacements or shapes.deferred_runtime_asserts


def test_sizes_that_differ_raise_pytorchs_error():
    with pytest.raises(RuntimeError, match=r"broadcast|must match"):
        inferred(lambda x, n, t: x + x.transpose(0, 1), 5, 7)

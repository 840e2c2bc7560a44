"""The comparison of a new program with PyTorch, on a layer so large that its gradient is condensed."""

import pytest
import torch

import flatgrad.torch as ft
from flatgrad.errors import UnsupportedError
from flatgrad.torch import call_compiler


@pytest.mark.parametrize("wrong_row", [None, 0, 517, 1022])
def test_one_wrong_row_of_a_large_gradient_is_found(wrong_row, monkeypatch):
    torch.manual_seed(0)
    layer, difference = torch.nn.Linear(1031, 1023, bias=False), call_compiler.difference
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)

    def with_a_fault(graph, args, eager, ours, tolerance):
        def faulty(*given):
            results = ours(*given)
            if wrong_row is not None:
                layer.weight.grad[wrong_row] *= -2
            return results

        return difference(graph, args, eager, faulty, tolerance)

    @ft.compile(strict=True)
    def step(x):
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    monkeypatch.setattr(call_compiler, "difference", with_a_fault)
    x = torch.randn(4, 1031)
    if wrong_row is None:
        step(x)
        torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(1023, -1))
    else:
        with pytest.raises(UnsupportedError, match=r"a gradient .* is off by"):
            step(x)

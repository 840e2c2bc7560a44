"""The last product with its cross-entropy, in tiles, beside eager PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import flatgrad.torch as ft
from flatgrad.core import cross_entropy
from flatgrad.torch.operators import losses


@pytest.mark.parametrize(
    ("bias", "options", "returns_logits"),
    [(False, {}, False), (True, {"weight": torch.rand(5000), "reduction": "none"}, False), (True, {}, True)],
)
def test_it_follows_pytorch_unless_the_logits_are_needed(bias, options, returns_logits, monkeypatch):
    calls, fused = [], cross_entropy.linear_cross_entropy
    monkeypatch.setattr(cross_entropy, "MOST_STORED_LOGITS", 1000)
    monkeypatch.setattr(losses, "linear_cross_entropy", lambda *args: calls.append(args) or fused(*args))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 5000, bias=bias))
    twin, x, y = copy.deepcopy(model), 4 * torch.randn(3, 7, 5), torch.randint(5000, (21,))
    y[:3] = torch.tensor([-100, 0, 4999])

    def step(module):
        logits = module(x)
        loss = F.cross_entropy(logits.flatten(0, 1), y, **options)
        loss.square().mean().backward()
        return (loss, logits) if returns_logits else loss

    torch.testing.assert_close(ft.compile(step, strict=True)(model), step(twin))
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
    assert bool(calls) != returns_logits

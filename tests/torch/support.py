"""The same code, run plainly and compiled."""

import random

import torch
from torch import nn
from torch.nn import functional as F

import flatgrad.torch as ft


def small_network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(rows=16):
    return torch.randn(rows, 6), torch.randint(3, (rows,))


def update(model, optimizer, x, y, weight=1.0):
    optimizer.zero_grad()
    loss = weight * F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def outcome(function, *args):
    """Its result, or the name of its error in numbers, which `assert_close` can compare."""
    try:
        return function(*args)
    except Exception as error:
        return list(map(ord, type(error).__name__))


def programs(compiled):
    return compiled._flatgrad_session.programs


def agree(scenario, *, strict=True):
    """`scenario(wrap, model, optimizer)` must return and leave the same with both wrappers. Returns the compiled."""
    compiled, outcomes = [], []

    def compiling(function):
        compiled.append(ft.compile(function, strict=strict))
        return compiled[-1]

    for wrap in (compiling, lambda function: function):
        torch.manual_seed(0)
        random.seed(0)
        model = small_network()
        optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=1e-4)
        result = scenario(wrap, model, optimizer)
        outcomes.append(
            (result, model.state_dict(), [p.grad for p in model.parameters()], optimizer.state_dict()["state"])
        )
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)
    return compiled[0]

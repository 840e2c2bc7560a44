"""What a trace keeps, and when one is needed."""

import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import flatgrad.torch as ft
from flatgrad.torch.recording import Recording
from tests.torch.support import agree, batch, programs, update


def test_a_trace_holds_no_more_tensors_than_autograd_does(monkeypatch):
    storages, counts, bind = {}, [], Recording.bind

    def counting(self, tensor, *args):
        if tensor.shape == (50, 7):
            storage = StorageWeakRef(tensor.untyped_storage())
            storages[storage.cdata] = storage
            counts.append(sum(not each.expired() for each in storages.values()))
        return bind(self, tensor, *args)

    @ft.compile(strict=True)
    def chain(x):
        for _ in range(30):
            x = (x + 1).view(50, 7) * 0.5
        return x

    monkeypatch.setattr(Recording, "bind", counting)
    x = torch.randn(50, 7, requires_grad=True)
    chain(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 0.5**30), atol=0, rtol=1e-6)
    assert len(counts) > 90
    assert max(counts) <= 4


def test_a_hook_that_is_replaced_by_one_with_keywords_is_noticed():
    def hook(*given):
        return given[-1] * len(given)

    layer, x = nn.Linear(2, 2), torch.ones(2)
    compiled = ft.compile(lambda x: layer(x), strict=True)
    for with_kwargs in (False, True, False):
        handle = layer.register_forward_hook(hook, with_kwargs=with_kwargs)
        torch.testing.assert_close(compiled(x), layer(x))
        handle.remove()


def test_labels_may_be_bytes():
    def scenario(wrap, model, optimizer):
        step = wrap(lambda x, y: update(model, optimizer, x, y).item())
        return [step(x, y.byte()) for x, y in map(batch, (16, 9, 11))]

    agree(scenario)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, unread, value):
        return value.round()

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient, None


def test_an_input_that_a_function_never_reads_still_gets_its_gradient():
    def function(x):
        return StraightThrough.apply(StraightThrough.apply(x * 2, x.detach()), x.detach() * 5) + 1

    x = torch.randn(4, 3, requires_grad=True)
    y = ft.compile(function, strict=True)(x)
    gc.collect()
    y.sum().backward()
    torch.testing.assert_close((y, x.grad), ((x * 5).round() + 1, torch.full_like(x, 18)))


def test_an_attribute_that_the_first_call_sets_costs_no_second_program():
    def scenario(wrap, model, optimizer):
        model.task = None

        @wrap
        def step(x, y):
            if model.task is None:
                model.task = "classes"
            return update(model, optimizer, x, y).item()

        return [step(*batch()) for _ in range(3)]

    assert len(programs(agree(scenario))) == 1


@pytest.mark.parametrize("change", ["type", "gradient", "mode", "strides", "default type"])
def test_the_same_graph_for_other_inputs_gets_its_own_program(change):
    layer, x = nn.Linear(3, 3), torch.randn(3, 3)

    def function(x):
        return layer(x).tanh(), torch.ones(3) * layer.bias[0]

    compiled = ft.compile(function, strict=True)
    compiled(x)
    layer.requires_grad_(change != "gradient").to(torch.float64 if change == "type" else torch.float32)
    x = {"type": x.double(), "strides": x.T}.get(change, x)
    torch.set_default_dtype(torch.float64 if change == "default type" else torch.float32)
    try:
        with torch.set_grad_enabled(change != "mode"):
            ours, theirs = compiled(x), function(x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(ours, theirs)
    assert ours[0].requires_grad == theirs[0].requires_grad

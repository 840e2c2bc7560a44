"""Changes after the first calls that neither Dynamo's guards nor the addresses of tensors show."""

import collections
import contextlib
import functools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import flatgrad as fg
import flatgrad.torch as ft
from tests.torch.support import agree, batch, outcome, programs, small_network, update


def moved_to_the_next_group(model, optimizer):
    optimizer.param_groups[1]["params"].insert(0, optimizer.param_groups[0]["params"].pop())


def decay_filled(model, optimizer):
    optimizer.param_groups[0]["weight_decay"].fill_(0.5)


def rate_filled(model, optimizer):
    optimizer.param_groups[1]["lr"][...] = 0.1


def state_transposed(model, optimizer):
    state = optimizer.state[model[2].weight]
    state["momentum_buffer"] = state["momentum_buffer"].t()


def state_exchanged(model, optimizer):
    other = {model[0].bias: model[2].bias, model[2].bias: model[0].bias}
    optimizer.state = collections.defaultdict(dict, {other.get(p, p): own for p, own in optimizer.state.items()})


def hook_for_all_modules(model, optimizer):
    return nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 1.5)


@pytest.mark.parametrize("is_whole", [True, False], ids=["whole", "parts"])
@pytest.mark.parametrize(
    "change",
    [moved_to_the_next_group, decay_filled, rate_filled, state_transposed, state_exchanged, hook_for_all_modules],
)
def test_a_change_is_followed_natively(change, is_whole):
    def scenario(wrap, *_):
        model = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 3))
        decay = torch.tensor(0.01) if change is decay_filled else 0.01
        rate = np.array(0.5) if change is rate_filled else 0.5
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": rate}]
        optimizer = optim.SGD(groups, 0.05, momentum=0.9, weight_decay=decay)
        step, network = (wrap(update), model) if is_whole else (update, wrap(model))
        if not is_whole:
            optimizer.step = wrap(optimizer.step)
        losses = [step(network, optimizer, *batch()) for _ in range(3)]
        with change(model, optimizer) or contextlib.nullcontext():
            return losses + [step(network, optimizer, *batch()) for _ in range(2)], model.state_dict()

    agree(scenario)


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
@pytest.mark.parametrize("first_call", [0, 2])
def test_a_hook_on_a_gradients_accumulator(first_call):
    def scenario(wrap, model, optimizer):
        step = wrap(update)
        for number in range(4):
            if number == first_call:
                accumulator = torch.autograd.graph.get_gradient_edge(model[2].bias).node
                accumulator.register_prehook(lambda gradients: (-gradients[0],))
            step(model, optimizer, *batch())

    agree(scenario, strict=False)


def test_anomaly_detection_finds_a_gradient_that_is_not_a_number():
    model, step = small_network(), ft.compile(update)
    step(model, optimizer := optim.SGD(model.parameters(), 0.1), *batch())
    model[2].bias.data[0] = math.nan
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns((fg.FlatgradWarning, UserWarning)),
        pytest.raises(RuntimeError, match="returned nan"),
    ):
        step(model, optimizer, *batch())


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_tangent_is_carried_through():
    sine, x = ft.compile(lambda x: x.sin()), torch.randn(5)
    sine(x)
    with forward_ad.dual_level(), pytest.warns(fg.FlatgradWarning, match="forward-mode"):
        tangent = forward_ad.unpack_dual(sine(forward_ad.make_dual(x, torch.ones(5)))).tangent
    torch.testing.assert_close(tangent, x.cos())


@pytest.mark.parametrize(
    "draw",
    [
        lambda own: random.sample(range(6), 6),
        lambda own: own.shuffle(order := list(range(6))) or order,
        lambda own: [own.seed(own.randrange(99)), own.randrange(6)][1:],
    ],
    ids=["sample", "shuffle", "seed"],
)
def test_pythons_generators_draw_anew_in_each_call(draw):
    def scenario(wrap, *_):
        own, picked = random.Random(1), wrap(lambda x, own: x[torch.as_tensor(np.array(draw(own)))] * 2)
        return [picked(torch.arange(6.0), own) for _ in range(4)], own.random(), random.random()

    agree(scenario)


def test_a_generator_without_a_seed_is_new_in_each_call():
    scaled = ft.compile(lambda x: x * random.Random().random(), strict=True)
    assert len({scaled(torch.ones(2))[0].item() for _ in range(4)}) == 4


def test_a_cache_gives_what_it_holds():
    def scenario(wrap, *_):
        class Masked(nn.Module):
            level, fills = 1.0, 0

            @functools.cache  # noqa: B019
            def mask(self, rows):
                self.fills += 1
                return torch.full((rows, 1), self.level)

            def forward(self, x):
                return x * self.mask(len(x))

        masked = wrap(module := Masked())
        results = [masked(torch.ones(4, 2))]
        module.level = 2.0
        results.append(masked(torch.ones(4, 2)))
        Masked.mask.cache_clear()
        return results + [masked(torch.ones(rows, 2)) for rows in (4, 5, 6, 5)], module.fills

    agree(scenario)


def test_a_cached_random_tensor_is_drawn_once():
    projection = functools.cache(lambda width: torch.randn(width, width))
    project = ft.compile(lambda x: x @ projection(3), strict=True)
    for _ in range(2):
        torch.testing.assert_close(project(torch.eye(3)), projection(3))


def test_a_generator_from_outside_is_used_up():
    def scenario(wrap, *_):
        factors = (float(n) for n in range(1, 4))
        scaled = wrap(lambda x: x * sum(factors))
        return [scaled(torch.ones(2)) for _ in range(2)]

    agree(scenario)


def test_groups_that_the_step_replaces():
    def scenario(wrap, model, optimizer):
        @wrap
        def step(rate, x, y):
            optimizer.param_groups = [optimizer.param_groups[0] | {"lr": rate}]
            return update(model, optimizer, x, y)

        return [step(rate, *batch()) for rate in (0.1, 0.01, 0.3)]

    agree(scenario)


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
@pytest.mark.parametrize("where", ["parameter", "activation"])
def test_a_hook_that_the_step_puts_on_a_tensor(where):
    def scenario(wrap, model, optimizer):
        @wrap
        def step(x):
            hidden = model[0](x)
            handle = (hidden if where == "activation" else model[0].bias).register_hook(torch.neg)
            model[2](hidden).sum().backward()
            handle.remove()

        for _ in range(2):
            step(batch()[0])

    agree(scenario, strict=False)


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning", "ignore:Using backward")
def test_a_backward_pass_that_keeps_its_graph():
    def scenario(wrap, model, optimizer):
        @wrap
        def step(x):
            model.zero_grad()
            model(x).square().sum().backward(create_graph=True)
            sum(p.grad.square().sum() for p in model.parameters()).backward()
            optimizer.step()
            model.zero_grad()

        for _ in range(2):
            step(batch()[0])

    agree(scenario, strict=False)


def test_the_best_loss_so_far_survives_a_nan():
    lowest = ft.compile(lambda best, x: min(best, x.sum().item()), strict=True)
    assert [lowest(2.0, torch.tensor([value, 0])) for value in (1.0, math.nan, 3.0)] == [1, 2, 2]


def test_reloaded_code_and_a_replaced_forward():
    class Scaled(nn.Module):
        def forward(self, x, factor=2):
            return x * factor

    network, x = ft.compile(Scaled(), strict=True), torch.ones(1)
    assert network(x).item() == 2
    Scaled.forward.__defaults__ = (3,)
    assert network(x).item() == 3
    Scaled.forward.__code__ = (lambda self, x, factor: x + factor).__code__
    assert network(x).item() == 4
    Scaled.forward = lambda self, x: -x
    assert network(x).item() == -1


def test_an_object_with_a_finalizer_is_really_made():
    ended = []

    class Span:
        def __del__(self):
            ended.append(True)

    doubled = ft.compile(lambda x: (Span(), x * 2)[1], strict=True)
    assert [doubled(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert len(ended) == 3


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
def test_running_statistics_under_a_checkpoint():
    def scenario(wrap, model, optimizer):
        model.insert(1, nn.BatchNorm1d(8))
        return wrap(update)(functools.partial(checkpoint, model, use_reentrant=False), optimizer, *batch())

    agree(scenario, strict=False)


def test_the_order_of_an_ordered_dict():
    weights = collections.OrderedDict(first=1.0, second=2.0)
    weighted = ft.compile(lambda x: x * next(iter(weights.values())), strict=True)
    assert weighted(torch.ones(1)).item() == 1
    weights.move_to_end("first")
    assert weighted(torch.ones(1)).item() == 2


def test_a_tensor_of_numbers_that_change_needs_no_program_for_each():
    def scenario(wrap, *_):
        weighted = wrap(lambda x, a, b: x * torch.tensor([[a, 1], [b, a * b]]))
        return [weighted(torch.ones(2), 0.5 + n, 2.0 * n) for n in range(5)]

    assert len(programs(agree(scenario))) <= 2


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
def test_integers_beyond_64_bits():
    def scenario(wrap, *_):
        hashed = wrap(lambda x, n, shift: x * (n * 1_000_003 % 7) * (2**shift % 5))
        return [outcome(hashed, torch.ones(2), 1_000_003**n, 3 + 20 * n) for n in range(6)]

    agree(scenario, strict=False)

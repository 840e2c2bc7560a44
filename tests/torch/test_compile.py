"""Whole steps under `compile`, beside the plain code."""

import copy
import gc
import math
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn, optim
from torch.nn import functional as F

import flatgrad as fg
import flatgrad.torch as ft
from tests.torch.support import agree, batch, programs, small_network, update


def test_a_whole_step_is_one_program():
    def scenario(wrap, model, optimizer):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 8)
        average = copy.deepcopy(model)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            logits = model(x)
            (loss := F.cross_entropy(logits, y)).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            with torch.no_grad():
                for own, other in zip(average.parameters(), model.parameters(), strict=True):
                    own.lerp_(other, 0.1)
            results = loss.item(), norm, logits.argmax(1)
            scheduler.step()
            return results

        # The gradients of earlier steps are kept, and must not be written again.
        return [
            (step(*batch()), model[0].weight.grad, model[2].bias.grad.detach()) for _ in range(6)
        ], average.state_dict()

    step = agree(scenario)
    assert [program.calls for program in programs(step)] == [6]
    assert "with backward and Adam" in ft.explain(step)
    assert "Ran in PyTorch:\n  nothing" in ft.explain(step)


class Signed(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01, "decay": 0.9})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if not (state := self.state[p]):
                    state.update(step=0, mean=torch.zeros_like(p))
                state["step"] += 1
                state["mean"].mul_(group["decay"]).add_(p.grad, alpha=1 - group["decay"])
                p.data -= group["lr"] / math.sqrt(1 - group["decay"] ** state["step"]) * state["mean"].tanh()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "kind", [optim.RAdam, optim.NAdam, optim.Adamax, optim.ASGD, optim.Rprop, optim.Adafactor, Signed]
)
def test_optimizers_with_a_schedule(kind):
    def scenario(wrap, model, _):
        optimizer = kind(model.parameters())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = wrap(lambda x, y: update(model, optimizer, x, y))
        return [(step(*batch()), scheduler.step()) for _ in range(9)], optimizer.state_dict()["state"]

    assert len(programs(agree(scenario))) <= 3


def test_the_update_alone():
    def scenario(wrap, model, optimizer):
        optimizer.step = wrap(optimizer.step)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        losses = [(update(model, optimizer, *batch()), scheduler.step()) for _ in range(3)]
        optimizer.zero_grad()
        optimizer.step(closure=lambda: model[2](torch.ones(8)).sum().backward())  # the first layer has no gradient
        return losses

    assert [program.calls for program in programs(agree(scenario))] == [3, 1]


@pytest.mark.thorough
def test_two_optimizers_and_accumulation():
    def scenario(wrap, model, optimizer):
        critic = nn.Linear(3, 1)
        second = optim.SGD(critic.parameters(), 0.1, momentum=0.5)

        @wrap
        def step(x, is_last):
            fake = model(x)
            second.zero_grad()
            critic(fake.detach()).square().mean().backward()
            second.step()
            (loss := -critic(fake).tanh().mean()).backward()
            if is_last:
                optimizer.step()
                model.zero_grad()
            return loss

        return [step(batch()[0], i % 2 == 1) for i in range(7)], critic.state_dict(), critic.weight.grad

    agree(scenario)


def test_writes_reach_arguments_and_results_share_their_memory():
    @ft.compile(strict=True)
    def scaled(x, total):
        total += x.sum(0)
        doubled = x * 2
        return doubled, doubled[1], x.t()

    x, total = torch.arange(6.0).view(2, 3), torch.ones(3)
    doubled, row, turned = scaled(x, total)
    row.zero_()
    assert (total.tolist(), total._version) == ([4, 6, 8], 1)
    assert doubled.tolist() == [[0, 2, 4], [0, 0, 0]]
    assert (turned.data_ptr(), turned.stride()) == (x.data_ptr(), (1, 3))


def test_arguments_that_come_to_overlap_are_left_to_pytorch():
    shifted = ft.compile(lambda x, y: x.add_(1).sum() + y.sum())
    assert shifted(torch.zeros(3), torch.zeros(3)) == 3
    both = torch.zeros(4)
    with pytest.warns(fg.FlatgradWarning, match="shares its memory"):
        assert shifted(both[:3], both[1:]) == 5


def test_errors_are_those_of_the_plain_code():
    def scenario(wrap, model, optimizer):
        model.calls, outcomes = 0, []

        @wrap
        def step(x, y, scale):
            model.calls += 1
            assert not x.isnan().any(), "a gap"
            return update(model, optimizer, x, y, torch.distributions.Normal(0.0, scale).entropy())

        for spoil in (
            lambda x, y, scale: (x, y, scale),
            lambda x, y, scale: (x, y + 3, scale),
            lambda x, y, scale: (x * math.nan, y, scale),
            lambda x, y, scale: (x, y, -scale),
            lambda x, y, scale: (x[:, :5], y, scale),
            lambda x, y, scale: (x, y, scale),
        ):
            try:
                outcomes.append(step(*spoil(*batch(), torch.ones(()))))
            except Exception as error:
                outcomes.append(list(f"{type(error)} {str(error).splitlines()[0]}".encode()))
        return outcomes, model.calls

    agree(scenario)


def test_the_gradient_of_a_leaf_that_the_step_makes():
    def scenario(wrap, model, optimizer):
        @wrap
        def step(x, y):
            attacked = x.clone().requires_grad_()
            F.cross_entropy(model(attacked), y).backward()
            return update(model, optimizer, x + 0.1 * attacked.grad.sign(), y), attacked.grad

        return [step(*batch()) for _ in range(3)]

    assert len(programs(agree(scenario))) <= 2


def test_a_restored_generator_repeats_the_run():
    def noisy():
        return ft.compile(lambda x: F.dropout(x) + torch.randn_like(x), strict=True)

    function, x = noisy(), torch.ones(50)
    function(x)
    state, first = torch.get_rng_state(), [function(x), function(x)]
    torch.set_rng_state(state)
    function = noisy()
    assert all(torch.equal(function(x), each) for each in first)
    assert not torch.equal(*first)


@pytest.mark.thorough
def test_a_function_that_keeps_needing_programs_goes_back_to_pytorch():
    def total(x, count):
        return sum(x.roll(shift) * shift for shift in range(count))

    compiled, x = ft.compile(total), torch.arange(5.0)
    with pytest.warns(fg.FlatgradWarning, match="keeps needing new programs") as warned:
        results = [compiled(x, count) for count in range(2, 20)]
    torch.testing.assert_close(results, [total(x, count) for count in range(2, 20)])
    assert sum(each.category is fg.FlatgradWarning for each in warned) == 1
    assert len(programs(compiled)) <= 12


@pytest.mark.thorough
def test_threads_compile_and_call_at_once_and_leave_pytorch_as_it_was():
    settings, barrier = torch._dynamo.config.get_config_copy(), threading.Barrier(2)
    shared = ft.compile(lambda x: torch.distributions.Normal(x @ x, 2.0).log_prob(x), strict=True)

    def work(seed):
        x = torch.full((30, 30), seed / 10)
        barrier.wait(60)
        for _ in range(50):
            torch.testing.assert_close(shared(x), torch.distributions.Normal(x @ x, 2.0).log_prob(x))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (1, 2)))
    assert torch._dynamo.config.get_config_copy() == settings


@pytest.mark.thorough
def test_a_first_call_imports_no_other_compiler_and_no_network():
    program = """
import sys, torch, flatgrad.torch as ft
ft.compile(torch.nn.Linear(2, 2), strict=True)(torch.ones(3, 2))
print(sys.modules.keys() & {"torch._inductor.codecache", "torch._functorch.aot_autograd", "flatgrad.layers.base"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_a_compiled_step_does_not_keep_its_model_alive():
    def trained():
        model = small_network()
        optimizer = optim.Adam(model.parameters())
        ft.compile(lambda x, y: update(model, optimizer, x, y), strict=True)(*batch())
        return weakref.ref(model[0].weight)

    weight = trained()
    for _ in range(3):
        gc.collect()
    assert weight() is None


def _rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    nn.init.zeros_((layer := nn.Linear(1, 1, bias=False)).weight)
    model = nn.parallel.DistributedDataParallel(ft.compile(layer, strict=True))
    step = ft.TrainStep(
        model, optim.SGD(model.parameters(), 0.1), lambda x, y: (model(x) - y).square().mean(), strict=True
    )
    for _ in range(2):
        step(torch.ones(4, 1), torch.full((4, 1), 1.0 + 2 * rank))
    (folder / str(rank)).write_text(str(layer.weight.item()))
    distributed.destroy_process_group()


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has another name")
def test_distributed_data_parallel_takes_the_mean_gradient(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path,), 2)
    # The mean target is 2, so each step goes a fifth of the way there.
    assert [float((tmp_path / str(rank)).read_text()) for rank in range(2)] == pytest.approx([0.72, 0.72])

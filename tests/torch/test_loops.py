"""Habits of training loops, each compiled beside the plain code."""

import copy
import pickle
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import swa_utils

import flatgrad.torch as ft

pytestmark = pytest.mark.filterwarnings("error::flatgrad.FlatgradWarning")


def assert_same(run):
    """`run` takes a decorator, and returns all that it has changed."""
    outcomes = []
    for decorator in (lambda plain: plain, ft.compile):
        torch.manual_seed(0)
        random.seed(0)
        outcomes.append(run(decorator))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-5)


def batches(count=4):
    return [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(count)]


def descend(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9), "use_buffers": True},
        {"avg_fn": swa_utils.get_swa_avg_fn()},
    ],
    ids=["mean", "exponential with buffers", "by tensor"],
)
def test_an_averaged_model_is_updated_natively(options):
    def run(compile):
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
        optimizer, average = torch.optim.SGD(model.parameters(), 0.1), swa_utils.AveragedModel(model, **options)

        @compile
        def step(x, y):
            descend(model, optimizer, x, y)
            average.update_parameters(model)

        for batch in batches():
            step(*batch)
        return average.state_dict()

    assert_same(run)


def test_a_call_that_raises_draws_pythons_random_numbers_once():
    def run(compile):
        own, drawn = random.Random(1), []

        @compile
        def scaled(x):
            drawn.append((random.random(), own.uniform(1, 2)))
            if x.sum() > 100:
                raise OverflowError
            return x * 2

        scaled(torch.ones(3))
        with pytest.raises(OverflowError):
            scaled(torch.full((3,), 50.0))
        return drawn, random.random(), own.random()

    assert_same(run)


def test_lazy_modules_start_as_in_pytorch_and_then_run_natively():
    def run(compile):
        model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2))
        optimizer, step = torch.optim.SGD(model.parameters(), 0.1), compile(descend)
        losses = [step(model, optimizer, *batch) for batch in batches()]
        assert step is descend or " 3 calls of " in ft.explain(step)
        return losses, model.state_dict()

    assert_same(run)


def test_copies_of_the_weights_inside_a_step_are_no_fallback():
    def run(compile):
        model, target, kept = nn.Linear(4, 2), nn.Linear(4, 2), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x, y):
            target.load_state_dict(model.state_dict())
            descend(model, optimizer, x, y)
            kept.append(copy.deepcopy(model.state_dict()))

        for batch in batches(3):
            step(*batch)
        return kept, target.state_dict()

    assert_same(run)


@pytest.mark.parametrize("bad", [0, 2], ids=["first", "later"])
def test_a_bad_batch_is_caught_inside_the_step(bad):
    def run(compile):
        model, counts = nn.Linear(4, 2), {"seen": 0, "skipped": 0}

        @compile
        def accumulate(x, labels):
            counts["seen"] += 1
            try:
                F.cross_entropy(model(x), labels).backward()
            except IndexError:
                counts["skipped"] += 1

        for number, (x, _) in enumerate(batches()):
            accumulate(x, torch.full((8,), 7 if number == bad else 1))
        return counts, model.weight.grad

    assert_same(run)


def test_a_compiled_method_goes_to_other_processes_by_cloudpickle():
    cloudpickle, model, x = pytest.importorskip("cloudpickle"), nn.Linear(4, 2), torch.randn(8, 4)
    model.forward = ft.compile(model.forward, strict=True)
    model(x)
    twin = pickle.loads(cloudpickle.dumps(model))
    twin.bias.data += 1
    torch.testing.assert_close(twin(x), x @ model.weight.T + model.bias + 1)
    assert " 1 calls of " in ft.explain(twin.forward)


def test_a_mask_with_ever_new_counts_leaves_the_step_native():
    def run(compile):
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x, labels):
            optimizer.zero_grad()
            is_known = labels != -1
            logits = model(x)[is_known]
            F.cross_entropy(logits, labels[is_known], reduction="sum").div(len(x)).backward()
            optimizer.step()
            return logits.detach(), logits.shape[0]

        counts = [*range(18, 40), 1, 0, 20]
        results = [step(torch.randn(40, 4), torch.where(torch.randperm(40) < count, count % 2, -1)) for count in counts]
        if hasattr(step, "__wrapped__"):
            calls = re.findall(r"(\d+) calls of", ft.explain(step))
            assert (sum(map(int, calls)), len(calls) <= 8) == (len(counts), True), ft.explain(step)
        return results, model.state_dict()

    assert_same(run)

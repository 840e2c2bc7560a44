"""Errors anywhere in a compiled call are raised, caught and logged as in the plain code."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import flatgrad as fg
import flatgrad.torch as ft
from tests.torch.support import agree, batch, outcome, programs, update


def test_an_error_behind_a_split_is_caught_and_loses_nothing():
    def scenario(wrap, model, optimizer):
        counts = {"begun": 0, "bad": 0, "ended": 0}

        @wrap
        def step(x, y):
            x = x * np.random.default_rng(0).random()
            counts["begun"] += 1
            try:
                return update(model, optimizer, x + random.random(), y)
            except IndexError:
                counts["bad"] += 1
            finally:
                counts["ended"] += 1

        x, y = batch()
        return [step(x, y + 9 * (number == 2)) for number in range(4)], counts, random.random()

    agree(scenario)


def test_a_restart_behind_a_split_within_an_expression():
    def scenario(wrap, model, optimizer):
        @wrap
        def step(x, y):
            with torch.no_grad():
                return [x.sum(), (x * 2, np.random.default_rng(0).random()), outcome(F.cross_entropy, model(x), y)]

        x, y = batch()
        return [step(x, y + shift) for shift in (0, 9, 0)]

    agree(scenario)


def test_a_check_behind_a_split_is_no_further_split():
    def scenario(wrap, model, optimizer):
        @wrap
        def step(x, y):
            np.random.default_rng(0)
            if x.isnan().any():
                raise OverflowError
            return update(model, optimizer, x, y)

        x, y = batch()
        return [outcome(step, x * factor, y) for factor in (1, math.nan, 1)]

    assert [program.calls for program in programs(agree(scenario))] == [2]


def test_a_restart_has_every_kind_of_argument_and_the_same_closure():
    def scenario(wrap, model, optimizer):
        calls = 0

        @wrap
        def losses(x, /, *labels, factor=2, **others):
            nonlocal calls
            calls += 1
            try:
                return [F.cross_entropy(model(x), y).item() * factor + others["shift"] for y in labels]
            except IndexError:
                return factor, others, len(labels)

        x, y = batch()
        return [losses(x, y, y + 9 * (number % 2), factor=3, shift=1) for number in range(4)], calls

    agree(scenario)


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
def test_an_error_in_code_that_falls_back_is_caught():
    def scenario(wrap, model, optimizer):
        @wrap
        def loss(x, y):
            try:
                return F.cross_entropy(model(x).bfloat16(), y)
            except IndexError:
                return None

        x, y = batch()
        return [loss(x, y + shift) for shift in (0, 9, 0)]

    agree(scenario, strict=False)


def test_a_check_that_always_fails_is_not_traced_in_every_call():
    perplexity = ft.compile(lambda loss: math.exp(loss.item()))
    with pytest.warns(fg.FlatgradWarning, match="keeps needing new programs"):
        assert [perplexity(torch.tensor(math.inf)) for _ in range(10)] == [math.inf] * 10


@pytest.mark.parametrize(
    ("work", "bad", "good"),
    [
        (lambda x: math.log(x.sum().item()), -1.0, 2.0),
        (lambda x: math.sqrt(x.sum().item()), -1.0, 2.0),
        (lambda x: math.exp(x.sum().item()), 1e3, 1.0),
        (lambda x: 1 / x.sum().item(), 0.0, 1.0),
        (lambda x: int(x.sum().item()), math.nan, 1.0),
        (lambda x: F.binary_cross_entropy(x, x), 2.0, 0.5),
        (lambda x: F.one_hot(x.long(), 2), 5.0, 1.0),
        (lambda x: torch.linalg.cholesky(x.diag()), -1.0, 1.0),
    ],
    ids=["log", "sqrt", "exp", "division", "int", "bce", "one_hot", "cholesky"],
)
def test_values_that_raise_in_the_first_call_or_a_later_one(work, bad, good):
    def scenario(wrap, *_):
        caught = wrap(lambda x: outcome(work, x))
        return [caught(torch.full((3,), value)) for value in (bad, good, good, bad)]

    agree(scenario)

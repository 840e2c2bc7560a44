"""Python state that changes between the calls of a compiled step, or that the step changes."""

import collections
import copy
import logging
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import flatgrad.torch as ft
from tests.torch.support import agree, batch, programs, update

SMOOTHING = 0.0


def reloaded(world, _):
    world.optimizer.load_state_dict(copy.deepcopy(world.optimizer.state_dict()))


def hooked(world, amount):
    world.model[0].register_forward_hook(lambda module, inputs, output: output * (1 + amount))


def clamped(world, amount):
    world.optimizer.register_step_post_hook(lambda *_: world.model[2].bias.data.clamp_(max=amount))


CHANGES = {
    "attribute": lambda world, amount: setattr(world, "weight", amount),
    "global": lambda world, amount: globals().update(SMOOTHING=amount),
    "dict": lambda world, amount: world.options.update(shift=amount),
    "list": lambda world, amount: world.penalized.append(world.model[2].weight),
    "function": lambda world, amount: setattr(world, "reduce", torch.sum),
    "tensor": lambda world, amount: setattr(world, "scale", torch.full((6,), amount)),
    "in place": lambda world, amount: world.scale.add_(amount),
    "log": lambda world, amount: world.log.clear(),
    "layer": lambda world, amount: world.model.__setitem__(1, nn.LeakyReLU(amount)),
    "data": lambda world, amount: setattr(world.model[0].weight, "data", world.model[0].weight.data * amount),
    "freeze": lambda world, amount: world.model[0].requires_grad_(amount > 0.5),
    "rate": lambda world, amount: world.optimizer.param_groups[0].update(lr=amount / 20),
    "decay": lambda world, amount: world.optimizer.param_groups[0].update(weight_decay=amount),
    "new state": lambda world, amount: world.optimizer.state.clear(),
    "reload": reloaded,
    "module hook": hooked,
    "step hook": clamped,
    "rows": lambda world, amount: setattr(world, "rows", 2 + int(20 * amount)),
}
changes = st.lists(
    st.tuples(st.sampled_from(list(CHANGES)), st.integers(1, 9).map(lambda n: n / 10)), min_size=4, max_size=4
)


def follow(plan):
    def scenario(wrap, model, optimizer):
        globals().update(SMOOTHING=0.0)
        world = SimpleNamespace(model=model, optimizer=optimizer, weight=1.0, options={}, penalized=[], log=[])
        world.reduce, world.scale, world.rows, world.steps, results = torch.mean, torch.ones(6), 16, 0, []

        @wrap
        def step():
            optimizer.zero_grad()
            world.steps += 1
            logits = model(world.x * world.scale + world.options.get("shift", 0))
            loss = world.weight * world.reduce(F.cross_entropy(logits, world.y, reduction="none"))
            loss = loss + SMOOTHING / world.steps * logits.square().mean() + sum(p.norm() for p in world.penalized)
            world.latest = logits.detach()
            world.log.append(loss.item())
            loss.backward()
            optimizer.step()

        for name, amount in [("in place", 0.0), *plan]:
            CHANGES[name](world, amount)
            for _ in range(2):
                world.x, world.y = batch(world.rows)
                step()
                results.append((world.latest, world.steps, list(world.log)))
        return results

    agree(scenario)


@settings(max_examples=2)
@given(changes)
def test_changes_between_calls(plan):
    follow(plan)


@pytest.mark.thorough
@settings(max_examples=2)
@given(st.permutations(list(CHANGES)))
def test_every_change_is_followed(names):
    for start in range(0, len(names), 6):
        follow([(name, 0.3) for name in names[start : start + 6]])


def test_counters_and_logs_cost_no_program_for_each_value(caplog):
    logger = logging.getLogger("loop")

    def scenario(wrap, model, optimizer):
        count, recent, history = 0, collections.deque(maxlen=3), {}
        caplog.clear()

        @wrap
        def step(x, y):
            nonlocal count
            count += 1
            logger.warning("step %d", count)
            loss = update(model, optimizer, x, y, min(1, count / 4) * math.exp(-count / 10))
            recent.append(loss.detach())
            history[f"step {count}"] = loss.item()

        for _ in range(15):
            step(*batch())
        assert [record.message for record in caplog.records if record.name == "loop"] == [
            f"step {n + 1}" for n in range(15)
        ]
        return list(recent), history

    assert len(programs(agree(scenario))) <= 6


@pytest.mark.thorough
def test_a_called_function_prints_and_logs(capsys, caplog):
    def report(loss):
        print("loss", loss)
        logging.getLogger("loop").warning("at %.1f", loss)

    step = ft.compile(lambda x: report(x.sum().item()), strict=True)
    step(torch.ones(2))
    step(torch.ones(2) * 2)
    assert capsys.readouterr().out == "loss 2.0\nloss 4.0\n"
    assert caplog.messages == ["at 2.0", "at 4.0"]


def test_random_numbers_of_python_and_numpy():
    def scenario(wrap, model, optimizer):
        random.seed(0)
        np.random.seed(0)
        step = wrap(lambda x, y: update(model, optimizer, x * np.random.beta(1, 1), y, random.random()))
        return [step(*batch()) for _ in range(4)], random.random(), np.random.rand()

    agree(scenario)


@pytest.mark.thorough
def test_a_rate_that_is_a_tensor_and_a_scaler_that_is_turned_off():
    def scenario(wrap, model, _):
        optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.5))
        scaler = torch.amp.GradScaler("cpu", enabled=False)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            optimizer.param_groups[0]["lr"].mul_(0.5)
            optimizer.step()
            scaler.update()

        for _ in range(3):
            step(*batch())

    assert not any(program.is_node for program in programs(agree(scenario)))


@pytest.mark.thorough
def test_branches_on_tensors_and_a_rate_that_is_set_inside():
    def scenario(wrap, model, optimizer):
        @wrap
        def step(x, y, rate):
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            if x.sum() > 0:
                loss = loss * 2
            loss.backward()
            optimizer.step()

        for number in range(6):
            step(*batch(), 0.01 * number)

    agree(scenario)


@pytest.mark.thorough
def test_recurrent_state_that_starts_as_none():
    def scenario(wrap, model, optimizer):
        model.lstm, model.state = nn.LSTM(6, 6), None

        @wrap
        def step(x, y):
            outputs, state = model.lstm(x, model.state)
            model.state = tuple(part.detach() for part in state)
            return update(model[:3], optimizer, outputs, y)

        return [(step(*batch()), model.state) for _ in range(3)]

    agree(scenario)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
@pytest.mark.parametrize("first_call", [0, 1])
def test_hooks_on_gradients(first_call):
    def scenario(wrap, model, optimizer):
        step, seen = wrap(lambda x, y: update(model, optimizer, x, y)), []
        for number in range(3):
            if number == first_call:
                model[0].weight.register_hook(lambda gradient: seen.append(gradient) or gradient.relu())
            step(*batch())
        return seen

    agree(scenario, strict=first_call == 0)

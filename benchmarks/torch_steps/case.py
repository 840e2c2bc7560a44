"""A training step as its user has it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

CASES = {}


@dataclass
class Case:
    """`batch()` draws the arguments of `loss`."""

    module: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable
    batch: Callable
    clip: float | None = None

    def plain_step(self):
        optimizer, loss, clip = self.optimizer, self.loss, self.clip
        params = [p for group in optimizer.param_groups for p in group["params"]]

        def step(*batch):
            optimizer.zero_grad()
            value = loss(*batch)
            value.backward()
            if clip:
                nn.utils.clip_grad_norm_(params, clip)
            optimizer.step()
            return value.detach()

        return step


def case(make):
    CASES[make.__name__] = make
    return make


def mlp(*sizes, activation=nn.ReLU):
    layers = []
    for n_in, n_out in itertools.pairwise(sizes):
        layers += [nn.Linear(n_in, n_out), activation()]
    return nn.Sequential(*layers[:-1])

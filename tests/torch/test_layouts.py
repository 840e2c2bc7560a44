import copy

import torch
from torch import nn

import flatgrad.torch as ft


def test_global_pooling_of_channels_last_images():
    layers = [nn.Conv2d(2, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    twin, x = copy.deepcopy(model), torch.randn(3, 2, 6, 6).contiguous(memory_format=torch.channels_last)
    for forward in (ft.compile(model, strict=True), twin):
        forward(x).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))

"""Random draws, from our own generator. Costly ones are stored, so that the backward pass only reads them."""

import math
from typing import Any

import torch

from flatgrad.core.expr import Expr, cos, exp, floor, log, minimum, sin, sqrt, stop_gradient, where
from flatgrad.core.tensor import Tensor
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators.reductions import first_extreme, sorting_order

_GAMMA_TRIES = 6
"""One in twenty fails at worst."""


def _normal(cx: Lowering) -> Expr:
    return sqrt(-2 * log(cx.uniform())) * sin(math.pi * (cx.uniform() - 0.5))


@lowers("rand rand_like", "formulas", is_random=True)
def _rand(cx: Lowering, *args: Any, **options: Any) -> Expr:
    return cx.uniform()


@lowers("randn randn_like", "formulas", is_random=True)
def _randn(cx: Lowering, *args: Any, **options: Any) -> Expr:
    return cx.hold(_normal(cx))


@lowers("uniform", "formulas", is_random=True)
def _uniform(cx: Lowering, x: Expr, low: float = 0, high: float = 1, **options: Any) -> Expr:
    return low + (high - low) * cx.uniform()


@lowers("normal", "formulas", is_random=True)
def _gaussian(cx: Lowering, *args: Any, **options: Any) -> Expr:
    """`normal_(x, mean, std)` in place, or `normal(mean, std)`, whose arguments get no gradient."""
    mean, std = (*args[1:], *(0, 1)[len(args) - 1 :]) if cx.node.is_in_place else (*args, 1)[:2]
    return cx.hold(stop_gradient(mean + std * _normal(cx)))


@lowers("bernoulli", "formulas", is_random=True)
def _bernoulli(cx: Lowering, x: Expr, p: Any = None, **options: Any) -> Expr:
    return cx.uniform(like=x) < (p if p is not None else 0.5 if cx.node.is_in_place else x)


@lowers("exponential", "formulas", is_random=True)
def _exponential(cx: Lowering, x: Expr, rate: float = 1, **options: Any) -> Expr:
    return cx.hold(log(cx.uniform()) / -rate)


@lowers("cauchy", "formulas", is_random=True)
def _cauchy(cx: Lowering, x: Expr, median: float = 0, scale: float = 1, **options: Any) -> Expr:
    angle = math.pi * (cx.uniform() - 0.5)
    return cx.hold(median + scale * sin(angle) / cos(angle))


@lowers("randint randint_like random", "formulas", is_random=True)
def _randint(cx: Lowering, *args: Any, **options: Any) -> Expr:
    if not (bounds := [arg for arg in args if isinstance(arg, int)]):
        raise UnsupportedError("Give it an upper bound.")
    low, high = (0, *bounds)[-2:]
    return minimum(floor(cx.uniform() * (high - low)), high - low - 1) + low


@lowers("randperm", is_random=True)
def _randperm(cx: Lowering, count: int, **options: Any) -> Tensor:
    return sorting_order(cx, cx.uniform(), count, descending=False)


@lowers("multinomial", is_random=True)
def _multinomial(cx: Lowering, weights: Tensor, count: int, replacement: bool = False, **options: Any) -> Tensor:
    """Each class runs a race with an exponential time, at its weight as the rate."""
    if replacement or count == 1:
        times = -log(cx.uniform((*weights.shape[:-1], count, weights.shape[-1])))
        return first_extreme(cx, cx.hold(weights[..., None, :] / times), -1)[..., 0]
    return sorting_order(cx, cx.hold(weights / -log(cx.uniform(weights.shape))), count, descending=True)


@lowers("_standard_gamma", is_random=True)
def _gamma(cx: Lowering, shape: Tensor, **options: Any) -> Expr:
    """By the method of Marsaglia and Tsang (2000), for `shape + 1`, and then scaled down."""
    if cx.result.varies:
        raise UnsupportedError("Its draws have no gradient here. Use sample in place of rsample.")
    d, draw = shape + 2 / 3, cx.hold(shape + 1)
    for _ in range(_GAMMA_TRIES):
        z = cx.hold(_normal(cx))
        v = (1 + z / sqrt(9 * d)) ** 3
        draw = cx.hold(where((v > 0) & (log(cx.uniform()) < z * z / 2 + d * (1 - v + log(v))), d * v, draw))
    return draw * exp(log(cx.uniform()) / shape) + torch.finfo(cx.result.dtype).tiny


@rewrites("_sample_dirichlet")
def _dirichlet(concentration: Any, generator: Any = None) -> Any:
    draws = torch._standard_gamma(concentration)
    return draws / draws.sum(-1, keepdim=True)


@rewrites("rrelu_with_noise")
def _rrelu(x: Any, noise: Any, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, *_: Any) -> Any:
    return torch.where(x > 0, x, x * (torch.empty_like(x).uniform_(low, high) if training else (low + high) / 2))

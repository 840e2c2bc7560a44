"""Random draws, from our own generator. Costly ones are stored, so that the backward pass only reads them."""

import math
from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np
import torch

from flatgrad.core.dtypes import INT64, cast
from flatgrad.core.expr import Call, Expr, clip, cos, exp, floor, log, maximum, sin, sqrt, stop_gradient, where
from flatgrad.core.ops import softmax
from flatgrad.core.sizes import highest
from flatgrad.core.sorting import argsort, cumsum, searchsorted
from flatgrad.core.tensor import Tensor
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators import special
from flatgrad.torch.operators.reductions import first_extreme, total

_BITS = 23
"""Those of one uniform draw."""
_LARGEST = 2**63 - 1
_GAMMA_TRIES = 6
"""One in twenty fails at worst."""


def _normal(cx: Lowering) -> Expr:
    return sqrt(-2 * log(cx.uniform())) * sin(math.pi * (cx.uniform() - 0.5))


def _random_bits(cx: Lowering, count: int) -> Expr:
    """Integers of at least so many random bits, or else of 63."""
    parts = [cast(cx.uniform() * 2**_BITS, "int32") for _ in range(min(-(-count // _BITS), 3))]
    joined = reduce(lambda high, low: high * 2**_BITS + low, parts[1:], cast(parts[0], INT64))
    return Call("bitwise_and", joined, _LARGEST)


def _fine_uniform(cx: Lowering) -> Expr:
    return (cast(_random_bits(cx, 2 * _BITS), "float64") + 0.5) * 2.0 ** (-2 * _BITS)


@lowers("rand rand_like", "formulas", is_random=True)
def _rand(cx: Lowering, *args: Any, **options: Any) -> Expr:
    return _fine_uniform(cx) if cx.dtype == np.float64 else cx.uniform()


@lowers("randn randn_like", "formulas", is_random=True)
def _randn(cx: Lowering, *args: Any, **options: Any) -> Expr:
    return cx.hold(_normal(cx))


@lowers("uniform", "formulas", is_random=True)
def _uniform(cx: Lowering, x: Expr, low: float = 0, high: float = 1, **options: Any) -> Expr:
    return low + (high - low) * _rand(cx)


@lowers("normal", "formulas", is_random=True)
def _gaussian(cx: Lowering, *args: Any, **options: Any) -> Expr:
    """`normal_(x, mean, std)` in place, or `normal(mean, std)`, whose arguments get no gradient."""
    mean, std = (*args[1:], *(0, 1)[len(args) - 1 :]) if cx.node.is_in_place else (*args, 1)[:2]
    if isinstance(std, Expr):
        cx.forbid(~(std >= 0), "all elements of std must be at least 0.")
    return cx.hold(stop_gradient(mean + std * _normal(cx)))


@lowers("bernoulli", "formulas", is_random=True)
def _bernoulli(cx: Lowering, x: Expr, p: Any = None, **options: Any) -> Expr:
    p = p if p is not None else 0.5 if cx.node.is_in_place else x
    if isinstance(p, Expr):
        cx.forbid(~((p >= 0) & (p <= 1)), "a probability lies outside 0 to 1.")
    return cx.uniform(like=x) < p


@lowers("exponential", "formulas", is_random=True)
def _exponential(cx: Lowering, x: Expr, rate: float = 1, **options: Any) -> Expr:
    return cx.hold(log(cx.uniform()) / -rate)


@lowers("cauchy", "formulas", is_random=True)
def _cauchy(cx: Lowering, x: Expr, median: float = 0, scale: float = 1, **options: Any) -> Expr:
    angle = math.pi * (cx.uniform() - 0.5)
    return cx.hold(median + scale * sin(angle) / cos(angle))


@lowers("log_normal", "formulas", is_random=True)
def _log_normal(cx: Lowering, x: Expr, mean: float = 1, std: float = 2, **options: Any) -> Expr:
    return cx.hold(exp(mean + std * _normal(cx)))


@lowers("geometric", "formulas", is_random=True)
def _geometric(cx: Lowering, x: Expr, p: float, **options: Any) -> Expr:
    return cx.hold(floor(log(cx.uniform()) / math.log1p(-p)) + 1)


@lowers("randint randint_like random", "formulas", is_random=True)
def _randint(cx: Lowering, *args: Any, **options: Any) -> Expr:
    """With 20 bits more than the range needs, the remainder favours no value noticeably."""
    bounds: list[Any] = [arg for arg in args if isinstance(arg, Integral)]
    if not bounds or args[-1] is None:
        raise UnsupportedError("Give it an upper bound, as a number.")
    low, high = (0, *bounds)[-2:]
    if (span := high - low) > _LARGEST:
        raise UnsupportedError("Its range is wider than 2^63.")
    bits = _random_bits(cx, highest(span).bit_length() + 20)
    return cx.hold(bits - Call("floor_divide", bits, span) * span + low, cx.dtype)


@lowers("randperm", is_random=True)
def _randperm(cx: Lowering, count: int, **options: Any) -> Tensor:
    return argsort(cx.ops, cx.hold(_random_bits(cx, 2 * _BITS)), count)


@lowers("multinomial", is_random=True)
def _multinomial(cx: Lowering, weights: Tensor, count: int, replacement: bool = False, **options: Any) -> Expr:
    """Without replacement, each class runs a race with an exponential time, at its weight as the rate."""
    cx.forbid(~((weights >= 0) & (weights < math.inf)), "a probability is negative, infinite or NaN.")
    cx.forbid(total(cx, weights, -1) <= 0, "the probabilities sum to 0.")
    if replacement and count != 1:
        edges = cumsum(cx.ops, cx.hold(weights, "float64"))
        return searchsorted(cx.ops, edges, cx.hold(_fine_uniform(cx) * edges[..., -1:]), right=True)
    speeds = cx.hold(weights / -log(cx.uniform(weights.shape, weights)))
    return first_extreme(cx, speeds, -1) if count == 1 else argsort(cx.ops, speeds, count, descending=True)


def _log_gamma_draws(cx: Lowering, shape: Tensor) -> Tensor:
    """By the method of Marsaglia and Tsang (2000), for `shape + 1`, and then scaled down.

    As logarithms, because at a shape of 0.01 two draws in five are too small for float32.
    """
    if cx.result.varies:
        raise UnsupportedError("Its draws have no gradient here. Use sample in place of rsample.")
    d, draw = shape + 2 / 3, cx.hold(shape + 1)
    for _ in range(_GAMMA_TRIES):
        z = cx.hold(_normal(cx))
        step = z / sqrt(9 * d)
        # d (1 - v + log v) + z^2 / 2 for v = (1 + step)^3, in a form that does not cancel at a large shape
        bound = 3 * d * (special.log1p(step) - step + step**2 / 2 - step**3 / 3)
        draw = cx.hold(where((step > -1) & (log(cx.uniform()) < bound), d * (1 + step) ** 3, draw))
    return cx.hold(log(draw) + log(cx.uniform()) / shape)


@lowers("_standard_gamma", is_random=True)
def _gamma(cx: Lowering, shape: Tensor, generator: Any = None) -> Expr:
    return maximum(exp(_log_gamma_draws(cx, shape)), float(np.finfo(cx.dtype).tiny))


@lowers("_sample_dirichlet", is_random=True)
def _dirichlet(cx: Lowering, concentration: Tensor, generator: Any = None) -> Expr:
    info = np.finfo(cx.dtype)
    return clip(softmax(cx.ops, _log_gamma_draws(cx, concentration), -1), float(info.tiny), 1 - float(info.epsneg))


@rewrites("rrelu_with_noise")
def _rrelu(
    x: Any, noise: Any, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Any:
    slopes = torch.empty_like(x).uniform_(low, high, generator=generator) if training else (low + high) / 2
    return torch.where(x > 0, x, x * slopes)

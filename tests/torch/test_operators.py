"""Operators at their edges, in float32 beside eager PyTorch. The case that counts is never the one that was traced."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import Beta
from torch.nn import functional as F
from torch.nn.utils import rnn

from flatgrad.errors import DataError, UnsupportedError
from flatgrad.torch.runner import Runner
from flatgrad.torch.session import Session

NAN, INF = math.nan, math.inf
T = torch.tensor


def compiled(function):
    session = Session(strict=True)
    session.raises = (DataError,)
    runner = Runner(lambda *args: (function(*args),), session)
    return lambda *args: runner(*args)[0]


def agree(function, first, *later, atol=1e-30):
    """The values and, wherever all of those are finite, the gradients."""
    ours = compiled(function)
    for args in (first, *later):
        args = [x.clone().requires_grad_(x.is_floating_point()) for x in (args if isinstance(args, tuple) else [args])]
        results = ours(*args), function(*args)
        torch.testing.assert_close(*results, rtol=1e-4, atol=atol, equal_nan=True)
        if results[1].requires_grad and results[1].isfinite().all():
            weights, floats = torch.rand_like(results[1]), [x for x in args if x.requires_grad]
            gradients = (torch.autograd.grad(y, floats, weights, materialize_grads=True) for y in results)
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=atol)


EDGES = {
    "clamp": (lambda x: x.clamp(0, 1), [0, 1, -1, 0.5]),
    "clamp by tensors": (lambda x: x.clamp(min=x.flip(0)) + torch.fmax(x, x.flip(0)), [1, 2, 3, 1]),
    "floor division": (lambda x: x.detach() // 0.1, [1, -1, 0.3, 1e10]),
    "remainder": (lambda x: x % 0.1 + x.fmod(-0.7), [1, -1, 2.1, 1e20]),
    "erfc": (lambda x: x.erfc(), [3.7, 9, -2, 0]),
    "erfinv": (lambda x: x.erfinv(), [1 - 2**-24, -0.99999, 1e-9, 0]),
    "softplus": (lambda x: F.softplus(x) + F.logsigmoid(-x) / 2, [-20, -60, 0, 30]),
    "huge": (lambda x: (x.asinh() + x.acosh() + x.hypot(x).log()).detach(), [1e30, 1e19, 2, 1.0001]),
    "xlogy": (lambda x: x.xlogy(x.flip(0) + 1), [0, 2, 0, 3]),
    "median": (lambda x: torch.stack([x.median(), x.median(0)[0], x.nanmedian()]), [3, NAN, 1, 2]),
    "median of ties": (lambda x: x.median(), [2, 2, 1, 5]),
    "extremes": (lambda x: torch.stack([x.amax(), x.argmax(), x.argmin(), x.sort()[1][3]]), [INF, -INF, NAN, 0]),
    "max pooling": (lambda x: F.max_pool1d(x[None], 2), [1, NAN, 3, 2]),
    "wide max pooling": (lambda x: F.max_pool1d(x.repeat(8)[None], 32), [1, NAN, 3, 2]),
    "adaptive pooling": (lambda x: F.adaptive_avg_pool1d(x.repeat(2)[None], 3), [1, 2, 3, INF]),
    "bucketize": (lambda x: torch.bucketize(x, T([0.0, 1, 1, 2]), right=True), [1, NAN, -INF, 2]),
    "scatter-max": (lambda x: x.new_zeros(3).scatter_reduce(0, T([0, 0, 2, 2]), x, "amax"), [0, 0, -1, 4]),
    "scatter-min": (lambda x: x[:3].scatter_reduce(0, T([1, 1, 2, 2]), x, "amin", include_self=False), [5, NAN, 2, 2]),
}


@pytest.mark.parametrize(("function", "values"), EDGES.values(), ids=EDGES)
def test_edges(function, values):
    agree(function, T([0.1, 0.2, 0.4, 0.3]), T(values, dtype=torch.float32))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_integers_are_exact_and_wrap_as_in_pytorch(dtype):
    def function(a, b):
        results = [a * b + 1, a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a ** b.abs(), (a ^ b) >> 1]
        return torch.stack([*results, (a - 9) // 2, a.cumsum(0), a.amin().expand(4), a.sort()[0]]).long()

    ours, ones = compiled(function), torch.ones(4, dtype=dtype)
    for args in ((ones, ones + 1), (T([2**53 + 1, -7, 7, 0]).to(dtype), T([3, 2, -2, 5]).to(dtype) % 50 - 1)):
        assert torch.equal(ours(*args), function(*args))


def test_float64_keeps_its_digits_beside_float32():
    times = torch.arange(4, dtype=torch.float64) / 8
    agree(lambda x, t: x * (t - t[0]).float(), (torch.ones(4), times), (torch.ones(4), times + 1.7e9))


def test_cross_entropy_over_a_real_vocabulary():
    torch.manual_seed(0)
    logits, labels = torch.randn(340, 50_257), torch.randint(50_257, (340,))
    labels[-2:] = T([50_256, -100])
    agree(F.cross_entropy, (logits, labels), atol=1e-9)


def test_byte_labels():
    agree(F.cross_entropy, (torch.randn(2, 200), T([199, 156], dtype=torch.uint8)), atol=1e-7)


CHECKS = {
    "target of binary cross-entropy": (lambda x: F.binary_cross_entropy(x.sigmoid(), x), 2),
    "input of binary cross-entropy": (lambda x: F.binary_cross_entropy(x, x.sigmoid()), -1),
    "class": (lambda x: F.nll_loss(x.expand(2, 2), x.long()), 2),
    "negative index": (lambda x: x.index_add(0, x.long(), x), -1),
    "divisor": (lambda x: 5 // x.long(), 0),
    "probability": (torch.bernoulli, 1.5),
    "weight": (lambda x: x.multinomial(1), -1),
    "deviation": (lambda x: torch.normal(x, x), -1),
    "matrix": (lambda x: torch.linalg.cholesky(x.diag()), -1),
}


@pytest.mark.parametrize(("function", "bad"), CHECKS.values(), ids=CHECKS)
def test_pytorchs_checks_hold_in_every_call(function, bad):
    (ours := compiled(function))(torch.ones(2))
    with pytest.raises((RuntimeError, IndexError)):
        function(T([1.0, bad]))
    with pytest.raises(DataError):
        ours(T([1.0, bad]))


SHARES = {
    "even integers": (lambda one: torch.randint(2**24, one.shape) % 2 == 0, 0.5),
    "wide integers": (lambda one: torch.randint(-(2**60), 2**60, one.shape) > 2**59, 0.25),
    "tiny concentration": (lambda one: (Beta(one / 100, 0.01).sample() - 0.5).abs() > 0.4, 0.978),
    "with replacement": (lambda one: (one[:4] * T([0, 3, 0, 1])).multinomial(len(one), True) == 1, 0.75),
    "geometric": (lambda one: torch.empty_like(one).geometric_(0.3) == 2, 0.21),
}


@pytest.mark.parametrize(("event", "share"), SHARES.values(), ids=SHARES)
def test_draws(event, share):
    """The shares are by hand. Beta(0.01, 0.01) has the density 0.005 / (x (1 - x)), which sums to 0.01 log 9."""
    torch.manual_seed(0)
    assert compiled(event)(torch.ones(20_000)).float().mean().item() == pytest.approx(share, abs=0.012)


def test_places_that_pytorch_reads_unseen_are_not_frozen():
    with pytest.raises(UnsupportedError, match="tensor_split"):
        compiled(lambda x, places: x.tensor_split(places)[0].sum())(torch.ones(4), T([2]))


def test_the_lengths_of_packed_sequences_are_not_frozen():
    packed, layer = rnn.pack_padded_sequence(torch.randn(5, 3, 2), T([5, 4, 2])), nn.GRU(2, 3)
    for use in (lambda x: layer(x)[1], lambda x: rnn.pad_packed_sequence(x)[0]):
        with pytest.raises(UnsupportedError, match="PackedSequence"):
            compiled(lambda *parts, use=use: use(rnn.PackedSequence(*parts)))(*packed[:2])

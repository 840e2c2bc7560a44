"""One compiled function follows PyTorch over shapes that it has not seen, on a few programs."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from flatgrad.errors import DataError
from flatgrad.torch import TrainStep, call_compiler, compile, explain

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    torch.manual_seed(0)
    seen, trace = [], call_compiler.trace
    monkeypatch.setattr(call_compiler, "trace", lambda *args: seen.append(1) or trace(*args))
    return seen


def programs(function):
    return function._flatgrad_session.programs


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 8), nn.Parameter(torch.randn(70, 8))
        self.layer, self.norm = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), nn.BatchNorm1d(8)

    def forward(self, tokens):
        rows, length = tokens.shape
        h = self.layer(self.tokens(tokens) + self.places[:length], src_key_padding_mask=tokens == 0)
        h = self.norm(h.mT).mT + torch.arange(length)[:, None] / math.sqrt(length)
        return F.cross_entropy((h @ self.tokens.weight.T).flatten(0, 1), tokens.flatten(), reduction="sum") / rows


def test_a_step_follows_pytorch_through_ranges_and_their_ends(traces):
    theirs = copy.deepcopy(ours := Tagger())
    optimizers = [torch.optim.SGD(model.parameters(), 1e-3, momentum=0.5) for model in (ours, theirs)]
    step = TrainStep(ours, optimizers[0], ours, 5.0, strict=True)

    def follow(*shapes):
        for shape in shapes:
            tokens = torch.randint(11, shape).index_fill(1, torch.tensor(0), 3)
            optimizers[1].zero_grad()
            (expected := theirs(tokens)).backward()
            nn.utils.clip_grad_norm_(theirs.parameters(), 5.0)
            optimizers[1].step()
            close(step(tokens), expected.detach(), rtol=1e-4, atol=1e-4)
        close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
        return len(traces), len(programs(step))

    traced, planned = follow((6, 9), (7, 10))
    assert follow((5, 5), (16, 16), (5, 16), (16, 5), (8, 8), (11, 13), (7, 10)) == (traced, planned)
    assert follow((9, 17), (5, 64), (16, 33), (6, 6)) == (traced, planned + 1)
    follow((1, 9), (1, 12), (7, 7))
    assert "for sizes of 5 to 16 by 17 to 64" in explain(step)
    with pytest.raises(DataError, match="index"):
        step(torch.full((13, 12), 11))


def test_calls_of_several_sizes_wait_for_one_backward_pass():
    layer = nn.Linear(3, 4)

    def function(x):
        h = layer(x).tanh()
        return h, h[1:].T, h.mean(0) * x.shape[0], x.shape[0] - 1

    compiled = compile(function, strict=True)
    inputs = [torch.randn(3, rows).T.requires_grad_() for rows in (20, 30, 17, 64, 41, 30)]
    results = [[run(x) for x in inputs] for run in (compiled, function)]
    close(*results)
    losses = [sum(a.square().sum() + b.sin().sum() + c.sum() for a, b, c, _ in each) for each in results]
    close(*(torch.autograd.grad(loss, [*inputs, *layer.parameters()]) for loss in losses), rtol=1e-4, atol=1e-4)
    assert len(programs(compiled)) <= 2


def written(x):
    x[1:] += x[:1]
    return x.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:9] + x[-9:] * x[::2].shape[0],  # slices are clamped
        lambda x: torch.stack([part.sum() for part in x.split(4)]),  # the number of results changes
        lambda x: x[: x.shape[0] // 7].squeeze(0).sum(0),  # an axis is 0 or 1 at some sizes
        lambda x: F.adaptive_avg_pool1d(x.T, 3) + F.interpolate(x.T[None], 3)[0],
        lambda x: x[x[:, 0] > 0].sum(0) + torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8])[: len(x) // 2].sum(),
        written,
    ],
)
def test_what_an_operator_assumes_of_a_size_is_guarded(function):
    compiled = compile(function, strict=True)
    for rows in (12, 14, 15, 6, 9, 16, 14):
        x = torch.randn(rows, 2)
        y = x.clone()
        close((compiled(x), x), (function(y), y))


def test_a_changing_number_meets_a_changing_size():
    compiled = compile(lambda x, weight: x.sum() * (weight / len(x)), strict=True)
    for rows in range(5, 17):
        close(compiled(x := torch.randn(rows), rows * 0.3 + 1), x.sum() * (rows * 0.3 + 1) / rows)
    assert len(programs(compiled)) <= 2


def test_a_trace_keeps_no_batch_alive():
    compiled, batches = compile(lambda x: x.exp().sum(), strict=True), [torch.randn(rows) for rows in (6, 7, 8)]
    references = [weakref.ref(batch.untyped_storage()) for batch in batches]
    list(map(compiled, batches))
    del batches
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_attention_with_dropout_is_one_operator_that_drops_weights():
    def weights(q, mask):
        identity = torch.eye(q.shape[2]).expand(2, 2, -1, -1)
        return F.scaled_dot_product_attention(q, q, identity, mask, dropout_p=0.25)

    compiled = compile(weights, strict=True)
    for length in (30, 40, 50):
        q, mask = torch.randn(2, 2, length, 4), (torch.arange(length) % 5 > 0).expand(2, 1, length, -1)
        found, whole = compiled(q, mask), (q @ q.mT / 2).masked_fill(~mask, -math.inf).softmax(-1)
        close(found, torch.where(found == 0, 0, whole / 0.75))
        assert (found == 0)[whole > 0].float().mean() == pytest.approx(0.25, abs=0.03)


def follows(function, parameters, batches):
    """Returns the number of its programs."""
    compiled = compile(function, strict=True)
    for batch in batches:
        losses = [run(*batch) for run in (compiled, function)]
        close(*((loss, torch.autograd.grad(loss, parameters)) for loss in losses), rtol=1e-4, atol=1e-4)
    return len(programs(compiled))


def test_a_recurrent_layer_takes_any_length(traces):
    lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)

    def loss(x):
        y, (h, c) = lstm(x)
        return y[:, -1].square().sum() + y.mean() + (h * c).sum()

    batches = [(torch.randn(6, length, 3),) for length in (20, 17, 64, 33)]
    assert (follows(loss, list(lstm.parameters()), batches), len(traces)) == (2, 1)


def test_the_count_of_a_mask_is_an_open_size(traces):
    table = nn.Parameter(torch.randn(5, 3))

    def loss(edges):
        source, target = edges[:, edges[0] != edges[1]]
        return (table[source] * table[target]).mean()

    batches = [(torch.randint(5, (2, count)),) for count in (40, 40, 40, 50, 33, 64)]
    assert (follows(loss, [table], batches), len(traces)) == (2, 1)

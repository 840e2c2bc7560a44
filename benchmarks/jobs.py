"""Training jobs at the sizes that people run, written for PyTorch. Each has fused AdamW and clips its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Job(NamedTuple):
    model: nn.Module
    loss: Callable
    batch: Callable
    """From the step's number to the arguments of `loss`."""
    steps: int


class GraphAttention(nn.Module):
    def __init__(self, inputs, width, heads):
        super().__init__()
        self.project = nn.Linear(inputs, heads * width, bias=False)
        self.source, self.target = (nn.Parameter(0.1 * torch.randn(heads, width)) for _ in range(2))

    def forward(self, x, edges):
        source, target = edges
        h = self.project(x).unflatten(1, self.source.shape)
        scores = F.leaky_relu((h * self.source).sum(-1)[source] + (h * self.target).sum(-1)[target], 0.2)
        empty = scores.new_zeros(x.shape[0], scores.shape[1])
        peaks = empty.scatter_reduce(0, target[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
        weights = (scores - peaks[target]).exp()
        weights = weights / empty.index_add(0, target, weights)[target]
        return torch.zeros_like(h).index_add(0, target, h[source] * weights[..., None]).flatten(1)


def graph_attention():
    model = nn.ModuleList([GraphAttention(64, 16, 4), GraphAttention(64, 16, 4), nn.Linear(64, 7)])
    sizes = torch.randperm(400 * 8)

    def loss(x, edges, y):
        for layer in model[:2]:
            x = F.elu(layer(x, edges))
        return F.cross_entropy(model[2](x), y)

    def batch(step):
        extra, nodes = divmod(int(sizes[step]), 400)
        nodes += 500
        return torch.randn(nodes, 64), torch.randint(nodes, (2, 5 * nodes + extra)), torch.randint(7, (nodes,))

    return Job(model, loss, batch, 3000)


def minilm():
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3).train()

    def batch(step):
        lengths = (torch.randn(16) * 0.5 + 3.2).exp().clamp(4, 128).long()  # a median of 25 tokens
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        return torch.randint(1000, 30000, mask.shape) * mask, mask, torch.randint(3, (16,))

    return Job(model, lambda tokens, mask, y: model(tokens, attention_mask=mask, labels=y).loss, batch, 80)


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.project, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocabulary, width, length):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.places))


def gpt(vocabulary, width, rows, length, steps):
    model = Gpt(vocabulary, width, length)
    return Job(
        model,
        lambda x, y: F.cross_entropy(model(x).flatten(0, 1), y.flatten()),
        lambda step: tuple(torch.randint(vocabulary, (2, rows, length))),
        steps,
    )


def resnet18():
    import torchvision

    model = torchvision.models.resnet18(num_classes=10).to(memory_format=torch.channels_last)

    def batch(step):
        return torch.randn(16, 3, 128, 128).contiguous(memory_format=torch.channels_last), torch.randint(10, (16,))

    return Job(model, lambda x, y: F.cross_entropy(model(x), y), batch, 60)


JOBS = {
    "graph": ("Graph attention, 500 to 900 nodes, no size twice", graph_attention),
    "minilm": ("MiniLM-L6, 16 sentences padded to the longest", minilm),
    "vocabulary": ("GPT, 4 layers of 256, 4 x 128 tokens of 50,257", lambda: gpt(50257, 256, 4, 128, 40)),
    "long": ("GPT, 4 layers of 128, 2 x 1,024 characters", lambda: gpt(65, 128, 2, 1024, 100)),
    "short": ("GPT, 4 layers of 128, 12 x 64 characters", lambda: gpt(65, 128, 12, 64, 500)),
    "resnet": ("ResNet-18, 16 x 128 x 128, channels last", resnet18),
}

"""The update alone: against PyTorch's fused one, and against the memory's bandwidth."""

import numpy as np

from benchmarks.harness import THREADS, Contestant, print_table, race, repeating
from benchmarks.limits import STREAM_BYTES

LAYERS, WIDTH = 25, 200
LARGE = (5000, 10_000)
ADAM_BYTES = 7 * 4
"""Per parameter, Adam reads it, its gradient and two slots, and writes all but the gradient."""


def ours(widths, **settings):
    import flatgrad as fg

    net = fg.MultiLayerNetwork([fg.Dense(n) for n in widths[1:]], input_shape=widths[:1], updater=fg.Adam(), **settings)
    net.gradients = np.random.default_rng(0).standard_normal(net.n_params, np.float32)
    return repeating(lambda: net.apply_gradients(net.gradients, batch_size=32))


def pytorch():
    import torch

    params = list(torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = torch.optim.AdamW(params, fused=True)

    def step():
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return repeating(step)


def main():
    with Contestant() as flat, Contestant() as peer:
        flat.prepare(
            "update:ours", [WIDTH] * (LAYERS + 1), weight_decay=0.01, gradient_normalization="clip_l2_per_layer"
        ).run(1)
        small = race({"flatgrad": flat, "PyTorch": peer.prepare("update:pytorch")})
        flat.prepare("update:ours", LARGE).run(1)
        large, stream = race({"flatgrad": flat, "memory": peer.prepare("limits:memory_stream", THREADS)}).values()
    speed, bandwidth = ADAM_BYTES * np.prod(LARGE) / large.median, STREAM_BYTES / stream.median
    print_table(
        ["Update", "flatgrad", "Compared with", "Ratio"],
        [
            "Clip, weight decay and Adam: 1M parameters in 50 tensors",
            small["flatgrad"],
            f"PyTorch, {small['PyTorch']}",
            f"{small['PyTorch'].median / small['flatgrad'].median:.2f}x",
        ],
        [
            "Adam: 50M parameters",
            f"{large}, {speed / 1e9:.1f} GB/s",
            f"memory, {bandwidth / 1e9:.1f} GB/s",
            f"{speed / bandwidth:.0%}",
        ],
    )

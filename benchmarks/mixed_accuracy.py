"""Held-out loss with precision="mixed" beside float32's, from the same seeds.

Run with an .npz file whose first arrays are MNIST's images and labels: python -m benchmarks.mixed_accuracy FILE
"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import numpy as np

import flatgrad as fg
from benchmarks.harness import print_table


def held_out_score(layers, x, y, steps, batch_size, rate, **options):
    updater, count = fg.Adam(fg.CosineSchedule(rate, steps, warmup=20)), len(x) // 5
    net = fg.MultiLayerNetwork(layers, x.shape[1:], updater=updater, **options)
    net.fit(x[count:], y[count:], max_steps=steps, batch_size=batch_size)
    return net.score(x[:count], y[:count])


def mnist(path, **options):
    with np.load(path) as data:
        x, y = (data[name] for name in data.files[:2])
    layers = [fg.Dense(256, "relu"), fg.Dense(128, "relu"), fg.Output(10)]
    return held_out_score(layers, x.reshape(-1, 784) / x.max(), y, 300, 128, 1e-3, **options)


def characters(**options):
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    alphabet, codes = np.unique(list(text), return_inverse=True)
    pieces = np.lib.stride_tricks.sliding_window_view(codes, 33)[::32]
    blocks = [fg.TransformerBlock(n_heads=4, causal=True)] * 2
    layers = [fg.EmbeddingSequence(len(alphabet), 128), fg.PositionEmbedding(32), *blocks, fg.LayerNormalization()]
    layers.append(fg.RnnOutput(len(alphabet)))
    return held_out_score(layers, pieces[:, None, :-1], pieces[:, 1:], 250, 16, 3e-3, **options) / 32


def regression(**options):
    """The root of the mean squared error, on a smooth function without noise."""
    x = np.random.default_rng(0).uniform(-1, 1, (10000, 3))
    y = np.sin(2 * x[:, 0]) * x[:, 1] + x[:, 2] ** 2
    layers = [fg.Dense(128, "gelu"), fg.Dense(128, "gelu"), fg.Output(1, "identity")]
    return held_out_score(layers, x, y, 5000, 256, 1e-2, **options) ** 0.5


def minilm(seed, precision):
    """Which of four topics of Python's reference a line comes from."""
    import torch
    import transformers

    import flatgrad.torch as ft

    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ("specialnames", "string-methods", "debugger", "formatstrings"),
    )
    lines = [(line, y) for y, key in enumerate(texts) for line in topics[key].splitlines() if len(line.split()) > 7]
    lines = [lines[i] for i in np.random.default_rng(0).permutation(len(lines))[:640]]
    options = {"padding": "max_length", "truncation": True, "max_length": 20, "return_tensors": "pt"}
    tokens = transformers.AutoTokenizer.from_pretrained(name)([line for line, _ in lines], **options)
    data = tokens["input_ids"], tokens["attention_mask"], torch.tensor([y for _, y in lines])
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=4).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def loss(x, mask, y):
        return model(x, attention_mask=mask, labels=y).loss

    step = ft.TrainStep(model, optimizer, loss, precision=precision)
    step.fit(*(part[160:] for part in data), batch_size=16)
    with torch.no_grad():
        model.eval()
        return loss(*(part[:160] for part in data)).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist")
    parser.add_argument("--seeds", type=int, default=2)
    options, rows = parser.parse_args(), []
    jobs = {
        "MNIST": partial(mnist, options.mnist),
        "Characters": characters,
        "Regression": regression,
        "MiniLM": minilm,
    }
    for title, job in jobs.items():
        losses = [[job(seed=seed, precision=each) for seed in range(options.seeds)] for each in (None, "mixed")]
        listed = (", ".join(f"{loss:.4g}" for loss in own) for own in losses)
        rows.append([title, *listed, f"{np.mean(losses[1]) / np.mean(losses[0]):.3f}"])
    print_table(["Held-out loss", "float32", "mixed", "Ratio of the means"], *rows)


if __name__ == "__main__":
    main()

"""Whole PyTorch jobs, timed from the first call: eagerly, and with the step under `flatgrad.torch.compile`."""

import re
import statistics
import time
from pathlib import Path

from benchmarks.harness import THREADS, Contestant, duration, print_table

NAMES = ("graph", "minilm", "vocabulary", "long", "short", "resnet")
TURNS = 10
"""The two take turns, so that both meet the same machine."""


def resident_bytes():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def training(name, options):
    """Work that makes the next tenth of the job's steps. `options` are those of `compile`, or None for eager."""
    import torch

    import flatgrad.torch as ft
    from benchmarks.jobs import JOBS

    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    torch.set_flush_denormal(True)
    title, make = JOBS[name]
    model, loss, batch, steps = make()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(*data):
        optimizer.zero_grad()
        value = loss(*data)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return value.item()

    step = step if options is None else ft.compile(step, strict=True, **options)
    seconds, before = [], resident_bytes()

    def work(turns):
        for _ in range(turns * steps // TURNS):
            with torch.random.fork_rng():  # the same batches for both, whatever dropout has drawn
                torch.manual_seed(len(seconds))
                data = batch(len(seconds))
            started = time.perf_counter()
            step(*data)
            seconds.append(time.perf_counter() - started)
        return title, seconds, before

    return work


def main(names=NAMES):
    rows = []
    for name in names:
        with Contestant() as earlier:  # fills the cache of kernels
            earlier.prepare("real_jobs:training", name, {}).run(1)
        with Contestant() as eager, Contestant() as ours:
            pair = eager.prepare("real_jobs:training", name, None), ours.prepare("real_jobs:training", name, {})
            for each in pair:
                each.forget_peak()
            for _ in range(TURNS):
                results = [each.run(1)[1] for each in pair]
            titles, seconds, befores = zip(*results, strict=True)
            medians, totals = list(map(statistics.median, seconds)), list(map(sum, seconds))
            added = [round((each.peak_bytes() - before) / 1e6) for each, before in zip(pair, befores, strict=True)]
        rows.append(
            [
                titles[0],
                len(seconds[0]),
                duration(medians[0]),
                f"{medians[0] / medians[1]:.2f}x",
                f"{totals[0] / totals[1]:.2f}x",
                duration(totals[1] - sum(min(each, 3 * medians[1]) for each in seconds[1])),
                f"{added[1]} / {added[0]}",
            ]
        )
    print_table(
        ["Job", "Steps", "Eager's step", "Median step", "Whole job", "Compiling", "MB added, ours / eager"], *rows
    )

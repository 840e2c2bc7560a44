"""Plain training loops under `flatgrad.torch.compile`, beside `TrainStep`, eager PyTorch and `torch.compile`.

The peers have a fused optimizer. Arguments pick steps and ways by name: `torch_step digits_mlp lenet eager`. `small`
stands for all steps but the published models. Our decorator always runs; by default, so does every other way.
"""

import inspect
import itertools
import math
import statistics
import time
import warnings
from contextlib import ExitStack

from benchmarks.harness import Contestant, duration, print_table, race

BATCHES = 8
WARM_UP = 3
"""A number that changes is traced again in the second call."""
OURS, PEERS = ("compile", "TrainStep"), ("eager", "torch.compile")


def prepare(name, way):
    import torch

    import flatgrad.torch as ft
    from benchmarks.torch_steps import CASES

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    case = CASES[name]()
    batches, step = itertools.cycle([case.batch() for _ in range(BATCHES)]), case.plain_step()
    for group in case.optimizer.param_groups:
        group["lr"] *= 1e-3  # thousands of steps on a few batches must not diverge
        if way in PEERS:
            group["fused" if "fused" in inspect.signature(type(case.optimizer)).parameters else "foreach"] = True
    if way == "compile":
        step = ft.compile(step, strict=True)
    elif way == "TrainStep":
        step = ft.TrainStep(case.module, case.optimizer, case.loss, case.clip, strict=True)
    elif way == "torch.compile":
        case.loss = torch.compile(case.loss)
        step = case.plain_step()
    started, elapsed = time.perf_counter(), []
    for _ in range(WARM_UP):
        step(*next(batches))
        elapsed.append(time.perf_counter() - started)

    def work(repeats):
        for batch in itertools.islice(batches, repeats):
            step(*batch)
        return elapsed[0], elapsed[-1]

    return work


def main(chosen=()):
    from benchmarks.torch_steps import CASES, PUBLISHED

    if unknown := set(chosen) - {*CASES, *OURS, *PEERS, "small"}:
        raise SystemExit(f"Unknown: {sorted(unknown)}. The ways are {OURS + PEERS}, and the steps {list(CASES)}.")
    names = [name for name in CASES if name in chosen or ("small" in chosen and name not in PUBLISHED)] or list(CASES)
    ways = [way for way in OURS + PEERS if way in chosen] or OURS + PEERS
    ways = list(dict.fromkeys(["compile", *ways, *["eager"] * set(PEERS).isdisjoint(ways)]))
    rows, ratios, starts = [], {way: {} for way in OURS if way in ways}, []
    with Contestant() as earlier:  # fills the cache of kernels
        for name in names:
            earlier.prepare("torch_step:prepare", name, "compile")
    with ExitStack() as stack:
        contestants = {way: stack.enter_context(Contestant()) for way in ways}
        for name in names:
            ready = {}
            for way, contestant in contestants.items():
                try:
                    ready[way] = contestant.prepare("torch_step:prepare", name, way)
                except Exception:
                    if way != "torch.compile":  # it has no second derivatives
                        raise
            timings = race(ready, rounds=5)
            best = min((timings[way].median for way in PEERS if way in ready), default=math.nan)
            for way, own in ratios.items():
                own[name] = best / timings[way].median
            first, start = ready["compile"].run(1)[1]
            gain = (
                timings["eager"].median - timings["compile"].median
                if "eager" in ready
                else best - timings["compile"].median
            )
            starts.append((first, start / gain if gain > 0 else math.inf))
            times = [timings.get(way, "fails") for way in ways]
            rows.append([name, *times, f"{ratios['compile'][name]:.1f}x", duration(first), f"{starts[-1][1]:,.0f}"])
            print(*rows[-1], sep=" | ", flush=True)
    print_table(["Step", *ways, "Over the better", "First call", "Steps that repay the start"], *rows)
    for way, own in ratios.items():
        small = [ratio for name, ratio in own.items() if name not in PUBLISHED] or [math.nan]
        print(f"{way}: geometric mean {statistics.geometric_mean(own.values()):.1f}x; without the published models")
        print(f"{statistics.geometric_mean(small):.1f}x, from {min(small):.1f}x to {max(small):.1f}x.")
    first, steps = map(statistics.median, zip(*starts, strict=True))
    print(f"In the median, the first call takes {duration(first)}, which {steps:,.0f} steps repay.")

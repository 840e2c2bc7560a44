"""One training step on each workload, against every peer."""

import shutil
import statistics
import sys
from contextlib import ExitStack

from benchmarks.harness import THREADS, Contestant, print_table, race
from benchmarks.limits import multiply_adds_per_second
from benchmarks.workloads import WORKLOADS
from flatgrad.backends.cpu.host import fastest_rounding, processor

OURS, ONE_THREAD, AVX2, SCAN = "flatgrad", "flatgrad, one thread", "flatgrad, AVX2 only", "JAX, lax.scan"
MIXED = "flatgrad, mixed"
ENTRIES = {
    OURS: ("flatgrad_", {}),
    ONE_THREAD: ("flatgrad_", {}),
    AVX2: ("flatgrad_", {"vector_bits": 256}),
    MIXED: ("flatgrad_", {"precision": "mixed"}),
    "PyTorch": ("torch_", {}),
    "PyTorch, compiled": ("torch_", {"compiled": True}),
    "JAX": ("jax_", {}),
    SCAN: ("jax_", {"scan": True}),
    "Keras on JAX": ("keras_", {}),
    "scikit-learn": ("sklearn_", {}),
    "DL4J": ("dl4j_", {}),
}
CHECKED_EPOCHS = 3
LOSS_TOLERANCE = 0.25


def takes_part(name, workload):
    if name == AVX2:
        return processor().vector_bytes > 32
    if name == MIXED:
        return fastest_rounding() is not None
    if name == "scikit-learn":
        return len(workload.shape) == 1
    if name == "PyTorch, compiled":  # it leaves nn.LSTM as it is
        return not workload.is_sequence
    return name != "DL4J" or bool(shutil.which("java") and shutil.which("mvn"))


def measure(workload):
    with ExitStack() as stack:
        contestants, losses = {}, {}
        for name, (module, options) in ENTRIES.items():
            if takes_part(name, workload):
                threads = 1 if name == ONE_THREAD else THREADS
                contestant = contestants[name] = stack.enter_context(Contestant(threads))
                losses[name] = contestant.prepare(f"peers.{module}:trainer", workload, threads, **options).run(
                    CHECKED_EPOCHS
                )[1]
        print(workload.name, "losses:", {name: round(loss, 3) for name, loss in losses.items()}, file=sys.stderr)
        typical = statistics.median(losses.values())
        if odd := {name: loss for name, loss in losses.items() if abs(loss / typical - 1) > LOSS_TOLERANCE}:
            print(f"On {workload.name}, the typical loss is {typical:.3f}, but these learn differently: {odd}\n")
        timings = race(contestants, workload.batches)
        return timings, {name: contestant.peak_bytes() for name, contestant in contestants.items() if name != "DL4J"}


def main(names=tuple(WORKLOADS), chart=None):
    peak = multiply_adds_per_second(THREADS)
    timings, memory = {}, {}
    for name in names:
        timings[name], memory[name] = measure(WORKLOADS[name])

    def speed_up(over, own=OURS):
        return [
            f"{min(t[peer].median for peer in over if peer in t) / t[own].median:.2f}x" if own in t else ""
            for t in timings.values()
        ]

    steppers = [name for name in ENTRIES if name not in (OURS, ONE_THREAD, AVX2, MIXED, SCAN)]
    print_table(
        ["Training step", *names],
        *([entry, *(timings[name].get(entry, "") for name in names)] for entry in ENTRIES),
        ["**Over the fastest step-by-step peer**", *speed_up(steppers)],
        ["Over JAX with lax.scan", *speed_up([SCAN])],
        ["Two threads over one", *speed_up([ONE_THREAD])],
        ["Mixed over float32", *speed_up([OURS], MIXED)],
        ["Mixed over the fastest step-by-step peer", *speed_up(steppers, MIXED)],
        [
            f"Share of the multiply-add peak, {2 * peak / 1e9:.0f} GFLOP/s",
            *(f"{WORKLOADS[name].multiply_adds() / timings[name][OURS].median / peak:.0%}" for name in names),
        ],
    )
    shown = (OURS, "PyTorch", "JAX", "Keras on JAX", "scikit-learn")
    print_table(
        ["Peak memory, MiB", *names],
        *([entry, *(round(memory[name].get(entry, 0) / 2**20) or "" for name in names)] for entry in shown),
    )
    if chart:
        draw(timings, chart)


def draw(timings, path):
    import matplotlib.pyplot as plt

    entries = [entry for entry in ENTRIES if entry not in (ONE_THREAD, AVX2, MIXED)]
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, len(timings), figsize=(11, 2.8), sharey=True, squeeze=False, layout="constrained")
    for panel, (name, row) in zip(panels[0], timings.items(), strict=True):
        speeds = [row[OURS].median / row[entry].median if entry in row else 0 for entry in entries]
        bars = panel.barh(entries, speeds, color=["#1f6feb" if entry == OURS else "#afb8c1" for entry in entries])
        panel.bar_label(bars, [f"{speed:.2f}" if speed else "" for speed in speeds], padding=2, fontsize=8)
        panel.set(title=name, xticks=[], xlim=(0, 1.25 * max(speeds)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.supxlabel("Training speed relative to flatgrad (longer is faster)", fontsize=10)
    figure.savefig(path, metadata={"Date": None, "Creator": None})

"""Speed under strain: late in a run, beside another process, and at ten times the size."""

import statistics
from dataclasses import replace

from benchmarks.harness import THREADS, Contestant, print_table, race
from benchmarks.peers.flatgrad_ import build
from benchmarks.workloads import WORKLOADS, Workload

AGING = Workload("aging", (200,), (("dense", 128), ("dense", 64)), 10, batch_size=32, batches=100)


def aged(steps):
    """Repeats 100 steps from the state after `steps`. Half the units die at step 50, so their momentum decays away."""
    # With two threads, where the host places them moves so small a step by a quarter.
    net, (x, y) = build(AGING, threads=1), AGING.data()
    net.fit(x, y, batch_size=AGING.batch_size, max_steps=50)
    net.param_table["0_b"][:, ::2] = -1e3
    net.fit(x, y, batch_size=AGING.batch_size, max_steps=steps - 50)
    params, state = net.params.copy(), net.updater.state.copy()

    def work(repeats):
        for _ in range(repeats):
            net.params, net.updater.state = params, state
            net.fit(x, y, batch_size=AGING.batch_size)

    return work


def late_over_early():
    with Contestant() as early, Contestant() as late:
        timings = race(
            {"early": early.prepare("steadiness:aged", 100), "late": late.prepare("steadiness:aged", 20_000)}
        )
    return timings["late"].median / timings["early"].median


def crowded_over_alone(workload):
    with Contestant() as first, Contestant() as second:
        for contestant in (first, second):
            contestant.prepare("peers.flatgrad_:trainer", workload, THREADS).run(1)
        repeats, ratios = 3 * first.repeats_per_turn(), []
        for _ in range(3):
            alone = first.run(repeats)[0]
            runs = [contestant.start(repeats) for contestant in (first, second)]
            ratios.append(max(run.result()[0] for run in runs) / alone)
    return statistics.median(ratios)


def growth(small, large):
    """The factors by which the time of an epoch and the memory beyond the interpreter's grow."""
    with Contestant() as idle, Contestant() as first, Contestant() as second:
        for contestant, workload in ((idle, replace(WORKLOADS["tiny"], batches=1)), (first, small), (second, large)):
            # Making the data takes more memory than keeping it.
            contestant.prepare("peers.flatgrad_:trainer", workload, THREADS).forget_peak().run(1)
        timings = race({"small": first, "large": second}, rounds=7)
        memory = (second.peak_bytes() - idle.peak_bytes()) / (first.peak_bytes() - idle.peak_bytes())
    return f"time {timings['large'].median / timings['small'].median:.1f}x, memory {memory:.1f}x"


def main():
    mnist, lstm = replace(WORKLOADS["mnist"], batches=40), replace(WORKLOADS["lstm"], batches=2)
    deep = Workload("deep", (512,), (("dense", 512),) * 5, 10, batch_size=128, batches=4)
    print_table(
        ["Strain", "Effect"],
        ["Step 20,000 over step 100, with dead units", f"{late_over_early():.2f}x"],
        *(
            [f"Two processes at once over one alone, {name}", f"{crowded_over_alone(WORKLOADS[name]):.2f}x"]
            for name in ("mnist", "lenet", "lstm")
        ),
        ["Ten times the rows", growth(mnist, replace(mnist, batches=400))],
        ["Ten times the depth", growth(deep, replace(deep, layers=deep.layers * 10))],
        ["Ten times the sequence length", growth(lstm, replace(lstm, shape=(77, 500)))],
    )

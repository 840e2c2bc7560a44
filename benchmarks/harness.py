"""Runs contestants in processes of their own, in turns, so that all meet the same machine."""

import importlib
import math
import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

THREADS = 2
ROUNDS = 21
SECONDS_PER_TURN = 0.25
SECONDS_PER_CONTESTANT = 15
"""One whose turns are long sits out some rounds, so as to take about this long."""
REST_SECONDS = 0.03
"""Lets the previous contestant's threads stop spinning."""

_work = None


def _confine(threads):
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])


def _prepare(path, args, options):
    global _work
    module, function = path.split(":")
    _work = None
    _work = getattr(importlib.import_module("benchmarks." + module), function)(*args, **options)


def _run(repeats):
    started = time.perf_counter()
    result = _work(repeats)
    seconds = time.perf_counter() - started
    return seconds, result() if callable(result) else result


def _peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@dataclass
class Timing:
    """Seconds per unit of work, one for each turn."""

    turns: list[float] = field(default_factory=list)

    @property
    def median(self):
        return statistics.median(self.turns)

    def __str__(self):
        """The median, with half the interquartile range."""
        low, _, high = statistics.quantiles(self.turns, method="inclusive")
        return f"{duration(self.median)} ±{(high - low) / 2 / self.median:.0%}"


class Contestant:
    """A process that runs `work(repeats)`, where `work` comes from a function named as "module:function"."""

    def __init__(self, threads=THREADS):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _confine, (threads,))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.shutdown()

    def prepare(self, path, *args, **options):
        self._process.submit(_prepare, path, args, options).result()
        return self

    def start(self, repeats):
        return self._process.submit(_run, repeats)

    def run(self, repeats):
        """The seconds taken, and what the work returned. A function that it returns is called off the clock."""
        return self.start(repeats).result()

    def repeats_per_turn(self):
        repeats = 1
        while (seconds := self.run(repeats)[0]) < SECONDS_PER_TURN / 4:
            repeats *= 4
        return math.ceil(repeats * SECONDS_PER_TURN / seconds)

    def forget_peak(self):
        self._process.submit(Path("/proc/self/clear_refs").write_text, "5").result()
        return self

    def peak_bytes(self):
        return self._process.submit(_peak_bytes).result()


def race(contestants, units=1, rounds=ROUNDS):
    """Time prepared contestants in turns. One repeat of their work is so many `units`."""
    repeats = {name: contestant.repeats_per_turn() for name, contestant in contestants.items()}
    timings = {name: Timing() for name in contestants}
    for number in range(rounds):
        for name, contestant in contestants.items():
            spent = sum(timings[name].turns) * repeats[name] * units
            if len(timings[name].turns) >= 3 and spent > SECONDS_PER_CONTESTANT * number / rounds:
                continue
            time.sleep(REST_SECONDS)
            timings[name].turns.append(contestant.run(repeats[name])[0] / repeats[name] / units)
    return timings


def repeating(function):
    """Work that calls `function` once per repeat."""

    def work(repeats):
        for _ in range(repeats):
            function()

    return work


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def print_table(*rows):
    """Markdown. The first row holds the headings."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)

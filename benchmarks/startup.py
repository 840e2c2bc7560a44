"""How long a new process takes to get going, with an empty and with a filled kernel cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import duration, print_table

FIRST_LENET_STEP = """
from dataclasses import replace
from benchmarks.peers.flatgrad_ import trainer
from benchmarks.workloads import WORKLOADS
trainer(replace(WORKLOADS["lenet"], batches=1), None)(1)
"""
FIRST_TRANSFORMER_STEP = """
from benchmarks.torch_step import prepare
prepare("character_gpt", "TrainStep")
"""


def seconds(arguments, cache):
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"FLATGRAD_CACHE_DIR": cache}, capture_output=True, check=True
    )
    return time.perf_counter() - started


def cold_and_warm(*arguments):
    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([seconds([part.replace("FOLDER", cache) for part in arguments], cache) for _ in range(2)])
    return [duration(statistics.median(times)) for times in zip(*pairs, strict=True)]


def main():
    print_table(
        ["Whole process", "Cold cache", "Warm cache"],
        ["`import flatgrad`", *cold_and_warm("-c", "import flatgrad")],
        ["First LeNet step", *cold_and_warm("-c", FIRST_LENET_STEP)],
        ["First `TrainStep` of a small transformer", *cold_and_warm("-c", FIRST_TRANSFORMER_STEP)],
        ["`flatgrad train` on the digits", *cold_and_warm("-m", "flatgrad", "train", "--out", "FOLDER/digits.zip")],
    )

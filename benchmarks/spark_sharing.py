"""What a step of gradient sharing costs beside a round of averaging, and the speed-up of two workers over one.

Run on a quiet machine with at least two cores: python -m benchmarks.spark_sharing
"""

import argparse
import time

from pyspark.sql import DataFrame, SparkSession

import flatgrad as fg
from benchmarks.spark_cluster import local_cluster
from benchmarks.spark_rounds import network, network_of_size, random_rows, round_seconds
from flatgrad.spark import GradientSharing


def fit_seconds(training: GradientSharing, net: fg.Network, frame: DataFrame, epochs: int) -> float:
    started = time.perf_counter()
    training.fit(net, frame, epochs)
    return time.perf_counter() - started


def step_costs(spark: SparkSession, quick: bool) -> None:
    epochs, steps = (1, 4) if quick else (20, 640)
    frame = random_rows(spark, steps * 2 * 32)
    averaging = round_seconds(spark, network_of_size(100_000, fg.Adam()), 1 if quick else 11)
    print(f"0.1 million parameters, Adam, two workers. A round of averaging: {averaging:.2f} s\n")
    print(f"| {epochs} epochs of {steps} steps | Whole `fit` | Per step | Steps per round of averaging |")
    print("|---|---|---|---|")
    for title, threshold in (("Exact gradients, with cold workers", None), ("Threshold encoding", 1e-3)):
        seconds = fit_seconds(GradientSharing(2, 32, threshold), network_of_size(100_000, fg.Adam()), frame, epochs)
        step = seconds / (epochs * steps)
        print(f"| {title} | {seconds:.1f} s | {step * 1000:.2f} ms | {averaging / step:.0f} |", flush=True)


def scaling(spark: SparkSession, batch_size: int, rows: int, epochs: int) -> None:
    """Both get the same joined batch, and so compute the same model."""
    frame = random_rows(spark, rows)
    fit_seconds(GradientSharing(2, batch_size // 2), network([512] * 3, fg.Adam()), frame.limit(batch_size), 1)
    two, one = (
        fit_seconds(GradientSharing(workers, batch_size // workers), network([512] * 3, fg.Adam()), frame, epochs)
        for workers in (2, 1)
    )
    print(f"\n32-512-512-512-10, Adam, {epochs} epochs of {rows:,} rows, {batch_size:,} rows per step. Whole `fit`:")
    print(f"one worker {one:.1f} s, two workers {two:.1f} s, speed-up {one / two:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it works; the figures mean nothing")
    parser.add_argument("--only", choices=["steps", "scaling"])
    parser.add_argument("--batch-size", type=int, default=4096, help="the rows of all workers in a step of scaling")
    options = parser.parse_args()
    with local_cluster(2048, {"spark.log.level": "ERROR"}) as spark:
        if options.only != "scaling":
            step_costs(spark, options.quick)
        if options.only != "steps":
            scaling(spark, options.batch_size, *((4096, 1) if options.quick else (40_960, 160)))


if __name__ == "__main__":
    main()

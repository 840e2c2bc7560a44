"""Prints the tables of docs/performance.md. Run it with nothing else running."""

import argparse
import importlib
import subprocess
import sys

SECTIONS = ("real_jobs", "training", "cliffs", "sweep", "update", "inference", "steadiness", "startup", "torch_step")
SCRIPTS = ("keras_fit", "ppo", "sklearn_digits", "spark_rounds", "spark_sharing")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("section", nargs="?", choices=SECTIONS + SCRIPTS, help="by default, all")
    parser.add_argument("cases", nargs="*", help="workloads for training and inference, seeds for sweep")
    parser.add_argument("--chart", help="where to draw the training results, such as docs/training-speed.svg")
    arguments = parser.parse_args()
    for section in [arguments.section] if arguments.section else SECTIONS + SCRIPTS:
        if section in SCRIPTS:
            subprocess.run([sys.executable, "-m", f"benchmarks.{section}"], check=True)
        else:
            options = {"chart": arguments.chart} if section == "training" else {}
            importlib.import_module(f"benchmarks.{section}").main(*[arguments.cases] * bool(arguments.cases), **options)

"""Checks flatgrad on other platforms: python -m tests.platforms --help"""

import argparse
import shutil
import sys

from tests.platforms import machines, wheels

X86_ONLY = ["other_vector_widths", "bfloat16"]
POSIX_ONLY = ["fork", "full_disk", "read_only_install"]
KERNELS = "tests/backends/cpu"
FILES, CACHE = "tests/reliability/test_platforms.py", "tests/reliability/test_kernel_cache.py"
THREADS, COMMANDS = "tests/reliability/test_threads_and_processes.py", "tests/cli/test_predict.py"
CORE = ["tests/core", "tests/network", "tests/data", "tests/tables", "tests/sklearn", "tests/cli/test_ensemble.py"]
READERS = ["tests/reliability/test_data_limits.py", "tests/cli/test_sources.py", "tests/formats/keras"]
ANY_PYTORCH = "tests/torch/test_step.py::test_any_declared_pytorch_trains_compiled_or_not"
SAMPLE = [
    f"{CACHE}::test_a_second_process_trains_without_compiling",
    f"{CACHE}::test_damaged_entries_are_compiled_again",
    f"{COMMANDS}::test_columns_are_matched_by_name",
    f"{COMMANDS}::test_a_failed_run_leaves_the_earlier_output",
    f"{COMMANDS}::test_a_model_without_metadata_takes_columns_in_order_and_its_normalizer",
]
"""Under QEMU, each new process and each compilation takes ten to twenty times as long."""
SIDE_BY_SIDE = ["-n", "auto"]
TESTS = {
    "arm": [*SIDE_BY_SIDE, *SAMPLE, FILES, THREADS, KERNELS],
    "apple": [*SIDE_BY_SIDE, KERNELS],
    "windows": [FILES, CACHE, THREADS, COMMANDS, KERNELS],
    "oldest": [*SIDE_BY_SIDE, *CORE, *READERS, FILES, CACHE, COMMANDS, KERNELS, ANY_PYTORCH],
    "native": [*CORE, FILES, CACHE, THREADS, COMMANDS, KERNELS],
}


def selection(name):
    left_out = X86_ONLY + POSIX_ONLY * (name == "windows" or sys.platform == "win32")
    return [*TESTS[name], "-k", f"not ({' or '.join(left_out)})"]


def exchange(others):
    """Each machine, this one included, trains models and predicts with those of all the rest."""
    shutil.rmtree(folder := machines.BUILD / "models", ignore_errors=True)
    return not any(
        machine.run("-m", "tests.platforms.exchange", action, folder.relative_to(machines.ROOT), machine.name)
        for action in ("train", "check")
        for machine in (machines.native(), *others)
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.platforms")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in {"test": "run the tests, then exchange models", "exchange": "only exchange models"}.items():
        commands.add_parser(name, help=text).add_argument("platforms", nargs="+", choices=TESTS)
    python = commands.add_parser("python", help="run a platform's Python, as in: python arm -m pytest FILE")
    python.add_argument("platforms", nargs=1, choices=TESTS)
    python.add_argument("arguments", nargs=argparse.REMAINDER)
    commands.add_parser("wheels", help="check that no platform needs a compiler to install")
    options = parser.parse_args()
    if options.command == "wheels":
        return not wheels.check()
    chosen = [getattr(machines, name)() for name in options.platforms]
    if options.command == "python":
        return chosen[0].run(*options.arguments)
    codes = [
        machine.run("-m", "pytest", "-q", "--tb=short", "--thorough", *selection(machine.name))
        for machine in chosen
        if options.command == "test"
    ]
    others = [machine for machine in chosen if machine.name != "native"]
    return (bool(others) and not exchange(others)) or any(codes)


if __name__ == "__main__":
    sys.exit(int(main()))

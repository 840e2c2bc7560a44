"""A small network with data for it, and ways to run code in another process."""

import os
import subprocess
import sys
import textwrap
import traceback

import numpy as np

import flatgrad as fg
from tests.support import ROOT

_rng = np.random.default_rng(0)
X, Y = _rng.integers(0, 2, size=(40, 4)).astype(np.float32), _rng.integers(3, size=40)

WIDE_X = _rng.normal(size=(64, 256)).astype(np.float32)
"""Enough work for `wide_network` to share among threads."""


def network(**options):
    options = {"updater": fg.Adam(0.01), "seed": 0, "input_shape": (4,)} | options
    return fg.MultiLayerNetwork([fg.Dense(8, "relu"), fg.Output(3)], **options)


def wide_network(threads=2):
    layers = [fg.Dense(256, "relu"), fg.Output(3)]
    return fg.MultiLayerNetwork(layers, input_shape=(256,), updater=fg.Adam(0.01), seed=0, threads=threads)


def snapshot(net):
    """All that training changes, in a form that compares with ==."""
    return net.to_numpy(net.params).tobytes(), net.to_numpy(net.updater.state).tobytes(), net.iteration


def start_python(code, *, cwd=ROOT, **environment):
    """A fresh interpreter with this module's names imported. A variable set to None is removed."""
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}"} | environment
    source = "from tests.reliability.support import *\n" + textwrap.dedent(code)
    return subprocess.Popen(
        [sys.executable, "-c", source],
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What a process printed. It must end well, and within a time that only a hang exceeds."""
    try:
        printed, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return printed.strip()


def run_python(code, **options):
    return output_of(start_python(code, **options))


def fork(function):
    """Run `function` in a child process, which exits with 0 unless it raises. Returns the child's id."""
    if child := os.fork():
        return child
    try:
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

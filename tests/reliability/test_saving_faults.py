"""Whatever happens during a save, a whole model remains."""

import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import flatgrad as fg
from tests.reliability.support import WIDE_X, X, Y, exit_code, fork, network, run_python, snapshot, wide_network

LABELS = np.zeros(len(WIDE_X))


def keep_saving(net, checkpoint):
    while True:
        fg.save(net, checkpoint.paths[0])


def keep_training(net, checkpoint):
    net.fit(X, Y, epochs=10**9, callbacks=[checkpoint])


def kill_during(activity):
    """Kill a child at a random moment of its first few saves, 100 times. Prints how many died in the middle of one."""
    net, moments, (waiting, ready) = network(threads=1), random.Random(0), os.pipe()
    for _ in range(100):
        checkpoint, started = fg.Checkpoint(".", every_steps=1, keep=1), time.perf_counter()
        net.fit(X, Y, max_steps=1, callbacks=[checkpoint])
        duration = min(time.perf_counter() - started, 0.02)

        def in_child(checkpoint=checkpoint):
            signal.alarm(120)
            os.write(ready, b".")
            activity(net, checkpoint)

        child = fork(in_child)
        os.read(waiting, 1)
        time.sleep(moments.uniform(0, 3 * duration))
        os.kill(child, signal.SIGKILL)
        assert exit_code(child) == -signal.SIGKILL
        assert fg.Checkpoint.latest(".")
        for path in Path().glob("*.zip"):
            loaded = fg.load(path)
            assert loaded.iteration > net.iteration or snapshot(loaded) == snapshot(net)
            path.unlink()
    print(len(list(Path().glob(".*.tmp"))))


@pytest.mark.parametrize("activity", ["keep_saving", "keep_training"])
@pytest.mark.thorough
def test_kill_9_always_leaves_a_loadable_model(activity, tmp_path):
    code = f"from tests.reliability.test_saving_faults import *\nkill_during({activity})"
    assert int(run_python(code, cwd=tmp_path)) > 0


def save_on_full_disks():
    net = wide_network(threads=1)
    net.fit(WIDE_X, LABELS)
    fg.save(net, path := Path("model.zip"))
    earlier = path.read_bytes()
    net.fit(WIDE_X, LABELS)
    fg.save(net, "sized.zip")
    needed, (_, hard_limit) = os.path.getsize("sized.zip"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, 10, 5000, needed // 2, needed - 2000, needed - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard_limit))
        with pytest.raises(fg.FlatgradError, match=r"Cannot write 'model\.zip'"):
            fg.save(net, path)
        assert path.read_bytes() == earlier
    print(sorted(os.listdir()))


def test_a_full_disk_leaves_the_earlier_file_whole_and_no_draft(tmp_path):
    code = "from tests.reliability.test_saving_faults import *\nsave_on_full_disks()"
    assert run_python(code, cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1) == "['model.zip', 'sized.zip']"

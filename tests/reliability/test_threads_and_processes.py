"""Networks among the threads and processes of a larger program."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from tests.reliability.support import WIDE_X, X, Y, network, run_python, snapshot, wide_network


def test_predict_from_several_threads_at_once():
    nets = [wide_network(), wide_network()]
    jobs = [(nets[i % 2], WIDE_X[i % 7 :][: 40 + i % 3]) for i in range(300)]
    expected = [net.predict(x) for net, x in jobs]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda job: job[0].predict(job[1]), jobs))
    assert all(map(np.array_equal, results, expected))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_independent_and_goes_on_as_the_original_does(clone, backend):
    net = network(backend=backend)
    net.fit(X, Y, batch_size=8, max_steps=3)
    before, twin = snapshot(net), clone(net)
    twin.fit(X, Y, batch_size=8, epochs=2)
    assert snapshot(net) == before
    net.fit(X, Y, batch_size=8, epochs=2)
    assert snapshot(net) == snapshot(twin)


def test_a_pickle_taken_during_training_is_a_state_that_training_passed_through():
    net, replay, pickles, y = wide_network(), wide_network(), [], np.arange(64) % 3
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(net.fit, WIDE_X, y, batch_size=64, epochs=200)
        while not training.done() and len(pickles) < 20:
            pickles.append(pickle.dumps(net))
            threading.Event().wait(0.005)
        training.result()
    for twin in map(pickle.loads, pickles):
        replay.fit(WIDE_X, y, batch_size=64, epochs=twin.iteration - replay.iteration)
        assert snapshot(twin) == snapshot(replay)


def test_a_spawned_process_predicts_the_same():
    net = wide_network()
    expected = net.predict(WIDE_X)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        np.testing.assert_array_equal(process.submit(net.predict, WIDE_X).result(), expected)


def test_a_fork_works_while_the_parents_threads_are_in_the_middle_of_a_run():
    codes = run_python("""
        import signal, threading, warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        net, is_over = wide_network(), threading.Event()
        expected = net.predict(WIDE_X)

        def keep_predicting():
            while not is_over.is_set():
                assert np.array_equal(net.predict(WIDE_X), expected)

        def in_child():
            signal.alarm(120)
            assert np.array_equal(net.predict(WIDE_X), expected)
            assert np.array_equal(wide_network().predict(WIDE_X), expected)
            assert threading.active_count() == 2

        threading.Thread(target=keep_predicting).start()
        print({exit_code(fork(in_child)) for _ in range(8)})
        is_over.set()
    """)
    assert codes == "{0}"


def test_dropped_networks_leave_no_threads_even_without_a_collection():
    counts = run_python("""
        import gc, threading
        gc.disable()
        nets = [wide_network(threads=3) for _ in range(3)]
        [net.fit(WIDE_X, np.zeros(64), batch_size=64) for net in nets]
        workers = threading.enumerate()[1:]
        del nets
        [worker.join(60) for worker in workers]
        print(len(workers), threading.active_count())
    """)
    assert counts == "2 1"


def test_a_process_that_may_start_no_threads_computes_alone(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    np.testing.assert_array_equal(wide_network(threads=7).predict(WIDE_X), wide_network(threads=1).predict(WIDE_X))


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_trains():
    printed = run_python("""
        import threading, time
        net = wide_network()
        threading.Thread(target=net.fit, args=(WIDE_X, np.zeros(64)), kwargs={"epochs": 10**9}, daemon=True).start()
        while net.iteration < 10:
            time.sleep(0.01)
        print("done")
    """)
    assert printed == "done"

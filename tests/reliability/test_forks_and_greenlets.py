"""In a server that forks, uses gevent or bans executable memory, a prediction works or raises."""

import sys

import pytest

from tests.reliability.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

FORKS = """
        import signal, warnings
        warnings.filterwarnings("ignore", ".*fork")

        def in_child(function):
            return exit_code(fork(lambda: (signal.alarm(120), function())))
"""


def test_a_table_model_in_a_forked_child():
    printed = run_python(f"""{FORKS}
        import polars as pl, pytest
        from flatgrad.tables.reading.columns import CategoryColumn, DateColumn, NumberColumn, TextColumn
        from flatgrad.tables.reading.encoder import TableEncoder
        from flatgrad.tables.reading.values import as_polars

        columns = [NumberColumn("area"), CategoryColumn("town", ["Oslo", "Rome"])]
        columns += [DateColumn("day", ["weekday"], None, 0), TextColumn("note", 4)]
        net = network(input_shape=(8,))
        net.metadata |= TableEncoder(columns, ["kind"], []).to_metadata() | {{"class_names": ["a", "b", "c"]}}
        row = {{"area": 0.5, "town": "Rome", "day": "2024-05-17", "note": "a flat with a view"}}

        def predict(table):
            return fg.predict_table(net, table, probabilities=True).rows()

        def works():
            assert predict([row] * 40)[-1][1:] == pytest.approx(expected[0][1:], rel=1e-5)

        def works_after_its_own_query():
            pl.LazyFrame([row]).select(pl.len()).collect()
            works()

        def refuses():
            assert predict(row) == predict(frame) == predict(row | {{"area": "0.5", "day": "17.5.2024"}}) == expected
            for call in (lambda: predict([row] * 40), lambda: predict(row | {{"area": "0,5"}}), lambda: as_polars(row)):
                with pytest.raises(fg.UnsupportedError, match="spawn"):
                    call()

        expected = predict(row)
        print(in_child(works), in_child(works_after_its_own_query))  # one row has started none of Polars' threads
        frame = pl.LazyFrame([row]).filter(pl.col("area") > 0).collect()
        print(in_child(refuses))
        works()
        print(in_child(refuses))
    """)
    assert printed.split() == ["0"] * 4


def test_a_fork_in_the_middle_of_another_threads_time_loop():
    printed = run_python(f"""{FORKS}
        import threading
        net = fg.MultiLayerNetwork([fg.LSTM(64), fg.RnnOutput(3)], input_shape=(4, 500), threads=2)
        x, is_over = np.random.default_rng(0).normal(size=(32, 4, 500)).astype(np.float32), threading.Event()
        expected = net.predict(x)

        def keep_predicting():
            while not is_over.is_set():
                net.predict(x)

        def predict():
            assert np.array_equal(net.predict(x), expected)

        threading.Thread(target=keep_predicting).start()
        print({{in_child(predict) for _ in range(8)}})
        is_over.set()
    """)
    assert printed == "{0}"


def test_the_torch_backend_in_a_forked_child():
    pytest.importorskip("torch", reason="PyTorch is not installed")
    printed = run_python(f"""{FORKS}
        import torch
        torch.set_num_threads(2)
        net, x = wide_network(None).copy(backend="torch"), np.tile(WIDE_X, (8, 1))
        expected = net.predict(x)

        def predict():
            np.testing.assert_allclose(net.predict(x), expected, atol=1e-5)
            assert torch.get_num_threads() == 2

        print(in_child(predict))
    """)
    assert printed == "0"


def test_greenlets_predict_and_train():
    """As under `gunicorn --preload -k gevent`, whose workers are forked and then patched."""
    pytest.importorskip("gevent", reason="gevent is not installed")
    printed = run_python(f"""{FORKS}
        import gevent, gevent.monkey
        nets, alone = [wide_network(threads=3)], wide_network(threads=1)
        nets[0].predict(WIDE_X)
        if worker := os.fork():
            sys.exit(exit_code(worker))
        signal.alarm(120)
        gevent.monkey.patch_all(ssl=False)
        nets.append(wide_network(threads=4))
        jobs = [gevent.spawn(net.predict, WIDE_X) for net in nets * 3]
        print(all(np.array_equal(job.get(), alone.predict(WIDE_X)) for job in jobs))
        for net in (*nets, alone):
            gevent.spawn(net.fit, WIDE_X, np.zeros(64), batch_size=64).get()
        print(all(snapshot(net) == snapshot(alone) for net in nets), flush=True)
        print(in_child(lambda: nets[1].predict(WIDE_X[:3])))
    """)
    assert printed.split() == ["True", "True", "0"]


def test_under_a_ban_on_executable_memory_loaded_kernels_run_and_new_ones_are_refused():
    printed = run_python("""
        import ctypes
        expected = (net := network()).predict(X)
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
            from unittest import mock  # before Linux 6.3, only the system's refusal can be imitated
            mock.patch("ctypes.CDLL", return_value=mock.Mock(**{"mprotect.return_value": -1})).start()
        try:
            net.fit(X, Y)
        except fg.UnsupportedError as error:
            print(error)
        assert np.array_equal(net.predict(X), expected)
    """)
    assert "MemoryDenyWriteExecute" in printed

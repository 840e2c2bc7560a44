import weakref

import numpy as np

import flatgrad as fg
from flatgrad.core.garbage import collector_paused
from flatgrad.data.rows import map_arrays


def test_what_a_change_refers_to_goes_without_a_collection():
    chunk = np.arange(6.0)
    alive = weakref.ref(chunk)
    with collector_paused():
        batch = map_arrays(lambda rows, chunk=chunk: chunk[rows], fg.Batch({"x": np.array([4])}, np.array([1])))
        del chunk
        assert alive() is None
    assert (batch[0]["x"].tolist(), batch[1].tolist()) == ([4], [1])

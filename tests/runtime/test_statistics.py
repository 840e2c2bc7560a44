"""Batch statistics under summed gradients, small batches and workers."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flatgrad as fg
from flatgrad.distributed.chunks import Preparation
from flatgrad.distributed.shard import Shard
from flatgrad.distributed.sizing import make_plan

rng = np.random.default_rng(0)
X, Y = rng.normal(3, 0.2, size=(640, 2)).astype(np.float32), np.arange(640) % 2


def network():
    return fg.MultiLayerNetwork([fg.BatchNormalization(use_log_std=False), fg.Output(2)], (2,), seed=0)


def summed(net, cuts):
    total = np.zeros_like(net.params)
    for x, y in zip(np.split(X, cuts), np.split(Y, cuts), strict=True):
        net.compute_gradients(x, y)
        total += net.gradients
    return total


def assert_moved(net, share=1.0):
    np.testing.assert_allclose(net.param_table["0_mean"][0], share * 0.1 * X.mean(0), rtol=1e-5)


@pytest.mark.parametrize("cuts", [1, 40, [600, 630]])
@pytest.mark.parametrize(("factor", "batch_size"), [(1, 640), (1 / 40, 16), (1 / 640, 1), (1, 1)])
def test_summed_gradients_move_the_statistics_as_one_batch_does(cuts, factor, batch_size):
    net = network()
    net.apply_gradients(factor * summed(net, cuts), batch_size)
    assert_moved(net)
    assert net.param_table["0_var"][0] == pytest.approx(0.9 + 0.1 * X.var(0), abs=1e-3)


@pytest.mark.parametrize(("cuts", "batches"), [(20, None), (40, 40), (1, 1)])
def test_gradients_from_another_network(cuts, batches):
    net = network()
    net.apply_gradients(summed(network(), cuts), 640, batches=batches)
    assert_moved(net)


def test_a_gradient_that_is_not_used_leaves_no_trace():
    net, fitted = network(), network()
    net.compute_gradients(X[:16] + 5, Y[:16])
    net.compute_gradients(X, Y)
    net.apply_gradients(batch_size=len(X))
    fitted.train_batch(X, Y)
    np.testing.assert_allclose(net.params, fitted.params, rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 2])
def test_batches_that_pass_no_gradient_are_refused(rows):
    net = network()
    with pytest.raises(fg.DataError, match=f"batch of {rows}"):
        net.fit(X, Y, batch_size=rows)
    assert net.iteration == 0


def test_a_loaders_last_batch_may_have_two_rows():
    assert len(network().fit([(X[:32], Y[:32]), (X[:2], Y[:2])], epochs=2).scores) == 4


def test_one_row_has_no_gradient_in_training_mode():
    net = network()
    for call in (net.compute_gradients, net.backpropagate):
        with pytest.raises(fg.DataError, match="batch of 1"):
            call(X[:1], [[0, 1]])
    net.compute_gradients(X[:1], Y[:1], training=False)
    fg.MultiLayerNetwork([fg.Frozen(fg.BatchNormalization()), fg.Output(2)], (2,)).train_batch(X[:1], Y[:1])


def test_small_batches_leave_no_smaller_one_over():
    assert len(network().fit(X[:10], Y[:10], batch_size=4).scores) == 2


@given(st.integers(40, 300), st.integers(1, 4), st.integers(4, 9), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_no_worker_gets_a_tiny_last_batch(rows, workers, size, frequency, rounds_per_block, shuffle):
    net, x = network(), np.arange(rows, dtype=np.float32)[:, None].repeat(2, 1)
    preparation = Preparation(net)
    chunk = preparation.chunk(fg.Batch(x, Y[:rows]), whole=False)
    options = {"workers": workers, "batch_items": size, "frequency": frequency, "shuffle": shuffle}
    plan = dataclasses.replace(
        make_plan(net, preparation.statistics(chunk), **options), rounds_per_block=rounds_per_block
    )
    seen = []
    for worker in range(workers):
        share = Shard(plan, worker, (entry for entry in plan.deal(chunk, 0) if entry[0] % workers == worker))
        batches, done = zip(*share.batches(0, 0), strict=True)
        assert (len(done), done[-1]) == (plan.steps(rows), rows)
        assert [later for _, later in share.batches(0, done[0])] == list(done[1:])
        seen += [batch["x/input"][:, 0] for batch in batches]
        share.close()
    assert min(map(len, seen)) >= max(size / 2, 3)
    assert sorted(np.concatenate(seen)) == list(range(rows))

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flatgrad as fg
from flatgrad.distributed.chunks import DatasetStatistics, enlarged
from flatgrad.distributed.plan import WorkPlan, assemble
from flatgrad.distributed.sizing import make_plan


def visits(plan, epoch=0, cuts=()):
    """For each round, the numbers of the items that each worker gets."""
    parts = defaultdict(list)
    for items in np.split(np.arange(plan.items), cuts):
        for part, dealt in plan.deal({"item": items}, items[0]):
            parts[part].insert(0, dealt)
    return [
        [
            plan.select(assemble(parts[part]), worker, epoch, round_)["item"].tolist() if parts[part] else []
            for worker, part in enumerate(plan.parts_of(round_.block))
        ]
        for round_ in plan.rounds(epoch)
    ]


small = st.integers(1, 5)


@given(st.builds(WorkPlan, st.integers(1, 300), small, small, small, small, st.none() | st.integers(-9, 9)))
def test_an_epoch_visits_every_item_once_in_even_shares(plan):
    rounds = visits(plan)
    assert sorted(item for shares in rounds for share in shares for item in share) == list(range(plan.items))
    for shares, round_ in zip(rounds, plan.rounds(0), strict=True):
        sizes = list(map(len, shares))
        assert sum(sizes) == round_.items
        assert max(sizes) <= min(min(sizes) + 1, plan.batch_items * plan.frequency)


def test_the_shuffle_depends_on_seed_and_epoch_but_not_on_the_chunks():
    plan = WorkPlan(100, 2, 5, 2, 2, shuffle_seed=7)
    assert visits(plan) == visits(plan, cuts=[1, 40, 77])
    assert visits(plan) != visits(plan, epoch=1)
    assert visits(plan) != visits(WorkPlan(100, 2, 5, 2, 2, shuffle_seed=8))


@pytest.mark.parametrize("is_marked", [lambda item: item < 4096, lambda item: item % 2], ids=["sorted", "alternating"])
def test_ordered_classes_are_mixed_into_every_share(is_marked):
    shares = np.array(visits(WorkPlan(8192, 4, 32, 8, shuffle_seed=0)))
    assert np.abs(is_marked(shares).mean(-1) - 0.5).max() < 0.125  # four standard deviations


def test_small_chunks_are_joined_in_order():
    chunks = ({"item": items} for items in np.split(np.arange(10), 5))
    assert [chunk["item"].tolist() for chunk in enlarged(chunks, 32)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def planned(items, *, row_bytes=4, multiply_adds=100, frequency=None):
    net = fg.MultiLayerNetwork([fg.Output(10)], (9,), seed=0)
    statistics = DatasetStatistics(items, items * row_bytes, items * multiply_adds)
    return make_plan(net, statistics, workers=4, batch_items=32, frequency=frequency, shuffle=True)


def test_default_rounds_are_long_for_quick_steps_and_bounded_by_epoch_and_memory():
    assert planned(128_000).frequency == 1000
    assert planned(10**8).frequency > 100_000
    assert 5 < planned(10**8, multiply_adds=10**8).frequency < 50
    assert planned(10**8, row_bytes=4096).frequency * 32 * 4096 <= 64 << 20


def test_short_rounds_share_a_block():
    plan = planned(10**6, row_bytes=400, frequency=1)
    assert plan.frequency == 1
    assert plan.n_blocks < 30


def test_no_data_and_oversized_rounds_are_errors():
    with pytest.raises(fg.DataError, match="no rows"):
        planned(0)
    with pytest.raises(fg.ConfigurationError, match="Lower averaging_frequency"):
        planned(10**8, row_bytes=4096, frequency=10**5)

"""Workers go by the ages of the updater state, and by schedules that began with a transfer."""

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.distributed.plan import WorkPlan
from tests.distributed import test_averaging

X, Y = test_averaging.rows(24)


def averaged(net):
    """Every round is tried twice on one replica, as after a lost task."""
    test_averaging.fit(net, [(X, Y)], WorkPlan(len(X), 1, 8, 2), epochs=2, attempts=2)


def shared(net):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    from tests.distributed.threads import fit

    fit(net, (X, Y), 2, 4, epochs=2, seconds=0)


@pytest.mark.parametrize("counts", [{}, {"iteration": 0, "epoch": 0}], ids=["counting on", "starting over"])
@pytest.mark.parametrize("fit", [averaged, shared])
def test_a_new_head_trains_on_workers_as_on_one_machine(fit, counts):
    source = test_averaging.classifier(fg.Adam(0.01), threads=1)
    source.fit(X, Y, epochs=100)
    transfer = fg.Transfer(source).replace(-1, fg.Output(3)).configure(updater=fg.Adam(fg.CosineSchedule(0.01, 8)))
    net, alone = transfer.build(**counts), transfer.build(**counts)
    fit(net)
    alone.fit(X, Y, epochs=2, batch_size=8, shuffle=False)
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-9, atol=1e-12)
    assert net.updater.ages == {"0_W": 106, "0_b": 106, "1_W": 6, "1_b": 6}

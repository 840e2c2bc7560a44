import pytest

from flatgrad.backends.cpu.autotuner import ThreadAutotuner


def share_of_calls(teamwork, shared, alone, calls=640, steps=100):
    choices = []
    for _ in range(calls):
        choices.append(teamwork.shares)
        teamwork.record(steps * (shared if teamwork.shares else alone), steps)
    return sum(choices) / calls


@pytest.mark.parametrize(
    ("shared", "alone", "expected"), [(1e-4, 1.05e-4, 62 / 64), (2e-4, 1e-4, 2 / 64), (5e-3, 1e-3, 1)]
)
def test_it_keeps_to_the_faster_way(shared, alone, expected):
    assert share_of_calls(ThreadAutotuner(), shared, alone) == pytest.approx(expected, abs=0.01)


def test_very_short_calls_are_seldom_spent_on_trials():
    assert share_of_calls(ThreadAutotuner(), shared=3e-5, alone=2e-5, calls=10_000, steps=1) < 0.005


def test_a_clear_lead_of_sharing_is_seldom_tested_but_can_still_be_lost():
    teamwork = ThreadAutotuner()
    assert share_of_calls(teamwork, shared=1e-4, alone=2e-4, calls=5000) > 0.99
    share_of_calls(teamwork, shared=4e-4, alone=2e-4)
    assert share_of_calls(teamwork, shared=4e-4, alone=2e-4) < 0.05


def test_a_drift_in_the_speed_of_the_cores_does_not_mislead_it():
    teamwork = ThreadAutotuner()
    shares = [share_of_calls(teamwork, 1e-4 * slowness, 1.2e-4 * slowness, calls=100) for slowness in [1, 1.5] * 10]
    assert sum(shares) / len(shares) > 0.9


def test_it_follows_a_change_in_the_machine():
    teamwork = ThreadAutotuner()
    share_of_calls(teamwork, shared=9e-4, alone=2e-4)
    share_of_calls(teamwork, shared=1e-4, alone=2e-4)
    assert share_of_calls(teamwork, shared=1e-4, alone=2e-4) > 0.95

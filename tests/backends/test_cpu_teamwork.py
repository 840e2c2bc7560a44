import pytest

from flatgrad.backends.cpu.teamwork import Teamwork


def share_of_calls(teamwork, shared, alone, calls=640):
    choices = []
    for _ in range(calls):
        choices.append(teamwork.shares)
        teamwork.record(shared if teamwork.shares else alone)
    return sum(choices) / calls


@pytest.mark.parametrize(
    ("shared", "alone", "expected"), [(1e-4, 2e-4, 62 / 64), (2e-4, 1e-4, 2 / 64), (5e-3, 1e-3, 1)]
)
def test_it_keeps_to_the_faster_way(shared, alone, expected):
    assert share_of_calls(Teamwork(), shared, alone) == pytest.approx(expected, abs=0.01)


def test_it_follows_a_change_in_the_machine():
    teamwork = Teamwork()
    share_of_calls(teamwork, shared=9e-4, alone=2e-4)
    share_of_calls(teamwork, shared=1e-4, alone=2e-4)
    assert share_of_calls(teamwork, shared=1e-4, alone=2e-4) > 0.95

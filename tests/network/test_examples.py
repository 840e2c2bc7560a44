"""The examples of whole jobs with `fit`."""

import re
import runpy

from tests.support import ROOT


def figures(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [float(number) for number in re.findall(r"\d+\.\d+", capsys.readouterr().out)]


def test_the_forecaster_nears_the_noise_and_knows_its_error(capsys):
    error, of_no_change, inside = figures("streaming_forecaster.py", capsys)
    assert error < 0.18 < of_no_change  # the noise alone gives 0.2 * sqrt(2 / pi) = 0.16
    assert 86 < inside < 94


def test_both_heads_learn(capsys):
    *_, error, of_the_mean, accuracy = figures("two_heads.py", capsys)
    assert error < 0.6 * of_the_mean
    assert accuracy > 95

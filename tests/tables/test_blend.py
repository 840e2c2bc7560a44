"""The weights of an ensemble's recipes."""

import numpy as np
import pytest
from scipy.special import softmax

import flatgrad as fg
from flatgrad.tables.ensemble.merging import blend
from flatgrad.tables.ensemble.targets import TargetTransform


@pytest.mark.parametrize("classes", [2, 5])
def test_rows_without_a_mistake_leave_the_doubt_of_one_more_row(classes):
    y = np.arange(200) % classes
    logits = 200.0 * np.eye(classes)[y]
    (weight,) = blend([logits], fg.Batch(logits, y), TargetTransform.of(y, None, classes, None))
    assert 1 - softmax(weight * logits[0])[0] == pytest.approx((1 - 1 / classes) / 201, rel=0.1)

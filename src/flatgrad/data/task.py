"""What a model is to predict."""

from enum import StrEnum

MOST_NUMBERED_CLASSES = 20
"""A target of whole numbers with more different values than this is taken for a quantity."""


class Task(StrEnum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"

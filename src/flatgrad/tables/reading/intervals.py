"""Conformal prediction intervals, from the errors that a model made on rows that it had not seen."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from flatgrad.core.checks import check_number
from flatgrad.errors import ConfigurationError

_KEPT = 500


def error_quantiles(y: np.ndarray, answers: np.ndarray) -> list[list[float]]:
    """For each target, the sizes of its errors in order: all, or evenly spaced ones."""
    errors = np.sort(np.abs(y - answers), 0)
    return errors[np.linspace(0, len(errors) - 1, min(len(errors), _KEPT)).round().astype(int)].T.tolist()


def half_widths(metadata: Mapping[str, Any], coverage: float) -> np.ndarray:
    """For each target, how far an interval must reach to both sides to hold that share of new rows."""
    check_number("coverage", coverage, 0, below=1)
    if not (errors := metadata.get("findings", {}).get("errors")):
        raise ConfigurationError("Intervals need a table's default regression model, trained with rows held out.")
    rank = math.ceil((len(errors[0]) + 1) * coverage)
    return np.array([own[max(rank, 1) - 1] if rank <= len(own) else np.inf for own in errors])


def interval_columns(
    predicted: Mapping[str, np.ndarray], metadata: Mapping[str, Any], coverage: float
) -> dict[str, Any]:
    pairs = zip(predicted.items(), half_widths(metadata, coverage), strict=True)
    ends = (("low", -1), ("high", 1))
    return {f"{name} {end}": values + sign * reach for (name, values), reach in pairs for end, sign in ends}

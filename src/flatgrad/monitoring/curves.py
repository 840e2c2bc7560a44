"""The course of training as a few hundred points per curve, kept in `net.metadata` and so saved with the model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from flatgrad.errors import FormatError

if TYPE_CHECKING:
    from flatgrad.network.network import Network

METADATA_KEY = "training_curves"
MAX_POINTS = 400

Curve = list[tuple[float, float]]
"""Pairs of an iteration and a finite value."""


@dataclass
class Curves:
    """The training and validation scores, and the update-to-parameter ratio by parameter key."""

    score: Curve = field(default_factory=list)
    validation: Curve = field(default_factory=list)
    ratios: dict[str, Curve] = field(default_factory=dict)

    @classmethod
    def of(cls, net: Network) -> Curves:
        """A checked copy of the network's curves, which are empty if it has none."""
        import msgspec

        try:
            return msgspec.convert(net.metadata.get(METADATA_KEY, {}), cls)
        except msgspec.ValidationError as error:
            raise FormatError(
                f"The training curves are damaged: {error}. Delete net.metadata[{METADATA_KEY!r}] to do without them."
            ) from None

    def attach(self, net: Network) -> None:
        """Put these very lists into the metadata, so that a save at any time holds the points so far."""
        net.metadata[METADATA_KEY] = vars(self)


def add_point(curve: Curve, iteration: int, value: Any) -> None:
    """Append a point, unless JSON cannot hold it. A full curve is averaged down to half, evenly over its length."""
    if math.isfinite(value):
        curve.append((iteration, _rounded(value)))
    if len(curve) > MAX_POINTS:
        iterations, values = np.array(curve).T
        counts, edges = np.histogram(iterations, MAX_POINTS // 2)
        filled = counts > 0
        xs, ys = (np.histogram(iterations, edges, weights=w)[0][filled] / counts[filled] for w in (iterations, values))
        curve[:] = [(round(x), _rounded(y)) for x, y in zip(xs, ys, strict=True)]


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")

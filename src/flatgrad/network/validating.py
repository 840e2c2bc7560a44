"""Scores the validation data of a `fit`."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from flatgrad.data.batching import Batch, as_batch
from flatgrad.data.blocks import block_rows
from flatgrad.data.columns import has_frames
from flatgrad.data.fingerprints import fingerprint_of_batches
from flatgrad.data.normalizers import columns_of
from flatgrad.data.rows import cut
from flatgrad.errors import DataError
from flatgrad.metrics.choosing import Metric
from flatgrad.metrics.tracking import MetricTracker
from flatgrad.network.epochs import Validation
from flatgrad.network.preprocessing import Preprocessing
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.validation import Examples, InputValidator, count_labelled

_MOST_OUTPUTS = 1 << 24


def validation_of(
    engine: Engine,
    preprocessing: Preprocessing,
    validation_data: Any,
    normalize: bool,
    by_weight: bool = False,
    metrics: Sequence[Metric] = (),
) -> Validation:
    """The score is per example, or `by_weight` per unit of weight, as an epoch's is. Its pass gives the metrics too."""
    data, validator = preprocessing.data_for("validation_data", Batch(validation_data)), engine.validator
    tracker = MetricTracker(validator, metrics, normalize)

    def sums(examples: Examples) -> tuple[float, float]:
        loss = weight = 0.0
        for part in _in_parts(examples, validator, tracker.watched):
            weights = (array for port, array in part.items() if by_weight and port.startswith("sample_weight/"))
            seen = engine.observations(part, tracker.watched)
            tracker.add(seen, own := float(np.sum(next(weights, count_labelled(part)), dtype=float)))
            loss, weight = loss + float(seen["loss"].sum(dtype=float)), weight + own
        return loss, weight

    checked = None
    if isinstance(data, Iterator):
        data = copied(map(as_batch, data))
    elif isinstance(data, Batch) and block_rows(data, validator.dtype, is_copied=normalize) is None:
        checked = preprocessing.labelled(data, normalize)
        if not validator.column_names and (has_frames(data) or columns_of(validator.normalizer)):
            checked = None  # training has yet to settle the columns' order

    def work(batch: Batch) -> tuple[float, float]:
        return sums(preprocessing.labelled(batch, normalize))

    def score() -> float:
        tracker.reset()
        with engine.state.lock:
            parts = [sums(checked)] if checked else preprocessing.over_blocks(data, work, is_copied=normalize)
            if not parts:
                raise DataError("validation_data gave no batches. Give at least one, after every epoch.")
            loss, weight = np.sum(parts, axis=0)
            if not weight:
                raise DataError("The weights of validation_data are all 0. Give some example a weight.")
            return float(loss / weight) + engine.penalty()

    return Validation(
        score, partial(fingerprint_of_batches, [data] if isinstance(data, Batch) else data), tracker.figures
    )


def deferred(build: Callable[[], Validation]) -> Validation:
    """Built at its first use, which is after the training data has been checked."""
    built = cache(build)
    return Validation(lambda: built().score(), lambda: built().fingerprint(), lambda: built().metrics())


def _in_parts(examples: Examples, validator: InputValidator, watched: tuple[str, ...]) -> Iterable[Examples]:
    """Outputs can be far larger than their data, as with a vocabulary at every step."""
    if not watched or validator.graph.changes_batch:
        return [examples]
    shapes = validator.shapes(examples)
    return cut(examples, max(_MOST_OUTPUTS // sum(math.prod(shapes[name]) for name in watched), 1))


def copied(batches: Iterable[Batch]) -> list[Batch]:
    """A generator's batches, to be read again. It may refill its buffers."""
    return [copy.deepcopy(batch) for batch in batches]

"""Scores the validation data of a `fit`."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from flatgrad.data.batching import Batch, as_batch
from flatgrad.data.blocks import block_rows
from flatgrad.data.columns import has_frames
from flatgrad.data.fingerprints import fingerprint_of_batches
from flatgrad.data.normalizers import columns_of
from flatgrad.errors import DataError
from flatgrad.network.epochs import Validation
from flatgrad.network.preprocessing import Preprocessing
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.validation import Examples, count_labelled


def validation_of(
    engine: Engine, preprocessing: Preprocessing, validation_data: Any, normalize: bool, by_weight: bool = False
) -> Validation:
    """The score is per example, or `by_weight` per unit of weight, as an epoch's is."""
    data, validator = preprocessing.data_for("validation_data", Batch(validation_data)), engine.validator

    def sums(examples: Examples) -> tuple[float, float]:
        rows = count_labelled(examples)
        weights = (array for port, array in examples.items() if by_weight and port.startswith("sample_weight/"))
        return engine.loss(examples) * (rows if engine.state.minibatch else 1), np.sum(next(weights, rows), dtype=float)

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
        with engine.state.lock:
            parts = [sums(checked)] if checked else preprocessing.over_blocks(data, work, is_copied=normalize)
            if not parts:
                raise DataError("validation_data gave no batches. Give at least one, after every epoch.")
            loss, weight = np.sum(parts, axis=0)
            if not weight:
                raise DataError("The weights of validation_data are all 0. Give some example a weight.")
            return float(loss / weight) + engine.penalty()

    return Validation(score, partial(fingerprint_of_batches, [data] if isinstance(data, Batch) else data))


def copied(batches: Iterable[Batch]) -> list[Batch]:
    """A generator's batches, to be read again. It may refill its buffers."""
    return [copy.deepcopy(batch) for batch in batches]

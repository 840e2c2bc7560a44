"""How long rounds and how large blocks are. It goes by estimates: with measured times, no two runs would be equal."""

import math

import numpy as np

from flatgrad.distributed.chunks import DatasetStatistics
from flatgrad.distributed.plan import WorkPlan
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.network.network import Network
from flatgrad.runtime.statistics import check_sample, last_batch, values_per_row

# A typical core and cluster. Being wrong by a factor of two costs little.
_SECONDS_PER_STEP = 5e-6
_SECONDS_PER_PARAMETER_UPDATE = 5e-10
_MULTIPLY_ADDS_PER_SECOND = 5e10
_SECONDS_PER_ROUND = 0.3
_MODEL_BYTES_PER_SECOND = 2.5e7

_WORK_PER_OVERHEAD = 10
_SMALL_PART_BYTES = 4 << 20
_LARGE_PART_BYTES = 64 << 20
_MAX_PART_BYTES = 1 << 30


def make_plan(
    net: Network, statistics: DatasetStatistics, *, workers: int, batch_items: int, frequency: int | None, shuffle: bool
) -> WorkPlan:
    """The plan for batches of `batch_items` items and rounds of `frequency` batches, or of a suitable number."""
    batch_bytes = _batch_bytes(statistics, batch_items)
    epoch_steps = math.ceil(statistics.items / (workers * batch_items))
    if frequency is None:
        steps = _steps_worth_a_round(net, batch_items * statistics.multiply_adds / statistics.items)
        rounds = max(1, epoch_steps // steps, math.ceil(epoch_steps * batch_bytes / _LARGE_PART_BYTES))
        frequency = math.ceil(epoch_steps / rounds)
    frequency = min(frequency, epoch_steps)
    round_bytes = frequency * batch_bytes
    if round_bytes > _MAX_PART_BYTES:
        raise ConfigurationError(
            f"A worker's data for one round must fit in {_MAX_PART_BYTES >> 20} MiB, but {frequency} batches take "
            f"{round_bytes / 2**20:.0f} MiB. Lower averaging_frequency or batch_size."
        )
    # A round reads a whole part, so parts are small; but not so small that short rounds make a great many.
    rounds_per_block = max(1, int(_SMALL_PART_BYTES / round_bytes))
    seed, spare = net.seed if shuffle else None, _spare(net, statistics, workers, batch_items)
    return WorkPlan(statistics.items, workers, batch_items, frequency, rounds_per_block, seed, spare)


def sharing_plan(
    net: Network, statistics: DatasetStatistics, *, workers: int, batch_items: int, shuffle: bool
) -> WorkPlan:
    """The plan for gradient sharing, where a round is no more than the data that a worker holds in memory at once."""
    frequency = max(1, int(_LARGE_PART_BYTES / _batch_bytes(statistics, batch_items)))
    seed, spare = net.seed if shuffle else None, _spare(net, statistics, workers, batch_items)
    return WorkPlan(statistics.items, workers, batch_items, frequency, shuffle_seed=seed, spare=spare)


def _spare(net: Network, statistics: DatasetStatistics, workers: int, batch_items: int) -> int:
    """The rows of an odd last step, if some worker's share of them would join the batch before it in `fit`."""
    if statistics.row_layout is None:
        return 0
    row = {port: np.empty(shape) for port, shape in statistics.row_layout}
    per_row = values_per_row(net.graph, net.engine.validator.shapes(row))
    steps, rest = divmod(statistics.items, workers * batch_items)
    least = max(rest // workers, 1)
    if not net.graph.changes_batch:
        check_sample((batch_items if steps else least) * per_row)
    return rest if last_batch(steps * batch_items + least, batch_items, per_row) > batch_items else 0


def _batch_bytes(statistics: DatasetStatistics, batch_items: int) -> float:
    if not statistics.items:
        raise DataError("The training data has no rows. Give at least one example.")
    return batch_items * statistics.nbytes / statistics.items


def _steps_worth_a_round(net: Network, forward_multiply_adds: float) -> int:
    model_bytes = (net.n_params + len(net.updater.state)) * net.dtype.itemsize
    overhead = _SECONDS_PER_ROUND + model_bytes / _MODEL_BYTES_PER_SECOND
    passes = 3 * forward_multiply_adds / _MULTIPLY_ADDS_PER_SECOND  # the backward pass costs two forward ones
    step = _SECONDS_PER_STEP + passes + net.n_params * _SECONDS_PER_PARAMETER_UPDATE
    return math.ceil(_WORK_PER_OVERHEAD * overhead / step)

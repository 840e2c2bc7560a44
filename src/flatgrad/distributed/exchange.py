"""How the workers turn their gradients into one update, which all of them make."""

from typing import NamedTuple, Protocol

import numpy as np

from flatgrad.distributed.encoding import Message, count_words
from flatgrad.distributed.process_group import ProcessGroup, torch
from flatgrad.distributed.residuals import local_state_of, restore_local_state
from flatgrad.network.network import Network
from flatgrad.runtime.accumulation import running_statistics


class StepStatus(NamedTuple):
    """What a worker tells the others with each update. They all learn the sum, and so come to the same decisions.

    The first four are `score_sums`. The others count the workers that have more segments of this batch, whose time is
    up, and that have met a fault.
    """

    scores: float = 0
    weighted_scores: float = 0
    rows: float = 0
    batches: float = 0
    unfinished: float = 0
    late: float = 0
    faults: float = 0


class Exchange(Protocol):
    """One update is a call of `prepare`, `share` and `apply`.

    Attributes:
        sent_bytes: The size of this worker's last message.
    """

    sent_bytes: int

    def prepare(self, rows: int) -> None:
        """Make a message from the network's gradient of so many rows, which may be none."""

    def share(self, status: StepStatus) -> StepStatus:
        """Trade messages with the other workers."""

    def apply(self, rows: int) -> None:
        """Make and count the update. `rows` are those of all workers."""

    def local_state(self) -> np.ndarray | None:
        """What this worker would need to go on, beside the state that all have in common."""


class ExactExchange:
    """One all-reduce of the gradient, followed by the status. Running statistics take the mean, weighted by rows."""

    def __init__(self, net: Network, group: ProcessGroup) -> None:
        self._net, self._group = net, group
        self._gradients = torch.as_tensor(net.gradients)
        self._message = self._gradients.new_zeros(net.n_params + len(StepStatus._fields))
        self._sums, self._status = self._message.split([net.n_params, len(StepStatus._fields)])
        self._statistics = torch.from_numpy(running_statistics(net.graph)).to(group.device)
        self.sent_bytes = self._message.nbytes

    def prepare(self, rows: int) -> None:
        if not rows:
            self._sums.zero_()
            return
        self._sums.copy_(self._gradients)
        if len(self._statistics):
            self._sums[self._statistics] *= rows

    def share(self, status: StepStatus) -> StepStatus:
        self._status.copy_(torch.from_numpy(np.array(status, float)))
        self._group.all_reduce(self._message)
        return StepStatus(*self._status.tolist())

    def apply(self, rows: int) -> None:
        if len(self._statistics):
            self._sums[self._statistics] /= rows
        self._gradients.copy_(self._sums)
        self._net.apply_gradients(batch_size=rows, batches=1)

    def local_state(self) -> None:
        return None


class EncodedExchange:
    """Each worker runs an updater of its own and encodes the step. All subtract the sum of the messages.

    Running statistics are few, and could not follow the data by a threshold a step, so they travel as they are.
    """

    def __init__(self, net: Network, group: ProcessGroup, local_state: np.ndarray) -> None:
        self._net, self._group, self._encoder = net, group, restore_local_state(net, local_state)
        self._params, self._statistics = torch.as_tensor(net.params), running_statistics(net.graph)
        self._changes = np.zeros(len(self._statistics))
        self._message = Message(0, 0, np.zeros(0, np.int32))
        self._steps = np.zeros(net.n_params, net.dtype)
        self.sent_bytes = 0

    def prepare(self, rows: int) -> None:
        net = self._net
        steps = net.updater.update(net.gradients, rows) if rows else np.zeros(net.n_params, net.dtype)
        self._changes, steps[self._statistics] = rows * steps[self._statistics].astype(float), 0
        self._message = self._encoder.encode(steps, net.iteration)

    def share(self, status: StepStatus) -> StepStatus:
        own, group = self._message, self._group
        head = np.concatenate([[own.threshold, own.count], status, self._changes])
        heads = group.all_gather(head)
        thresholds, counts = heads[:, 0].tolist(), heads[:, 1].astype(int).tolist()
        words = np.zeros(count_words(max(counts), len(self._steps)), np.int32)  # all must send as much as the longest
        words[: len(own.words)] = own.words
        self._steps[:] = 0
        if len(words):
            for parts in zip(thresholds, counts, group.all_gather(words), strict=True):
                Message(*parts).add_to(self._steps)
        self.sent_bytes = head.nbytes + words.nbytes
        total, self._changes = np.split(heads[:, 2:].sum(axis=0), [len(status)])
        return StepStatus(*total.tolist())

    def apply(self, rows: int) -> None:
        self._steps[self._statistics] = self._changes / rows
        self._params -= torch.from_numpy(self._steps).to(self._params.device)
        self._net.engine.constrain()
        self._net.iteration += 1

    def local_state(self) -> np.ndarray:
        return local_state_of(self._net, self._encoder)

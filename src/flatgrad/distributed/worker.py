"""A worker's side of a round."""

from dataclasses import dataclass

import numpy as np

from flatgrad.distributed.averaging import Contribution, Snapshot
from flatgrad.distributed.chunks import WHOLE_BATCHES, Chunk, batches_in
from flatgrad.distributed.plan import Round, WorkPlan
from flatgrad.errors import FlatgradError, TrainingError
from flatgrad.network.fit import Trainer
from flatgrad.network.network import Network
from flatgrad.runtime.validation import count_rows


def seed_of_worker(seed: int, worker: int) -> int:
    """Each worker has noise of its own."""
    return int(np.random.SeedSequence([seed % 2**64, worker]).generate_state(1, np.uint64)[0])


@dataclass(frozen=True)
class Assignment:
    """All that the workers need for one round, beside their data and a network of the right structure."""

    plan: WorkPlan
    round: Round
    snapshot: Snapshot
    iteration: int
    epoch: int
    seed: int
    weighted: bool

    def carry_out(self, replica: Network, worker: int, part: Chunk) -> Contribution | None:
        """Train `replica`, whose earlier state plays no part, so a second attempt gives the same result.

        A worker without data for this round returns None, and stays out of the mean.
        """
        chunk = self.plan.select(part, worker, self.epoch, self.round)
        if not count_rows(chunk):
            return None
        replica.iteration, replica.epoch, replica.position = self.iteration, self.epoch, (0, 0)
        self.snapshot.copy_into(replica)
        replica.seed = seed_of_worker(self.seed, worker)
        try:
            return self._train(replica, chunk)
        except FlatgradError as error:
            raise type(error)(
                f"Worker {worker} failed, so the network stays as it was at iteration {self.iteration}. {error}"
            ) from None

    def _train(self, replica: Network, chunk: Chunk) -> Contribution:
        trainer = Trainer(replica, epochs=1, max_steps=None, callbacks=())
        if WHOLE_BATCHES in chunk:
            history = trainer.fit_batches(batches_in(chunk), prepare=lambda examples: examples)
        else:
            history = trainer.fit_arrays(chunk, self.plan.batch_items, shuffle=False)
        if not all(np.isfinite(replica.to_numpy(vector)).all() for vector in (replica.params, replica.updater.state)):
            raise TrainingError("Its parameters or updater state are not finite. Try a lower learning rate.")
        examples = sum(map(count_rows, batches_in(chunk)))
        weight = examples if self.weighted else 1
        return Contribution(
            Snapshot.of(replica),
            weight=weight,
            examples=examples,
            total_score=history.epoch_scores[0] * examples,
            step_scores=history.scores,
            step_weights=np.full(len(history.scores), weight),
        )

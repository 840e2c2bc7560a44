"""Records one whole iteration: the forward and backward passes, the update, and the checks between them."""

from flatgrad.core.expr import is_finite, where
from flatgrad.core.sizes import current
from flatgrad.core.step import Guard
from flatgrad.core.tensor import Tensor
from flatgrad.errors import DataError, TrainingError
from flatgrad.layers.context import masked
from flatgrad.runtime.observing import PREFIX, observe
from flatgrad.runtime.program_cache import Run
from flatgrad.runtime.recording import Pass
from flatgrad.runtime.state import NetworkState
from flatgrad.runtime.statistics import check_sample, smallest_sample
from flatgrad.runtime.updater import BAD_GRADIENT, NetworkUpdater
from flatgrad.updaters.sparse_update import narrow_to_rows
from flatgrad.updaters.update import is_supervised

BAD_LOSS = "The loss is not finite"
_ADVICE = "Likely causes: too high a learning rate, unscaled features, or an activation that does not suit the loss."
_OUTCOMES = {BAD_LOSS: "That update was not made.", BAD_GRADIENT: "The elements concerned kept their values."}


class TrainingRecorder:
    """For one network. It remembers the largest sample that batch statistics have had."""

    def __init__(self, state: NetworkState) -> None:
        self._state, self._largest_sample = state, 0.0

    def record(
        self,
        recording: Pass,
        updater: NetworkUpdater,
        pretrain: str | None,
        by_weight: bool,
        watched: tuple[str, ...] | None,
    ) -> Run:
        ops, step = recording.ops, recording.step
        if pretrain is None:
            recording.forward(training=True)
            sample = smallest_sample(recording.graph, recording.values)
            size = current(sample)  # a symbolic size means nothing in another recording
            check_sample(sample, is_usual=size >= self._largest_sample and not self._state.position[0])
            self._largest_sample = max(self._largest_sample, size)
        else:
            recording.pretrain(pretrain)
        ops.label = "score"
        step.forbid(~is_finite(step.loss), TrainingError, BAD_LOSS)
        chosen = is_supervised if pretrain is None else lambda param: param.layer == pretrain
        recording.backward(chosen=chosen)
        sparse_rows = narrow_to_rows(ops, updater.layers, recording.gradients)

        ops.label = "update"
        targets = list(recording.targets.values())
        share: Tensor | None = None
        if by_weight:
            if targets[0].sample_weight is None:
                raise DataError("divide_by_weights needs a sample_weight. Give one, or leave the option off.")
            total = ops.sum(targets[0].sample_weight).reshape(1)
            share = ops.compute(where(total > 0, 1 / total, 0))
        elif self._state.minibatch:
            share = ops.constant(1 / recording.rows).reshape(1)
        seen = {}
        if watched is not None:  # the losses as sums over the batch, whatever the score divides by
            scale = None if share is None else share * ops.constant(step.batch_size)
            seen = {PREFIX + name: tensor for name, tensor in observe(recording, watched, scale).items()}
            for port, tensor in seen.items():
                ops.store(port, tensor)
        fault, score = ops.constant([0]), ops.assign(ops.empty((1,)), masked(step.loss, share))
        updater.recorder(step).apply(share, fault, chosen=chosen, penalty=score, sparse_rows=sparse_rows)
        ops.store("score", score)
        step.guard(fault, TrainingError, BAD_GRADIENT)
        run = Run(step, {port: tensor.shape for port, tensor in seen.items()})
        run.sparse_rows = sparse_rows.values()
        return run


def training_error(guard: Guard, iteration: int) -> Exception:
    if guard.message in _OUTCOMES:
        return TrainingError(f"{guard.message} at iteration {iteration}. {_OUTCOMES[guard.message]} {_ADVICE}")
    return guard.error(f"{guard.message} This was at iteration {iteration}.")

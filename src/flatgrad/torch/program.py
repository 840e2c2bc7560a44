"""One traced step as a native program: the loss, its derived gradient, the new buffers and the update."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from flatgrad.core.autodiff import derive
from flatgrad.core.expr import is_finite
from flatgrad.core.ops import Ops
from flatgrad.core.program import Backend
from flatgrad.core.step import Step
from flatgrad.errors import FlatgradError, TrainingError, UnsupportedError
from flatgrad.runtime.program_cache import Run
from flatgrad.torch.graph import Graph
from flatgrad.torch.holders import Holders
from flatgrad.torch.lowering import Lowering, numpy_type
from flatgrad.torch.memory import Bindings, span_of
from flatgrad.torch.updater import Updater

_TRIAL = "This was only a trial."
_BAD_LOSS = (
    "The loss is not finite, so nothing was updated. Likely causes: too high a learning rate, a NaN in the batch, "
    "or the logarithm of 0."
)


class StepProgram:
    """Ports are "loss", and the number of each argument as text.

    Attributes:
        trained: The indices of the optimizer's parameters that get a gradient.
        watch: Tells whether the program still holds.
    """

    def __init__(self, graph: Graph, updater: Updater, holders: Holders, backend: Backend, clip: float | None) -> None:
        reached = set(map(id, graph.leaves))
        self.trained = [index for index, p in enumerate(updater.params) if id(p) in reached and p.numel()]
        self.updater, self.options, self.bindings = updater, updater.options, Bindings()
        self.watch = holders.watch([*updater.params, *(live.tensor for live in graph.live)])
        step = Step(ops := Ops(backend))
        self._trial_flag, self._dtype = ops.constant(0), backend.dtype
        self._record(step, graph, clip)
        self.run, self.publish = Run(step), updater.publisher(self.trained)
        self.ports = [
            str(number) if str(number) in self.run.rows_per_step else None for number in range(len(graph.arguments))
        ]

    def _record(self, step: Step, graph: Graph, clip: float | None) -> None:
        ops, cx, bindings, updater = step.ops, Lowering(step), self.bindings, self.updater
        changed = [live for live in graph.live if live.last is not live.first]
        nodes = cx.needed(graph.nodes, [graph.loss, *(live.last for live in changed)])
        for number, value in enumerate(graph.arguments):
            if cx.is_used(value):
                given = ops.load(str(number), value.shape or (1,), numpy_type(value.dtype)).reshape(*value.shape)
                cx.values[value] = given
        for tensor, first, _ in graph.live:
            if cx.is_used(first):
                cx.values[first] = bindings.view(tensor)
        cx.lower(nodes)
        loss = cx.operand(graph.loss)
        step.forbid(~is_finite(loss), TrainingError, _BAD_LOSS)
        successors = [cx.copy(cx.operand(live.last), live.last.shape) for live in changed]

        homes = [span_of(bindings.view(updater.gradients[index])) for index in self.trained]
        variables = [span_of(bindings.view(updater.params[index])) for index in self.trained]
        for home, gradient in zip(homes, derive(ops, ops.tape, [(loss, 1)], variables, homes), strict=True):
            if gradient is None:
                ops.assign(home, 0)
        ops.label = "update"
        ops.store("loss", ops.reshape(ops.compute(loss, self._dtype), 1))
        step.guard(self._trial_flag, FlatgradError, _TRIAL)
        for live, successor in zip(changed, successors, strict=True):
            ops.assign(bindings.view(live.tensor), successor)
        updater.record(ops, bindings, self.trained, clip)

    def once(self, counters: Any, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """One step, and its loss."""
        loss = np.empty((), self._dtype)
        feeds = {port: array for port, array in zip(self.ports, arrays, strict=True) if port}
        feeds["loss"] = loss
        guard = self.run.once(counters, feeds)
        if guard and guard.message != _TRIAL:
            raise guard.error(guard.message)
        return loss

    def check(self, counters: Any, arrays: Sequence[np.ndarray], eager: Callable[..., Any], tolerance: float) -> None:
        """Compare a trial, which updates nothing, with PyTorch's loss and gradients."""
        params, gradients = ([each[i] for i in self.trained] for each in (self.updater.params, self.updater.gradients))
        before = [gradient.clone() for gradient in gradients]
        self._trial_flag.storage.array[0] = 1
        try:
            ours = [torch.from_numpy(self.once(counters, arrays)), *(gradient.clone() for gradient in gradients)]
        finally:
            self._trial_flag.storage.array[0] = 0
            for gradient, kept in zip(gradients, before, strict=True):
                gradient.copy_(kept)
        theirs = eager(params)
        floor = max(float(tensor.norm().nan_to_num(0, 0)) for tensor in theirs[1:]) / 10 + 1e-4
        for number, (own, expected) in enumerate(zip(ours, theirs, strict=True)):
            size = float(expected.norm())
            if (gap := float((own - expected).norm())) > tolerance * (size + floor) or np.isnan(gap) > np.isnan(size):
                subject = f"gradient of a parameter of shape {tuple(own.shape)}" if number else "loss"
                raise UnsupportedError(
                    f"The compiled step differs from PyTorch's: the {subject} is off by {gap:.3g}, at a size of "
                    f"{size:.3g}. Nothing was updated. Python values, such as counters and NumPy's random numbers, are "
                    "fixed at tracing: pass them as arguments. If there are none, this is a fault of flatgrad."
                )

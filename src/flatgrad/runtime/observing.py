"""What a program stores beside its score, so that metrics need no pass of their own."""

import math
import time
from collections.abc import Callable

import numpy as np

from flatgrad.core.expr import Expr
from flatgrad.core.tensor import Tensor
from flatgrad.layers.context import masked
from flatgrad.runtime.recording import Pass

PREFIX = "seen/"
"""Of the ports that observations are stored in."""

Observations = dict[str, np.ndarray]
"""Of one or more batches: "losses", with a row per batch and a column per head, and for each watched head its
"output/", the mask that has "arrived/" there, and its labels and factors under the ports of `Examples`."""

_MOST_VALUES = 1 << 18
_SECONDS_HELD = 0.1


def observe(recording: Pass, watched: tuple[str, ...], scale: Expr | None = None) -> dict[str, Tensor]:
    """The tensors of `Observations`, after the forward pass. `scale` is a factor on the losses."""
    ops, loaded, heads = recording.ops, recording.loaded, recording.graph.heads
    found = {"losses": ops.empty((1, len(heads)))}
    for column, name in enumerate(heads):
        ops.assign(found["losses"][:, column], masked(recording.head_losses[name], scale))
    for name in watched:
        found["output/" + name] = recording.outward(recording.values[name])
        ports = [f"{role}/{name}" for role in ("classes", "y", "label_mask", "sample_weight")]
        ports += ["mask/" + source for source in recording.graph.inputs if heads[name].dl4j_masks]
        found |= {port: loaded[port] for port in ports if port in loaded}
        if (port := "classes/" + name) in found and found[port].dtype.kind == "i":  # all is stored in floats
            del found[port]
            found["y/" + name] = recording.outward(recording.targets[name].labels)
        if "metric_weight/" + name in loaded:
            found["sample_weight/" + name] = loaded["metric_weight/" + name]
        if (mask := arrived_mask(recording, name)) is not None:
            found["arrived/" + name] = mask
    return found


def arrived_mask(recording: Pass, head: str) -> Tensor | None:
    """The factor on an output's terms where there is no label mask, as `(N, 1, *space)`."""
    ctx, (x, *_) = recording.enter(recording.graph.nodes[head], training=False)
    mask, (rows, _, *space) = recording.graph.heads[head].input_mask(ctx, x), recording.values[head].shape
    if mask is None or mask.shape[1] != 1 or mask.ndim != 2 + len(space):
        return None
    return recording.ops.assign(recording.ops.empty((rows, 1, *space)), mask)


class ObservationBuffer:
    """Collects the observations of steps of one shape, as taking in each small one alone would cost more than it.

    Args:
        watched: The heads whose outputs and labels are wanted.
        receive: Gets the observations, and the number of examples that they amount to.
    """

    def __init__(self, watched: tuple[str, ...], dtype: np.dtype, receive: Callable[[Observations, float], None]):
        self.watched, self._dtype, self._receive = watched, dtype, receive
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._steps = self._capacity = 0
        self._examples = self._due = 0.0

    def space(self, shapes: dict[str, tuple[int, ...]], steps: int) -> dict[str, np.ndarray]:
        """By port, the rows for so many more steps, each of which stores these `shapes`."""
        if self._steps + steps > self._capacity or shapes != self._shapes or time.monotonic() > self._due:
            self.flush()
            capacity = max(steps, _MOST_VALUES // sum(map(math.prod, shapes.values())))
            self._arrays = {port: np.empty((capacity * n, *rest), self._dtype) for port, (n, *rest) in shapes.items()}
            self._shapes, self._capacity, self._due = shapes, capacity, time.monotonic() + _SECONDS_HELD
        return self._rows(self._steps, self._steps + steps)

    def keep(self, steps: int, examples: float) -> None:
        """So many steps have filled their space."""
        self._steps, self._examples = self._steps + steps, self._examples + examples

    def flush(self) -> None:
        """The arrays are handed over for good."""
        if self._steps:
            seen, examples = self._rows(0, self._steps), self._examples
            self.clear()
            self._receive({port.removeprefix(PREFIX): rows for port, rows in seen.items()}, examples)

    def clear(self) -> None:
        self._steps, self._capacity, self._examples = 0, 0, 0.0

    def _rows(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return {port: self._arrays[port][start * shape[0] : stop * shape[0]] for port, shape in self._shapes.items()}

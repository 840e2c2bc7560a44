"""Where the time of a training step goes."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.core.program import Feed, Instruction, Map, Product
from flatgrad.core.sizes import current
from flatgrad.data.batching import Batch
from flatgrad.errors import UnsupportedError
from flatgrad.network.network import Network
from flatgrad.runtime.validation import count_rows, layout_of


class Timing(NamedTuple):
    """One instruction's share of a step. In a recurrent loop, that is the sum over all rounds."""

    label: str
    operation: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The instructions of one training step, in order. Printing it gives a table."""

    timings: tuple[Timing, ...]

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.timings)

    def __str__(self) -> str:
        """Instructions below half a percent share the last line."""
        shown = [timing for timing in self.timings if timing.seconds >= 0.005 * self.seconds]
        rest = self.seconds - sum(timing.seconds for timing in shown)
        rows = [
            *shown,
            Timing("", f"{len(self.timings) - len(shown)} small ones", rest),
            Timing("step", "", self.seconds),
        ]
        widths = max(len(row.label) for row in rows), max(len(row.operation) for row in rows)
        return "\n".join(
            f"{label:{widths[0]}}  {operation:{widths[1]}}  {1e6 * seconds:10.1f} us  {seconds / self.seconds:6.1%}"
            for label, operation, seconds in rows
        )


def profile(net: Network, x: Any, y: Any, *, mask: Any = None, label_mask: Any = None, steps: int = 50) -> Profile:
    """Time every instruction of a training step on the one batch `x`, `y`. A copy is trained, so `net` is unchanged."""
    engine = net.copy().engine
    backend: Any = engine.state.backend
    if not hasattr(backend, "timed"):
        raise UnsupportedError('Profiles need the CPU backend. Profile net.copy(device="cpu", backend="cpu").')
    backend.timed = True
    examples = net.preprocessing.labelled(Batch(x, y, mask, label_mask), bool(net.normalizer and net.normalizes))
    run = engine.training(layout_of(examples))
    program: Any = run.program
    order = np.tile(np.arange(count_rows(examples)), check_count("steps", steps))
    for count in (1, steps):  # the first step also touches the memory for the first time
        program.clock[:] = 0
        feeds = {port: Feed(array, order) for port, array in examples.items()}
        feeds["score"] = Feed(np.empty(count, net.dtype))
        started = time.perf_counter()
        if guard := run(engine.state, count, feeds)[1]:
            raise guard.error(f"{guard.message}, so the step cannot be timed.")
        seconds = (time.perf_counter() - started) / count
    shares = program.clock / program.clock.sum()
    pairs = zip(program.timed_instructions, shares, strict=True)
    return Profile(tuple(Timing(op.label, _describe(op), float(share * seconds)) for op, share in pairs))


def _describe(instruction: Instruction) -> str:
    if isinstance(instruction, Product):
        out, a, b = (np.array([*map(current, view.shape)]) for view in (instruction.out, instruction.a, instruction.b))
        rows, depth = math.prod(np.minimum(out, a)), math.prod(np.maximum(a, b)[out == 1])
        return f"product {rows} x {depth} x {math.prod(out) // rows}"
    if isinstance(instruction, Map):
        kinds = sorted({statement.combine for statement in instruction.statements} - {"set", "flag"})
        return f"{' and '.join(kinds) or 'map'} {' x '.join(map(str, instruction.shape))}"
    return type(instruction).__name__.lower()

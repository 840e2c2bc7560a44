"""Compiled programs with what they need to run, and a bounded cache of them."""

from collections.abc import Callable, Hashable

from flatgrad.layers.context import Guard, Step
from flatgrad.network.state import NetworkState
from flatgrad.program import Feed

MAX_PROGRAMS = 32
MAX_IDLE_BYTES = 256 << 20


class Run:
    """A finished recording. `outputs` gives the shape that one step stores in each port."""

    def __init__(self, step: Step, outputs: dict[str, tuple[int, ...]] | None = None) -> None:
        step.values.finish()
        self.values, self.guards, self.outputs = step.values, step.guards, outputs or {}
        self.program = step.ops.compile()

    def __call__(self, state: NetworkState, steps: int, feeds: dict[str, Feed]) -> tuple[int, Guard | None]:
        """Run, and return the number of whole steps and the guard that ended the next one, if any did."""
        feeds.update(self.values.feed(steps, state.iteration, state.epoch, state.seed))
        done = self.program.run(steps, feeds)
        tripped = None
        if done < steps:
            for guard in reversed(self.guards):
                if guard.flag.storage.array[0]:
                    guard.flag.storage.array[0], tripped = 0, guard
        return done, tripped

    def complete(self, state: NetworkState, steps: int, feeds: dict[str, Feed]) -> None:
        """Run all steps or raise."""
        _, guard = self(state, steps, feeds)
        if guard:
            raise guard.error(guard.message)


class RunCache:
    """Keeps the programs of recent batch layouts. Beside the two latest, they take at most `MAX_IDLE_BYTES`."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, Run] = {}

    def __len__(self) -> int:
        return len(self._runs)

    def get(self, key: Hashable, record: Callable[[], Run]) -> Run:
        if run := self._runs.pop(key, None):
            self._runs[key] = run
            return run
        run = self._runs[key] = record()
        while (
            len(self) > MAX_PROGRAMS
            or sum(old.program.nbytes for old in list(self._runs.values())[:-2]) > MAX_IDLE_BYTES
        ):
            del self._runs[next(iter(self._runs))]
        return run

    def clear(self) -> None:
        self._runs.clear()

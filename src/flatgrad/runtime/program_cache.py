"""Compiled programs with what they need to run, and a bounded cache of them."""

import time
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Self, TypeVarTuple

from flatgrad.core.garbage import collector_paused
from flatgrad.core.program import MAX_IDLE_BYTES, MAX_PROGRAMS, Feed, Load, Program, Store
from flatgrad.core.sizes import Symbols
from flatgrad.core.step import Guard, Step
from flatgrad.core.tensor import DeviceArray
from flatgrad.runtime.bounds import compile_checked
from flatgrad.runtime.open_sizes import OpenLayout
from flatgrad.runtime.state import NetworkState
from flatgrad.runtime.validation import BatchLayout
from flatgrad.updaters.sparse_update import SparseRows

SECONDS_PER_CALL = 0.05

Arguments = TypeVarTuple("Arguments")


class Run:
    """A finished recording, bound to sizes.

    Attributes:
        origin: The run that was recorded, if this one only binds it to other sizes.
        outputs: The shape that one step stores in each port.
        steps_per_call: How many steps take `SECONDS_PER_CALL`, going by the last call. Ctrl-C waits for a call to end.
        sparse_rows: The tables of which it writes only some rows of the gradient.
    """

    def __init__(self, step: Step, outputs: dict[str, tuple[int, ...]] | None = None) -> None:
        step.values.finish()
        self.values, self.guards = step.values, step.guards
        self.origin: Run | None = None
        self.sparse_rows: Collection[SparseRows] = ()
        self._outputs = outputs or {}
        self._rows = {
            instruction.port: view.shape[0]
            for instruction in step.ops.instructions
            if isinstance(instruction, Load | Store)
            for view in (*instruction.reads, *instruction.writes)
        }
        if symbols := step.ops.symbols:
            symbols.wanted += [*self._rows.values(), *(size for shape in self._outputs.values() for size in shape)]
        self._use(compile_checked(step.ops))

    def _use(self, program: Program) -> None:
        self.program, self.steps_per_call = program, program.steps_at_once
        self.outputs = {port: program.resolve(shape) for port, shape in self._outputs.items()}
        self.rows_per_step = dict(zip(self._rows, program.resolve(list(self._rows.values())), strict=True))

    def bind(self, sizes: Sequence[int]) -> Self | None:
        """The same for other sizes, or None if it does not hold for them."""
        if (program := self.program.bind(sizes)) is None:
            return None
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), origin=self)
        bound._use(program)
        return bound

    def __call__(
        self, state: NetworkState, steps: int, feeds: dict[str, Feed], ahead: int = 0
    ) -> tuple[int, Guard | None]:
        """Run, and return the number of whole steps and the guard that ended the next one, if any did."""
        if self.values.width:
            values = self.values.rows(steps, state.iteration + ahead, state.epoch, state.seed)
            feeds = feeds | {self.values.PORT: Feed(values)}
        started = time.perf_counter()
        done = self.program.run(steps, feeds)
        fitting, at_once = SECONDS_PER_CALL * done / (time.perf_counter() - started + 1e-6), self.program.steps_at_once
        self.steps_per_call = int(fitting / at_once) * at_once or at_once
        return done, self._tripped_guard() if done < steps else None

    def once(self, state: NetworkState, arrays: dict[str, DeviceArray]) -> Guard | None:
        """Run one step, and return the guard that ended it early. On a few rows, pacing would take longer."""
        if self.values.width:
            arrays[self.values.PORT] = self.values.rows(1, state.iteration, state.epoch, state.seed)
        return None if self.program.run_once(arrays) else self._tripped_guard()

    def _tripped_guard(self) -> Guard | None:
        """The first whose flag is raised. All flags are lowered."""
        tripped = None
        for guard in reversed(self.guards):
            if guard.flag.storage.array[0]:
                guard.flag.storage.array[0], tripped = 0, guard
        return tripped

    def complete(self, state: NetworkState, steps: int, feeds: dict[str, Feed], *, counted: bool = False) -> None:
        """Run all steps or raise, in calls that are short enough for Ctrl-C. `counted` steps are iterations."""
        total = steps
        while True:
            ahead = 0 if counted else total - steps  # a step's noise must not depend on where the calls end
            done, guard = self(state, min(steps, self.steps_per_call), feeds, ahead)
            if counted:
                state.iteration += done
            if guard:
                raise guard.error(guard.message)
            if not (steps := steps - done):
                return
            feeds = self.remainder(feeds, done)

    def remainder(self, feeds: dict[str, Feed], steps: int) -> dict[str, Feed]:
        """The feeds without the rows that so many steps take or fill."""
        rest = {}
        for port, (rows, order) in feeds.items():
            used = steps * self.rows_per_step[port]
            rest[port] = Feed(rows[used:]) if order is None else Feed(rows, order[used:])
        return rest


class ProgramCache:
    """Keeps the runs of recent batch layouts. Beside the two latest, their programs take at most `MAX_IDLE_BYTES`."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, Run] = {}
        self._open: list[tuple[Hashable, weakref.ref[Run]]] = []

    def __len__(self) -> int:
        return len(self._runs)

    def programs(self) -> list[Run]:
        """The runs that were recorded, with those used longest ago first."""
        return list(dict.fromkeys(run.origin or run for run in reversed(self._runs.values())))[::-1]

    def get(self, key: Hashable, record: Callable[[*Arguments], Run], *arguments: *Arguments) -> Run:
        if run := self._runs.pop(key, None):
            self._runs[key] = run
            return run
        run = self._runs[key] = record(*arguments)
        while len(self._runs) > MAX_PROGRAMS or (
            not run.origin and sum(old.program.nbytes for old in self.programs()[:-2]) > MAX_IDLE_BYTES
        ):
            del self._runs[next(iter(self._runs))]
        return run

    def find(self, kind: Hashable, layout: OpenLayout) -> Run | None:
        """A program of this kind that holds for the layout's sizes, bound to them."""
        key = kind, layout.pattern
        for known_key, held in self._open:
            if known_key == key and (known := held()) and (run := known.bind(layout.sizes)):
                return run
        return None

    def bound(self, kind: Hashable, layout: OpenLayout, record: Callable[[BatchLayout, Symbols], Run]) -> Run:
        """`find`, or else record one."""
        if (run := self.find(kind, layout)) is None:
            with collector_paused():
                run = record(layout.symbolic(symbols := Symbols()), symbols)
                symbols.release()
            self._open = [entry for entry in self._open if entry[1]()]
            self._open.append(((kind, layout.pattern), weakref.ref(run)))
        return run

    def clear(self) -> None:
        self._runs.clear()
        self._open.clear()

"""From a call to its program: traced, on symbolic sizes where that works, planned, and compared with PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from torch import fx

from flatgrad.torch.checking import difference
from flatgrad.torch.fake_tensors import FakeTensors
from flatgrad.torch.interpreter import Interpreter
from flatgrad.torch.open_sizes import OpenSizes
from flatgrad.torch.program import CallProgram
from flatgrad.torch.recording import refusal
from flatgrad.torch.results import TracedCall, trace
from flatgrad.torch.session import ProgramRecord, Session
from flatgrad.torch.template import Template
from flatgrad.torch.tracing import Tracer


class Compilation(NamedTuple):
    """
    Attributes:
        forget: Removes the optimizer state that was made for the trace, for when the program does not get to run.
    """

    program: CallProgram
    template: Template | None
    forget: Callable[[], None] = lambda: None


class CallCompiler:
    """Compiles the calls of one graph or, without one, of the function `eager`."""

    def __init__(
        self,
        module: fx.GraphModule | None,
        eager: Callable[..., Any],
        sizes: OpenSizes,
        session: Session,
        are_sizes_guessed: bool,
    ) -> None:
        self._module, self._eager, self._sizes, self._session = module, eager, sizes, session
        self._why_fixed, self._are_sizes_guessed = "", are_sizes_guessed or not sizes.layouts
        self._first_sizes: Sequence[int] | None = None

    def compile(self, args: Sequence[Any], record: ProgramRecord, template: Template | None) -> Compilation:
        """A `template` that suits the call saves the trace. Whatever fails on symbolic sizes is tried on plain ones."""
        reason = self._why_fixed
        if self._sizes.symbols and (template or not reason):
            try:
                if template:
                    return Compilation(self._planned(template, args, record), template)
                return self._traced(args, record, FakeTensors(self._sizes, args))
            except Exception as error:
                reason = _summary(error)
        compilation = self._traced(args, record, None)
        record.why_fixed, record.ranges = reason, []
        self._why_fixed = self._why_fixed if template else reason  # not before now: the call itself may be at fault
        return compilation

    def _traced(self, args: Sequence[Any], record: ProgramRecord, fakes: FakeTensors | None) -> Compilation:
        tracer = Tracer(args, self._sizes.numbers, fakes)
        function = Interpreter(self._module, tracer).trace if self._module else lambda given: self._eager(*given)
        try:
            with closing(tracer):
                graph = trace(function, tracer)
            if fakes is None:
                return Compilation(self._checked(graph, args, record), None, tracer.forget_started_state)
            template = Template(graph, fakes.variables, fakes.guards())
            program = self._planned(template, args, record)
            template.release(args, (program.origin or program).gather)
            return Compilation(program, template, tracer.forget_started_state)
        except Exception:
            tracer.forget_started_state()
            raise

    def _planned(self, template: Template, args: Sequence[Any], record: ProgramRecord) -> CallProgram:
        sizes = self._sizes.read(args)
        self._first_sizes = self._first_sizes or sizes
        try:
            if not (self._are_sizes_guessed and sizes == self._first_sizes):
                return self._checked(template.sized(sizes, args, is_open=True), args, record)
        except Exception as error:
            record.why_fixed, record.ranges = _summary(error), []
        return self._checked(template.sized(sizes, args, is_open=False), args, record)

    def _checked(self, graph: TracedCall, args: Sequence[Any], record: ProgramRecord) -> CallProgram:
        program = CallProgram(graph, args, self._session, record)
        if graph.symbols:
            if (bound := program.bind(self._sizes.read(args), args)) is None:
                raise AssertionError("A program does not hold for the call that it was made for.")
            program, record.ranges = bound, [(x.low, x.high) for x in graph.symbols.variables]
        record.contents = ["backward"] * bool(graph.differentiated)
        record.contents += [inputs.name for inputs, _ in graph.optimizers if inputs.is_stepped]
        if graph.is_random or not graph.nodes:
            return program

        def ours(*given: Any) -> Sequence[Any]:
            if isinstance(result := program(given, self._eager), list):
                return result
            raise refusal("a program that fails a check which PyTorch passes", str(result), record.place)

        if found := difference(graph, args, self._eager, ours, 0.3 if self._session.precision else 0.03):
            advice = f"In the first call, {found}. This is a fault of flatgrad, unless rounding decides a choice."
            raise refusal("this function to PyTorch's results", advice, record.place)
        return program


def _summary(error: Exception) -> str:
    return f"with open sizes: {error!r:.120}"

"""A function's own bookkeeping. Dynamo would guard all that it reads, and so trace the function again in each call."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from types import CodeType
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import ChainedSource
from torch._dynamo.variables import ConstantVariable, ListVariable, SymNodeVariable, VariableTracker
from torch._dynamo.variables.misc import StringFormatVariable

_GROWING = ("append", "extend")
_PATIENCE = 4
"""So many traces may come from new shapes, modes and numbers, which then stop needing more."""


class Tail:
    """Dynamo replays a change of a list as `old[:] = new`. On this, that appends."""

    def __init__(self, log: list[Any] | deque[Any]) -> None:
        self._log = log

    def __setitem__(self, _: slice, items: list[Any]) -> None:
        self._log.extend(items)


@dataclasses.dataclass(frozen=True)
class _TailSource(ChainedSource):
    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, "Tail"))
        codegen(self.base)
        codegen.extend_output(create_call_function(1, False))

    @property
    def _name_template(self) -> str:
        return "tail({0})"


class _Log(VariableTracker):
    """A list of unknown contents. Any other use than appending ends the graph, and so sees the real one."""

    _nonvar_fields = {"kind", *VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, kind: type, **options: Any) -> None:
        super().__init__(**options)
        self.kind, self.tail = kind, None

    def python_type(self) -> type:
        return self.kind

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> VariableTracker:
        if name not in _GROWING:
            self._refuse()
        if self.tail is None:
            self.tail = tx.output.side_effects.track_mutable([], ListVariable([], source=_TailSource(self.source)))
        self.tail.call_method(tx, name, args, kwargs)
        return ConstantVariable.create(None)

    def _refuse(self, *_: Any) -> Any:
        unimplemented(gb_type="flatgrad", context="", explanation="A list that grows with each call is read.", hints=[])

    nb_bool_impl = sq_length_impl = mp_length_impl = mp_subscript_impl = tp_iter_impl = unpack_var_sequence = _refuse


def defer_message(tx: Any, writer: Any, args: list[Any], kwargs: dict[str, Any]) -> VariableTracker | None:
    """Print or log after the graph, if the text is sure to be the same then."""
    if kwargs or not tx.output.is_root_tracer() or not all(map(_is_settled, args)):
        return None
    tx.output.root_tx.debug_locals.append((writer, list(args)))  # Dynamo drops those of the functions that it inlines
    return ConstantVariable.create(None)


def _is_settled(part: Any) -> bool:
    if isinstance(part := part.realize(), StringFormatVariable):
        return all(map(_is_settled, (*part.sym_args, *part.sym_kwargs.values())))
    return isinstance(part, ConstantVariable | SymNodeVariable)


class Logs:
    """A list is a log once it has been appended to, and has not been found as it was in the trace before."""

    def __init__(self) -> None:
        self._lengths: dict[str, int] = {}
        self._appended: set[str] = set()
        self._logs: set[str] = set()
        self._ends: dict[CodeType, int] = {}

    def note_call(self, callee: Any) -> None:
        name = getattr(getattr(callee, "descriptor", None), "__name__", None) or getattr(callee, "method_name", None)
        if name in _GROWING and (source := callee.obj.source) is not None:
            self._appended.add(source.name)

    def step(self, tx: Any, step: Callable[[Any], bool], retraces: int) -> bool:
        """One instruction of the outermost frame. If that is traced again and again, it ends with its tensor work."""
        code, instruction, nodes = tx.f_code, tx.instructions[tx.instruction_pointer], tx.output.graph.nodes
        if retraces >= _PATIENCE and not tx.stack and tx.instruction_pointer > self._ends.get(code, math.inf):
            tx.current_instruction = instruction
            if tx.should_compile_partial_graph() and not tx.maybe_has_backedge():
                tx.instruction_pointer += 1
                tx.current_speculation = tx.speculate()
                tx.step_graph_break(instruction)
                return False
        at, last = tx.instruction_pointer, next(iter(reversed(nodes)), None)
        goes_on = step(tx)
        if goes_on and any(map(_is_work, takewhile(lambda node: node is not last, reversed(nodes)))):
            self._ends[code] = max(self._ends.get(code, 0), at)
        return goes_on

    def wrap(self, builder: Any, value: object) -> VariableTracker | None:
        if not isinstance(value, list | deque) or type(value) not in (list, deque):
            return None
        name = builder.source.name
        is_full = len(value) == getattr(value, "maxlen", None)
        if name in self._appended and (self._lengths.get(name) != len(value) or is_full):
            self._logs.add(name)
        self._lengths[name] = len(value)
        if name not in self._logs:
            return None
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        return builder.tx.output.side_effects.track_mutable(value, _Log(type(value), source=builder.source))


def _is_work(node: torch.fx.Node) -> bool:
    """Anything but arithmetic on single numbers."""
    result, *operands = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    if result is None or isinstance(result, tuple | list):
        return True
    return isinstance(result, torch.Tensor) and any(getattr(x, "ndim", 0) for x in (result, *operands))

"""From a traced call to instructions: its inputs as arguments, its writes fused and last, and its backward half."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from flatgrad.core.autodiff import derive
from flatgrad.core.expr import Expr, rewritten, walk
from flatgrad.core.ops import Ops
from flatgrad.core.program import Backend, Instruction, Program
from flatgrad.core.splitting import split
from flatgrad.core.step import Guard, Step
from flatgrad.core.tensor import Tensor
from flatgrad.runtime.bounds import compile_checked
from flatgrad.torch.graph import AtenCall, Value
from flatgrad.torch.lowering import LOWERINGS, Lowering, numpy_type
from flatgrad.torch.memory import Layout, dense_strides, sizes_in, span
from flatgrad.torch.recording import refusal
from flatgrad.torch.results import Allocation, TracedCall

Write = tuple[Tensor, Expr]


class BackwardHalf(NamedTuple):
    """Its arguments are those of the forward half, the saved values, the outputs' gradients and then the inputs'.

    Attributes:
        sources: The numbers of the arguments that get a gradient.
        layouts: Those of their gradients.
        kept: Those of the parameters that it reads. All else that it needs is among the saved values.
    """

    program: Program
    saved_bytes: int
    sources: list[int]
    layouts: list[Layout]
    kept: list[int]


class Assembly:
    """The arguments of its program are `tensors` and then `allocations`.

    Attributes:
        integers: Where it reads the Python numbers among the call's arguments.
        items: Where it leaves each Python number that it returns.
        size: The number of its instructions.
    """

    def __init__(
        self,
        graph: TracedCall,
        tensors: Sequence[torch.Tensor],
        allocations: Sequence[Allocation],
        backend: Backend,
        key: np.ndarray,
    ) -> None:
        self._graph, self._tensors, self._step = graph, tensors, Step(Ops(backend, symbols=graph.symbols))
        self._ops, self._cx = self._step.ops, Lowering(self._step, Tensor.of(key))
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.integers, self.guards = np.zeros(len(graph.numbers), np.int64), self._step.guards
        self.items = {x: np.zeros(1, numpy_type(x.dtype)) for x in graph.results if isinstance(x, Value)}
        self._outputs = [each for each in allocations if each.sources]
        self._views: dict[int, Tensor] = {}

        changed = [live for live in graph.live if live.last is not live.first]
        stored = [*(live.last for live in changed), *(each.value for each in allocations), *self.items]
        nodes = self._cx.needed(graph.nodes, [*stored, *(each.value for each in self._outputs)])
        _inline_updates(nodes, {live.last for live in changed}, set(stored) - {x.value for x in self._outputs})
        self._bind_inputs()
        self._cx.lower(nodes)
        results = [self._cx.operand(each.value) for each in self._outputs]
        tape = list(self._ops.tape)

        self._ops.label = "update"
        writes = [(self._views[id(live.tensor)], self._formula(live.last)) for live in changed]
        if any(target.overlaps for target, _ in writes):
            raise refusal("a write into a tensor whose elements share memory", "Clone it first.")
        writes += [(Tensor.of(array).reshape(), self._formula(value)) for value, array in self.items.items()]
        for number, each in enumerate(allocations, len(tensors)):
            writes.append(self._new_tensor(number, each))
        _store(self._ops, [write for write in writes if write[0].size and write[0].key != getattr(write[1], "key", 0)])

        self.backward = self._derive(tape, results, len(tensors) + len(allocations)) if results else None
        self.size = len(self._ops.instructions)
        if graph.symbols and self.backward:
            graph.symbols.wanted += [self.backward.saved_bytes, *sizes_in(self.backward.layouts)]
        self.program = compile_checked(self._ops)

    def _argument(self, number: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._ops.argument(number, span(shape, strides), numpy_type(dtype)).restride(shape, strides)

    def _bind_inputs(self) -> None:
        cx, sources = self._cx, {id(source) for each in self._outputs for source in each.sources}
        for tensor, first, last in self._graph.live:
            if cx.is_used(first) or last is not first or id(tensor) in sources:
                view = self._argument(self._numbers[id(tensor)], first.shape, self._graph.strides[first], tensor.dtype)
                self._views[id(tensor)] = cx.values[first] = view
                if (first.is_variable or id(tensor) in sources) and view.storage.size != view.size:
                    cx.values[first] = cx.copy(view, view.shape)  # a gradient lies as its variable does
        self._integers = Tensor.of(self.integers)
        cx.values |= {value: self._integers[i] for i, value in enumerate(self._graph.numbers.values())}
        for inputs, values in self._graph.optimizers:
            numbers = Tensor.of(inputs.numbers)
            cx.values |= {value: numbers[i] for i, value in enumerate(values)}
        self._variables = {
            id(tensor): cx.values[first] for tensor, first, _ in self._graph.live if id(tensor) in sources
        }

    def _formula(self, value: Value) -> Expr:
        return self._cx.values[value] if value in self._cx.values else self._cx.operand(value)

    def _new_tensor(self, number: int, allocation: Allocation) -> Write:
        value = allocation.value
        target, formula = self._argument(number, value.shape, allocation.strides, value.dtype), self._formula(value)
        return target if self._outputs else _adopted(target, formula), formula

    def _derive(self, tape: list[Instruction], results: list[Expr], saved: int) -> BackwardHalf:
        ops, at = self._ops, len(self._ops.instructions)
        seeds = [
            (result, self._argument(number, each.value.shape, each.strides, each.value.dtype))
            for number, (result, each) in enumerate(zip(results, self._outputs, strict=True), saved + 1)
        ]
        sources = [number for number, tensor in enumerate(self._tensors) if id(tensor) in self._variables]
        variables = [self._cx.hold(self._variables[id(self._tensors[number])]) for number in sources]
        gradients = derive(ops, tape, seeds, variables)
        ops.label, stored = "gradients backward", []
        shapes = {id(tensor): first.shape for tensor, first, _ in self._graph.live}
        layouts = [
            (shapes[id(x)], dense_strides(x, shapes[id(x)]), x.dtype) for x in map(self._tensors.__getitem__, sources)
        ]
        for number, (layout, gradient) in enumerate(zip(layouts, gradients, strict=True), saved + 1 + len(seeds)):
            stored.append((self._argument(number, *layout), gradient))
        earlier = {view.storage for each in ops.instructions[:at] for view in each.writes}
        for target, gradient in stored:
            if gradient is None or gradient.storage in earlier or _adopted(target, gradient) is target:
                ops.assign(target, 0 if gradient is None else gradient)

        forward, backward = ops.instructions[:at], ops.instructions[at:]
        ops.instructions = []
        backward, kept = self._with_lasting_inputs(backward)
        halves = split([*ops.instructions, *forward, *backward], len(ops.instructions) + at, saved)
        ops.instructions = halves.backward
        program = compile_checked(ops)
        ops.instructions = halves.forward
        return BackwardHalf(program, halves.saved_bytes, sources, layouts, kept)

    def _with_lasting_inputs(self, backward: list[Instruction]) -> tuple[list[Instruction], list[int]]:
        """Record copies of what the backward half reads and may find changed. PyTorch might not have needed it."""
        read = {view.storage for each in backward for view in each.reads}
        copied, kept = [self._integers.storage], []
        for tensor, first, last in self._graph.live:
            if id(tensor) in self._views and (storage := self._views[id(tensor)].storage) in read:
                if isinstance(tensor, torch.nn.Parameter) and last is first:
                    kept.append(self._numbers[id(tensor)])
                else:
                    copied.append(storage)
        copies = {
            storage: self._cx.copy(Tensor.dense(storage, [storage.size]), [storage.size]).storage
            for storage in copied
            if storage in read
        }

        def moved(view: Tensor) -> Tensor:
            home = copies.get(view.storage)
            return view if home is None else Tensor(home, view.shape, view.strides, view.offset, view.advance)

        return [each.with_views(moved) for each in backward], kept


def _inline_updates(nodes: Sequence[AtenCall], written: set[Value], stored: set[Value]) -> None:
    """Keep as formulas what leads, element by element, only to new values of live tensors. One pass stores them all."""
    is_only_stored: dict[Value, bool] = dict.fromkeys(stored, True)
    leads_to_write = set(written)
    for node in reversed(nodes):
        result = node.results[0] if len(node.results) == 1 else None
        rule = LOWERINGS[node.name]
        if result is not None and rule.takes == "formulas" and not rule.is_random:
            result.is_inlined = result in leads_to_write and is_only_stored[result] and math.prod(result.shape) > 1
        for value in node.inputs:
            is_fused = result is not None and result.is_inlined and value.shape == result.shape
            is_only_stored[value] = is_only_stored.get(value, True) and is_fused
            if is_fused:
                leads_to_write.add(value)


def _adopted(target: Tensor, formula: Expr) -> Tensor:
    """Where a new tensor's formula reads scratch that lies like it, that scratch becomes the tensor's memory."""
    for view in walk([formula]):
        if isinstance(view, Tensor) and view.lies_like(target) and view.dtype == target.dtype and not view.offset:
            storage = view.storage
            if storage.is_scratch and storage.rounds == 1 and storage.size == target.storage.size == target.size:
                storage.argument, storage.is_scratch = target.storage.argument, False
                return view
    return target


def _store(ops: Ops, writes: list[Write]) -> None:
    """Each write sees the old contents of all targets. Those that read each other's share a pass."""
    targets = {target.storage: number for number, (target, _) in enumerate(writes)}
    groups = list(range(len(writes)))

    def group_of(number: int) -> int:
        return number if groups[number] == number else group_of(groups[number])

    def reader(number: int) -> Callable[[Expr], Expr | None]:
        def read(node: Expr) -> Expr | None:
            if not isinstance(node, Tensor) or (other := targets.get(node.storage)) is None:
                return None
            theirs = writes[other][0]
            if node.lies_like(theirs) and node.offset == theirs.offset and node.shape == writes[number][0].shape:
                groups[group_of(number)] = group_of(other)
                return None
            return ops.assign(ops.empty_like(node, dtype=node.dtype), node)

        return read

    formulas = [rewritten([formula], reader(number))[0] for number, (_, formula) in enumerate(writes)]
    passes = defaultdict[int, list[Write]](list)
    for number, ((target, _), formula) in enumerate(zip(writes, formulas, strict=True)):
        passes[group_of(number)].append((target, formula))
    for statements in passes.values():
        ops.map(*statements)


def tripped(guards: Sequence[Guard]) -> Guard:
    """The first whose flag is raised. All flags are lowered."""
    raised = [guard for guard in guards if guard.flag.storage.array[0]]
    for guard in raised:
        guard.flag.storage.array[0] = 0
    return raised[0]

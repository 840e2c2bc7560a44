"""Plans a `Map`: the order of its loops, its kernel, and its division among threads."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.binding import float_bits
from flatgrad.backends.cpu.host import CACHE_LINE
from flatgrad.backends.cpu.kernels.elementwise import NESTED_AXES, Access, MapCode, elementwise, neutral
from flatgrad.backends.cpu.plan import (
    BYTES_PER_TASK,
    CYCLES_PER_TASK,
    KernelCall,
    Plan,
    ThreadTask,
    Word,
    separates,
    share,
    shifted,
)
from flatgrad.core.dtypes import DTYPES, integer_nodes, widest_float
from flatgrad.core.expr import Call as Primitive
from flatgrad.core.expr import Constant, Expr, walk
from flatgrad.core.program import Map
from flatgrad.core.sizes import Symbolic, highest, same, typical
from flatgrad.core.spans import Span, cut
from flatgrad.core.tensor import Storage, Tensor, strides_over

_MAX_PIECES = 16
_MAX_COLUMNS = 128
_BAND, _FAR_BYTES = 16, 512
_CYCLES = {"exp": 8, "log": 12, "tanh": 12, "sigmoid": 12, "softplus": 22, "sin": 12, "cos": 12, "erf": 20}
_CYCLES |= {"divide": 3, "sqrt": 4, "operand": 1, "constant": 0, "identity": 0}

_kernels_in_use: dict[tuple[MapCode, np.dtype], dict[tuple[Access, ...], int]] = {}


class LoopAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One per operand."""


class _LoopNest(NamedTuple):
    """The work of the element-wise kernel. `axes` is innermost first."""

    formula: MapCode
    operands: tuple[Tensor, ...]
    constants: tuple[Word, ...]
    axes: tuple[LoopAxis, ...]

    def kernel(self, plan: Plan) -> int:
        """It decides the order of sums. All parts take that of the whole, so threads cannot change it."""
        known = _kernels_in_use.setdefault((self.formula, plan.dtype), {})
        # Where kernels would do the same, take one that is loaded: a batch of one should not need its own.
        accesses = next(filter(self._is_served_by, known), None) or self._accesses()
        if accesses not in known:
            known[accesses] = plan.kernel(elementwise, self.formula, accesses)
        return known[accesses]

    def call(self, kernel: int) -> KernelCall:
        call: KernelCall = [kernel, *self.operands, *self.constants]
        far = [size for size, _ in self.axes[NESTED_AXES:]]
        call += len(far), math.prod(far)
        for size, strides in self.axes:
            call += size, *strides
        return call + [1, *[0] * len(self.operands)] * (NESTED_AXES - len(self.axes))

    def _is_served_by(self, accesses: tuple[Access, ...]) -> bool:
        if len(self.axes) > 1:
            return False
        plain = [access.replace("column", "contiguous") for access in accesses]
        return same(self.axes[0].size, 1) or plain == _accesses(self.axes[0].strides)

    def _accesses(self) -> tuple[Access, ...]:
        inner, *outer = self.axes
        accesses = _accesses(inner.strides)
        totals = [target for target, _, how in self.formula.results if how != "set"]
        is_down = totals and all(inner.strides[i] == 1 and not (outer and outer[0].strides[i]) for i in totals)
        if is_down and typical(inner.size) <= _MAX_COLUMNS:
            return tuple(["column" if i in totals else access for i, access in enumerate(accesses)])
        return tuple(accesses)

    def part(self, index: int, span: Span) -> "_LoopNest":
        """The same over a part of one axis."""
        formula, operands, constants, axes = self
        strides = axes[index].strides
        if not same(span.start, 0):
            operands = tuple(
                [shifted(x, span.start * stride) if stride else x for x, stride in zip(operands, strides, strict=True)]
            )
        return _LoopNest(
            formula, operands, constants, (*axes[:index], LoopAxis(span.size, strides), *axes[index + 1 :])
        )

    def cycles(self, lanes: int) -> float:
        per_vector = sum([_CYCLES.get(name, 0.5) for name, _ in self.formula.steps]) + 2 * len(self.formula.results)
        per_vector += lanes * _accesses(self.axes[0].strides).count("strided")
        width, *others = [typical(size) for size, _ in self.axes]
        return math.prod(others) * (4 + per_vector * -(-width // lanes))

    def separates(self, index: int, operand: int) -> bool:
        """Whether different positions along an axis never touch the same element of the operand."""
        return separates([(axis.size, axis.strides[operand]) for axis in self.axes], index)


def plan_map(plan: Plan, instruction: Map) -> None:
    nest, dtype = _loop_nest(instruction, plan.dtype)
    plan = plan.in_type(dtype)
    cycles = nest.cycles(plan.lanes)
    threads = plan.tasks_for(cycles, instruction.reads)
    # A shared flag needs no care: it is only ever raised.
    written = {
        target: how for target, _, how in nest.formula.results if how != "flag" or nest.operands[target].size > 1
    }
    for target, how in written.items():
        if how != "set":
            prepare_partial_results(plan.dtype, how, nest.operands[target].dtype)
    is_bulky = math.prod(map(typical, instruction.shape)) * plan.dtype.itemsize >= 4 * BYTES_PER_TASK
    most_pieces = min(_MAX_PIECES, max(cycles // (2 * CYCLES_PER_TASK), 2 * is_bulky))
    is_whole = threads == 1 and (most_pieces < 2 or set(written.values()) <= {"set"})
    # The outermost long axis is usually the batch. Cutting it keeps each example on one core from stage to stage.
    for index in () if is_whole else sorted(range(len(nest.axes)), key=lambda i: (typical(nest.axes[i].size) < 8, -i)):
        axis = nest.axes[index]
        grain = CACHE_LINE // plan.dtype.itemsize if index == 0 else 1
        shared = [target for target in written if not nest.separates(index, target)]
        if not shared:
            tasks: list[ThreadTask] = [[] for _ in range(threads)]
            kernel = nest.kernel(plan)
            for run in _runs(plan, nest, index) if threads > 1 else [Span(0, axis.size)]:
                for task, span in zip(tasks, cut(run.size, threads, grain), strict=False):
                    task.append(nest.part(index, span + run.start).call(kernel))
            plan.add(tasks)
            return
        largest = max(typical(nest.operands[target].size) for target in shared)
        pieces = min(most_pieces, cycles // (2 * largest))
        if pieces >= 2 and all(axis.strides[target] == 0 and _is_only_combined(nest, target) for target in shared):
            spans = cut(axis.size, 1 << int(math.log2(pieces)), grain)
            _plan_partial_results(plan, nest, index, spans, {target: written[target] for target in shared}, threads)
            return
    plan.add([[nest.call(nest.kernel(plan))]])


def _runs(plan: Plan, nest: _LoopNest, index: int) -> list[Span]:
    """An axis in runs to share out one by one. The update then finds each gradient on the core that computed it."""
    size = nest.axes[index].size
    operands = nest.operands if len(nest.axes) == 1 else ()
    seams = {seam - operand.offset for operand in operands for seam in plan.seams.get(operand.storage, ())}
    return list(starmap(Span, pairwise([0, *sorted(seam for seam in seams if 0 < seam < size), size])))


@cache
def prepare_partial_results(floats: np.dtype, how: str, dtype: np.dtype) -> None:
    """Load the kernels that large reductions need, so that a larger batch never has to compile."""
    jit.kernel(elementwise, floats, _filling(dtype), ("contiguous",))
    for access in ("contiguous", "broadcast", "column"):
        jit.kernel(elementwise, floats, _combining(how, dtype), (access, "contiguous"))


def _filling(dtype: np.dtype) -> MapCode:
    return MapCode((("constant", (0,)),), ((0, 0, "set"),), (dtype,), () if dtype.kind == "f" else (0,))


def _combining(how: str, dtype: np.dtype) -> MapCode:
    return MapCode((("operand", (1,)),), ((0, 0, how),), (dtype, dtype))


def _word(constant: float | Symbolic, is_integer: bool) -> Word:
    if is_integer:
        return constant  # type: ignore[return-value]
    return constant * 1.0 if isinstance(constant, Symbolic) else float_bits(constant)


def _is_only_combined(nest: _LoopNest, target: int) -> bool:
    return ("operand", (target,)) not in nest.formula.steps and not nest.operands[target].overlaps


def _plan_partial_results(
    plan: Plan, nest: _LoopNest, index: int, spans: Sequence[Span], targets: dict[int, str], threads: int
) -> None:
    """Each piece of a reduced axis gets results of its own, which a second stage combines in order."""
    line = CACHE_LINE // plan.dtype.itemsize
    axes, partials, combinations = list(nest.axes), {}, []
    for target, how in targets.items():
        kept = [(i, axis) for i, axis in enumerate(axes) if axis.strides[target]]
        size, pairs, dtype = 1, [], nest.operands[target].dtype
        for i, axis in kept:
            pairs.append(LoopAxis(axis.size, (axis.strides[target], size)))
            axes[i] = LoopAxis(axis.size, (*axis.strides[:target], size, *axis.strides[target + 1 :]))
            size *= axis.size
        pitch = -(-size // line) * line
        partials[target] = Tensor(Storage(len(spans) * pitch, dtype), (pitch,), (1,))
        # The padding of a single result holds the neutral value, so whole lines can be combined.
        inner = pairs or [LoopAxis(line, (0, 1))]
        operands = (nest.operands[target], partials[target])
        combination = _LoopNest(_combining(how, dtype), operands, (), (*inner, LoopAxis(len(spans), (0, pitch))))
        combinations.append(combination.call(combination.kernel(plan)))

    work = nest._replace(axes=tuple(axes))
    kernel, fills = work.kernel(plan), {}
    for target, row in partials.items():
        fill = _fill(row, neutral(targets[target], row.dtype))
        fills[target] = fill.call(fill.kernel(plan))

    def piece(number: int) -> ThreadTask:
        call, task = work.part(index, spans[number]).call(kernel), []
        for target, row in partials.items():
            fill = fills[target].copy()
            fill[1] = call[1 + target] = shifted(row, number * row.shape[0])  # operands follow the kernel
            task.append(fill)
        return [*task, call]

    plan.add([[call for number in numbers for call in piece(number)] for numbers in share(range(len(spans)), threads)])
    plan.add([combinations])


def _fill(row: Tensor, value: float) -> _LoopNest:
    return _LoopNest(_filling(row.dtype), (row,), (_word(value, row.dtype.kind != "f"),), (LoopAxis(row.size, (1,)),))


def _accesses(strides: Sequence[int]) -> list[Access]:
    return ["contiguous" if stride == 1 else "strided" if stride else "broadcast" for stride in strides]


def _loop_nest(instruction: Map, default: np.dtype) -> tuple[_LoopNest, np.dtype]:
    """With the float type that it computes in."""
    slots: dict[tuple, int] = {}
    operands: list[Tensor] = []
    constants: list[Word] = []

    def slot(tensor: Tensor) -> int:
        if (number := slots.setdefault(tensor.key, len(operands))) == len(operands):
            operands.append(tensor)
        return number

    statements = instruction.statements
    targets = [slot(statement.target) for statement in statements]
    numbers: dict[Expr, int] = {}
    steps: list[tuple[str, tuple[int, ...]]] = []
    nodes = list(walk([statement.value for statement in statements]))
    integers = integer_nodes(nodes, [statement[:2] for statement in statements], default)
    for node in nodes:
        numbers[node] = len(steps)
        if isinstance(node, Tensor):
            steps.append(("operand", (slot(node),)))
        elif isinstance(node, Primitive):
            steps.append((node.name, tuple(map(numbers.__getitem__, node.args))))
        elif isinstance(node, Constant):
            steps.append(("constant", (len(constants),)))
            constants.append(_word(node.value, node in integers))
    results = tuple([(target, numbers[s.value], s.combine) for target, s in zip(targets, statements, strict=True)])
    dtypes, on_integers = tuple([x.storage.dtype for x in operands]), tuple(sorted(map(numbers.__getitem__, integers)))
    formula = MapCode(tuple(steps), results, dtypes, on_integers)
    nest = _LoopNest(formula, tuple(operands), tuple(constants), _loop_order(instruction.shape, operands))
    is_plain = dtypes.count(default) == len(dtypes) and DTYPES.keys().isdisjoint([name for name, _ in steps])
    return nest, default if is_plain else widest_float((*nodes, *instruction.writes), default)


def _loop_order(shape: Sequence[int], operands: Sequence[Tensor]) -> tuple[LoopAxis, ...]:
    """The axes from the innermost out: first the one with the fewest gathers, then as the largest operand lies."""
    strides = zip(*[strides_over(operand, shape) for operand in operands], strict=True)
    axes = [LoopAxis(size, steps) for size, steps in zip(shape, strides, strict=True) if highest(size) > 1]
    if len(axes) < 2:
        return tuple(axes) or (LoopAxis(1, tuple([int(x.ndim == len(shape) > 0) for x in operands])),)
    sizes = [math.prod(map(typical, operand.shape)) for operand in operands]
    most = max(sizes)
    leads = [i for i, size in enumerate(sizes) if size == most]
    lead = next((i for i in leads if len(leads) == 1 or not operands[i].overlaps), leads[0])
    axes.sort(key=lambda axis: abs(typical(axis.strides[lead])) or math.inf)
    gathers = [_accesses(axis.strides).count("strided") for axis in axes]
    merged = [axes.pop(gathers.index(min(gathers)))]
    for axis in axes:
        size, steps = merged[-1]
        if all(map(same, axis.strides, [size * step for step in steps])):
            merged[-1] = LoopAxis(size * axis.size, steps)
        else:
            merged.append(axis)
    return _blocked(merged, operands)


def _blocked(axes: Sequence[LoopAxis], operands: Sequence[Tensor]) -> tuple[LoopAxis, ...]:
    """A large transposition goes in narrow bands, so that each cache line of the strided operand is fetched once."""
    inner, *outer = axes
    if not outer or typical(inner.size) <= 2 * _BAND:
        return tuple(axes)
    spread = [
        i
        for i, (stride, operand) in enumerate(zip(inner.strides, operands, strict=True))
        if abs(typical(stride)) * operand.dtype.itemsize >= _FAR_BYTES
    ]
    if not spread or not same(inner.size % _BAND, 0):
        return tuple(axes)
    outer.sort(key=lambda axis: abs(typical(axis.strides[spread[0]])) or math.inf)
    bands = LoopAxis(inner.size // _BAND, tuple(stride * _BAND for stride in inner.strides))
    return inner._replace(size=_BAND), *outer, bands

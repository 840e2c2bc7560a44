"""Instructions as calls of PyTorch, on views that are made once. None of them reads a value on the host."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from flatgrad.backends.torch.formulas import Code, padded, reduced_axes
from flatgrad.backends.torch.lowering import Matmul
from flatgrad.backends.torch.memory import DeviceMemory, View, torch_type
from flatgrad.core.dtypes import DTYPES
from flatgrad.core.expr import Constant
from flatgrad.core.program import CumulativeSum, Instruction, Load, Lookup, Loop, Map, Random, Sort, Stop, Store
from flatgrad.core.tensor import Tensor

TorchKernel = Callable[[], object]

Transfer = Load | Store | Stop

KernelByRound = Callable[[int], TorchKernel]
"""Gives an instruction's kernel for one round of its loop."""

_SAME_NAME = "add subtract multiply divide negative abs floor maximum minimum where less less_equal"
_FUNCTIONS = "sqrt exp log tanh sigmoid sin cos erf"
PRIMITIVES: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in (*_SAME_NAME.split(), *_FUNCTIONS.split())},
    "identity": torch.clone,  # a view would change when its storage is written
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "equal": torch.eq,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "logical_not": torch.logical_not,
    **{name: getattr(torch, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "floor_divide": lambda a, b: torch.where(b == 0, 0, a // torch.where(b == 0, 1, b)),
    **{name: partial(torch.Tensor.to, dtype=torch_type(dtype), copy=True) for name, dtype in DTYPES.items()},
    "truth": torch.Tensor.bool,
    "integer": torch.Tensor.long,
}


class Kernels:
    """Makes the kernels of one program's lowered instructions.

    Args:
        transfer: Makes the kernels of `Load`, `Store` and `Stop`, which depend on how the program is run.
    """

    def __init__(self, memory: DeviceMemory, transfer: Callable[[Transfer, int], TorchKernel]) -> None:
        self.memory, self.transfer = memory, transfer

    def unrolled(self, instructions: Sequence[Instruction]) -> Iterator[TorchKernel]:
        for instruction in instructions:
            count, body = (instruction.count, instruction.body) if isinstance(instruction, Loop) else (1, [instruction])
            plans = [self._plan(inner) for inner in body]
            for turn in range(count):
                yield from (plan(turn) for plan in plans)

    def _plan(self, instruction: Instruction) -> KernelByRound:
        match instruction:
            case Map():
                return self.map(instruction)
            case Random():
                return self.random(instruction)
            case Matmul():
                return partial(self._matmul, instruction)
            case Lookup():
                return partial(self._lookup, instruction)
            case Sort(order, keys, descending):
                return partial(self._rows, order, keys, partial(_argsort, order.shape[1], descending))
            case CumulativeSum(totals, values):
                dtype = torch.float64 if values.dtype.kind == "f" else torch.int64
                return partial(self._rows, totals, values, partial(torch.cumsum, dim=1, dtype=dtype))
        assert isinstance(instruction, Transfer)
        return lambda turn: self.transfer(instruction, turn)

    def map(self, instruction: Map) -> KernelByRound:
        memory, code, shape = self.memory, Code(instruction, self.memory.dtype), instruction.shape
        floats = torch_type(code.dtype)
        primitives = PRIMITIVES | {"number": lambda values: values.to(floats)}
        operations = [(primitives[name], args) for name, args in code.operations]
        constants = {
            leaf: View(
                torch.full(
                    (), leaf.value, dtype=torch.int64 if leaf in code.integers else floats, device=memory.device
                ),
                (),
            )
            for leaf in code.leaves
            if isinstance(leaf, Constant)
        }
        written = {target.storage for target in instruction.writes}
        stores = []
        for (target, value, combine), result in zip(instruction.statements, code.results, strict=True):
            if isinstance(value, Tensor) and value.storage in written:  # to be read before anything is stored
                operations.append((torch.clone, (result,)))
                result = len(code.leaves) + len(operations) - 1
            stores.append((result, partial(_store, combine, shape, reduced_axes(target, shape))))
        targets = [padded(target, len(shape)) for target in instruction.writes]

        def run(leaves: list[View], views: list[View]) -> None:
            values = [leaf.read() for leaf in leaves]
            for function, args in operations:
                values.append(function(*[values[arg] for arg in args]))
            for (result, store), view in zip(stores, views, strict=True):
                store(view, values[result])

        def plan(turn: int) -> TorchKernel:
            leaves = [memory.view(leaf, turn) if isinstance(leaf, Tensor) else constants[leaf] for leaf in code.leaves]
            return partial(run, leaves, [memory.view(target, turn) for target in targets])

        return plan

    def random(self, instruction: Random) -> KernelByRound:
        counts = torch.arange(instruction.out.size, device=self.memory.device)

        def run(out: torch.Tensor, key: torch.Tensor) -> None:
            first, second = key.long() * 256
            bits = _mix(_mix(counts + first) ^ (second + instruction.salt))
            out.copy_(bits >> 9).add_(0.5).div_(2**23)

        return lambda turn: partial(run, *(self.memory.view(t, turn).data for t in (instruction.out, instruction.key)))

    def _matmul(self, instruction: Matmul, turn: int) -> TorchKernel:
        out, a, b = (self.memory.view(t, turn).data for t in (instruction.out, instruction.a, instruction.b))
        beta = int(instruction.accumulate)  # with 0, what `out` holds is ignored, NaN included
        if len(out) == 1:
            return partial(out[0].addmm_, a[0], b[0], beta=beta)
        return partial(out.baddbmm_, a, b, beta=beta)

    def _rows(self, out: Tensor, x: Tensor, function: Callable[[torch.Tensor], torch.Tensor], turn: int) -> TorchKernel:
        target, source = self.memory.view(out, turn), self.memory.view(x, turn)
        return lambda: target.data.copy_(target.aligned(function(source.read())))

    def _lookup(self, instruction: Lookup, turn: int) -> TorchKernel:
        views = (instruction.rows, instruction.table, instruction.indices)
        rows, table, indices = (self.memory.view(tensor, turn) for tensor in views)

        def run() -> None:
            chosen = indices.read().long().clamp_(0, len(table.data) - 1)
            if instruction.combine == "set":
                table.data.index_copy_(0, chosen, rows.read())
            elif instruction.combine == "max":
                table.data.scatter_reduce_(0, chosen[:, None].expand_as(rows.data), rows.read(), "amax")
            elif instruction.scatter:
                table.data.index_add_(0, chosen, rows.read())
            else:
                rows.data.copy_(rows.aligned(table.read().index_select(0, chosen)))

        return run


def _store(combine: str, shape: tuple[int, ...], axes: tuple[int, ...], target: View, value: torch.Tensor) -> None:
    if axes or target.flips:
        value = target.aligned(value.expand(shape))
    if combine == "set":
        target.data.copy_(value)
    elif combine == "sum":
        target.data.add_((value.sum(axes, keepdim=True) if axes else value).to(target.data.dtype))
    elif combine == "max":
        target.data.copy_(torch.maximum(target.data, value.amax(axes, keepdim=True) if axes else value))
    else:
        target.data.masked_fill_(value.any(axes, keepdim=True) if axes else value, 1)


def _argsort(count: int, descending: bool, keys: torch.Tensor) -> torch.Tensor:
    return keys.argsort(stable=True, descending=descending)[:, :count]


def _mix(x: torch.Tensor) -> torch.Tensor:
    """In 64-bit integers, as PyTorch has no arithmetic on unsigned ones."""
    x = x & 0xFFFFFFFF
    for shift, factor in Random.MIX_ROUNDS:
        x = (x ^ (x >> shift)) * factor & 0xFFFFFFFF
    return x

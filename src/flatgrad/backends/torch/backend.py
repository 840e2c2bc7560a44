"""Runs programs on PyTorch tensors, one instruction after another."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import singledispatchmethod
from string import ascii_letters
from typing import Any

import numpy as np
import torch

from flatgrad.expr import Constant, evaluate
from flatgrad.program import Feed, Instruction, Load, Lookup, Loop, Map, Product, Random, Stop, Store
from flatgrad.tensor import Storage, Tensor


class TorchBackend:
    def __init__(self, dtype: np.dtype, device: str) -> None:
        self.dtype, self.device = dtype, device
        self.torch_dtype = getattr(torch, dtype.name)

    def vector(self, values: np.ndarray) -> Any:
        return values

    def view(self, tensor: Tensor) -> Any:
        array = tensor.storage.array[tensor.offset :]
        return np.lib.stride_tricks.as_strided(array, tensor.shape, [s * array.itemsize for s in tensor.strides])

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def compile(self, instructions: Sequence[Instruction]) -> "TorchProgram":
        return TorchProgram(self, instructions)


def _shared(array: np.ndarray) -> Any:
    with warnings.catch_warnings(action="ignore"):  # read-only feeds are only read
        return torch.from_numpy(array)


class _Stopped(Exception):
    pass


class TorchProgram:
    def __init__(self, backend: TorchBackend, instructions: Sequence[Instruction]) -> None:
        self.dtype, self.instructions = backend.torch_dtype, instructions
        self.memory: dict[Storage, Any] = {}
        for storage in {t.storage for instruction in instructions for t in (*instruction.reads, *instruction.writes)}:
            is_scratch = storage.array is None
            self.memory[storage] = (
                torch.full((storage.size,), np.nan, dtype=self.dtype) if is_scratch else _shared(storage.array)
            )
        self.nbytes = sum(storage.size for storage in self.memory if storage.array is None) * backend.dtype.itemsize
        names = "add subtract multiply divide negative abs sqrt exp log tanh maximum minimum"
        tests = {"less": torch.lt, "less_equal": torch.le, "equal": torch.eq}
        tests |= {name: getattr(torch, name) for name in ("logical_and", "logical_or", "logical_not")}
        self.primitives: dict[str, Callable[..., Any]] = {
            **{name: getattr(torch, name) for name in names.split()},
            **{name: lambda *args, test=test: test(*args).to(self.dtype) for name, test in tests.items()},
            "where": lambda test, a, b: torch.where(test != 0, a, b),
        }
        self.round = self.step = 0

    def run(self, steps: int = 1, feeds: Mapping[str, Feed] = {}) -> int:
        self.feeds = feeds
        for self.step in range(steps):
            try:
                for instruction in self.instructions:
                    self.execute(instruction)
            except _Stopped:
                return self.step
        return steps

    def _positions(self, tensor: Tensor) -> Any:
        index = torch.tensor(tensor.offset + self.round * tensor.advance)
        for size, stride in zip(tensor.shape, tensor.strides, strict=True):
            index = index[..., None] + torch.arange(size) * stride
        return index

    def _strided(self, tensor: Tensor) -> Any:
        memory = self.memory[tensor.storage]
        return memory.as_strided(tensor.shape, tensor.strides, tensor.offset + self.round * tensor.advance)

    def read(self, tensor: Tensor | Constant) -> Any:
        if isinstance(tensor, Constant):
            return torch.tensor(tensor.value, dtype=self.dtype)
        if min(tensor.strides, default=0) < 0:
            return self.memory[tensor.storage][self._positions(tensor)]
        return self._strided(tensor)

    def write(self, tensor: Tensor, values: Any, combine: str = "set") -> None:
        memory, positions = self.memory[tensor.storage], self._positions(tensor)
        positions, values = (part.reshape(-1) for part in torch.broadcast_tensors(positions, values))
        if combine == "set":
            memory[positions] = values
        else:
            memory.scatter_reduce_(0, positions, values, "sum" if combine == "sum" else "amax")

    @singledispatchmethod
    def execute(self, instruction: Instruction) -> None:
        raise NotImplementedError

    @execute.register
    def _(self, instruction: Map) -> None:
        values = evaluate((s.value for s in instruction.statements), self.read, self.primitives)
        for (target, _, combine), value in zip(
            instruction.statements, [value.clone() for value in values], strict=True
        ):
            value = value.expand(instruction.shape)
            padded = (1,) * (value.ndim - target.ndim) + target.shape
            if axes := [axis for axis, size in enumerate(padded) if size < value.shape[axis]]:
                value = value.sum(axes, keepdim=True) if combine == "sum" else value.amax(axes, keepdim=True)
            self.write(target, value, combine)

    @execute.register
    def _(self, instruction: Product) -> None:
        views = (instruction.a, instruction.b, instruction.out)
        a, b, out = ("".join(ascii_letters[axis] for axis, size in enumerate(view.shape) if size > 1) for view in views)
        result = torch.einsum(f"{a},{b}->{out}", self.read(views[0]).squeeze(), self.read(views[1]).squeeze())
        self.write(instruction.out, result.reshape(instruction.out.shape), "sum" if instruction.accumulate else "set")

    @execute.register
    def _(self, instruction: Lookup) -> None:
        table = self.read(instruction.table)
        indices = self.read(instruction.indices).long().clamp(0, len(table) - 1)
        if instruction.scatter:
            table.index_add_(0, indices, self.read(instruction.rows))
        else:
            self.write(instruction.rows, table[indices])

    @execute.register
    def _(self, instruction: Random) -> None:
        def mix(x: Any) -> Any:
            x = x & 0xFFFFFFFF
            for shift, factor in Random.MIX_ROUNDS:
                x = (x ^ (x >> shift)) * factor & 0xFFFFFFFF
            return x

        key = self.read(instruction.key).long() * 256
        bits = mix(mix(torch.arange(instruction.out.size) + key[0]) ^ (key[1] + instruction.salt))
        self.write(instruction.out, ((bits >> 9).to(self.dtype) + 0.5) / 2**23)

    @execute.register
    def _(self, instruction: Load) -> None:
        rows, order = self.feeds[instruction.port]
        batch = slice(self.step * instruction.out.shape[0], (self.step + 1) * instruction.out.shape[0])
        self.read(instruction.out).copy_(_shared(rows[batch if order is None else order[batch]]))

    @execute.register
    def _(self, instruction: Store) -> None:
        size = instruction.value.shape[0]
        self.feeds[instruction.port].rows[self.step * size : (self.step + 1) * size] = self.read(
            instruction.value
        ).numpy()

    @execute.register
    def _(self, instruction: Stop) -> None:
        if self.read(instruction.flag).item():
            raise _Stopped

    @execute.register
    def _(self, instruction: Loop) -> None:
        for self.round in range(instruction.count):
            for inner in instruction.body:
                self.execute(inner)
        self.round = 0

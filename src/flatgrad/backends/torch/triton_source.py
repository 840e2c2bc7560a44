"""Writes the source of Triton kernels. Sizes and strides are constants in it, and views arrive as pointers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.backends.torch.formulas import Code, padded, reduced_axes
from flatgrad.core.program import Map, Random, Statement
from flatgrad.core.tensor import Storage, Tensor

BLOCK = 1024
"""The elements that one program of a kernel handles at a time."""

BUSY_PROGRAMS = 1024
"""A long reduction is split among about this many programs, whose partial results a second kernel combines."""

_MIN_TILES_PER_SPLIT = 4

_PRIMITIVES = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "sqrt", "exp", "log", "sin", "cos", "erf")},
    "identity": "{0}",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "softplus": "tl.where({0} < 0, 0, {0}) + tl.log(1 + tl.exp(-tl.abs({0})))",
    # Triton has no tanh of its own. Near 0, where the exponential form cancels, a continued fraction takes over.
    "tanh": "tl.where(tl.abs({0}) < 0.125, {0} / (1 + {0} * {0} / (3 + {0} * {0} / (5 + {0} * {0} / (7 + {0} * {0} "
    "/ (9 + {0} * {0} / 11))))), 1 - 2 / (tl.exp(2 * {0}) + 1))",
    "maximum": "tl.where({0} < {1}, {1}, {0})",
    "minimum": "tl.where({1} < {0}, {1}, {0})",
    "where": "tl.where({0}, {1}, {2})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "~{0}",
    "truth": "{0} != 0",
    "number": "{0}.to({float_type})",
}
_COMBINE = {"sum": _PRIMITIVES["add"], "max": _PRIMITIVES["maximum"]}
_NEUTRAL = {"sum": 0.0, "max": -math.inf}


class Launch(NamedTuple):
    """The source of a function `kernel`, its grid, and the views whose first elements are its arguments."""

    source: str
    grid: tuple[int, int]
    views: list[Tensor]


def map_launches(instruction: Map, dtype: np.dtype) -> list[Launch] | None:
    """The kernels of a `Map` whose targets do not overlap.

    None if its statements reduce along different axes, or if it has other types than `dtype`.
    """
    code, views = Code(instruction, dtype), (*instruction.reads, *instruction.writes)
    if any(view.dtype != dtype for view in views) or any(name not in _PRIMITIVES for name, _ in code.operations):
        return None
    patterns = {reduced_axes(s.target, instruction.shape) for s in instruction.statements if s.combine in _COMBINE}
    if len(patterns - {()}) > 1:
        return None
    writer = _MapWriter(instruction, max(patterns, key=len, default=()), code)
    launches = [writer.launch()]
    for remainder in writer.remainders:
        launches += map_launches(remainder, dtype) or []
    return launches


def random_launch(instruction: Random) -> Launch:
    size, float_type = instruction.out.size, f"tl.{instruction.out.dtype}"
    mix = []
    for shift, factor in Random.MIX_ROUNDS:
        mix.append(f"x = (x ^ (x >> {shift})) * tl.full((1,), {factor}, tl.uint32)")
    body = [
        f"i = tl.program_id(0).to(tl.int64) * {BLOCK} + tl.arange(0, {BLOCK})",
        "x = i.to(tl.uint32) + tl.load(p1).to(tl.uint32) * 256",
        *mix,
        f"x = x ^ (tl.load(p2).to(tl.uint32) * 256 + {instruction.salt})",
        *mix,
        f"tl.store(p0 + i, ((x >> 9).to({float_type}) + 0.5) * {2.0**-23!r}, mask=i < {size})",
    ]
    return _launch(body, (math.ceil(size / BLOCK), 1), [instruction.out, instruction.key[0], instruction.key[1]])


def _launch(body: Sequence[str], grid: tuple[int, int], views: list[Tensor]) -> Launch:
    header = f"def kernel({', '.join(f'p{i}' for i in range(len(views)))}):"
    return Launch("\n    ".join([header, *body]) + "\n", grid, views)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _MapWriter:
    """Sees a `Map` as a table: the reduced axes make up the columns, all others the rows.

    A program takes one block of rows and walks along its share of the columns, a tile at a time. No two programs
    add to the same element, so results are the same in every run.

    Attributes:
        remainders: After `launch`, the maps that combine partial results.
    """

    def __init__(self, instruction: Map, reduced: tuple[int, ...], code: Code) -> None:
        self.instruction, self.shape, self.code, self.float_type = (
            instruction,
            instruction.shape,
            code,
            f"tl.{code.dtype}",
        )
        self.views: list[Tensor] = []
        self.remainders: list[Map] = []
        tensors = [padded(tensor, len(self.shape)) for tensor in (*instruction.writes, *instruction.reads)]
        order = [axis for axis in max(tensors, key=lambda tensor: tensor.size).order if self.shape[axis] > 1]
        self.axes = {"row": [a for a in order if a not in reduced], "column": [a for a in order if a in reduced]}
        self.rows, self.columns = (math.prod(self.shape[axis] for axis in axes) for axes in self.axes.values())

        # Neighbouring threads should touch neighbouring elements, so the side with the fastest axis is served first.
        if not reduced or order[-1] in reduced:
            self.width = min(_power_of_two(self.columns), BLOCK)
        else:
            self.width = min(_power_of_two(self.columns), BLOCK // min(_power_of_two(self.rows), 32))
        self.height = min(_power_of_two(self.rows), BLOCK // self.width)
        self.blocks, tiles = math.ceil(self.rows / self.height), math.ceil(self.columns / self.width)
        self.tiles_per_split = min(tiles, max(_MIN_TILES_PER_SPLIT, tiles * self.blocks // BUSY_PROGRAMS))
        self.splits = math.ceil(tiles / self.tiles_per_split)
        is_huge = max(self.rows * self.columns, *(tensor.storage.size for tensor in tensors)) >= 2**30
        self.index_type = "tl.int64" if is_huge else "tl.int32"

    def launch(self) -> Launch:
        code, (height, width) = self.code, (self.height, self.width)
        before = [
            f"row = tl.program_id(0).to({self.index_type}) * {height} + tl.arange(0, {height})[:, None]",
            f"split = tl.program_id(1).to({self.index_type})",
        ]
        tile = [
            f"column = (split * {self.tiles_per_split} + tile) * {width} + tl.arange(0, {width})[None, :]",
            f"inside = (row < {self.rows}) & (column < {self.columns})",
        ]
        after = []
        for i, leaf in enumerate(code.leaves):
            if not isinstance(leaf, Tensor):
                before.append(f"v{i} = {self._full((1, 1), leaf.value)}")
            elif leaf.size == 1:
                before.append(f"v{i} = tl.load({self._pointer(leaf)})")
            else:
                tile.append(f"v{i} = tl.load({self._address(leaf, 'row', 'column')}, mask=inside, other=1)")
        for i, (name, args) in enumerate(code.operations, len(code.leaves)):
            formula = _PRIMITIVES[name].format(*(f"v{arg}" for arg in args), float_type=self.float_type)
            tile.append(f"v{i} = {formula}")
        if {view.storage for view in self.instruction.reads} & {view.storage for view in self.instruction.writes}:
            tile.append("tl.debug_barrier()")  # the thread that stores an element may not be the one that loads it

        for i, (statement, result) in enumerate(zip(self.instruction.statements, code.results, strict=True)):
            target, _, combine = statement
            if combine in _COMBINE and reduced_axes(target, self.shape):
                total, neutral = f"total{i}", self._full((height, width), _NEUTRAL[combine])
                before.append(f"{total} = {neutral}")
                tile.append(f"{total} = tl.where(inside, {_COMBINE[combine].format(total, f'v{result}')}, {total})")
                after += [f"{total} = tl.{combine}({total}, 1)[:, None]", *self._store_total(statement, total)]
            else:
                tile += self._store(statement, f"v{result}")
        loop = [f"for tile in range({self.tiles_per_split}):", *("    " + line for line in tile)]
        return _launch([*before, *loop, *after], (self.blocks, self.splits), self.views)

    def _store(self, statement: Statement, value: str) -> list[str]:
        target, _, combine = statement
        if combine == "flag" and target.size == 1:
            return [f"tl.store({self._pointer(target)}, 1, mask=tl.max(({value} & inside).to(tl.int32)) > 0)"]
        address = self._address(target, "row", "column")
        if combine == "flag":
            return [f"tl.store({address}, 1, mask={value} & inside)"]
        return self._write(address, value, combine, "inside")

    def _store_total(self, statement: Statement, total: str) -> list[str]:
        target, _, combine = statement
        mask = f"row < {self.rows}"
        if self.splits == 1:
            return self._write(self._address(target, "row"), total, combine, mask)
        target = padded(target, len(self.shape))
        parts = Tensor.dense(
            Storage(self.splits * self.rows, target.dtype),
            (self.splits, *(self.shape[axis] for axis in self.axes["row"])),
        )
        self.remainders.append(Map(parts.shape, (Statement(target.transpose(*self.axes["row"]), parts, combine),)))
        return self._write(f"{self._pointer(parts)} + split * {self.rows} + row", total, "set", mask)

    @staticmethod
    def _write(address: str, value: str, combine: str, mask: str) -> list[str]:
        if combine == "set":
            return [f"tl.store({address}, {value}, mask={mask})"]
        old = f"old_{value}"
        return [
            f"{old} = tl.load({address}, mask={mask}, other=0)",
            f"tl.store({address}, {_COMBINE[combine].format(old, value)}, mask={mask})",
        ]

    def _full(self, shape: tuple[int, int], value: float) -> str:
        literal = repr(float(value)) if math.isfinite(value) else f'float("{value}")'
        return f"tl.full({shape}, {literal}, {self.float_type})"

    def _pointer(self, view: Tensor) -> str:
        """Views that start at the same place share an argument, so the compiler can merge their loads."""
        starts = [(known.storage, known.offset, known.advance) for known in self.views]
        if (start := (view.storage, view.offset, view.advance)) in starts:
            return f"p{starts.index(start)}"
        self.views.append(view)
        return f"p{len(starts)}"

    def _address(self, view: Tensor, *indices: str) -> str:
        strides = view.broadcast_to(self.shape).strides
        offsets = [_offset(index, [(self.shape[a], strides[a]) for a in self.axes[index]]) for index in indices]
        return f"{self._pointer(view)} + ({' + '.join(offsets)})"


def _offset(index: str, axes: Sequence[tuple[int, int]]) -> str:
    """Where the element numbered `index` lies, along axes given by size and stride from the slowest to the fastest."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    terms = []
    for place, (size, stride) in enumerate(merged):
        period = math.prod(faster for faster, _ in merged[place + 1 :])
        position = index + (f" // {period}" if period > 1 else "") + (f" % {size}" if place else "")
        if stride:
            terms.append(position if stride == 1 else f"{position} * {stride}")
    return " + ".join(terms) or f"{index} * 0"

"""Which sizes of a batch a program leaves open, so that it serves batches of other sizes too."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from flatgrad.core.sizes import Symbols, range_of
from flatgrad.layers.base import Shape
from flatgrad.runtime.validation import BatchLayout


class _Variable(NamedTuple):
    number: int
    low: int
    high: int


class OpenLayout(NamedTuple):
    """A layout as the part that chooses a program, and the sizes that are bound to it."""

    pattern: tuple[tuple[str, tuple[int | _Variable, ...]], ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, layout: BatchLayout, inputs: Mapping[str, Shape], channels_last: bool) -> "OpenLayout":
        """Rows are open, and so are the lengths that the `inputs` do not fix. Equal ones share a variable."""
        variables: dict[tuple[bool, int], _Variable] = {}
        pattern = []
        for port, shape in layout:
            entries: list[int | _Variable] = list(shape)
            for axis in _open_axes(port, len(shape), tuple(inputs.items()), channels_last):
                if (size := shape[axis]) > 1:
                    if (key := (axis == 0, size)) not in variables:
                        variables[key] = _Variable(len(variables), *range_of(size))
                    entries[axis] = variables[key]
            pattern.append((port, tuple(entries)))
        return cls(tuple(pattern), tuple([size for _, size in variables]))

    def symbolic(self, symbols: Symbols) -> BatchLayout:
        sizes = [symbols.variable(size) for size in self.sizes]
        return tuple(
            (port, tuple(sizes[size.number] if isinstance(size, _Variable) else size for size in shape))
            for port, shape in self.pattern
        )


@lru_cache(256)
def _open_axes(port: str, rank: int, inputs: tuple[tuple[str, Shape], ...], channels_last: bool) -> list[int]:
    role, _, name = port.partition("/")
    shapes = dict(inputs)

    def is_open(axis: int) -> bool:
        if axis == 0 or role in ("columns", "values"):
            return True
        if role in ("x", "y", "error") and axis == (rank - 1 if channels_last else 1):
            return role == "x" and shapes[name][0] is None
        if role == "x":
            return shapes[name][axis - (not channels_last)] is None
        return any(None in shape for shape in shapes.values())

    return list(filter(is_open, range(rank)))

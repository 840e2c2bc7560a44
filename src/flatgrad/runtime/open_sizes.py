"""Which sizes of a batch a program leaves open, so that it serves batches of other sizes too."""

from collections.abc import Mapping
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
        has_lengths = any(None in shape for shape in inputs.values())
        variables: dict[tuple[bool, int], _Variable] = {}

        def is_open(port: str, axis: int, rank: int) -> bool:
            role, _, name = port.partition("/")
            if axis == 0 or role in ("columns", "values"):
                return True
            if role in ("x", "y", "error") and axis == (rank - 1 if channels_last else 1):
                return role == "x" and inputs[name][0] is None
            return inputs[name][axis - (not channels_last)] is None if role == "x" else has_lengths

        def entry(port: str, shape: tuple[int, ...], axis: int) -> int | _Variable:
            if (size := shape[axis]) <= 1 or not is_open(port, axis, len(shape)):
                return size
            return variables.setdefault((axis == 0, size), _Variable(len(variables), *range_of(size)))

        pattern = tuple((port, tuple(entry(port, shape, axis) for axis in range(len(shape)))) for port, shape in layout)
        return cls(pattern, tuple(size for _, size in variables))

    def symbolic(self, symbols: Symbols) -> BatchLayout:
        sizes = [symbols.variable(size) for size in self.sizes]
        return tuple(
            (port, tuple(sizes[size.number] if isinstance(size, _Variable) else size for size in shape))
            for port, shape in self.pattern
        )

"""Ranges whose ends may be symbolic, and their division into parts."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

from flatgrad.core.sizes import Size, divide_up, highest, lowest, smaller


class Span:
    """A `range` whose ends may be symbolic. `size` may be known more closely than their difference."""

    __slots__ = ("size", "start", "stop")

    def __init__(self, start: int, stop: int, size: int | None = None) -> None:
        self.start, self.stop, self.size = start, stop, stop - start if size is None else size

    def __add__(self, shift: int) -> Span:
        return Span(self.start + shift, self.stop + shift, self.size)

    def __contains__(self, place: int) -> bool:
        return self.start <= place < self.stop


def cut(size: int, parts: int, grain: int = 1) -> list[Span]:
    """At most `parts` spans of about equal length that cover `size` and start at multiples of `grain`.

    Only with symbolic numbers may some be empty.
    """
    if highest(parts) == 1:
        return [Span(0, size)] if highest(size) else []
    if not isinstance(size, Size):
        return _cut(size, parts, grain)
    if (key := (cut, size, parts, grain)) not in size.symbols.memo:
        size.symbols.memo[key] = _cut(size, parts, grain)
    return list(size.symbols.memo[key])


@lru_cache(1024)
def longest_part(size: int, parts: int, grain: int) -> int:
    """Of a `cut` of plain numbers."""
    return max([span.size for span in cut(size, parts, grain)], default=0)


def _cut(size: int, parts: int, grain: int) -> list[Span]:
    grains = divide_up(size, grain)
    edges = [0, *[smaller(size, (grains * i + parts // 2) // parts * grain) for i in range(1, highest(parts))], size]
    longest = -(-highest(grains) // lowest(parts)) * grain
    spans = [Span(start, stop, smaller(stop - start, longest)) for start, stop in pairwise(edges)]
    return [span for span in spans if highest(span.size) > 0]

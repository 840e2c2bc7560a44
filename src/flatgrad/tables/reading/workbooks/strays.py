"""Where a sheet's filled cells lie, and which of them are far from its table."""

from array import array
from dataclasses import dataclass, field

import numpy as np

FAR_ROWS, FAR_COLUMNS, FEW = 1000, 50, 10


@dataclass
class Cells:
    """The filled cells of a sheet, as rectangles, since ods writes equal neighbours once.

    Attributes:
        found: For each in turn: its row and column from 0, its height and width, and the offset of its bytes.
        shared: For each cell that refers to the workbook's list of texts, the index in it.
        characters: The length of the text that repeated cells and counted spaces unfold to.
    """

    sheet: str
    found: array = field(default_factory=lambda: array("q"))
    shared: array = field(default_factory=lambda: array("q"))
    characters: int = 0

    def add(self, row: int, column: int, offset: int, height: int = 1, width: int = 1) -> None:
        self.found.extend((row, column, height, width, offset))

    def as_matrix(self) -> np.ndarray:
        return np.frombuffer(self.found, np.int64).reshape(-1, 5)


def span(cells: np.ndarray) -> int:
    """The area of the rectangle from A1 to the last row and column."""
    height, width = (cells[:, :2] + cells[:, 2:4]).max(axis=0, initial=0).tolist()
    return height * width


def find_strays(cells: np.ndarray) -> np.ndarray:
    """Which cells lie, with few others, beyond a wide empty gap from the bulk. A row that may be an example is kept."""
    is_stray = np.zeros(len(cells), bool)
    if len(cells):
        is_stray = _beyond_gap(cells, 1, FAR_COLUMNS, FEW)
    if len(near := cells[~is_stray]):
        columns = max(len(np.unique(near[:, 1])), int(near[:, 3].max()))
        is_stray[~is_stray] = _beyond_gap(near, 0, FAR_ROWS, min(max(columns // 2, 1), FEW))
    return is_stray


def _beyond_gap(cells: np.ndarray, axis: int, gap: int, few: int) -> np.ndarray:
    order = np.argsort(cells[:, axis], kind="stable")
    starts = cells[order, axis]
    ends = np.maximum.accumulate(starts + cells[order, axis + 2])
    blocks = np.empty(len(cells), np.int64)
    blocks[order] = np.concatenate([[0], np.cumsum(starts[1:] - ends[:-1] >= gap)])
    sizes = np.bincount(blocks, cells[:, 2] * cells[:, 3].astype(float))
    is_small = sizes <= few
    if is_small.all() and starts[0] < gap:
        is_small[0] = False
    # Many such cells are no slip of the hand, but a very sparse table.
    return is_small[blocks] & (sizes[is_small].sum() <= max(FEW, sizes.sum() / 100))


def cell_name(row: int, column: int) -> str:
    """Such as "B3", from places that count from 0."""
    letters = ""
    while column >= 0:
        letters, column = chr(ord("A") + column % 26) + letters, column // 26 - 1
    return f"{letters}{row + 1}"

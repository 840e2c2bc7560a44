"""The short way for a few clean rows. Whatever needs a second look takes the long way, which explains faults."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from flatgrad.tables.reading.columns import CategoryColumn, Column, DateColumn, NumberColumn, TextColumn
from flatgrad.tables.reading.dates import read_days
from flatgrad.tables.reading.encoder import TableEncoder

_FEW = 16
Reader = Callable[[Any], Sequence[float] | np.ndarray]


class _Doubt(Exception):
    pass


class RowReader:
    """Gives the features that the encoder would."""

    def __init__(self, encoder: TableEncoder) -> None:
        self._readers = [(column.name, _reader(column)) for column in encoder.columns]

    def read(self, source: Any) -> np.ndarray | None:
        try:
            rows = [[value for name, read in self._readers for value in read(row[name])] for row in _rows(source)]
        except (_Doubt, KeyError, TypeError):
            return None
        return np.array(rows, np.float64) if rows else None


def _rows(source: Any) -> list[Any]:
    if isinstance(source, pl.DataFrame) and len(source) <= _FEW:
        return source.rows(named=True)
    if hasattr(source, "iloc") and (source.ndim == 1 or len(source) <= _FEW):
        names, cells = source.axes[-1], np.atleast_2d(source.to_numpy(object))
        return [dict(zip(names.tolist(), row, strict=True)) for row in cells.tolist()] if names.is_unique else []
    if isinstance(source, list) and len(source) <= _FEW and all(isinstance(row, Mapping) for row in source):
        return source
    if isinstance(source, Mapping):
        lengths = {len(cells) if isinstance(cells, list | tuple | np.ndarray) else None for cells in source.values()}
        if lengths == {None}:
            return [source]
        if len(lengths) == 1 and lengths <= set(range(_FEW + 1)):
            return [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
    return []


def _is_absent(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _reader(column: Column) -> Reader:
    if isinstance(column, NumberColumn):
        return _number_reader(column)
    if isinstance(column, CategoryColumn):
        codes: dict[Any, int] = {value: code for code, value in enumerate(column.values)}
        codes |= {None: len(codes)} if column.marks_missing else {}

        def category(cell: Any) -> Any:
            if isinstance(cell, bool | int):
                cell = str(cell).lower() if str(cell).lower() in codes else str(cell)
            return column.of_codes(np.array([codes[None if _is_absent(cell) else cell]]))[0].tolist()

        return category
    return lambda cell: _date_or_text(column, cell)


def _number_reader(column: NumberColumn) -> Reader:
    def number(cell: Any) -> Sequence[float]:
        if column.marks_missing and column.fill is not None and _is_absent(cell):
            return column.fill, 1
        is_number = isinstance(cell, Real) and (column.is_flag or not isinstance(cell, bool))
        if not (is_number and abs(cell) < 1e38) or column.unit == "%" or column.is_far(cell):
            raise _Doubt
        return (cell, 0) if column.marks_missing else (cell,)

    return number


def _date_or_text(column: DateColumn | TextColumn, cell: Any) -> np.ndarray:
    if isinstance(column, TextColumn):
        if not (isinstance(cell, str) and len(cell) > 8):  # a short one may be a spelling of "missing"
            raise _Doubt
        return column.of_texts([cell])[0]
    if not isinstance(cell, str | date) or math.isnan((days := read_days([str(cell)], column.day_first))[0]):
        raise _Doubt
    return column.of_days(days)[0]

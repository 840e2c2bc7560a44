"""Python's and pandas' values as typed columns, or a few of them as plain rows, for which Polars is not needed."""

from collections.abc import Mapping, Sequence
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from flatgrad.tables.reading.cells import mixed
from flatgrad.tables.reading.forks import require_polars_threads

_FEW = 16
_PLAIN = {str, int, bool, type(None)}


def plain(cell: Any) -> object:
    """A cell in Python's own types: None for a gap, times by their local clock, and durations as seconds."""
    if type(cell) in _PLAIN:
        return cell
    if isinstance(cell, float | Decimal):
        return float(cell) if cell == cell else None
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return plain(cell.astype(f"{cell.dtype.kind}8[us]").item())
    if isinstance(cell, np.generic | np.ndarray):
        return plain(float(str(cell)) if isinstance(cell, np.floating) else cell.tolist())
    if type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(cell, datetime):
        return datetime.combine(cell.date(), cell.time())
    if isinstance(cell, time):
        return cell.replace(tzinfo=None)
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if isinstance(cell, list | tuple):
        return list(map(plain, cell))
    if isinstance(cell, Mapping):
        return {str(key): plain(value) for key, value in cell.items()}
    return plain(cell.to_timestamp()) if type(cell).__name__ == "Period" else cell


def few_rows(source: Any) -> Sequence[Mapping[str, object]]:
    """The rows of a small table in memory. Any other source has none."""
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


def as_polars(source: Any, *, is_version_1: bool = False) -> pl.DataFrame | pl.LazyFrame:
    require_polars_threads()
    convert = _column_in_version_1 if is_version_1 else _column
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source
    if hasattr(source, "iloc"):
        frame = source.to_frame().T if source.ndim == 1 else source
        return pl.DataFrame([convert(cells).alias(str(name)) for name, cells in frame.items()])
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        source = {name: [row.get(name) for row in source] for name in {name: 0 for row in source for name in row}}
    if isinstance(source, Mapping):
        source = {
            str(name): convert(cells) if isinstance(cells, list | tuple) or np.ndim(cells) else plain(cells)
            for name, cells in source.items()
        }
    return pl.DataFrame(source, strict=False, infer_schema_length=None)


def _column(cells: Any) -> pl.Series:
    """Polars' own conversion needs PyArrow for pandas' text, and casts mixed cells to the type of the first."""
    if isinstance(cells, pl.Series):
        return cells
    if getattr(getattr(cells, "dtype", None), "tz", None):
        cells = cells.dt.tz_localize(None) if hasattr(cells, "dt") else cells.tz_localize(None)
    if isinstance(kind := getattr(cells, "dtype", None), np.dtype) and kind.kind in "biufmM":
        floats = kind if isinstance(cells, np.ndarray) and kind == np.float32 else np.float64
        wide = {"f": floats, "m": "timedelta64[us]", "M": "datetime64[us]"}.get(kind.kind, kind)
        return pl.Series(np.asarray(cells, wide), nan_to_null=True)
    values = cells.tolist() if hasattr(cells, "tolist") else list(cells)
    if not set(map(type, values)) <= _PLAIN:
        values = list(map(plain, values))
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int, float} or (kinds == {int} and any(value and abs(value) >= 2**63 for value in values)):
        return pl.Series([None if value is None else float(value) for value in values], dtype=pl.Float64)
    if kinds in ({list}, {dict}):
        return pl.DataFrame([{"cells": value} for value in values], strict=False, infer_schema_length=None)["cells"]
    if len(kinds) <= 1:
        return pl.Series(values, strict=False)
    texts = [None if value is None else str(value).lower() if type(value) is bool else str(value) for value in values]
    numbers = [value if type(value) in (int, float) else None for value in values]
    return mixed(pl.Series(texts, dtype=pl.String), pl.Series(numbers, dtype=pl.Float64, strict=False))


def _column_in_version_1(cells: Any) -> pl.Series:
    """What a model of that version learned from: Polars' own reading of each object.

    That makes a period its `repr`, and a time at a fixed offset one in UTC.
    """
    kind = getattr(cells, "dtype", None)
    if isinstance(cells, pl.Series) or (isinstance(kind, np.dtype) and kind.kind in "biuf"):
        return _column(cells)
    if isinstance(cells, np.ndarray) and kind in ("datetime64[ns]", "timedelta64[ns]"):
        return pl.Series(cells)
    cells = cells.astype(object) if hasattr(cells, "iloc") else cells
    values = [plain(cell) if isinstance(cell, np.generic) or plain(cell) is None else cell for cell in cells]
    is_nested = any(isinstance(value, np.ndarray) for value in values)
    return _column(cells) if is_nested else pl.Series(values, strict=False)

"""Typed tables. Their cells become text too, without loss, so that every table is understood in one way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from flatgrad.core.limits import Limits
from flatgrad.errors import FlatgradError, FormatError
from flatgrad.tables.reading.forks import require_polars_threads
from flatgrad.tables.reading.parquet import check_parquet


@dataclass(frozen=True)
class RowChunk:
    """Some rows: their numbers in the file, and their cells as text by column."""

    rows: np.ndarray
    columns: Sequence[pl.Series]

    def text(self, index: int) -> pl.Series:
        """A column as text, with null for an empty cell."""
        return self.columns[index].cast(pl.String)

    def filter(self, keep: np.ndarray) -> RowChunk:
        return self if keep.all() else RowChunk(self.rows[keep], [cells.filter(keep) for cells in self.columns])


class Frames:
    """Parquet files, a Polars or pandas frame, a pandas row, a dict of columns or a list of rows.

    Attributes:
        numeric, nominal: The columns that are typed as numbers, and as a fixed list of categories.
    """

    def __init__(self, title: str, source: Any, limits: Limits) -> None:
        self.title, self._limits, self._packed = title, limits, 0
        try:
            if isinstance(source, Path):
                files = sorted(source.rglob("*.parquet")) if source.is_dir() else [source]
                check_parquet(title, files, limits)
                self._packed = sum(file.stat().st_size for file in files)
                self._parts = [pl.scan_parquet(file, glob=False) for file in files]
            else:
                self._parts = [as_polars(source).lazy()]
            self._parts = [_with_vectors_spread(title, part, limits) for part in self._parts]
            schemas = [part.collect_schema() for part in self._parts]
        except FlatgradError:
            raise
        except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
            raise self._unreadable(error) from None
        if not schemas or not schemas[0] or any(schema.names() != schemas[0].names() for schema in schemas):
            raise FormatError(f"{title} must hold at least one column, and the same columns in all of its parts.")
        self.names = schemas[0].names()
        limits.check("columns", f"The number of columns in {title}", len(self.names))
        self.numeric = {index for index, kind in enumerate(schemas[0].dtypes()) if kind.is_numeric()}
        self.nominal = {index for index, kind in enumerate(schemas[0].dtypes()) if kind == pl.Enum}

    def chunks(self, size: int) -> Iterator[RowChunk]:
        done = 0
        try:
            for part in self._parts:
                for start in range(0, part.select(pl.len()).collect().item(), size):
                    frame = part.slice(start, size).collect()
                    if self._packed:  # a text that is stored once may stand in every row
                        texts = (cells.cast(pl.String) for cells in frame if cells.dtype in (pl.String, pl.Categorical))
                        length = sum(int(cells.str.len_bytes().cast(pl.Int64).sum()) for cells in texts)
                        self._limits.check_unpacked(self.title, length, self._packed)
                    columns = [_as_text(values.alias("cells")) for values in frame.get_columns()]
                    yield RowChunk(np.arange(frame.height) + done + 1, columns)
                    done += frame.height
        except pl.exceptions.PolarsError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> FormatError:
        return FormatError(f"{self.title} cannot be read as a Parquet file or data frame: {str(error).splitlines()[0]}")


def as_polars(source: Any) -> pl.DataFrame | pl.LazyFrame:
    require_polars_threads()
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source
    if hasattr(source, "iloc"):
        frame = source.to_frame().T if source.ndim == 1 else source
        return pl.DataFrame([_from_pandas(name, column) for name, column in frame.items()])
    if isinstance(source, Mapping):
        source = {
            str(name): _from_pandas(name, cells) if hasattr(cells, "iloc") else cells for name, cells in source.items()
        }
    return pl.DataFrame(source, strict=False, infer_schema_length=None)


def _from_pandas(name: Any, column: Any) -> pl.Series:
    """Polars' own conversion needs PyArrow for text, and refuses a column of mixed types."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(str(name), column.to_numpy(np.float64 if column.dtype.kind == "f" else None), nan_to_null=True)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "m":
        return pl.Series(str(name), column.to_numpy().astype("timedelta64[us]"))
    return pl.Series(str(name), column.astype(object).where(column.notna(), None).tolist(), strict=False)


def _with_vectors_spread(title: str, frame: pl.LazyFrame, limits: Limits) -> pl.LazyFrame:
    """A column of equally long lists of numbers becomes one column per element."""
    columns: list[pl.Expr] = []
    for index, (name, kind) in enumerate(frame.collect_schema().items()):
        column = pl.nth(index)
        if isinstance(kind, pl.List | pl.Array) and kind.inner.is_numeric():
            lists = column.cast(pl.List(kind.inner))
            width = frame.select(lists.list.len().drop_nulls().first()).collect().item() or 0
            limits.check("columns", f"The number of columns in {title}", len(columns) + width)
            columns += [lists.list.to_array(width).arr.get(i).alias(f"{name}[{i}]") for i in range(width)]
        else:
            columns.append(column)
    return frame.select(columns)


def _as_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Duration:
        return values.dt.total_seconds(fractional=True).cast(pl.String)
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Object):
        return pl.Series([None if value is None else repr(value) for value in values.to_list()], dtype=pl.String)
    return values.cast(pl.String)

"""Tables whose columns have types. Numbers and dates keep them, and only text is parsed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from flatgrad.core.limits import Limits
from flatgrad.data.notices import notify, shorten
from flatgrad.errors import FlatgradError, FormatError
from flatgrad.tables.reading.cells import MIXED, as_text
from flatgrad.tables.reading.pandas_parquet import scan_parquet
from flatgrad.tables.reading.parquet import check_parquet, parquet_files, partition_of
from flatgrad.tables.reading.values import as_polars

_UNREADABLE = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


@dataclass(frozen=True)
class RowChunk:
    """Some rows: their numbers in the file, and by column their numbers, dates, flags, text or `MIXED` cells."""

    rows: np.ndarray
    columns: Sequence[pl.Series]

    def text(self, index: int) -> pl.Series:
        """A column as text, with null for an empty cell."""
        return as_text(self.columns[index])

    def cell(self, index: int, at: int) -> str:
        """One cell, as a message shows it."""
        return (as_text(self.columns[index].slice(at, 1))[0] or "").strip()

    def filter(self, keep: np.ndarray) -> RowChunk:
        return self if keep.all() else RowChunk(self.rows[keep], [cells.filter(keep) for cells in self.columns])


class Frames:
    """Parquet files, a Polars or pandas frame, a pandas row, a dict of columns or a list of rows.

    Args:
        trained: The columns of a model's training table. One of these names is not spread, and may be pandas' index.
        is_version_1: Give the cells as a model of that version learned them.

    Attributes:
        nominal: The columns that are typed as a fixed list of categories.
    """

    def __init__(
        self, title: str, source: Any, limits: Limits, trained: Collection[str] = (), is_version_1: bool = False
    ) -> None:
        self._is_version_1 = is_version_1
        self.title, self._limits, self._trained, self._packed = title, limits, set(trained), 0
        try:
            if isinstance(source, Path):
                files = parquet_files(source) if source.is_dir() else [source]
                check_parquet(title, files, limits)
                self._packed = sum(file.stat().st_size for file in files)
                self._parts = [self._with_partition(file, source) for file in files]
            else:
                self._parts = [as_polars(self._with_index(source), is_version_1=is_version_1).lazy()]
            schemas = [part.collect_schema() for part in self._parts]
            if not schemas or not schemas[0] or any(schema.names() != schemas[0].names() for schema in schemas):
                raise FormatError(f"{title} must hold at least one column, and the same columns in all of its parts.")
            if any(kind.is_nested() for kind in schemas[0].dtypes()):
                columns: list[pl.Expr] = []
                for index, (name, kind) in enumerate(schemas[0].items()):
                    self._spread(columns, pl.nth(index), name, kind)
                self._parts = [part.select(columns) for part in self._parts]
            schema = self._parts[0].collect_schema()
        except FlatgradError:
            raise
        except (*_UNREADABLE, TypeError, ValueError) as error:
            raise self._unreadable(error) from None
        self.names = schema.names()
        limits.check("columns", f"The number of columns in {title}", len(self.names))
        self.nominal = {index for index, kind in enumerate(schema.dtypes()) if kind == pl.Enum}

    def _with_partition(self, file: Path, source: Path) -> pl.LazyFrame:
        """Folders such as town=Oslo give columns: those within `source`, and those above it that the model knows."""
        frame = scan_parquet(file, dates_periods=not self._is_version_1)
        within = partition_of(file.relative_to(source))
        values = {name: value for name, value in partition_of(file.absolute()).items() if name in self._trained}
        names = frame.collect_schema()
        added = {name: pl.lit(value, pl.String) for name, value in (values | within).items() if name not in names}
        return frame.with_columns(**added)

    def _with_index(self, source: Any) -> Any:
        """A named index is a column in the files that pandas writes."""
        if not (hasattr(source, "iloc") and source.ndim == 2):
            return source
        levels = [name for name in source.index.names if name in self._trained and name not in source.columns]
        return source.reset_index(levels) if levels else source

    def _spread(self, columns: list[pl.Expr], column: pl.Expr, name: str, kind: Any) -> None:
        """Add a column, or one for each field of a struct and for each element of equally long lists of numbers."""
        subject, is_whole = f"The number of columns in {self.title}", name in self._trained or kind == MIXED
        if isinstance(kind, pl.Struct) and kind.fields and not is_whole:
            for index, field in enumerate(kind.fields):
                self._spread(columns, column.struct[index], f"{name}.{field.name}", field.dtype)
            return
        if isinstance(kind, pl.List | pl.Array) and kind.inner.is_numeric() and not is_whole:
            lists = column.cast(pl.List(kind.inner))
            lengths = (part.select(lists.list.len().unique()).collect().to_series() for part in self._parts)
            widths = {width for found in lengths for width in found.drop_nulls()}
            if len(widths) == 1 and (width := widths.pop()):
                self._limits.check("columns", subject, len(columns) + width)
                columns += [lists.list.get(i, null_on_oob=True).alias(f"{name}[{i}]") for i in range(width)]
                return
            if len(widths) > 1:
                if f"{name}[0]" in self._trained:
                    raise FormatError(f"{self.title}: the lists in column {shorten(name)} differ in length. Pad them.")
                notify(
                    f"{self.title}: the lists in column {shorten(name)} differ in length, so they count as text. "
                    "For a feature per element, pad them to one length."
                )
        self._limits.check("columns", subject, len(columns) + 1)
        columns.append(column.alias(name))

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
                    columns = [_as_cells(values.alias("cells"), self._is_version_1) for values in frame.get_columns()]
                    yield RowChunk(np.arange(frame.height) + done + 1, columns)
                    done += frame.height
        except _UNREADABLE as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: BaseException) -> FormatError:
        return FormatError(f"{self.title} cannot be read as a Parquet file or data frame: {str(error).splitlines()[0]}")


def _as_cells(values: pl.Series, is_version_1: bool) -> pl.Series:
    kind = values.dtype
    if kind == pl.Duration:
        return values.dt.total_seconds(fractional=True)
    if isinstance(kind, pl.Datetime) and kind.time_zone:  # in version 1, a category's name has the offset
        return values.cast(pl.String) if is_version_1 else values.dt.replace_time_zone(None)
    if kind.is_numeric() or kind.is_temporal() or kind in (pl.Boolean, MIXED):
        return values
    if kind in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return values.cast(pl.String)
    return pl.Series([None if value is None else repr(value) for value in values.to_list()], dtype=pl.String)

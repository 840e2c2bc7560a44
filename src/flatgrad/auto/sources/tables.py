"""Examples that are the rows of a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from flatgrad.auto.sources.base import KeptColumns, ReadOptions, Wanted
from flatgrad.core.limits import Limits
from flatgrad.data.batching import Batch
from flatgrad.data.notices import counted, some_of
from flatgrad.data.task import Task
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading.cells import tidy
from flatgrad.tables.reading.columns import NumberColumn
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.options import Roles, TableOptions
from flatgrad.tables.reading.schema_inference import InferredSchema, infer_schema
from flatgrad.tables.reading.table import Table


class TableSource:
    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.table, self.options = table, options
        self._survey: tuple[Any, InferredSchema] | None = None

    @classmethod
    def of_file(cls, path: Path, options: ReadOptions, metadata: Mapping[str, Any], matrix: Any = None) -> Self:
        """`matrix` is the file's content, if that is an array."""
        if options.labels:
            raise ConfigurationError(f"--labels is for arrays, but {path} is a table. Name its column with --target.")
        if matrix is not None:
            return cls(Table(np.asarray(matrix), replace(options.table, header_row=0), title=str(path)), options)
        encoder = TableEncoder.from_metadata(metadata)
        return cls(
            Table(path, options.table, options.target, parse_options=encoder.parse_options if encoder else None),
            options,
        )

    def study(self, roles: Roles, task: Task | None) -> dict[str, Any]:
        encoder, class_names, *_, refusal = self.surveyed(roles, task)
        if refusal:
            raise refusal
        return encoder.to_metadata() | ({"class_names": class_names} if class_names else {})

    def surveyed(self, roles: Roles, task: Task | None) -> InferredSchema:
        if self._survey is None or self._survey[0] != (roles, task):
            self._survey = (roles, task), infer_schema(self.table, roles, task)
        return self._survey[1]

    def batches(self, wanted: Wanted) -> Iterator[Batch]:
        encoder = self._encoder(wanted, labelled=True)
        for batch in encoder.batches(self.table, wanted.class_names, wanted.rows_per_batch(len(encoder.features))):
            yield Batch(wanted.shaped(batch.x.astype(wanted.dtype)), batch.y)

    def features(self, wanted: Wanted, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, KeptColumns]]:
        encoder, kept = self._encoder(wanted, labelled=False), list(map(self.table.index, keep))
        for chunk, x in encoder.examples(self.table, wanted.rows_per_batch(len(encoder.features))):
            cells = {self.table.names[index]: chunk.text(index).fill_null("").to_list() for index in kept}
            yield Batch(wanted.shaped(x)), cells

    def _encoder(self, wanted: Wanted, *, labelled: bool) -> TableEncoder:
        table, given = self.table, self.options.target
        if (encoder := TableEncoder.from_metadata(wanted.metadata)) is None:
            if labelled and not given:
                raise ConfigurationError(
                    f"The model does not say what it predicts. Give --target, one of {some_of(table.names, 30)}."
                )
            return self._in_file_order(wanted)
        if labelled and given and table.has_header and encoder.has_header:
            return msgspec.structs.replace(encoder, targets=[table.names[table.index(name)] for name in given])
        return encoder

    def _in_file_order(self, wanted: Wanted) -> TableEncoder:
        """For a model that knows no column names: every column that is not a target or ignored is a feature."""
        table, shape = self.table, wanted.shape
        targets, ignored = (
            [index for name in given for index in table.indices(name)]
            for given in (self.options.target, self.options.ignore)
        )
        names = [name for index, name in enumerate(table.names) if index not in (*targets, *ignored)]
        if shape is None or None in shape:
            raise DataError(
                f"{table.title} is a table, but the model's inputs are {dict(wanted.inputs)}. Give an npz or npy file."
            )
        if len(names) != math.prod(shape):
            advice = " Name the others with --target or --ignore." if len(names) > math.prod(shape) else ""
            raise DataError(
                f"The model takes {counted(math.prod(shape), 'feature')}, but {table.title} has "
                f"{counted(len(names), 'column')}: {some_of(names, 10)}.{advice}"
            )
        columns: list[Any] = [NumberColumn(name) for name in names]
        return TableEncoder(columns, [table.names[index] for index in targets], table.names, table.has_header)


def read_class_names(path: Path, limits: Limits) -> np.ndarray | None:
    """The cells of a table that is one column of text, or None for any other table."""
    table = Table(path, TableOptions(limits=limits))
    if len(table.names) > 1 or table.try_numbers(next(table.chunks()), 0).unreadable.mean() <= 0.5:
        return None
    return np.array([tidy(cell) for chunk in table.chunks() for cell in chunk.text(0)])


def read_cells(path: Path, limits: Limits) -> np.ndarray:
    """A table of nothing but numbers, as a matrix."""
    table = Table(path, TableOptions(limits=limits))
    encoder = TableEncoder([NumberColumn(name) for name in table.names], [], table.names)
    return np.concatenate([x for _, x in encoder.examples(table)])

"""Scores a data set a slice of rows at a time, for `predict` and `evaluate`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.data.sources.chunk_size import CHUNK_ROWS
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.schema import column_families, type_change_error
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.storage.locations import Folder

SLICE_ROWS = 8 * CHUNK_ROWS
PART_ROWS = 4 * SLICE_ROWS


# A method of `SliceScorer`, with its arguments.
Call = tuple[Any, ...]


class RowSlice(NamedTuple):
    """Some rows of a row group."""

    file: DataFile
    group: int
    start: int
    stop: int


def slices_of(dataset: Dataset) -> Iterator[RowSlice]:
    for file, group in dataset.groups():
        rows = file.group_rows[group]
        for start in range(0, rows, SLICE_ROWS):
            yield RowSlice(file, group, start, min(start + SLICE_ROWS, rows))


def parts_of(dataset: Dataset) -> Iterator[list[RowSlice]]:
    """The slices of each file of an output folder."""
    part, rows = [], 0
    for row_slice in slices_of(dataset):
        part.append(row_slice)
        if (rows := rows + row_slice.stop - row_slice.start) >= PART_ROWS:
            yield part
            part, rows = [], 0
    yield from [part] if part else []


def output_schema(predictor: Predictor, dataset: Dataset, keep: Sequence[str]) -> pa.Schema:
    """The schema of `predict`'s output. A kept column gets the widest type that any file has."""
    none = np.empty((0, len(predictor.target.each)), np.float32)
    answers, kept = pa.record_batch(predictor.answers(none)).schema, []
    for column in keep:
        if column in answers.names:
            raise InputError(f"--keep {column}: the model writes a column of that name. Rename it.")
        families = column_families(dataset, column)
        stored = {
            pa.scalar(file.partitions[column]).type
            if column in file.partitions
            else file.layout.types[column]
            for file in dataset.files
        }
        plain = [getattr(t, "value_type", t) if pa.types.is_dictionary(t) else t for t in stored]
        try:
            kept += pa.unify_schemas(
                [pa.schema({column: t}) for t in plain], promote_options="permissive"
            )
        except pa.ArrowException:
            raise type_change_error(column, families) from None
    return pa.schema([*kept, *answers])


class SliceScorer:
    """Given a row group's slices in order, it decodes the group once, even if it skips some.

    `keep` has the columns to read beside the model's own.
    """

    def __init__(self, predictor: Predictor, keep: Sequence[str]) -> None:
        self._predictor, self._keep = predictor, keep
        self._group: tuple[str, int] | None = None
        self._position = 0
        self._chunks: Iterator[pa.RecordBatch] = iter(())
        self._rest: list[pa.RecordBatch] = []

    def scored(
        self, row_slice: RowSlice, unseen: UnseenIds
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Each chunk's raw columns, and the network's outputs for it."""
        with row_slice.file.named_in_errors():
            try:
                for raw in self._read(row_slice):
                    yield raw, self._predictor.outputs(raw, unseen)
            # Parquet's reader checks neither text nor a dictionary's codes.
            except (pa.ArrowInvalid, UnicodeError) as error:
                raise InputError(f"a value is damaged ({error}).") from None

    def output_rows(self, row_slice: RowSlice, schema: pa.Schema) -> tuple[pa.Table, np.ndarray]:
        """What `predict` writes for the slice, and its counts of unseen ids."""
        unseen, answers = UnseenIds(self._predictor.encoders), self._predictor.answers
        with row_slice.file.named_in_errors():
            chunks = [
                pa.record_batch(self._kept(raw, schema) | answers(outputs), schema=schema)
                for raw, outputs in self.scored(row_slice, unseen)
            ]
        return pa.Table.from_batches(chunks), unseen.counts

    def write_part(
        self, number: int, slices: Sequence[RowSlice], schema: pa.Schema, folder: Folder
    ) -> tuple[int, np.ndarray]:
        """Writes the slices' output as one file. Gives its rows, and its counts of unseen ids."""
        pieces, counts = zip(*(self.output_rows(each, schema) for each in slices), strict=True)
        pq.write_table(
            rows := pa.concat_tables(pieces), sink := pa.BufferOutputStream(), SLICE_ROWS
        )
        folder.write(f"part-{number:06}.parquet", sink.getvalue().to_pybytes())
        return len(rows), np.sum(counts, axis=0)

    def _kept(self, raw: pa.RecordBatch, schema: pa.Schema) -> dict[str, pa.Array]:
        try:
            return {name: raw[name].cast(schema.field(name).type) for name in self._keep}
        except pa.ArrowInvalid as error:
            raise InputError(f"a kept column doesn't fit other files' type ({error}).") from None

    def _read(self, row_slice: RowSlice) -> Iterator[pa.RecordBatch]:
        file, group, start, stop = row_slice
        if self._group != (file.path, group) or self._position > start:
            self._group, self._position, self._rest = (file.path, group), 0, []
            self._chunks = file.read(group, [*self._predictor.encoders.roles, *self._keep])
        while self._position < stop:
            chunk, first = self._rest.pop() if self._rest else next(self._chunks), self._position
            if first + len(chunk) > stop:
                chunk, self._rest = chunk[: stop - first], [chunk[stop - first :]]
            self._position += len(chunk)
            if self._position > start:
                yield chunk[max(start - first, 0) :]

"""Scores a data set a piece at a time, with the columns that identify its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.derived import in_pieces
from crossfuse.pipeline.data.parquet_file import CHUNK_ROWS, DataFile
from crossfuse.pipeline.data.schema import column_families, type_change_error
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.serve.unseen import UnseenIds

PIECE_ROWS = 8 * CHUNK_ROWS


@dataclass(frozen=True)
class Piece:
    """Some rows of a row group."""

    file: DataFile
    group: int
    start: int
    stop: int


def pieces_of(dataset: Dataset) -> Iterator[Piece]:
    for file, group in dataset.groups():
        rows = file.group_rows[group]
        for start in range(0, rows, PIECE_ROWS):
            yield Piece(file, group, start, min(start + PIECE_ROWS, rows))


def output_schema(predictor: Predictor, dataset: Dataset, keep: Sequence[str]) -> pa.Schema:
    """Where the files store a kept column in several types, it gets the widest."""
    none = np.empty((0, len(predictor.target.each)), np.float32)
    answers, kept = pa.record_batch(predictor.answers(none)).schema, []
    for column in keep:
        if column in answers.names:
            raise InputError(f"--keep {column}: the model writes a column of that name. Rename it.")
        families = column_families(dataset, column)
        stored = {
            pa.string() if column in file.partitions else file.schema.field(column).type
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


class PieceScorer:
    """Given a row group's pieces in order, it decodes the group once, even if it skips some."""

    def __init__(self, predictor: Predictor, schema: pa.Schema, keep: Sequence[str]) -> None:
        self._predictor, self._schema, self._keep = predictor, schema, keep
        self._group: tuple[str, int] | None = None
        self._position = 0
        self._chunks: Iterator[pa.RecordBatch] = iter(())
        self._rest: list[pa.RecordBatch] = []

    def score(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        """Gives the output's rows, and the counts of `UnseenIds`."""
        predictor, scored = self._predictor, []
        unseen = UnseenIds(predictor.encoders)
        with piece.file.named_in_errors():
            for chunk in self._read(piece):
                for raw in in_pieces(chunk, predictor.encoders.derived):
                    unseen.count(encoded := predictor.encoders.encode(raw))
                    answers = predictor.answers(predictor.outputs_of(encoded))
                    scored.append(pa.record_batch(self._kept(raw) | answers, schema=self._schema))
        return pa.Table.from_batches(scored), unseen.counts

    def _kept(self, raw: pa.RecordBatch) -> dict[str, pa.Array]:
        try:
            return {name: raw[name].cast(self._schema.field(name).type) for name in self._keep}
        except pa.ArrowInvalid as error:
            raise InputError(
                f"a kept column doesn't fit the other files' type ({error})."
            ) from None

    def _read(self, piece: Piece) -> Iterator[pa.RecordBatch]:
        if self._group != (piece.file.path, piece.group) or self._position > piece.start:
            self._group, self._position, self._rest = (piece.file.path, piece.group), 0, []
            self._chunks = piece.file.read(
                piece.group, [*self._predictor.encoders.roles, *self._keep]
            )
        while self._position < piece.stop:
            chunk, first = self._rest.pop() if self._rest else next(self._chunks), self._position
            if first + len(chunk) > piece.stop:
                chunk, self._rest = chunk[: piece.stop - first], [chunk[piece.stop - first :]]
            self._position += len(chunk)
            if self._position > piece.start:
                yield chunk[max(piece.start - first, 0) :]

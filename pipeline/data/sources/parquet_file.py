"""One Parquet file: what its footer says, and its live rows in chunks."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.sources.decoding import decoded_chunks
from crossfuse.pipeline.data.sources.file_bytes import open_file
from crossfuse.pipeline.data.sources.flat import flat_batch
from crossfuse.pipeline.data.sources.footer import FileColumns
from crossfuse.pipeline.data.sources.sizes import check_sizes
from crossfuse.pipeline.data.sources.spark_vectors import dense_vectors, vector_fields
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import locate, store_errors

# Both need DuckDB, which scoring a frame does not.
if TYPE_CHECKING:
    from crossfuse.pipeline.data.sources.column_type import ColumnType
    from crossfuse.pipeline.data.sources.row_filter import RowFilter

HEAD_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class DataFile:
    """`partitions` are the columns with one value in every row, such as a folder's or null.

    Of each row group's `stored_rows`, `group_rows` are live: not deleted, and passing `where`.
    Text in the `parsed` columns is read as their type. `nulled` has, by group and column, the live
    rows whose values are unusable.
    """

    stored: StoredFile
    layout: FileColumns
    partitions: dict[str, str | None]
    stored_rows: tuple[int, ...]
    group_rows: tuple[int, ...]
    footer_digest: str
    where: "RowFilter | None" = None
    parsed: "Mapping[str, ColumnType]" = field(default_factory=dict)
    nulled: Mapping[int, Mapping[str, Sequence[int]]] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.stored.path

    @property
    def identity(self) -> str:
        return self.stored.identity

    @property
    def schema(self) -> pa.Schema:
        return self.layout.schema

    @property
    def columns(self) -> list[str]:
        return [*self.layout.types | self.partitions]

    @property
    def contents(self) -> str:
        """Changes with the footer, and with the rows that a lake table has deleted."""
        deleted = self.stored.deleted
        return self.footer_digest + (f"{zlib.crc32(deleted.data):08x}" if len(deleted) else "")

    @cached_property
    def view(self) -> str:
        """A hash of all that decides the rows that are read, but for the bytes themselves."""
        read_as = self.layout.digest, self.partitions, self.where, self.parsed, self.nulled
        described = self.path, self.identity, self.contents, self.stored_rows, read_as
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def with_nulls_for(self, columns: Sequence[str]) -> "DataFile":
        return (
            replace(self, partitions=self.partitions | dict.fromkeys(columns)) if columns else self
        )

    def read(
        self, group: int, columns: Sequence[str], long_rows: int = 0
    ) -> Iterator[pa.RecordBatch]:
        """Streams a row group, holding about a page of each column however large the group is.

        With `long_rows`, a chunk has up to so many, and text comes with its dictionary if small.
        """
        wanted, position = [*dict.fromkeys(columns)], 0

        def completed(chunk: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal position
            first, position = position, position + len(chunk)
            for name, rows in self.nulled.get(group, {}).items():
                if name in wanted:
                    is_bad = np.isin(np.arange(first, position), rows)
                    kept = chunk[name].take(pa.array(np.arange(len(chunk)), mask=is_bad))
                    chunk = chunk.set_column(wanted.index(name), name, kept)
            with self.named_in_errors():
                for place, name in enumerate(wanted):
                    if name in self.layout.unbounded:
                        check_sizes(name, chunk[place])
                for name in self.parsed.keys() & wanted:
                    values = self.parsed[name].read_all(chunk[name])
                    chunk = chunk.set_column(wanted.index(name), name, values)
            return chunk

        # A loop would hold each chunk until the next, in every lane.
        yield from map(completed, filter(len, self.live_chunks(group, wanted, long_rows)))

    def live_chunks(
        self, group: int, wanted: list[str], long_rows: int = 0
    ) -> Iterator[pa.RecordBatch]:
        is_whole = self.group_rows[group] == self.stored_rows[group]
        where, deleted = None if is_whole else self.where, self.stored.deleted
        needed = [*dict.fromkeys([*wanted, *(where.columns_in(self.columns) if where else ())])]
        position = sum(self.stored_rows[:group])

        def live(chunk: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal position
            first, position = position, position + len(chunk)
            chunk = self._as_columns(chunk, needed)
            if len(gone := deleted[slice(*deleted.searchsorted([first, position]))]):
                chunk = chunk.filter(~np.isin(np.arange(first, position), gone))
            if where:
                with self.named_in_errors():
                    chunk = chunk.filter(where.holds(chunk, self.partitions)).select(wanted)
            return chunk

        names = self.layout.stored_names([name for name in needed if name not in self.partitions])
        span = position, position + self.stored_rows[group]
        return map(live, decoded_chunks(self.stored, self.footer_digest, span, names, long_rows))

    def _as_columns(self, chunk: pa.RecordBatch, wanted: list[str]) -> pa.RecordBatch:
        """Exactly these columns, by the names that users know."""
        flat, layout = flat_batch(chunk), self.layout
        if layout.renamed:
            flat = flat.rename_columns(
                [layout.known_as.get(name, name) for name in flat.schema.names]
            )
        for name in self.partitions.keys() & wanted:
            flat = flat.append_column(name, pa.repeat(pa.scalar(self.partitions[name]), len(chunk)))
        for name in layout.vectors.intersection(wanted) - self.partitions.keys():
            with self.named_in_errors():
                fields = (flat[field] for field in vector_fields(name))
                flat = flat.append_column(name, dense_vectors(name, *fields))
        return flat if flat.schema.names == wanted else flat.select(wanted)

    def is_empty(self, column: str) -> bool:
        """Whether every value is null or NaN."""
        chunks = (raw for n in range(len(self.group_rows)) for raw in self.live_chunks(n, [column]))
        return all(pc.all(raw[0].is_null(nan_is_null=True), min_count=0).as_py() for raw in chunks)

    def modified(self) -> int | None:
        filesystem, path = locate(self.path)
        with store_errors(self.path):
            return filesystem.get_file_info(path).mtime_ns

    def read_head(self) -> bytes:
        """The file's first bytes. With the footer, they tell a copy from a similar file."""
        with open_file(self.stored) as file:
            return bytes(file.source.read_at(min(HEAD_BYTES, file.source.size()), 0))

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if str(error).startswith(self.path):
                raise
            raise InputError(f"{self.path}: {error}") from None


class RowGroup(NamedTuple):
    file: DataFile
    group: int

    @property
    def stored(self) -> StoredFile:
        return self.file.stored

    @property
    def rows(self) -> int:
        return self.file.group_rows[self.group]

    @property
    def key(self) -> str | None:
        return self.stored.stamp and f"{self.stored.stamp} {self.file.view} {self.group}"

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self.file.read(self.group, columns)

"""What a Parquet footer says: the row groups, and the columns as users know them."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.data.sources.file_bytes import open_file
from crossfuse.pipeline.data.sources.flat import flat_schema
from crossfuse.pipeline.data.sources.scans import current_answers, scan
from crossfuse.pipeline.data.sources.spark_vectors import VECTOR_TYPE, vector_fields, vectors_among
from crossfuse.pipeline.data.sources.stored_file import StoredFile, TableColumn
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.system import limits

# Nanoseconds would overflow at the years 1 and 9999, which warehouses use for "never".
INT96_UNIT = "us"


@dataclass(frozen=True, eq=False)
class FileColumns:
    """Files that store their columns alike share one of these, so it is checked and sent once.

    `renamed` has the stored names of a lake table's columns. `vectors` are made of several fields.
    """

    schema: pa.Schema
    renamed: Mapping[str, str] = field(default_factory=dict)
    vectors: frozenset[str] = frozenset()

    @cached_property
    def types(self) -> dict[str, Any]:
        return dict(zip(self.schema.names, self.schema.types, strict=True))

    @cached_property
    def known_as(self) -> dict[str, str]:
        return {stored: name for name, stored in self.renamed.items()}

    @cached_property
    def unbounded(self) -> frozenset[str]:
        """The columns whose values have no fixed size."""
        return frozenset(c for c, dtype in self.types.items() if not pa.types.is_primitive(dtype))

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.schema.names)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr([self.types, self.renamed]).encode()).hexdigest()[:32]

    def stored_names(self, columns: Sequence[str]) -> list[str]:
        fields = (f for c in columns for f in (vector_fields(c) if c in self.vectors else [c]))
        return [*dict.fromkeys(self.renamed.get(name, name) for name in fields)]


class Footer(NamedTuple):
    layout: FileColumns
    group_rows: tuple[int, ...]
    digest: str


class _Unread(NamedTuple):
    stored: StoredFile
    rows: int = 0

    @property
    def key(self) -> str | None:
        return self.stored.stamp and f"{self.stored.path} {self.stored.stamp}"


def read_footers(files: Sequence[StoredFile]) -> Iterator[Footer]:
    layouts: dict[tuple[str, int], FileColumns] = {}
    found = scan(_read, [*map(_Unread, files)], lambda _: "footer")
    for file, (schema, group_rows, digest) in zip(files, found, strict=True):
        if (key := (schema, id(file.columns))) not in layouts:
            layouts[key] = _layout(_schema_of(file, schema), file.columns)
        yield Footer(layouts[key], tuple(group_rows), digest)


def footer_digest(footer: bytes) -> str:
    return hashlib.sha256(footer).hexdigest()[:32]


@lru_cache(maxsize=32)
def parsed_footer(footer: bytes) -> pq.FileMetaData:
    return parquet_reader(pa.BufferReader(b"PAR1" + footer)).metadata


def parquet_reader(source: pa.NativeFile, **options: Any) -> pq.ParquetReader:
    """What `pq.ParquetFile` wraps. That class indexes every column, which takes long."""
    reader = pq.ParquetReader()
    reader.open(
        source, coerce_int96_timestamp_unit=INT96_UNIT, arrow_extensions_enabled=True, **options
    )
    return reader


def _read(unread: _Unread) -> tuple[str, list[int], str]:
    """A hash of the file's schema, its row groups' rows, and a hash of its footer."""
    with open_file(stored := unread.stored) as file:
        metadata = parsed_footer(file.footer)
        if metadata.num_columns > limits.COLUMNS:
            raise InputError(
                f"{stored.path} has {metadata.num_columns:,} columns, and the limit is "
                f"{limits.COLUMNS:,}."
            )
        rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        return footer_digest(_serialized_schema(metadata)), rows, footer_digest(file.footer)


def _serialized_schema(metadata: pq.FileMetaData) -> bytes:
    reader = parquet_reader(pa.BufferReader(b""), metadata=metadata)
    return bytes(reader.schema_arrow.remove_metadata().serialize())


def _schema_of(file: StoredFile, digest: str) -> pa.Schema:
    """The schema with this hash, from the first file that has it."""
    answers = current_answers()
    if (text := answers.get(key := answers.key("schema", digest))) is None:
        with open_file(file) as opened:
            serialized = _serialized_schema(parsed_footer(opened.footer))
        if footer_digest(serialized) != digest:
            raise InputError(f"{file.path} changed during the job. Run again once it is written.")
        text = answers.put(key, base64.b64encode(serialized).decode())
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def _layout(schema: pa.Schema, table: Mapping[str, TableColumn] | None) -> FileColumns:
    flat, renamed = flat_schema(schema), dict[str, str]()
    fields = [(column.name, column.type) for column in flat]
    if table is not None:
        ids, types = dict(_field_ids(schema, "")), dict(fields)
        for name, (number, names) in table.items():
            # A file with ids may have a dropped column under the name of a new one.
            stored = [ids.get(number)] if ids and number is not None else names
            if found := next((each for each in stored if each in types), None):
                renamed[name] = found
        fields = [(name, types[stored]) for name, stored in renamed.items()]
    vectors = vectors_among([name for name, _ in fields])
    fields += [(name, VECTOR_TYPE) for name in vectors]
    changed = {name: stored for name, stored in renamed.items() if name != stored}
    return FileColumns(pa.schema(fields), changed, frozenset(vectors))


def _field_ids(fields: Any, parent: str) -> Iterator[tuple[int, str]]:
    for column in fields:
        if pa.types.is_struct(column.type):
            yield from _field_ids(column.type, f"{parent}{column.name}.")
        elif number := (column.metadata or {}).get(b"PARQUET:field_id"):
            yield int(number), parent + column.name

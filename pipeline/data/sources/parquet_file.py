"""One Parquet file: its footer, its Hive partition values, and its rows in chunks."""

import hashlib
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.data.sources.flat import flat_batch, flat_schema
from crossfuse.pipeline.data.sources.sizes import check_sizes
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import is_remote, locate, s3_errors
from crossfuse.pipeline.system import limits

CHUNK_ROWS = 16_384
READ_BUFFER_BYTES = 1 << 16
# Each read from a bucket is a request. A row group up to this size is fetched in a few.
REMOTE_GROUP_BYTES = 64 << 20
REMOTE_BUFFER_BYTES = 1 << 20
# Arrow builds a dictionary anew for each chunk, so it pays if it is small and the chunks are long.
SMALL_DICTIONARY_BYTES = 1 << 17
LONG_CHUNK_ROWS, LONG_CHUNK_VALUES = 65_536, 1 << 22
# Nanoseconds would overflow at the years 1 and 9999, which warehouses use for "never".
INT96_UNIT = "us"
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, eq=False)
class DataFile:
    path: str
    schema: pa.Schema
    partitions: dict[str, str | None]
    group_rows: tuple[int, ...]
    footer_digest: str

    @property
    def columns(self) -> list[str]:
        return [*self.schema.names, *self.partitions]

    @property
    def identity(self) -> str:
        """The file's name and partition folders: the same wherever the data set is moved."""
        *folders, name = self.path.split("/")
        return "/".join([*(folder for folder in folders if "=" in folder), name])

    def read(
        self, group: int, columns: Sequence[str], long_rows: int = 0
    ) -> Iterator[pa.RecordBatch]:
        """Streams a row group, holding about a page of each column however large the group is.

        With `long_rows`, a chunk has up to so many, and text comes with its dictionary if small.
        """
        stored = [name for name in dict.fromkeys(columns) if name not in self.partitions]
        with _open(self.path) as source:
            metadata, remote = _metadata(self), is_remote(self.path)
            reader = pq.ParquetFile(
                source,
                metadata=metadata,
                coerce_int96_timestamp_unit=INT96_UNIT,
                read_dictionary=_small_dictionaries(metadata.row_group(group), stored)
                if long_rows
                else None,
                buffer_size=REMOTE_BUFFER_BYTES if remote else READ_BUFFER_BYTES,
                pre_buffer=remote
                and metadata.row_group(group).total_byte_size < REMOTE_GROUP_BYTES,
            )
            rows, size = 0, CHUNK_ROWS
            if long_rows:
                most = min(LONG_CHUNK_ROWS, -(-LONG_CHUNK_VALUES // len(columns)))
                size = min(max(long_rows, CHUNK_ROWS), most)

            def completed(chunk: pa.RecordBatch) -> pa.RecordBatch:
                nonlocal rows
                rows += len(chunk)
                chunk = flat_batch(chunk)
                for name, values in zip(chunk.column_names, chunk.columns, strict=True):
                    with self.named_in_errors():
                        check_sizes(name, values)
                for name in self.partitions.keys() & columns:
                    value = pa.scalar(self.partitions[name])
                    chunk = chunk.append_column(name, pa.repeat(value, len(chunk)))
                return chunk

            # A loop would hold each chunk until the next, in every lane.
            yield from map(completed, reader.iter_batches(size, [group], stored, use_threads=False))
            if rows != self.group_rows[group]:
                raise OSError(f"row group {group} has {rows} of its {self.group_rows[group]} rows")

    def modified(self) -> int | None:
        filesystem, path = locate(self.path)
        with s3_errors(self.path):
            return filesystem.get_file_info(path).mtime_ns

    def read_head(self) -> bytes:
        """The file's first bytes. With the footer, they tell a copy from a similar file."""
        with _open(self.path) as source:
            return bytes(source.read(REMOTE_BUFFER_BYTES))

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if str(error).startswith(self.path):
                raise
            raise InputError(f"{self.path}: {error}") from None


def read_footer(path: str) -> DataFile:
    with _open(path) as source:
        reader = pq.ParquetFile(source, coerce_int96_timestamp_unit=INT96_UNIT)
        metadata = reader.metadata
        if metadata.num_columns > limits.COLUMNS:
            raise InputError(
                f"{path} has {metadata.num_columns:,} columns, and the limit is {limits.COLUMNS:,}."
            )
        schema = _shared(reader.schema_arrow.remove_metadata())
        return DataFile(
            path,
            schema,
            hive_partitions(path, schema.names),
            tuple(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)),
            _digest(source, metadata),
        )


def hive_partitions(path: str, stored: Container[str]) -> dict[str, str | None]:
    """The values of folders such as `country=de`, unless the file stores that column itself."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(key): None if value == HIVE_NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals and unquote(key) not in stored
    }


def _small_dictionaries(group: pq.RowGroupMetaData, columns: Sequence[str]) -> list[str]:
    return [
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if re.sub(r"\.list\.(element|item)$", "", chunk.path_in_schema) in columns
        and chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and 0 < chunk.data_page_offset - chunk.dictionary_page_offset <= SMALL_DICTIONARY_BYTES
    ]


@lru_cache(maxsize=64)
def _shared(schema: pa.Schema) -> pa.Schema:
    """One object for equal schemas, so that 10,000 files don't send workers 10,000 copies."""
    return flat_schema(schema)


@lru_cache(maxsize=32)
def _metadata(file: DataFile) -> pq.FileMetaData:
    with _open(file.path) as source:
        metadata = pq.read_metadata(source)
        if _digest(source, metadata) != file.footer_digest:
            raise InputError(f"{file.path} changed during the job. Run again once it is written.")
        return metadata


def _digest(source: pa.NativeFile, metadata: pq.FileMetaData) -> str:
    length = metadata.serialized_size + 8
    return hashlib.sha256(source.read_at(length, source.size() - length)).hexdigest()[:32]


@contextmanager
def _open(path: str) -> Iterator[pa.NativeFile]:
    try:
        with s3_errors(path):
            filesystem, inner_path = locate(path)
            with filesystem.open_input_file(inner_path) as source:
                yield source
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path} can't be opened: {error}") from None
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        if re.search(r"\.(csv|tsv|txt|jsonl?|ndjson)(\.\w+)?$", path.lower()):
            raise InputError(f"{path} is not Parquet. Run `crossfuse convert` first.") from None
        cause = str(error).strip().splitlines()[0].split(". ")[0].rstrip(".")
        raise InputError(
            f"{path} is truncated, damaged or not Parquet ({cause}). "
            "Write it again, or leave it out of the data set. For CSV or JSON Lines, run "
            "`crossfuse convert` first."
        ) from None

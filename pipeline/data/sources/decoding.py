"""Decodes some of a Parquet file's rows, as they are stored."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossfuse.pipeline.data.sources.chunk_size import CHUNK_ROWS, chunk_layout
from crossfuse.pipeline.data.sources.file_bytes import ARROW_ERRORS, OpenFile, cause_of, open_file
from crossfuse.pipeline.data.sources.footer import footer_digest, parquet_reader, parsed_footer
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import store_errors

READ_BUFFER_BYTES = 1 << 16
# Each read from a bucket is a request. A row group up to this size is fetched in a few.
REMOTE_GROUP_BYTES = 64 << 20
REMOTE_BUFFER_BYTES = 1 << 20


def decoded_chunks(
    stored: StoredFile, digest: str, span: tuple[int, int], columns: list[str], long_rows: int
) -> Iterator[pa.RecordBatch]:
    """Rows from one position up to another. That is a row group, unless the file was repaired."""
    start, stop = span
    with open_file(stored) as file:
        metadata, starts = checked_footer(stored, file, digest), group_starts(file.footer)
        for group in range(starts.searchsorted(start, "right") - 1, starts.searchsorted(stop)):
            position, end = starts[group : group + 2].tolist()

            def trimmed(chunk: pa.RecordBatch) -> pa.RecordBatch:
                nonlocal position
                first, position = position, position + len(chunk)
                return chunk.slice(skip := max(start - first, 0), max(stop - first - skip, 0))

            try:
                with store_errors(stored.path):
                    yield from map(trimmed, _group(file, metadata, group, columns, long_rows))
            except ARROW_ERRORS:
                _blame_a_column(stored.path, file, metadata, group, columns)
                raise
            if position != end:
                raise OSError(f"row group {group} lacks {end - position} of its rows")


def checked_footer(stored: StoredFile, file: OpenFile, digest: str) -> pq.FileMetaData:
    if footer_digest(file.footer) != digest:
        if stored.is_in_table:
            raise InputError(f"{stored.path} was rewritten outside its table's log. Restore it.")
        raise InputError(f"{stored.path} changed during the job. Run again once it is written.")
    return parsed_footer(file.footer)


@lru_cache(maxsize=32)
def group_starts(footer: bytes) -> np.ndarray:
    """Each row group's first row, and the number of rows."""
    metadata = parsed_footer(footer)
    return np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])


def _group(
    file: OpenFile, metadata: pq.FileMetaData, group: int, columns: list[str], long_rows: int
) -> Iterator[pa.RecordBatch]:
    longest = partial(_longest_value, file, metadata, group)
    size, coded = chunk_layout(metadata.row_group(group), {*columns}, long_rows, longest)
    yield from _batches(file, metadata, group, columns, size, coded)


def _batches(
    file: OpenFile,
    metadata: pq.FileMetaData,
    group: int,
    columns: list[str],
    rows: int,
    coded: Sequence[str] = (),
) -> Iterator[pa.RecordBatch]:
    reader = parquet_reader(
        file.source,
        metadata=metadata,
        read_dictionary=coded or None,
        buffer_size=REMOTE_BUFFER_BYTES if file.is_remote else READ_BUFFER_BYTES,
        pre_buffer=file.is_remote
        and metadata.row_group(group).total_byte_size < REMOTE_GROUP_BYTES,
    )
    wanted = {*columns}
    leaves = [
        place
        for place, path in enumerate(reader.column_paths)
        if path[0] in wanted or (path[1:] and wanted.intersection(accumulate(path, "{}.{}".format)))
    ]
    yield from reader.iter_batches(rows, [group], leaves, use_threads=False)


def _longest_value(
    file: OpenFile, metadata: pq.FileMetaData, group: int, leaf: str, is_coded: bool
) -> int:
    """The length of the longest text in a column's dictionary, or else among its first rows."""
    for chunk in _batches(file, metadata, group, [leaf], 64, [leaf] * is_coded):
        values = chunk[0]
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.flatten()
        values = values.dictionary if pa.types.is_dictionary(values.type) else values
        if values.null_count < len(values):
            return int(pc.max(pc.binary_length(values.cast(pa.large_binary()))).as_py())
    return 0


def _blame_a_column(
    path: str, file: OpenFile, metadata: pq.FileMetaData, group: int, columns: list[str]
) -> None:
    """Arrow's errors don't say which column they are about."""
    for column in columns:
        try:
            with store_errors(path):
                for _ in _batches(file, metadata, group, [column], CHUNK_ROWS // 16):
                    pass
        except ARROW_ERRORS as error:
            cause = f"it is damaged, or pyarrow can't decode it ({cause_of(error)})"
            if "lists to be of size" in cause:
                cause = "pyarrow can't decode a null among its fixed-size lists"
            raise InputError(
                f"{path}: column {column!r} can't be read: {cause}. Write it again with a plain "
                "type, or leave the column out."
            ) from None

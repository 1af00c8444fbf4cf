"""How many rows of a row group to decode at a time, and which columns to leave coded."""

import re
from collections.abc import Callable, Container

import pyarrow.parquet as pq

CHUNK_ROWS, CHUNK_BYTES = 16_384, 64 << 20
# Arrow builds a dictionary anew for each chunk, so it pays if it is small and the chunks are long.
SMALL_DICTIONARY_BYTES = 1 << 17
LONG_CHUNK_ROWS, LONG_CHUNK_VALUES = 65_536, 1 << 22
# A list's item also takes Arrow's two levels, in buffers that grow by doubling.
ITEM_WEIGHT = 4
# So few rows are read without a look at each column's figures.
FEW_ROWS = 512
_LIST_LEVELS = re.compile(r"\.(list\.(element|item)|array|bag\.array(_element)?)$")


def chunk_layout(
    group: pq.RowGroupMetaData,
    columns: Container[str],
    long_rows: int,
    longest_value: Callable[[str, bool], int],
) -> tuple[int, list[str]]:
    """The rows in a chunk, and the text columns whose dictionaries are worth keeping.

    A file can be far smaller than its rows: lists and long texts compress, and a dictionary or
    a delta holds a repeated text once. `longest_value` looks into a column, which takes time.
    """
    if (rows := group.num_rows) <= FEW_ROWS:
        return CHUNK_ROWS, []
    chunks = map(group.column, range(group.num_columns))
    read = [chunk for chunk in chunks if _LIST_LEVELS.sub("", chunk.path_in_schema) in columns]
    counted = sum(rows + ITEM_WEIGHT * (chunk.num_values - rows) for chunk in read)
    values, size, small = max(counted / rows, 1), 0.0, []
    wanted = min(max(long_rows, CHUNK_ROWS), LONG_CHUNK_ROWS) if long_rows else CHUNK_ROWS
    for chunk in (chunk for chunk in read if chunk.physical_type == "BYTE_ARRAY"):
        own, guess = chunk.total_uncompressed_size / rows, 0.0
        # Arrow can't read deltas into a dictionary.
        if is_delta := "DELTA_BYTE_ARRAY" in chunk.encodings:
            guess = chunk.total_uncompressed_size
        elif chunk.has_dictionary_page:
            dictionary = chunk.data_page_offset - chunk.dictionary_page_offset
            if long_rows and 0 < dictionary <= SMALL_DICTIONARY_BYTES:
                small.append(chunk.path_in_schema)
            # Codes of b bits tell about 2^b values apart.
            bits = 8 * (chunk.total_compressed_size - dictionary) / max(chunk.num_values, 1)
            guess = chunk.total_uncompressed_size / 2 ** min(bits, 32) * chunk.num_values / rows
        if guess * min(wanted, rows) > 4 * CHUNK_BYTES:
            longest = longest_value(chunk.path_in_schema, not is_delta)
            own = max(own, longest * chunk.num_values / rows)
        size += own
    return max(int(min(wanted, LONG_CHUNK_VALUES / values, CHUNK_BYTES / max(size, 1))), 1), small
